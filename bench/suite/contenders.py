"""The ways to run a training step in this process, and the timing of one turn."""

import contextlib
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from balancedp import BalancedDataParallel
from suite.machines import Machine
from suite.results import Turn
from suite.workloads import Job


class Trainee:
    """A model and its batch on one device. Contenders share it, to leave each other room."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device, self.loss = job, device, job.workload.loss
        self.module, (self.x, self.y) = job.build(device)
        trainable = [p for p in self.module.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(trainable, 1e-4)
        tensors = *self.module.parameters(), *self.module.buffers(), self.x, self.y
        self.nbytes = sum(tensor.nbytes for tensor in tensors)


class Contender:
    """A model that is called, with the loss computed on its output."""

    def __init__(self, machine: Machine, trainee: Trainee, model: nn.Module) -> None:
        self.machine, self.trainee, self.model = machine, trainee, model
        # What other contenders keep on a device is no part of this one's peak.
        self._held = np.array([trainee.nbytes * (d == trainee.device) for d in machine.pools])

    def turn(self, steps: int, lead_in: bool = False) -> Turn:
        machine = self.machine
        machine.wait()
        others = self._allocated() - self._held
        for device in machine.pools:
            torch.accelerator.reset_peak_memory_stats(device)
        try:
            with self.place():
                self._steps(int(lead_in))
                before, start = machine.busy_seconds(), time.perf_counter()
                self._steps(steps)
                seconds = (time.perf_counter() - start) / steps
        finally:
            self.trainee.optimizer.zero_grad()  # after a failure too, since it is shared
        busy = before and (np.subtract(machine.busy_seconds(), before) / steps).tolist()
        peaks = np.array([torch.accelerator.max_memory_allocated(d) for d in machine.pools])
        self._held = self._allocated() - others
        if lead_in:
            torch.accelerator.empty_cache()  # other processes take turns at the same cards
        return Turn(seconds, self.sizes(), (peaks - others).tolist(), busy)

    def _steps(self, count: int) -> None:
        for _ in range(count):
            self.gradients()
            self.trainee.optimizer.step()
            self.trainee.optimizer.zero_grad()
        self.machine.wait()

    def _allocated(self) -> np.ndarray:
        return np.array([torch.accelerator.memory_allocated(d) for d in self.machine.pools])

    def place(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def gradients(self) -> None:
        self.trainee.loss(self.model(self.trainee.x), self.trainee.y).backward()

    def sizes(self) -> list[int]:
        count = len(self.machine.devices)
        return [self.trainee.job.batch // count] * count


class Alone(Contender):
    """The bare module. Where the batch does not fit, it accumulates gradients as a user would."""

    def __init__(self, machine: Machine, trainee: Trainee, place: int) -> None:
        super().__init__(machine, trainee, trainee.module)
        self._place, self._piece = place, trainee.job.batch

    def warm_up(self) -> None:
        while True:
            try:
                self.turn(1)
                return
            except torch.OutOfMemoryError:
                if self._piece <= 2:
                    raise
                self._piece = -(-self._piece // 2)

    def place(self) -> contextlib.AbstractContextManager[object]:
        return self.machine.alone_on(self._place)

    def gradients(self) -> None:
        own = self.trainee
        if self._piece == len(own.x):
            return super().gradients()
        for x, y in zip(own.x.split(self._piece), own.y.split(self._piece), strict=True):
            (own.loss(self.model(x), y) * (len(x) / len(own.x))).backward()

    def sizes(self) -> list[int]:
        places = range(len(self.machine.devices))
        return [self.trainee.job.batch * (place == self._place) for place in places]


class Swap(Contender):
    def __init__(self, machine: Machine, trainee: Trainee, **options: object) -> None:
        model = BalancedDataParallel(trainee.module, machine.devices, **options)
        super().__init__(machine, trainee, model)

    def sizes(self) -> list[int]:
        return list(self.model.plan.sizes)


class Fused(Swap):
    def __init__(
        self, machine: Machine, trainee: Trainee, shares: Sequence[int] | None = None
    ) -> None:
        super().__init__(machine, trainee, loss_fn=trainee.loss, shares=shares)

    def gradients(self) -> None:
        self.model.forward_backward(self.trainee.x, target=self.trainee.y)
