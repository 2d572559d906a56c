"""This module makes a replica wait for each parameter as it is taken from its layer."""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from balancedp._torch_compat import (
    compiled_only_inline,
    constant_when_compiled,
    in_compiled_function,
)


class CompiledRead(BaseException):
    """This stops a pass in which compiled code would read a parameter without waiting for it."""


@constant_when_compiled
def _stop_the_compiler() -> None:
    if in_compiled_function():  # or it is another thread that compiles
        raise CompiledRead


class ArrivingParams(UserDict[str, Any]):
    """This table of a layer's parameters waits for each one before it hands it out.

    It is no `dict`, which compiled code could read without asking.
    """

    def __init__(
        self, table: dict[str, Any], positions: Mapping[str, int], wait: Callable[[int], None]
    ) -> None:
        self.data, self._positions, self._wait = table, positions, wait

    @compiled_only_inline
    def __getitem__(self, name: str) -> Any:
        if torch.compiler.is_compiling():
            _stop_the_compiler()
        self._wait(self._positions.get(name, -1))
        return self.data[name]

    def copy(self) -> Any:
        return dict(self.items())

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)


class Replacements(dict[int, Any]):
    """These are a replica's objects by the originals' ids. They note which ones were asked for."""

    def __init__(self, pairs: Iterable[tuple[int, Any]]) -> None:
        super().__init__(pairs)
        self.used: set[int] = set()

    def __getitem__(self, key: int) -> Any:
        self.used.add(key)
        return super().__getitem__(key)
