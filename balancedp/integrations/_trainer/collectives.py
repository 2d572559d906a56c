"""This module keeps collectives out of passes, of which the ranks run unequal numbers."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch.distributed as dist

from balancedp.integrations._trainer.view import patched
from balancedp.integrations._trainer.window import TRL_TRAINERS

_OF_ACCELERATE = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")
_OF_TORCH = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")  # how the names begin
_WOULD_HANG = (
    "{name} was called in a training step, where it would hang, since the ranks run unequal "
    "numbers of batches. Keep the values, and gather them in log() or a callback's on_step_end."
)
_in_loss = ContextVar("in_loss", default=False)


def metrics_kept_local(
    accelerator: Any, *, refuse: bool
) -> contextlib.AbstractContextManager[None]:
    """TRL's metrics stay on their rank. With `refuse`, any other use of `accelerator`'s raises."""

    def local(name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(data: Any, *args: Any, **kwargs: Any) -> Any:
            frame = inspect.currentframe()
            if frame and frame.f_back and frame.f_back.f_globals["__name__"] in TRL_TRAINERS:
                return data
            if refuse:
                raise RuntimeError(_WOULD_HANG.format(name=f"accelerator.{name}"))
            return collective(data, *args, **kwargs)

        return call

    return patched(accelerator, **{n: local(n, getattr(accelerator, n)) for n in _OF_ACCELERATE})


def without_collectives(compute_loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """This guards only the loss, since DDP's communication hooks run in backward."""
    token = _in_loss.set(True)
    try:
        with patched(dist, **_guarded()):
            return compute_loss(*args, **kwargs)
    finally:
        _in_loss.reset(token)


@functools.cache
def _guarded() -> dict[str, Callable[..., Any]]:
    """A module that is imported meanwhile may keep one of these, so each works outside the loss."""

    def guard(name: str, collective: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(collective)
        def call(*args: Any, **kwargs: Any) -> Any:
            if _in_loss.get():
                raise RuntimeError(_WOULD_HANG.format(name=f"torch.distributed.{name}"))
            return collective(*args, **kwargs)

        return call

    functions = [pair for pair in vars(dist).items() if type(pair[1]) is FunctionType]
    return {name: guard(name, each) for name, each in functions if name.startswith(_OF_TORCH)}
