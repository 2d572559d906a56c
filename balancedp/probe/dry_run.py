"""This module runs a few samples so that only they matter, and not randomness or BatchNorm."""

import contextlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from balancedp.batch.dataflow import PARAMS, SAMPLES, DataflowTracer
from balancedp.batch.graph import leaves_behind
from balancedp.batch.roles import Kind
from balancedp.batch.scalars import Trial
from balancedp.batch.split import Leaves, Span
from balancedp.batch.tree import Path, map_tensors, tensors_in, walk
from balancedp.batchnorm.interception import HeldMoments
from balancedp.hardware.memory import is_out_of_memory
from balancedp.probe.sandbox import Sandbox, unless_zero
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.replica import Replica
from balancedp.request.request import Goal, Request

_HALF_TOLERANCE = 2e-2
_COMPARED_PARAMS, _COMPARED_ELEMENTS = 2, 1 << 16  # of each


@dataclass(frozen=True)
class DryRunOutput:
    """This is what one pass of a dry run gave, with the target for its loss."""

    trial: Trial
    target: list[Any]  # the arguments that follow the output in a call of loss_fn
    replica: Replica  # loss_fn may read what forward has stored on it


class DryRun:
    """A dry run makes repeatable passes over a few samples, on throwaway replicas.

    It takes samples in units. A unit is `multiple_of` samples, or the whole of a smaller batch.
    """

    def __init__(
        self,
        request: Request,
        device: torch.device,
        effects: SideEffects,
        prepare: Callable[[Leaves], Leaves] = list,
    ) -> None:
        """`prepare` changes the samples of each pass."""
        self.request, self.device, self._prepare = request, device, prepare
        self.unit = min(request.settings.multiple_of, request.batch.size)
        self.precise = True  # without autocast, and with no graph through the module
        self.epsilon = 0.0  # of the coarsest type in use since this was last reset
        self._effects, self._filled = effects, False
        self._sandbox = Sandbox(request, device, effects)
        self._replicas: list[Replica] = []

    def close(self) -> None:
        for replica in self._replicas:
            replica.release()

    def with_zeros_filled(self) -> "DryRun":
        """The result also shows what a parameter or an argument hides while it is all 0."""
        other = DryRun(self.request, self.device, self._effects, self._prepare)
        other.precise, other._replicas, other._filled = self.precise, self._replicas, True
        other._sandbox.fill_zeros()
        return other

    def replica(self) -> Replica:
        with torch.inference_mode(False), torch.no_grad():
            replica = self._sandbox.replica()
        if replica.cyclic:
            self._replicas.append(replica)
        return replica

    def forward(
        self,
        starts: Sequence[int],
        moments: HeldMoments,
        *,
        disturbed: bool = False,
        on_output: Callable[[Any], object] | None = None,
    ) -> DryRunOutput:
        """The pass covers one unit of samples from each of `starts`.

        A `disturbed` one has other random numbers, and inputs that differ by a little rounding.
        `on_output` gets all that the module returns, where the trial may have only its loss.
        """
        request, tracer, replica = self.request, DataflowTracer(), self.replica()
        leaves = self._inputs([(start, self.unit) for start in starts], tracer)
        tracer.mark(replica.params, PARAMS)
        with self.modes(tracer, moments, grad=not self.precise):
            if disturbed:
                random.random(), np.random.rand()
                torch.rand(1, device="cpu"), torch.rand(1, device=self.device)
                leaves = map_tensors(leaves, _nudged)
            output, target = self._call(replica, leaves, on_output)
        count, gradient = (
            partial(request.user_count, leaves),
            partial(self._gradient, leaves, moments),
        )
        trial = Trial(len(starts) * self.unit, output, tracer, count, gradient)
        return DryRunOutput(trial, target, replica)

    def influence(self, starts: Sequence[int], paths: Sequence[Path]) -> dict[Path, Tensor]:
        """This is the size of each element of those outputs, times the loss's gradient by it."""
        replica, returned = self.replica(), list[Any]()
        leaves = self._inputs([(start, self.unit) for start in starts], DataflowTracer())
        with self.modes(contextlib.nullcontext(), HeldMoments(), grad=True):
            result, target = self._call(replica, leaves, returned.append)
            if self.request.goal is Goal.LOSS:
                result = replica.loss_fn(result, *target)
            losses = [t for t in tensors_in(result, result=True) if t.requires_grad and not t.dim()]
            found = dict(walk(returned.pop(), result=True))
            outputs = {path: found[path] for path in paths if found[path].requires_grad}
            grads = self._gradients(losses, list(outputs.values()))
        outputs = {path: output.detach() for path, output in outputs.items()}
        del result, losses, found  # the graph makes room for the products
        return {
            path: (output * grad.to_dense()).abs_().nan_to_num_(0, 0, 0)
            for (path, output), grad in zip(outputs.items(), grads, strict=False)
        }

    def targets(self, spans: Sequence[Span]) -> tuple[Trial, list[Any]]:
        """This returns what loss_fn needs of these samples, without running the module."""
        request, tracer = self.request, DataflowTracer()
        leaves = self._inputs(spans, tracer, None if request.settings.loss_count else "target")
        _, kwargs = request.batch.arguments(leaves)
        size = sum(size for _, size in spans)
        trial = Trial(size, None, tracer, partial(request.user_count, leaves), lambda _: None)
        return trial, [kwargs["target"]] if "target" in kwargs else []

    def modes(
        self,
        tracer: contextlib.AbstractContextManager[Any],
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
            stack.enter_context(tracer)
            return stack.pop_all()

    def widened(self, tensor: Tensor) -> Tensor:
        narrow = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.float() if narrow and self.precise else tensor

    def tolerance(self, single: float) -> float:
        """`single` is the tolerance for float32."""
        if self.epsilon > torch.finfo(torch.float32).eps:
            return _HALF_TOLERANCE
        return single if self.epsilon > torch.finfo(torch.float64).eps else 1e-9

    def _call(
        self, replica: Replica, leaves: Leaves, on_output: Callable[[Any], object] | None = None
    ) -> tuple[Any, list[Any]]:
        def module(*args: Any, **kwargs: Any) -> Any:
            output = replica.module(*args, **kwargs)
            if on_output is not None:
                on_output(output)
            return output

        return self.request.forward(module, map_tensors(leaves, Tensor.clone))

    def _inputs(
        self, spans: Sequence[Span], tracer: DataflowTracer, only: str | None = None
    ) -> Leaves:
        batch = self.request.batch
        with torch.inference_mode(False), torch.no_grad():
            leaves = map_tensors(batch.leaves, unless_zero) if self._filled else batch.leaves
            leaves = self._prepare(batch.with_leaves(leaves).select(spans, only))
            leaves = self._sandbox.inputs(leaves)
        for leaf, role in zip(leaves, batch.layout.roles, strict=True):
            if role.kind in (Kind.CUT, Kind.ITEMS):
                tracer.mark(tensors_in(leaf), SAMPLES)
        return leaves

    def _gradient(self, leaves: Leaves, moments: HeldMoments, path: Path) -> Tensor | None:
        """This is part of one scalar's gradient, by the last parameters that take one.

        It is None where there is none, or where a reentrant checkpoint keeps it to itself.
        """
        replica = self.replica()
        with self.modes(contextlib.nullcontext(), moments, grad=True):
            output, _ = self._call(replica, leaves)
            scalar = dict(walk(output, result=True))[path]
            used = set(map(id, leaves_behind([scalar])))
            last = [param for param in replica.params if id(param) in used][-_COMPARED_PARAMS:]
            grads = self._gradients([scalar.sum()], last)
        if not grads:
            return None
        flats = [grad.to_dense().flatten() for grad in grads]
        return torch.cat([flat[:: len(flat) // _COMPARED_ELEMENTS | 1].cpu() for flat in flats])

    def _gradients(self, scalars: list[Tensor], inputs: list[Tensor]) -> Sequence[Tensor]:
        """The result is empty where autograd will not give them."""
        try:
            with self.request.caller.autocast(enabled=False):
                return torch.autograd.grad(scalars, inputs, materialize_grads=True)
        except (RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return ()


def _nudged(tensor: Tensor) -> Tensor:
    """Whole numbers stay, since they may be masks or labels."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return tensor
    epsilon = torch.finfo(tensor.dtype).eps
    factor = 1 + (epsilon if tensor.itemsize < 4 else 100 * epsilon)
    return tensor.where(tensor.frac() == 0, tensor * factor)
