"""This module finds the part of a plain value that may switch a module's behaviour."""

import enum
from collections.abc import Hashable
from types import FunctionType, MethodType, ModuleType
from typing import Any

_MOST_ENTRIES = 128  # a larger dict is data
_MOST_MODES = 16
_MOST_PLACES = 4096  # that a filter remembers


def trait(value: Any, depth: int = 1) -> Hashable:
    """Flags count by value. Counters and rates change all the time, so they count for less."""
    if value is None or isinstance(value, bool | str | enum.Enum):
        return value
    if isinstance(value, int):
        return value if -2 <= value <= 8 else int
    if isinstance(value, float):
        return float if value else 0  # a term that was switched off
    if not depth or isinstance(value, type | ModuleType | MethodType):
        return None
    if isinstance(value, FunctionType):
        return tuple(trait(cell_contents(cell), 0) for cell in value.__closure__ or ())
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if len(entries) > _MOST_ENTRIES:
        return None
    return tuple(trait(entry, 0) for entry in list(entries.values()))


def cell_contents(cell: Any) -> Any:
    """An empty cell gives None."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


class StringFilter:
    """A filter tells a string that names a mode from one that is data.

    It goes by how many values the string takes.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[int, ...], set[str]] = {}

    def apply(self, traits: Hashable, path: tuple[int, ...] = ()) -> Hashable:
        if type(traits) is tuple:
            return tuple(self.apply(each, (*path, len(traits), k)) for k, each in enumerate(traits))
        if not isinstance(traits, str):
            return traits
        if path not in self._seen and len(self._seen) >= _MOST_PLACES:
            self._seen.clear()
        seen = self._seen.setdefault(path, set())
        if len(seen) < _MOST_MODES:
            seen.add(traits)
        return traits if traits in seen else str


class KeyFilter:
    """A filter tells a dict's fields from keys that are data, such as the ids of its samples."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, list[frozenset[Hashable]]] = {}

    def changing(self, place: Hashable, keys: frozenset[Hashable]) -> frozenset[Hashable]:
        """The result has those of `keys` that are data. Keys that come back together are fields."""
        if place not in self._seen and len(self._seen) >= _MOST_PLACES:
            self._seen.clear()
        earlier = self._seen.setdefault(place, [keys])
        if keys in earlier:
            return frozenset()
        new = keys - keys.intersection(*earlier)
        if len(earlier) >= _MOST_MODES:
            return new
        earlier.append(keys)
        # A word may name a task or a head, and so gets the benefit of the doubt.
        words = all(isinstance(key, str) and key.replace("_", "").isalpha() for key in new)
        return frozenset() if words else new
