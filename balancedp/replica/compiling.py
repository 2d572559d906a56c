"""This module makes torch.compile safe inside the wrapper.

Tracing patches `Module.__call__` for the whole process, so nothing may compile while another
worker runs. New shapes run one worker at a time, and at other times nothing is compiled.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal

import torch

from balancedp._torch_compat import compiler_stance

Stance = Literal["force_eager", "eager_on_recompile"]
_changing = threading.Lock()
_wanted: list[Stance] = []  # the stances of the calls that are running, in any thread
_in_force = contextlib.ExitStack()


def refuse_cuda_graphs(compiled: Any) -> None:
    if (compiled.get_compiler_config() or {}).get("triton.cudagraphs"):
        raise ValueError(
            'the module is compiled with CUDA graphs (mode="reduce-overhead" or "max-autotune"), '
            "which need fixed addresses and one thread. Use the default mode, or "
            '"max-autotune-no-cudagraphs".'
        )


@contextlib.contextmanager
def stance(name: Stance, needed: bool = True) -> Iterator[None]:
    """A stance holds for the whole process, so it lasts until the last thread is done with it.

    The user's own choice stands.
    """
    if needed:
        _change_stance(_wanted.append, name)
    try:
        yield
    finally:
        if needed:
            _change_stance(_wanted.remove, name)


def _change_stance(edit: Callable[[Stance], None], name: Stance) -> None:
    with _changing:
        edit(name)
        _in_force.close()
        if _wanted and compiler_stance() == "default":
            strictest: Stance = "force_eager" if "force_eager" in _wanted else _wanted[0]
            _in_force.enter_context(torch.compiler.set_stance(strictest))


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
