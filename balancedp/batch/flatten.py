"""This module lists the leaves of a call's arguments, passing over their bulk of plain data.

A vocabulary or a list of file names may be large, and may gain a tensor between calls. So it is
searched in every call, but by loops that run in C, and only once.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, compress, repeat
from operator import is_
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from balancedp.batch.tree import Cycles, Path, is_cache_type, is_container_type, parts, rebuild

_MOST_VISITS = 1024  # to the plain entries of one argument
_MOST_ENTRIES = 128  # a larger container holds data, not options
_Contents = dict[Any, Any]


class Bulk:
    """This leaf stands for a container with no tensor in it, so that nothing looks inside again."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class FlatArguments:
    """These are the leaves of the arguments, with their paths and the containers on the way."""

    def __init__(
        self,
        arguments: _Contents,
        is_items: Callable[[Path], bool],
        leads_to_items: Callable[[Path], bool],
    ) -> None:
        """A list of items is one leaf, and the containers around it are always entered."""
        self._is_items, self._leads_to_items = is_items, leads_to_items
        self.paths: list[Path] = []
        self.leaves: list[Any] = []
        # Each comes with those of its entries that were visited.
        self.containers: dict[Path, tuple[Any, _Contents]] = {(): (arguments, arguments)}
        self.abridged = False  # some entries were passed over
        self._repeated: set[Path] = set()  # where a cycle closes
        self._cycles = Cycles()
        for key, value in arguments.items():
            self._visit(value, (key,), _MOST_VISITS, plain=False)
        del self._is_items, self._leads_to_items  # a cycle with their owner would keep the tensors

    def rebuilt(self, leaves: Iterable[Any]) -> _Contents:
        """The result is the arguments with other leaves."""
        remaining = iter(leaves)

        def change(*_: Any) -> Any:
            leaf = next(remaining)
            if not isinstance(leaf, Bulk):
                return leaf
            return copy.copy(leaf.value) if type(leaf.value) in (list, dict) else leaf.value

        def contents_at(path: Path, _: Any) -> _Contents | None:
            if path in self.containers:
                return self.containers[path][1]
            return {} if path in self._repeated else None

        arguments: _Contents = rebuild(self.containers[()][0], change, (), contents_at, Cycles())
        return arguments

    def _visit(self, value: Any, path: Path, visits: int, *, plain: bool) -> None:
        """Entries share their container's `visits`. A `plain` value has no tensor and no cycle."""
        kind: type = type(value)
        if not is_container_type(kind) or self._is_items(path):
            return self._add(path, value)
        needed = self._leads_to_items(path)
        size = len(value) if isinstance(value, list | tuple | Mapping) else 1
        large, cyclic = size > min(visits, _MOST_ENTRIES) and not needed, False
        self.abridged |= large
        if not (plain or needed):
            found, cyclic = _search([value])
            plain = not found
        if plain and (large or cyclic):
            return self._add(path, Bulk(value))
        contents = parts(value)
        if contents is None:
            return self._add(path, value)
        if not self._cycles.enter(value):
            return self._repeated.add(path)
        visits //= max(2, len(contents))
        if large:
            keys = list(contents)
            contents = {keys[k]: contents[keys[k]] for k in _holding(list(contents.values()))}
        self.containers[path] = value, contents
        for key, item in contents.items():
            self._visit(item, (*path, key), visits, plain=plain)
        self._cycles.leave(value)

    def _add(self, path: Path, leaf: Any) -> None:
        self.paths.append(path)
        self.leaves.append(leaf)


def holds_batch(values: Sequence[Any]) -> bool:
    """This is true if there is a tensor in `values`, or something else that may hold samples."""
    return _search(values)[0]


def is_graph_batch(kind: type) -> bool:
    return hasattr(kind, "num_graphs") or hasattr(kind, "batch_num_nodes")


def _holding(values: Sequence[Any], start: int = 0) -> list[int]:
    """The result has the positions of the values that hold a batch, found by bisection."""
    if all(map(_may_be_batch, set(map(type, values)))):
        return list(range(start, start + len(values)))
    if not holds_batch(values):
        return []
    if len(values) == 1:
        return [start]
    half = len(values) // 2
    return _holding(values[:half], start) + _holding(values[half:], start + half)


def _search(level: Sequence[Any]) -> tuple[bool, bool]:
    """This goes down level by level, and says if it found a batch or seems to have met a cycle."""
    seen: dict[int, Any] = {}
    cyclic = False
    while level:
        kinds, below = set(map(type, level)), list[Any]()
        if any(map(_may_be_batch, kinds)):
            return True, cyclic
        for kind in filter(is_container_type, kinds):
            group = list(compress(level, map(is_, map(type, level), repeat(kind))))
            if not issubclass(kind, tuple):  # a cycle has some other container too
                fresh = dict(zip(map(id, group), group, strict=True))
                if not seen.keys().isdisjoint(fresh):
                    cyclic, new = True, fresh.keys() - seen.keys()
                    fresh = dict(zip(new, map(fresh.__getitem__, new), strict=True))
                seen.update(fresh)
                group = list(fresh.values())
            below.extend(_entries(kind, group))
        level = below
    return False, cyclic


def _entries(kind: Any, containers: list[Any]) -> Iterable[Any]:
    if issubclass(kind, Mapping):
        return chain.from_iterable(map(kind.values, containers))
    if issubclass(kind, list | tuple):
        return chain.from_iterable(containers)
    names = [field.name for field in dataclasses.fields(kind)]
    return chain(*(map(getattr, containers, repeat(name), repeat(None)) for name in names))


@functools.lru_cache(maxsize=1024)
def _may_be_batch(kind: type) -> bool:
    return issubclass(kind, Tensor | PackedSequence) or is_cache_type(kind) or is_graph_batch(kind)
