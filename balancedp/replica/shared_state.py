"""This module notices writes to the state that replicas reach without having a copy of it."""

from typing import Any

import numpy as np
from torch import Tensor
from torch.distributions import Distribution

from balancedp.replica.changes import leaves_of
from balancedp.replica.imprint import CONTAINERS, MOST_ENTRIES, Imprint, values_of
from balancedp.replica.rebind import PLAIN
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.replica.variables import NO_STATE, fields_of
from balancedp.replica.writes import versions

_DEPTH = 2  # as for a list in a dict, or in a hook's field
_MOST_SEARCHED = 128  # entries; the objects in a larger container are data
_UNWATCHED = *NO_STATE, Distribution  # which caches constants on first use


class SharedState:
    """Shared state is the original module, other objects, and variables outside the module."""

    def __init__(self, snapshot: ModuleSnapshot) -> None:
        self._snapshot, self._own = snapshot, snapshot.containers()
        # By id, each container has its name, and whether it holds an object's fields.
        self._others: dict[int, tuple[str, Any, bool]] = {}
        self._tensors, self._arrays = list(snapshot.shared_tensors), list(snapshot.shared_arrays)
        for name, each in snapshot.shared_objects.items():
            self._watch(name, each, _DEPTH, tensors=True)
        self._variables = [(each, each.read()) for each in snapshot.variables.current()]
        for variable, value in self._variables:
            if type(value) not in PLAIN:
                # A loss that writes to tensors runs only once, on the gathered outputs.
                self._watch(variable.name, value, _DEPTH, tensors=not variable.in_loss)
        own, others = [each for _, each, _ in self._own], [t for _, t, _ in self._others.values()]
        self._imprint = Imprint(own + [each.copy() for each in others])  # other threads may write
        self._imprint.containers = own + others
        self._versions = self._now()

    def written(self) -> list[str]:
        """The result names what was written. Flags and strings, being set once, do not count."""
        rows = zip((*self._tensors, *self._arrays), self._now(), self._versions, strict=True)
        names = [name for (name, _), version, before in rows if version != before]
        names += [name for name, old, new in self._snapshot.assigned() if _matters(old, new)]
        names += [each.name for each, old in self._variables if _matters(old, each.read())]
        for k, key, old, new in self._imprint.edits():
            if k < len(self._own):
                names.append(self._own[k][0])
                continue
            name, table, fields = self._others[id(self._imprint.containers[k])]
            if (_matters if isinstance(table, dict) else _entries_matter)(old, new):
                names.append(f"{name}.{key}" if fields else name)
        return names

    def _watch(self, name: str, value: Any, depth: int, *, tensors: bool) -> None:
        """This adds `value`, and what it holds down to `depth` containers or objects."""
        kind = type(value)
        if issubclass(kind, Tensor):
            self._tensors += [(name, value)] * tensors
        elif kind is np.ndarray:
            self._arrays += [(name, value)] * (value.size <= MOST_ENTRIES)
        elif depth and not issubclass(kind, _UNWATCHED):
            table = value if kind in CONTAINERS or kind is tuple else fields_of(value)
            if table is None or id(table) in self._others or len(table) > MOST_ENTRIES:
                return
            if kind is not tuple:
                self._others[id(table)] = name, table, table is not value
            entries = table if kind is tuple else table.copy()
            if len(entries) > _MOST_SEARCHED or PLAIN.issuperset(map(type, values_of(entries))):
                return
            for key, entry in entries.items() if isinstance(entries, dict) else enumerate(entries):
                if type(entry) not in PLAIN:
                    inner = name if table is value else f"{name}.{key}"
                    self._watch(inner, entry, depth - 1, tensors=tensors)

    def _now(self) -> list[int | bytes]:
        contents = [array.tobytes() for _, array in self._arrays]
        return [*versions([tensor for _, tensor in self._tensors]), *contents]


def _matters(old: object, new: object) -> bool:
    if new is old:
        return False
    if type(new) in (int, float) or issubclass(type(new), np.number):
        return type(old) is not type(new) or old != new
    return _holds_results(new)


def _entries_matter(old: list[Any], new: list[Any]) -> bool:
    """A list that only gains whole numbers, such as sizes, is taken for a log of the passes."""
    return any(map(_matters, old, new)) if len(old) == len(new) else _holds_results(new)


def _holds_results(value: object) -> bool:
    return any(
        isinstance(leaf, Tensor | np.ndarray | np.floating | float)
        for leaf in leaves_of(value, _DEPTH)
    )
