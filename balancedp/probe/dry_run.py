"""This module runs a few samples so that only they matter, and not randomness or BatchNorm."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.infer import Trial
from balancedp.batch.labels import LabelCounter
from balancedp.batch.split import Leaves, Span
from balancedp.batch.tree import map_tensors
from balancedp.batchnorm.interception import HeldMoments
from balancedp.probe.sandbox import Sandbox
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.replica import Replica
from balancedp.request.request import Request

_HALF_TOLERANCE = 2e-2


@dataclass(frozen=True)
class DryRunOutput:
    """This is what one pass of a dry run gave, with the target for its loss."""

    trial: Trial
    target: list[Any]  # the arguments that follow the output in a call of loss_fn


class DryRun:
    """A dry run makes repeatable passes over a few samples, on throwaway replicas.

    It takes samples in units. A unit is `multiple_of` samples, or the whole of a smaller batch.
    """

    def __init__(self, request: Request, device: torch.device, effects: SideEffects) -> None:
        self.request, self.device = request, device
        self.unit = min(request.settings.multiple_of, request.batch.size)
        self.precise = True  # without autocast, and with no graph through the module
        self.epsilon = 0.0  # of the coarsest type in use since this was last reset
        self._sandbox = Sandbox(request.snapshot, device, effects)
        self._replicas: list[Replica] = []

    def close(self) -> None:
        for replica in self._replicas:
            replica.release()

    def replica(self) -> Replica:
        with torch.inference_mode(False), torch.no_grad():
            replica = self._sandbox.replica()
        if replica.cyclic:
            self._replicas.append(replica)
        return replica

    def forward(self, starts: Sequence[int], moments: HeldMoments) -> DryRunOutput:
        """The pass covers one unit of samples from each of `starts`."""
        request, counter, replica = self.request, LabelCounter(careful=True), self.replica()
        leaves = self._inputs([(start, self.unit) for start in starts])
        with self.modes(counter, moments, grad=not self.precise):
            output, target = request.forward(replica.module, map_tensors(leaves, Tensor.clone))
        size = len(starts) * self.unit
        return DryRunOutput(
            Trial(size, output, counter, partial(request.user_count, leaves)), target
        )

    def targets(self, spans: Sequence[Span]) -> tuple[Trial, list[Any]]:
        """This returns what loss_fn needs of these samples, without running the module."""
        request = self.request
        leaves = self._inputs(spans, only=None if request.settings.loss_count else "target")
        _, kwargs = request.batch.arguments(leaves)
        size = sum(size for _, size in spans)
        trial = Trial(size, None, LabelCounter(careful=True), partial(request.user_count, leaves))
        return trial, [kwargs["target"]] if "target" in kwargs else []

    def modes(
        self,
        counter: LabelCounter,
        moments: HeldMoments | None,
        *,
        grad: bool,
        in_loss: bool = False,
    ) -> contextlib.ExitStack:
        """With no `moments`, BatchNorm couples samples like anything else."""
        with contextlib.ExitStack() as stack:
            # In inference mode, composite operations would hide their parts from the monitor.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad and self.request.caller.grad))
            stack.enter_context(self.request.caller.autocast(enabled=not self.precise))
            monitor = stack.enter_context(self._sandbox.watched(still=True, in_loss=in_loss))
            stack.callback(lambda: setattr(self, "epsilon", max(self.epsilon, monitor.epsilon)))
            if moments is not None:
                stack.enter_context(moments.mode())
            stack.enter_context(counter)
            return stack.pop_all()

    def widened(self, tensor: Tensor) -> Tensor:
        narrow = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.float() if narrow and self.precise else tensor

    def tolerance(self, single: float) -> float:
        """`single` is the tolerance for float32."""
        if self.epsilon > torch.finfo(torch.float32).eps:
            return _HALF_TOLERANCE
        return single if self.epsilon > torch.finfo(torch.float64).eps else 1e-9

    def _inputs(self, spans: Sequence[Span], only: str | None = None) -> Leaves:
        with torch.inference_mode(False), torch.no_grad():
            return self._sandbox.inputs(self.request.batch.select(spans, only))
