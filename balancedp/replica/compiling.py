"""torch.compile inside the wrapper.

Tracing patches `Module.__call__` for the whole process, so nothing may compile while another
worker runs. New shapes run one worker at a time, and at other times nothing is compiled.
"""

import contextlib
import sys
from collections.abc import Callable, Hashable
from typing import Any, Literal, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(value: Any) -> Any | None:
    """What `value` wraps, if torch.compile made it."""
    attributes = getattr(value, "__dict__", {}) if callable(value) else {}
    # functools.wraps hands these attributes on to other decorators, but the id tells them apart.
    is_own = attributes.get("_torchdynamo_wrapper_id", id(value)) == id(value)
    if not is_own or "get_compiler_config" not in attributes:
        return None
    return attributes.get("_torchdynamo_orig_callable")


def refuse_cuda_graphs(compiled: Any) -> None:
    if (compiled.get_compiler_config() or {}).get("triton.cudagraphs"):
        raise ValueError(
            'the module is compiled with CUDA graphs (mode="reduce-overhead" or "max-autotune"), '
            "which need fixed addresses and one thread. Use the default mode, or "
            '"max-autotune-no-cudagraphs".'
        )


def never_compiled(function: F) -> F:
    """Like `torch.compiler.disable`, which would import the whole compiler at once."""
    return cast(F, torch._compile._disable_dynamo(function))


def stance(
    name: Literal["force_eager", "eager_on_recompile"], needed: bool = True
) -> contextlib.AbstractContextManager[Any]:
    """For the whole process, so only the calling thread sets it. The user's own choice stands."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if not needed or dynamo is None or dynamo._stance.stance != "default":
        return contextlib.nullcontext()
    chosen: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance(name)
    return chosen


def room_for(devices: int) -> contextlib.AbstractContextManager[Any]:
    """Each device takes its own entries in the compiler's cache."""
    config = torch._dynamo.config
    patch: contextlib.AbstractContextManager[Any] = config.patch(
        recompile_limit=config.recompile_limit * devices
    )
    return patch


class CompiledShapes:
    """The passes that have had their turn at the compiler."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def are_new(self, passes: set[Hashable]) -> bool:
        if len(self._seen) > 4096:
            self._seen.clear()
        new = not passes <= self._seen
        self._seen |= passes
        return new
