"""This module times one step, without making the host wait."""

import time
from collections.abc import Sequence

import torch

from balancedp.hardware.timer import Timer
from balancedp.planning.history import Timing
from balancedp.planning.plan import Sizes

_WITH_BACKWARD = 3.0  # a step's work, in forward passes


class PassTimers:
    """These timers cover one direction. `whole` runs on the first device, which waits for all."""

    def __init__(self, devices: Sequence[torch.device], device_indices: Sequence[int]) -> None:
        self.whole = Timer(devices[0])
        self.busy = {k: Timer(devices[k]) for k in device_indices}

    @property
    def timers(self) -> list[Timer]:
        return [self.whole, *self.busy.values()]

    @property
    def complete(self) -> bool:
        return all(timer.complete for timer in self.timers)


class StepTimer:
    """A step timer has all the timers of one step. Its graph keeps it, so it holds no tensors."""

    def __init__(
        self,
        devices: Sequence[torch.device],
        sizes: Sizes,
        sample_size: float,
        device_indices: Sequence[int] = (),
    ) -> None:
        """The devices at `device_indices` are also timed one by one."""
        self._sizes, self.sample_size = sizes, sample_size
        self.forward = PassTimers(devices, device_indices)
        self.backward = PassTimers(devices, device_indices)
        self.links = {k: Timer(devices[0]) for k in device_indices}
        self.leads, self.stalls, self.tails = (
            {k: Timer(devices[k]) for k in device_indices} for _ in range(3)
        )
        self.pieces: dict[int, list[Timer]] = {}  # that were dealt, each with its backward pass
        self.sums = Timer(devices[0])  # of the gradients that came early
        self.host: dict[int, tuple[float, float]] = {}  # each worker's wall and CPU seconds
        self.launch: dict[int, float] = {}  # and its wall seconds for one forward pass
        self.staggered = False  # the first device began while the others awaited their parameters
        self._scatter_begun = self._backward_begun = False
        self._launching = 0.0  # the host's seconds in backward

    def begin_scatter(self) -> None:
        """The outputs' gradients are about to go out, which is part of the step's cost."""
        if not self._scatter_begun:
            self._scatter_begun = True
            self.backward.whole.start()
            self._launching = -time.perf_counter()

    def begin_backward(self) -> None:
        if not self._backward_begun:
            self._backward_begun = True
            for timer in self.backward.busy.values():
                timer.start()

    def end_backward(self) -> None:
        if self._launching < 0:
            self._launching += time.perf_counter()
        for timer in self.backward.busy.values():
            timer.stop()

    def ready(self) -> bool:
        """This is true once `timing` can answer without waiting."""
        others = [*self.stalls.values(), *self.tails.values()]
        others += [own[-1] for own in self.pieces.values() if own]
        return all(t.ready() for each in self._passes() for t in (*each.timers, *others))

    def timing(self) -> Timing:
        """This waits for the step, if it has not finished."""
        passes, indices = self._passes(), range(len(self._sizes))
        whole = [each.whole.seconds() for each in passes]
        busy = [{k: timer.seconds() for k, timer in each.busy.items()} for each in passes]
        # Threads that take turns at the interpreter use one core between them, all the time.
        cores = sum(cpu for _, cpu in self.host.values()) / max(whole[0], 1e-9)
        starved = all(wall > 0.8 * busy[0][k] for k, (wall, _) in self.host.items())
        starved &= len(passes) == 1 or self._launching > 0.8 * whole[1]
        before, stalls, tails = (
            [timers[k].seconds() if k in timers else 0.0 for k in indices]
            for timers in (self.leads if self.staggered else self.links, self.stalls, self.tails)
        )
        tails[0] += self.sums.seconds()
        return Timing(
            sizes=self._sizes,
            busy=tuple(max(0.0, sum(b.get(k, 0.0) for b in busy) - stalls[k]) for k in indices),
            link=tuple(before[k] + stalls[k] for k in indices),
            tail=tuple(tails),
            whole=sum(whole),
            scale=self.sample_size * (_WITH_BACKWARD if len(passes) > 1 else 1),
            host_bound=starved and 0.5 < cores < 1.25,
            staggered=self.staggered,
        )

    def pass_seconds(self, device_index: int) -> list[float]:
        """The result is empty unless the device's pieces were timed one by one."""
        found = [timer.seconds() for timer in self.pieces.get(device_index, ())]
        if found and device_index in self.stalls:
            found[0] -= self.stalls[device_index].seconds()
        return found

    def _passes(self) -> list[PassTimers]:
        return [self.forward, self.backward] if self.backward.complete else [self.forward]
