"""This module makes a replica wait for each parameter as it is taken from its layer."""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any


class ArrivingParams(UserDict[str, Any]):
    """This table of a layer's parameters waits for each one before it hands it out.

    It is no `dict`, which compiled code could read without asking.
    """

    def __init__(
        self, table: dict[str, Any], positions: Mapping[str, int], wait: Callable[[int], None]
    ) -> None:
        self.data, self._positions, self._wait = table, positions, wait

    def __getitem__(self, name: str) -> Any:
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
