"""Times real steps, and feeds the timings to the balancers when they are ready."""

import contextlib
import time
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import torch

from balancedp.hardware.devices import guess_speed
from balancedp.hardware.timer import Timer
from balancedp.planning.balancer import Balancer
from balancedp.planning.history import Timing
from balancedp.planning.plan import Granularity, Sizes

_BACKLOG = 8  # steps that the host may run ahead of the timings
_WITH_BACKWARD = 3.0  # a step's work, in forward passes


class PassTimers:
    """The timers of one direction. `whole` runs on the first device, which waits for all."""

    def __init__(self, devices: Sequence[torch.device], device_indices: Sequence[int]) -> None:
        self.whole = Timer(devices[0])
        self.busy = {device_index: Timer(devices[device_index]) for device_index in device_indices}

    @property
    def timers(self) -> list[Timer]:
        return [self.whole, *self.busy.values()]

    @property
    def complete(self) -> bool:
        return all(timer.complete for timer in self.timers)


class StepTimer:
    """One step. The autograd graph holds on to it, so it must hold no tensors."""

    def __init__(
        self,
        devices: Sequence[torch.device],
        sizes: Sizes,
        device_indices: Sequence[int],
        scale: float,
    ) -> None:
        self._sizes, self._scale = sizes, scale
        self.forward, self.backward = (
            PassTimers(devices, device_indices),
            PassTimers(devices, device_indices),
        )
        self.links = {device_index: Timer(devices[0]) for device_index in device_indices}
        self.staggered = False  # the first device began while the others awaited their weights
        self.spoiled = False  # by a retry, or by the first copy of weights that will stay
        self.delivering = False  # gradients have begun to reach the user's tensors
        self._host: list[tuple[int, float, float]] = []
        self._scatter_begun = self._backward_begun = False

    @contextlib.contextmanager
    def working(self, device_index: int) -> Iterator[None]:
        """For the worker's own thread."""
        wall, cpu = time.perf_counter(), time.thread_time()
        self.forward.busy[device_index].start()
        yield
        self.forward.busy[device_index].stop()
        self._host.append((device_index, time.perf_counter() - wall, time.thread_time() - cpu))

    def begin_scatter(self) -> None:
        """The outputs' gradients are about to go out, which is part of the step's cost."""
        if not self._scatter_begun:
            self._scatter_begun = True
            self.backward.whole.start()

    def begin_backward(self) -> None:
        if not self._backward_begun:
            self._backward_begun = True
            for timer in self.backward.busy.values():
                timer.start()

    def begin_delivery(self) -> None:
        self.delivering = True
        for timer in self.backward.busy.values():
            timer.stop()

    def ready(self) -> bool:
        return all(timer.ready() for lap in self._laps() for timer in lap.timers)

    def timing(self) -> Timing:
        """Waits for the step, if it has not finished."""
        laps, device_indices = self._laps(), range(len(self._sizes))
        whole = [lap.whole.seconds() for lap in laps]
        busy = [
            {device_index: timer.seconds() for device_index, timer in lap.busy.items()}
            for lap in laps
        ]
        # Threads that take turns at the interpreter use one core between them, all the time.
        cores = sum(cpu for _, _, cpu in self._host) / max(whole[0], 1e-9)
        starved = all(wall > 0.8 * busy[0][device_index] for device_index, wall, _ in self._host)
        link = tuple(self.links[k].seconds() if k in self.links else 0.0 for k in device_indices)
        return Timing(
            sizes=self._sizes,
            busy=tuple(
                sum(lap.get(device_index, 0.0) for lap in busy) for device_index in device_indices
            ),
            link=link,
            whole=sum(whole),
            scale=self._scale * (_WITH_BACKWARD if len(laps) > 1 else 1),
            host_bound=starved and 0.5 < cores < 1.25,
            staggered=self.staggered,
        )

    def _laps(self) -> list[PassTimers]:
        return [self.forward, self.backward] if self.backward.complete else [self.forward]


class ThroughputTracker:
    """A balancer for each kind of step and each set of devices that can serve."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._guess = [guess_speed(device) for device in devices]
        self._latest: Balancer | None = None  # to have timed every device
        self._balancers: dict[tuple[Hashable, Sizes], Balancer] = {}
        self._pending: deque[tuple[Balancer, Sizes, StepTimer]] = deque()

    def balancer(self, kind: Hashable, serving: Sizes) -> Balancer:
        """`serving` are positions in the device list."""
        if (kind, serving) not in self._balancers:
            speeds = self._guess if self._latest is None else self._latest.speeds
            self._balancers[kind, serving] = Balancer([speeds[k] for k in serving])
        return self._balancers[kind, serving]

    def sizes(
        self, kind: Hashable, serving: Sizes, total: int, granularity: Granularity, scale: float
    ) -> Sizes:
        self._catch_up()
        found = self.balancer(kind, serving).sizes(total, granularity, scale)
        by_index = dict(zip(serving, found, strict=True))
        return tuple(by_index.get(device_index, 0) for device_index in range(len(self._guess)))

    def expect(self, kind: Hashable, serving: Sizes, timer: StepTimer) -> None:
        if not timer.spoiled:
            self._pending.append((self.balancer(kind, serving), serving, timer))

    def _catch_up(self) -> None:
        """Waits for a step only if its timing may change the sizes, or too many are unread."""
        overdue = len(self._pending) - 1 if len(self._pending) >= _BACKLOG else 0
        while self._pending:
            balancer, serving, timer = self._pending[0]
            if overdue <= 0 and balancer.settled and not timer.ready():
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
                )
            )
            if len(serving) == len(self._guess):
                self._latest = balancer
