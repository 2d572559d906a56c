"""This module makes torch.compile safe inside the wrapper.

Tracing patches `Module.__call__` for the whole process, so nothing may compile while another
worker runs. New shapes run one worker at a time, and at other times nothing is compiled.
"""

import contextlib
from collections.abc import Hashable
from typing import Any, Literal

import torch

from balancedp._torch_compat import compiler_stance


def refuse_cuda_graphs(compiled: Any) -> None:
    if (compiled.get_compiler_config() or {}).get("triton.cudagraphs"):
        raise ValueError(
            'the module is compiled with CUDA graphs (mode="reduce-overhead" or "max-autotune"), '
            "which need fixed addresses and one thread. Use the default mode, or "
            '"max-autotune-no-cudagraphs".'
        )


def stance(
    name: Literal["force_eager", "eager_on_recompile"], needed: bool = True
) -> contextlib.AbstractContextManager[Any]:
    """A stance holds for the whole process, so only the calling thread sets it.

    The user's own choice stands.
    """
    if not needed or compiler_stance() != "default":
        return contextlib.nullcontext()
    chosen: contextlib.AbstractContextManager[Any] = torch.compiler.set_stance(name)
    return chosen


class CompiledShapes:
    """This set remembers the passes that have had their turn at the compiler."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def are_new(self, passes: set[Hashable]) -> bool:
        if len(self._seen) > 4096:
            self._seen.clear()
        new = not passes <= self._seen
        self._seen |= passes
        return new
