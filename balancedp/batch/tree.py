"""This module walks and rebuilds nested arguments and results."""

import contextlib
import copy
import dataclasses
import functools
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Path = tuple[Hashable, ...]
_ATOMS = (Tensor, str, bytes, int, float, type(None), torch.Size, type, nn.Module, PackedSequence)


def parts(value: Any, *, result: bool = False) -> dict[Hashable, Any] | None:
    """The result is a container's contents by key, or None for a leaf.

    In a `result`, any collection of tuples of tensors is a container too, as in nn.DataParallel.
    """
    if isinstance(value, _ATOMS):
        return None
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if is_cache(value):
        fields = {k: v for k, v in vars(value).items() if not isinstance(v, torch.device)}
        filled = any(tensor.dim() for tensor in tensors_in(list(fields.values())))
        return dict(fields.items()) if filled or result else None
    if result and isinstance(value, Iterable) and isinstance(value, Sized):
        if hasattr(value, "__array__"):
            return None
        contents = list(value)
        if any(isinstance(item, Tensor | tuple) and tensors_in(item) for item in contents):
            return dict(enumerate(contents))
    return None


@functools.lru_cache(maxsize=1024)
def is_container_type(kind: type) -> bool:
    """This is true if `parts` may find contents in an argument of this type."""
    collection = issubclass(kind, Mapping | tuple | list) or dataclasses.is_dataclass(kind)
    return (collection or is_cache_type(kind)) and not issubclass(kind, _ATOMS)


def is_cache(value: Any) -> bool:
    """A cache is one of transformers' caches of keys and values, or a layer of one."""
    return is_cache_type(type(value))


def is_cache_type(kind: type) -> bool:
    return hasattr(kind, "get_seq_length")


def remake(template: Any, contents: dict[Any, Any]) -> Any:
    """This makes a container of `template`'s type with other contents. `template` is left alone."""
    kind = type(template)
    if kind is dict:
        return contents
    if isinstance(template, dict | UserDict):
        with contextlib.suppress(TypeError):  # it may be read-only
            return _refilled(template, contents)
        contents = {**template, **contents}
    if isinstance(template, Mapping):
        try:
            return kind(contents)
        except TypeError:
            return contents
    if hasattr(template, "_make"):
        return template._make(contents.values())
    if dataclasses.is_dataclass(template):
        record = copy.copy(template)
        for name, item in contents.items():
            object.__setattr__(record, name, item)  # it may be frozen
        return record
    if is_cache(template):
        record, tensors = copy.copy(template), tensors_in(contents)
        devices = [name for name, item in vars(record).items() if isinstance(item, torch.device)]
        vars(record).update(contents, **{name: t.device for name in devices for t in tensors[-1:]})
        return record
    return kind(list(contents.values()))


def _refilled(template: Any, contents: dict[Any, Any]) -> Any:
    """Many of these dicts show their items as attributes too."""
    duplicate = copy.copy(template)
    attributes = getattr(template, "__dict__", {})
    if attributes is template:
        duplicate.__dict__ = duplicate
    for key, item in contents.items():
        duplicate[key] = item
        if key in attributes and attributes[key] is template[key]:
            vars(duplicate)[key] = item
    return duplicate


class Cycles:
    """This lets one traversal meet a container inside itself, and gives a copy the same cycles."""

    def __init__(self) -> None:
        self._entered: dict[int, Any] = {}  # by id; holding them keeps the ids apart
        self._copies: dict[int, Any] = {}
        self._found = False

    def enter(self, container: Any) -> bool:
        """The result is false if the container has been visited, and must be passed over."""
        if id(container) in self._entered:
            self._found = True
            return False
        if not isinstance(container, tuple):  # every cycle has a container that can be refilled
            self._entered[id(container)] = container
        return True

    def copy_of(self, container: Any) -> Any:
        """The copy of a container that `enter` refused gets its contents in `leave`."""
        if id(container) not in self._copies:
            self._copies[id(container)] = copy.copy(container)
        return self._copies[id(container)]

    def leave(self, container: Any, rebuilt: Any = None) -> Any:
        """The result takes the place of `rebuilt`."""
        # Beside a cycle, a container is visited once: a graph has exponentially many paths.
        if not self._found:
            self._entered.pop(id(container), None)
            return rebuilt
        if rebuilt is None or isinstance(container, tuple):
            return rebuilt
        early = self._copies.setdefault(id(container), rebuilt)
        if early is not rebuilt:
            if isinstance(early, list):
                early[:] = rebuilt
            elif isinstance(early, MutableMapping):
                for key, item in rebuilt.items():
                    early[key] = item
            else:
                for name, item in (parts(rebuilt, result=True) or {}).items():
                    object.__setattr__(early, str(name), item)
        return early


