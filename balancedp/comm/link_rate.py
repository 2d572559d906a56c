"""This module judges whether a copy is costly enough to take trouble over."""

from balancedp.hardware.timer import Timer

_SLOW = 1e-3  # seconds
_LEAST_GROUPS = 4
_TIMINGS = 8  # the first copies pay for allocation, and a busy host stretches any of them


class LinkRate:
    """This class learns the link's speed from the first steps' copies, without waiting for them."""

    def __init__(self) -> None:
        self._pending: tuple[Timer, int] | None = None
        self._seconds_per_byte: list[float] = []

    def note(self, timer: Timer, size: int) -> None:
        if size and timer.complete and len(self._seconds_per_byte) < _TIMINGS:
            self._pending = timer, size

    def update(self) -> None:
        """This runs between steps, so that the answers hold for a whole step."""
        if self._pending is not None and self._pending[0].ready():
            self._seconds_per_byte.append(self._pending[0].seconds() / self._pending[1])
        self._pending = None

    def least_group(self, size: int) -> int:
        """A smaller group of these `size` bytes would cost the host more than it saves the link."""
        least = next((each for each in (32 << 10, 256 << 10) if self._is_slow(each)), 2 << 20)
        return min(least, size // _LEAST_GROUPS)

    def worth_streams(self, size: int) -> bool:
        """A smaller copy ends before the host has ordered the streams."""
        return size >= 128 << 10 or self._is_slow(size)

    def worth_hiding(self, size: int) -> bool:
        """Watching each layer for its first use costs the host more than a smaller copy takes."""
        return size >= 16 << 20 or not self._seconds_per_byte or self._is_slow(size // 2)

    def worth_keeping(self, size: int) -> bool:
        """Checking frozen parameters makes the host wait, which costs more than a smaller copy."""
        return size >= 1 << 20 or self._is_slow(size)

    def _is_slow(self, size: int) -> bool:
        return size * min(self._seconds_per_byte, default=0.0) >= _SLOW
