"""This module notices the ops that may make one sample's rows depend on the others."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from balancedp._torch_compat import compiled_only_inline
from balancedp.batch.ops import identify, is_uneventful, may_mix

ANY_READ = "read"  # stands for any number that Python reads from a tensor
_READING = frozenset({"item", "copy", "index"})


class NewMixingError(Exception):
    """This error says that a pass did something that no probe has judged."""

    def __init__(self, ops: frozenset[str], samples: range) -> None:
        super().__init__(ops)
        self.ops, self.samples = ops, samples


def read_of(op: str, result: Any) -> str | None:
    """A number such as the longest length shows its effect only once it differs between pieces."""
    return f"{ANY_READ} {result}" if op in _READING and type(result) in (int, float) else None


class MixingWatch(TorchFunctionMode):
    """A watch notes those ops in a module that returns rows. It is all that such a pass needs."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    @compiled_only_inline
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        if torch.compiler.is_compiling():
            return result
        if type(result) is Tensor and is_uneventful(getattr(func, "__name__", "")):
            return result
        if may_mix(op := identify(func)[0], args, kwargs or {}):
            self._seen.add(op)
        elif not isinstance(result, Tensor) and (read := read_of(op, result)):
            self._seen.add(read)
        return result

    def check(self, known: Collection[str], samples: range) -> None:
        new = self._seen.difference(known)
        if ANY_READ in known:
            new = {op for op in new if not op.startswith(ANY_READ)}
        if new:
            raise NewMixingError(frozenset(new), samples)