def walk(
    value: Any,
    path: Path = (),
    *,
    result: bool = False,
    whole: Callable[[Path], bool] | None = None,
) -> Iterator[tuple[Path, Any]]:
    """This yields each leaf with its path.

    A container at a path for which `whole` holds is a leaf.
    """
    found: list[tuple[Path, Any]] = []
    _walk(value, path, result, whole, Cycles(), found)
    return iter(found)


def _walk(
    value: Any,
    path: Path,
    result: bool,
    whole: Callable[[Path], bool] | None,
    cycles: Cycles,
    found: list[tuple[Path, Any]],
) -> None:
    contents = None if whole is not None and whole(path) else parts(value, result=result)
    if contents is None:
        found.append((path, value))
    elif cycles.enter(value):
        for key, item in contents.items():
            if isinstance(item, _ATOMS):
                found.append(((*path, key), item))
            else:
                _walk(item, (*path, key), result, whole, cycles, found)
        cycles.leave(value)


def transform(
    value: Any,
    change: Callable[[Path, Any], Any],
    path: Path = (),
    *,
    result: bool = False,
    whole: Callable[[Path], bool] | None = None,
) -> Any:
    """The result is `value` with `change(path, leaf)` for each leaf, in the order of `walk`."""

    def contents_at(path: Path, value: Any) -> dict[Hashable, Any] | None:
        return None if whole is not None and whole(path) else parts(value, result=result)

    return rebuild(value, change, path, contents_at, Cycles())


def rebuild(
    value: Any,
    change: Callable[[Path, Any], Any],
    path: Path,
    contents_at: Callable[[Path, Any], dict[Hashable, Any] | None],
    cycles: Cycles,
) -> Any:
    """This is `transform` over the entries that `contents_at` picks. The others stay."""
    contents = None if isinstance(value, _ATOMS) else contents_at(path, value)
    if contents is None:
        return change(path, value)
    if not cycles.enter(value):
        return cycles.copy_of(value)
    changed = {
        key: rebuild(item, change, (*path, key), contents_at, cycles)
        for key, item in contents.items()
    }
    if type(value) not in (list, dict) and all(changed[k] is v for k, v in contents.items()):
        return cycles.leave(value, value)  # no need to know how to build it
    in_place = isinstance(value, dict | UserDict) and type(value) is not dict  # `remake` copies it
    if isinstance(value, list | tuple | Mapping) and len(changed) < len(value) and not in_place:
        changed = {**(parts(value) or {}), **changed}
    return cycles.leave(value, remake(value, changed))


def tensors_in(value: Any, *, result: bool = False) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if not result and _is_flat(value):
        return [leaf for leaf in value if isinstance(leaf, Tensor)]
    return [leaf for _, leaf in walk(value, result=result) if isinstance(leaf, Tensor)]


def map_tensors(value: Any, change: Callable[[Tensor], Any], *, result: bool = False) -> Any:
    if not result and _is_flat(value):
        return [change(leaf) if isinstance(leaf, Tensor) else leaf for leaf in value]

    def visit(_: Path, leaf: Any) -> Any:
        return change(leaf) if isinstance(leaf, Tensor) else leaf

    return transform(value, visit, result=result)


def with_tensors(value: Any, tensors: Iterable[Tensor], *, result: bool = False) -> Any:
    """This is the inverse of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(value, lambda _: next(remaining), result=result)


def _is_flat(value: Any) -> bool:
    """A batch's leaves are such a list, and a step goes over them many times."""
    return type(value) is list and not any(map(is_container_type, map(type, value)))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
