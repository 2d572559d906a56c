"""Passes over a few samples in which only the samples matter: no chance, no BatchNorm."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.infer import Trial
from balancedp.batch.split import Leaves, Span
from balancedp.batch.tally import Tally
from balancedp.batch.tree import map_tensors
from balancedp.batchnorm.interception import HeldMoments
from balancedp.engine.replica import Replica
from balancedp.engine.sandbox import Habits, Sandbox
from balancedp.engine.task import Task

_HALF_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Run:
    trial: Trial
    target: list[Any]  # the arguments that follow the output in a call of loss_fn


class Rehearsal:
    def __init__(self, task: Task, device: torch.device, habits: Habits) -> None:
        self.task, self.device = task, device
        self.unit = min(task.settings.multiple_of, task.batch.size)
        self.precise = True  # without autocast, and with no graph through the module
        self.epsilon = 0.0  # of the coarsest type in use since this was last reset
        self._sandbox = Sandbox(task.blueprint, device, habits)
        self._replicas: list[Replica] = []

    def close(self) -> None:
        for replica in self._replicas:
            replica.dissolve()

    def replica(self) -> Replica:
        with torch.inference_mode(False), torch.no_grad():
            replica = self._sandbox.replica()
        if replica.cyclic:
            self._replicas.append(replica)
        return replica

    def forward(self, starts: Sequence[int], moments: HeldMoments) -> Run:
        """Over one unit of samples from each of `starts`."""
        task, tally, replica = self.task, Tally(careful=True), self.replica()
        leaves = self._inputs([(start, self.unit) for start in starts])
        with self.modes(tally, moments, grad=not self.precise):
            output, target = task.forward(replica.module, map_tensors(leaves, Tensor.clone))
        size = len(starts) * self.unit
        return Run(Trial(size, output, tally, partial(task.user_count, leaves)), target)

    def targets(self, spans: Sequence[Span]) -> tuple[Trial, list[Any]]:
        """What loss_fn needs of these samples, without running the module."""
        task = self.task
        leaves = self._inputs(spans, only=None if task.settings.loss_count else "target")
        _, kwargs = task.batch.arguments(leaves)
        size = sum(size for _, size in spans)
        trial = Trial(size, None, Tally(careful=True), partial(task.user_count, leaves))
        return trial, [kwargs["target"]] if "target" in kwargs else []

    def modes(
        self, tally: Tally, moments: HeldMoments | None, *, grad: bool, in_loss: bool = False
    ) -> contextlib.ExitStack:
        """With no `moments`, BatchNorm couples samples like anything else."""
        with contextlib.ExitStack() as stack:
            # In inference mode, composite operations would hide their parts from the watcher.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad and self.task.caller.grad))
            stack.enter_context(self.task.caller.autocast(enabled=not self.precise))
            watcher = stack.enter_context(self._sandbox.watched(still=True, in_loss=in_loss))
            stack.callback(lambda: setattr(self, "epsilon", max(self.epsilon, watcher.epsilon)))
            if moments is not None:
                stack.enter_context(moments.mode())
            stack.enter_context(tally)
            return stack.pop_all()

    def widened(self, tensor: Tensor) -> Tensor:
        narrow = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.float() if narrow and self.precise else tensor

    def tolerance(self, single: float) -> float:
        """`single` is for float32."""
        if self.epsilon > torch.finfo(torch.float32).eps:
            return _HALF_TOLERANCE
        return single if self.epsilon > torch.finfo(torch.float64).eps else 1e-9

    def _inputs(self, spans: Sequence[Span], only: str | None = None) -> Leaves:
        with torch.inference_mode(False), torch.no_grad():
            return self._sandbox.inputs(self.task.batch.select(spans, only))
