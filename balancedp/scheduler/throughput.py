"""This module feeds the timings of real steps to the balancers, as they become ready."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from balancedp.comm.link_rate import LinkRate
from balancedp.hardware.devices import guess_speed
from balancedp.planning.balancer import Balancer
from balancedp.planning.plan import Granularity, Sizes
from balancedp.scheduler.by_length import LengthTracker
from balancedp.scheduler.timing import StepTimer

_BACKLOG = 8  # steps that the host may run ahead of the timings


class ThroughputTracker:
    """The tracker has a balancer for each kind of step and each set of devices that can serve."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.link_rate = LinkRate()
        self._guess = [guess_speed(device) for device in devices]
        self.by_length = LengthTracker(self._guess)
        self._latest: Balancer | None = None  # to have timed every device
        self._balancers: dict[tuple[Hashable, Sizes], Balancer] = {}
        self._pending: deque[tuple[Balancer, Sizes, StepTimer]] = deque()
        self._short_calls = 0

    def count_short_calls(self, *, short: bool) -> int:
        """The result is how many calls in a row, with this one, had too few samples to go round."""
        self._short_calls = (self._short_calls + 1) * short
        return self._short_calls

    def balancer(self, kind: Hashable, serving: Sizes) -> Balancer:
        """`serving` are positions in the device list."""
        if (kind, serving) not in self._balancers:
            speeds = self._guess if self._latest is None else self._latest.speeds
            self._balancers[kind, serving] = Balancer([speeds[k] for k in serving])
        return self._balancers[kind, serving]

    def sizes(
        self, kind: Hashable, serving: Sizes, total: int, granularity: Granularity, scale: float
    ) -> Sizes:
        if not self.balancer(kind, serving).settled:
            self.catch_up()
        found = self.balancer(kind, serving).sizes(total, granularity, scale)
        by_index = dict(zip(serving, found, strict=True))
        return tuple(by_index.get(k, 0) for k in range(len(self._guess)))

    def expect(self, kind: Hashable, serving: Sizes, timer: StepTimer) -> None:
        self._pending.append((self.balancer(kind, serving), serving, timer))

    def catch_up(self, *, wait: bool = True) -> None:
        """This waits for a step only if its timing may change the sizes, or too many are unread.

        Once the sizes have settled, it runs while the devices compute and not before they start.
        """
        overdue = len(self._pending) - 1 if len(self._pending) >= _BACKLOG else 0
        while self._pending:
            balancer, serving, timer = self._pending[0]
            if overdue <= 0 and (balancer.settled or not wait) and not timer.ready():
                return
            overdue -= 1
            self._pending.popleft()
            timing = timer.timing()
            balancer.observe(
                replace(
                    timing,
                    sizes=tuple(timing.sizes[k] for k in serving),
                    busy=tuple(timing.busy[k] for k in serving),
                    link=tuple(timing.link[k] for k in serving),
                    tail=tuple(timing.tail[k] for k in serving),
                )
            )
            if len(serving) == len(self._guess):
                self._latest = balancer
