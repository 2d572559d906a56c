"""This module notices writes to the state that replicas reach without having a copy of it."""

from typing import Any

import numpy as np
from torch import Tensor

from balancedp.replica.changes import leaves_of
from balancedp.replica.flattening import has_fields
from balancedp.replica.imprint import CONTAINERS, MOST_ENTRIES, Imprint
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.replica.writes import versions

_DEPTH = 2  # as for a list in a dict, or in a hook's field
_PLAIN_OBJECTS = CONTAINERS | {np.ndarray, Tensor}


class SharedState:
    """Shared state is the original module, other objects, and variables outside the module."""

    def __init__(self, snapshot: ModuleSnapshot) -> None:
        self._snapshot, self._own = snapshot, snapshot.containers()
        self._others: dict[int, tuple[str, Any]] = {}  # containers and objects' fields, by id
        self._fields: set[int] = set()
        self._tensors, self._arrays = list(snapshot.shared_tensors), list(snapshot.shared_arrays)
        for name, each in snapshot.shared_objects.items():
            self._watch(name, each, _DEPTH, in_loss=False)
        self._variables = [(each, each.read()) for each in snapshot.variables.current()]
        for variable, value in self._variables:
            self._watch(variable.name, value, _DEPTH, in_loss=variable.in_loss)
        own, others = [each for _, each, _ in self._own], [t for _, t in self._others.values()]
        self._imprint = Imprint(own + [each.copy() for each in others])  # other threads may write
        self._imprint.containers = own + others
        self._versions = self._now()

    def written(self) -> list[str]:
        """The result names what has been written. Flags and names, being set once, do not count."""
        rows = zip((*self._tensors, *self._arrays), self._now(), self._versions, strict=True)
        names = [name for (name, _), version, before in rows if version != before]
        names += [name for name, old, new in self._snapshot.assigned() if _matters(old, new)]
        names += [each.name for each, old in self._variables if _matters(old, each.read())]
        for k, key, old, new in self._imprint.edits():
            if k < len(self._own):
                names.append(self._own[k][0])
                continue
            name, table = self._others[id(self._imprint.containers[k])]
            if (_matters if isinstance(table, dict) else _entries_matter)(old, new):
                names.append(f"{name}.{key}" if id(table) in self._fields else name)
        return names

    def _watch(self, name: str, value: Any, depth: int, *, in_loss: bool) -> None:
        """A loss that writes to tensors runs only once, on the gathered outputs."""
        if isinstance(value, Tensor):
            self._tensors += [(name, value)] * (not in_loss)
        elif type(value) is np.ndarray:
            self._arrays += [(name, value)] * (value.size <= MOST_ENTRIES)
        elif depth and (type(value) in CONTAINERS or has_fields(value)):
            table = value if type(value) in CONTAINERS else vars(value)
            if id(table) in self._others or len(table) > MOST_ENTRIES:
                return
            self._others[id(table)] = name, table
            if table is not value:
                self._fields.add(id(table))
            entries = table.copy()
            if _PLAIN_OBJECTS.isdisjoint(map(type, _values(entries))):
                return
            for key, entry in entries.items() if isinstance(entries, dict) else enumerate(entries):
                if type(entry) in _PLAIN_OBJECTS:
                    inner = name if table is value else f"{name}.{key}"
                    self._watch(inner, entry, depth - 1, in_loss=in_loss)

    def _now(self) -> list[int | bytes]:
        contents = [array.tobytes() for _, array in self._arrays]
        return [*versions([tensor for _, tensor in self._tensors]), *contents]


def _values(table: Any) -> Any:
    return table.values() if isinstance(table, dict) else table


def _matters(old: object, new: object) -> bool:
    if new is old:
        return False
    if type(new) in (int, float):
        return type(old) is not type(new) or old != new
    return _holds_results(new)


def _entries_matter(old: list[Any], new: list[Any]) -> bool:
    """A list that only gains whole numbers, such as sizes, is a true record of the passes."""
    return any(map(_matters, old, new)) if len(old) == len(new) else _holds_results(new)


def _holds_results(value: object) -> bool:
    return any(isinstance(leaf, Tensor | np.ndarray | float) for leaf in leaves_of(value, _DEPTH))
