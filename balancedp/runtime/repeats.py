"""This module lets a backward pass repeat a call, as checkpoints and cached losses do.

They put back the generators of the host and of the inputs' device, and expect the same dropout
masks. Those also depend on the split and on the other devices' generators, which are kept here
under the state of the host's generator.
"""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from balancedp._torch_compat import in_backward, in_checkpoint, saved_tensor_hooks
from balancedp.hardware.devices import CPU
from balancedp.hardware.randomness import RandomState
from balancedp.planning.plan import Plan
from balancedp.request.request import Request
from balancedp.request.settings import Settings
from balancedp.runtime.context import CallContext
from balancedp.runtime.record import StepRecord

_MOST_CALLS = 4096  # a cached loss makes one for each of its mini-batches
_Outcome = tuple[Any, StepRecord]


@dataclass(frozen=True)
class _FirstRun:
    """A first run is how a call went that a backward pass may repeat."""

    plan: Plan
    states: list[RandomState]  # as the call found them


class RepeatedCalls:
    """This remembers calls that keep no graph and whose results depend on how they ran."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, _FirstRun] = {}

    def with_same_split(self, request: Request) -> Request:
        first = self._repeated(request)
        if first is None or len(first.plan.sizes) == 1:
            return request
        return replace(request, settings=replace(request.settings, shares=first.plan.sizes))

    def run(self, call: CallContext, step: Callable[[], _Outcome]) -> _Outcome:
        request, checkpointed = call.request, in_checkpoint()
        with _outside_checkpoint(request.settings) if checkpointed else contextlib.nullcontext():
            if (first := self._repeated(request)) is not None:
                return _repeat(call, step, first)
            may_recur = checkpointed or not (request.caller.grad or request.caller.inference)
            if may_recur and request.snapshot.module.training:
                return self._remember(call, step)
            return step()

    def _remember(self, call: CallContext, step: Callable[[], _Outcome]) -> _Outcome:
        request = call.request
        key, cards = _key(request), set(request.settings.devices) - {CPU}
        states = [RandomState(device, host=False) for device in cards]
        result, record = step()
        if (_draws(call) or request.snapshot.batch_norm) and record.timer is not None:
            self._runs.pop(key, None)
            self._runs[key] = _FirstRun(record.schedule.plan, states if _draws(call) else [])
            if len(self._runs) > _MOST_CALLS:
                del self._runs[next(iter(self._runs))]
            if _draws(call):
                _advance_host()
        return result, record

    def _repeated(self, request: Request) -> _FirstRun | None:
        return self._runs.get(_key(request)) if self._runs and in_backward() else None


def _outside_checkpoint(settings: Settings) -> contextlib.AbstractContextManager[Any]:
    """The replicas' graphs escape a checkpoint around the wrapper, so their join must too.

    Computed again, it could get the coefficients of another split.
    """
    splits = len(settings.devices) > 1 or any(settings.max_micro_batch)
    if splits and saved_tensor_hooks() is not None:
        return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    return contextlib.nullcontext()


def _repeat(call: CallContext, step: Callable[[], _Outcome], first: _FirstRun) -> _Outcome:
    with contextlib.ExitStack() as stack:
        for state in first.states:
            if state.device_has_drawn():  # so the caller has not put this one back
                stack.enter_context(state.replayed())
        result, record = step()
    if not _draws(call):
        return result, record
    _advance_host()
    plan, devices = record.schedule.plan, call.request.settings.devices
    used = [device for device, size in zip(devices, plan.sizes, strict=True) if size]
    racing = len(used) > 1 and (call.effects.draws_on_host or len(set(used)) < len(used))
    if racing or plan != first.plan:
        why = "the workers share a generator" if racing else "memory allows other micro-batches"
        call.warn(
            "repeated",
            "A checkpoint or a cached loss ran the wrapper again in backward, and got other "
            f"random masks, because {why}. The gradients will be wrong. Switch dropout off, or "
            "put the checkpoint inside the module, or pass the plain loss as loss_fn and set "
            "max_micro_batch.",
        )
    return result, record


def _key(request: Request) -> Hashable:
    return request.batch.size, hash(torch.get_rng_state().numpy().tobytes())


def _draws(call: CallContext) -> bool:
    return call.effects.draws_on_device or call.effects.draws_on_host


def _advance_host() -> None:
    """This gives the next call a key of its own."""
    torch.rand((), device=CPU)
