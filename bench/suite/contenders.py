"""A contender is one way to run a training step in this process, with a model of its own."""

import contextlib
import gc
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from common.racing import time_steps
from common.workload import Batch, Workload
from torch import Tensor, nn

from balancedp import BalancedDataParallel
from suite.machines import Machine
from suite.results import Turn


class Contender:
    """This is the bare module's step. The subclasses wrap the module, or change the step."""

    def __init__(self, machine: Machine, workload: Workload, index: int = 0) -> None:
        self.machine, self.workload, self.index = machine, workload, index
        self.device = machine.devices[index]
        self._next_batch = 0
        # These are the bytes that it and the other contenders keep on each device between turns.
        self._held = self._others = np.zeros(len(machine.pools), int)
        torch.manual_seed(0)
        with self._own_memory():
            module, self._optimizer = self.build()
            self.model = self.wrap(module)

    def warm_up(self, steps: int) -> None:
        """On batches of their own, so that every contender is timed on the same ones."""
        self._next_batch = -steps
        self.turn(steps)

    def turn(self, steps: int, lead_in: bool = False) -> Turn:
        machine = self.machine
        with self._own_memory():
            if lead_in:
                self._step(self.batch(self._next_batch - 1))
            batches = [self.batch(self._next_batch + number) for number in range(steps)]
            before = machine.busy_seconds()
            seconds = time_steps(lambda: self._step(batches.pop(0)), steps, machine.wait)
            busy = before and (np.subtract(machine.busy_seconds(), before) / steps).tolist()
            peaks = [torch.accelerator.max_memory_allocated(d) for d in machine.pools]
        self._next_batch += steps
        return Turn(seconds / machine.dilation, self.sizes(), (peaks - self._others).tolist(), busy)

    def _step(self, batch: Batch) -> None:
        """The host reads the loss in each, as a loop that logs it does."""
        try:
            loss = self.gradients(batch)
            self._optimizer.step()
        finally:
            self._optimizer.zero_grad()
        loss.item()
        self.machine.wait()

    @contextlib.contextmanager
    def _own_memory(self) -> Iterator[None]:
        """What other contenders keep is no part of this one's limit or peak."""
        self._others = self._allocated() - self._held
        self.machine.discount(self._others)
        for device in self.machine.pools:
            torch.accelerator.reset_peak_memory_stats(device)
        with self.placement():
            yield
        self._count_held()

    def _count_held(self) -> None:
        if self.machine.pools:
            gc.collect()  # or the next contender would be credited with this one's garbage
        self.machine.release_cache()
        self._held = self._allocated() - self._others

    def _allocated(self) -> np.ndarray:
        return np.array([torch.accelerator.memory_allocated(d) for d in self.machine.pools], int)

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        return self.workload.build(self.device)

    def wrap(self, module: nn.Module) -> nn.Module:
        return module

    def placement(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def batch(self, number: int) -> Batch:
        return self.workload.batch(number, self.device)

    def gradients(self, batch: Batch, weight: float | None = None) -> Tensor:
        with self.workload.autocast(self.device):
            loss = self.model(**batch).mean()  # stock returns one for each device
        (loss if weight is None else loss * weight).backward()
        return loss

    def sizes(self) -> list[int]:
        indices = range(len(self.machine.devices))
        return [self.workload.samples * (index == self.index) for index in indices]


class Alone(Contender):
    """This is one device. Where the batch does not fit, it accumulates as a user would."""

    _passes = 1

    def turn(self, steps: int, lead_in: bool = False) -> Turn:
        while True:
            try:
                return super().turn(steps, lead_in)
            except torch.OutOfMemoryError:
                if self._passes == self.workload.samples:
                    raise
                self._passes = min(2 * self._passes, self.workload.samples)
            self.machine.collect()  # only now has the traceback let go of the failed step
            self._count_held()

    def placement(self) -> contextlib.AbstractContextManager[object]:
        return self.machine.alone_on(self.index)

    def gradients(self, batch: Batch, weight: float | None = None) -> Tensor:
        if self._passes == 1:
            return super().gradients(batch)
        for number in range(self._passes):
            loss = super().gradients(shard(batch, number, self._passes), 1 / self._passes)
        return loss


class Stock(Contender):
    """This is nn.DataParallel."""

    def wrap(self, module: nn.Module) -> nn.Module:
        return self.machine.stock(module)

    def sizes(self) -> list[int]:
        sizes = [
            len(c) for c in torch.arange(self.workload.samples).chunk(len(self.machine.devices))
        ]
        return sizes + [0] * (len(self.machine.devices) - len(sizes))


class Swap(Contender):
    """This is BalancedDataParallel in a loop that was written for stock."""

    def __init__(
        self, machine: Machine, workload: Workload, shares: Sequence[int] | None = None
    ) -> None:
        self._shares = shares
        super().__init__(machine, workload)

    def wrap(self, module: nn.Module) -> nn.Module:
        return BalancedDataParallel(module, self.machine.devices, shares=self._shares)

    def turn(self, steps: int, lead_in: bool = False) -> Turn:
        with self.machine.sending_weights(self.model, self.sizes):
            return super().turn(steps, lead_in)

    def sizes(self) -> list[int]:
        return list(self.model.plan.sizes)


class Fused(Swap):
    """This is BalancedDataParallel.forward_backward."""

    def gradients(self, batch: Batch, weight: float | None = None) -> Tensor:
        with self.workload.autocast(self.device):
            return self.model.forward_backward(**batch)


class Pooled(Fused):
    """This is forward_backward with pool_memory, on a module that starts on the host."""

    def build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        built = self.machine.build_on_host(self.workload)
        self.machine.discount(self._others)
        return built

    def wrap(self, module: nn.Module) -> nn.Module:
        return BalancedDataParallel(module, self.machine.devices, pool_memory=True)


class Trimmed(Fused):
    """This is forward_backward with trim_padding."""

    def wrap(self, module: nn.Module) -> nn.Module:
        return BalancedDataParallel(module, self.machine.devices, trim_padding=True)


def shard(batch: Batch, index: int, count: int) -> Batch:
    """One of `count` parts, as nearly equal as can be."""
    return {
        name: value.tensor_split(count)[index] if isinstance(value, Tensor) else value
        for name, value in batch.items()
    }
