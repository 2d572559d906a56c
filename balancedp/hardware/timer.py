"""This module times a device's work without making the host wait."""

import time

import torch

from balancedp.hardware.devices import CPU
from balancedp.hardware.events import current_stream, timed_event

_Mark = torch.Event | float


class Timer:
    """A timer adds up intervals on the stream that was current when it was made.

    Any thread may use it.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = None if device == CPU else current_stream(device)
        self._open: list[_Mark] = []
        self._intervals: list[tuple[_Mark, _Mark]] = []

    @property
    def complete(self) -> bool:
        """A timer is complete once it has been started and stopped."""
        return bool(self._intervals) and not self._open

    def start(self, stream: torch.Stream | None = None) -> None:
        """An interval on another `stream` must be stopped on it too."""
        self._open.append(self._mark(stream or self._stream))

    def stop(self, stream: torch.Stream | None = None) -> None:
        """This does nothing unless the timer is running."""
        try:
            start = self._open.pop()
        except IndexError:
            return
        self._intervals.append((start, self._mark(stream or self._stream)))

    def ready(self) -> bool:
        """A timer is ready when `seconds` can answer without waiting."""
        last = self._intervals[-1][1] if self._intervals else 0.0
        return isinstance(last, float) or last.query()

    def seconds(self) -> float:
        total = 0.0
        for start, end in self._intervals:
            if isinstance(start, float) or isinstance(end, float):
                total += float(end) - float(start)  # type: ignore[arg-type]
                continue
            if not end.query():
                end.synchronize()
            total += start.elapsed_time(end) / 1000
        return total

    @staticmethod
    def _mark(stream: torch.Stream | None) -> _Mark:
        return time.perf_counter() if stream is None else timed_event(stream)
