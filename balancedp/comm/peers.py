"""This module tests direct copies between cards, which some boards corrupt or never finish."""

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Hashable, Iterable

import torch

from balancedp.hardware.deadline import OverdueError, stuck_devices, within
from balancedp.hardware.devices import CPU
from balancedp.hardware.fitness import first_line
from balancedp.hardware.memory import is_out_of_memory

VARIABLE = "BALANCEDP_PEER_COPIES"
PATTERN_BYTES = 16 << 10  # the fault shows in the smallest of copies
TIME_LIMIT = 10.0  # seconds for one pair
_POLICIES = ("test", "direct", "host")

Pair = tuple[torch.device, torch.device]

# Pairs that `send` routes through the host, in both orders, each with those who distrust it. It
# is process-wide, and an entry outlasts them, since a graph may run backward after its wrapper.
THROUGH_HOST: dict[Pair, weakref.WeakSet["PeerCopyChecker"]] = {}


def policy() -> str:
    value = os.environ.get(VARIABLE, "").strip().lower() or "test"
    if value not in _POLICIES:
        raise ValueError(
            f'{VARIABLE} is {os.environ[VARIABLE]!r}. Set it to "test" (the default), "direct" '
            '(copy from card to card untested) or "host" (always go through the host).'
        )
    return value


class PeerCopyChecker:
    """A checker runs one wrapper's tests of direct copies. Each pair is tested once."""

    def __init__(self) -> None:
        self._known: set[torch.device] = set()
        self._settled: set[Pair] = set()
        self._calls, self._complete = 0, True

    def prepare(
        self, devices: Iterable[torch.device], warn: Callable[[Hashable, str], None]
    ) -> None:
        """This runs before each call, with every device that the call may copy to or from."""
        self._calls += 1
        cards = {device for device in devices if device.index is not None}
        # A pair that had no room for its test gets another chance, ever more rarely.
        if cards <= self._known and (self._complete or self._calls.bit_count() > 1):
            return
        cards |= self._known
        pairs = list(itertools.combinations(sorted(cards, key=str), 2))
        for pair in pairs:
            if pair not in self._settled:
                self._settle(pair, warn)
        self._known, self._complete = cards, self._settled.issuperset(pairs)

    def _settle(self, pair: Pair, warn: Callable[[Hashable, str], None]) -> None:
        chosen = policy()
        try:
            fault = find_fault(*pair) if chosen == "test" else None
        except torch.OutOfMemoryError:
            self._route(pair, trusted=False)  # until there is room for the test
            return
        self._route(pair, trusted=fault is None and chosen != "host")
        if fault is not None:
            warn(
                ("peer copies", pair),
                f"Copies between {pair[0]} and {pair[1]} go through the host, which is slower, "
                f"because {fault}. IOMMU or ACS in the BIOS is the usual cause. Set "
                f"{VARIABLE}=host to take this route without the test.",
            )
        self._settled.add(pair)

    def _route(self, pair: Pair, *, trusted: bool) -> None:
        for way in (pair, (pair[1], pair[0])):
            if not trusted:
                THROUGH_HOST.setdefault(way, weakref.WeakSet()).add(self)
            elif (doubters := THROUGH_HOST.get(way)) is not None:
                doubters.discard(self)
                if not doubters:  # one lucky test must not overrule a wrapper that saw the fault
                    THROUGH_HOST.pop(way, None)


def find_fault(
    first: torch.device,
    second: torch.device,
    *,
    size: int = PATTERN_BYTES,
    seconds: float | None = None,
) -> str | None:
    """The result is what is wrong with direct copies of `size` bytes, either way; None if nothing.

    It raises OutOfMemoryError where there is no room to find out.
    """
    if stuck := stuck_devices() & {first, second}:
        return f"an earlier test still hangs on {' and '.join(sorted(map(str, stuck)))}"
    try:
        for device in (first, second):
            _side_stream(device)  # starting a context takes seconds, which is no hang
        return within(
            TIME_LIMIT if seconds is None else seconds,
            (first, second),
            lambda: _try_copy(first, second, size) or _try_copy(second, first, size),
        )
    except OverdueError as error:
        return f"a direct copy {error}"
    except Exception as error:
        if is_out_of_memory(error):
            raise torch.OutOfMemoryError(first_line(error)) from None
        return f"a direct copy failed: {first_line(error)}"


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    """A copy that hangs here leaves the user's streams running."""
    stream = torch.Stream(device)
    stream.synchronize()
    return stream


def _try_copy(source: torch.device, target: torch.device, size: int) -> str | None:
    # New bytes each time, since a copy that does nothing leaves what recycled memory held.
    pattern = torch.frombuffer(bytearray(os.urandom(size)), dtype=torch.uint8)
    # The thread is about to end, so nothing is put back: that could start a context elsewhere.
    torch.accelerator.set_stream(_side_stream(source))
    torch.accelerator.set_stream(_side_stream(target))
    sent = pattern.to(source)
    wrong = int((sent.to(target).to(CPU) != pattern).sum())
    if not wrong:
        return None
    return f"a direct copy from {source} to {target} arrived corrupt ({wrong} of {size} bytes)"
