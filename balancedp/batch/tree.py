"""This module walks and rebuilds nested arguments and results."""

import contextlib
import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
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


def is_cache(value: Any) -> bool:
    """A cache is one of transformers' caches of keys and values, or a layer of one."""
    return hasattr(type(value), "get_seq_length")


def remake(template: Any, contents: dict[Any, Any]) -> Any:
    """This makes a container of `template`'s type with other contents. `template` is left alone."""
    kind = type(template)
    if kind is dict:
        return contents
    if isinstance(template, dict | UserDict):
        with contextlib.suppress(TypeError):  # it may be read-only
            return _refilled(template, contents)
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
    contents = None if whole is not None and whole(path) else parts(value, result=result)
    if contents is None:
        yield path, value
    else:
        for key, item in contents.items():
            yield from walk(item, (*path, key), result=result, whole=whole)


def transform(
    value: Any,
    change: Callable[[Path, Any], Any],
    path: Path = (),
    *,
    result: bool = False,
    whole: Callable[[Path], bool] | None = None,
) -> Any:
    """The result is `value` with `change(path, leaf)` for each leaf, in the order of `walk`."""
    contents = None if whole is not None and whole(path) else parts(value, result=result)
    if contents is None:
        return change(path, value)
    changed = {
        key: transform(item, change, (*path, key), result=result, whole=whole)
        for key, item in contents.items()
    }
    if type(value) not in (list, dict) and all(changed[k] is v for k, v in contents.items()):
        return value  # no need to know how to build it
    return remake(value, changed)


def tensors_in(value: Any, *, result: bool = False) -> list[Tensor]:
    return [leaf for _, leaf in walk(value, result=result) if isinstance(leaf, Tensor)]


def map_tensors(value: Any, change: Callable[[Tensor], Any], *, result: bool = False) -> Any:
    def visit(_: Path, leaf: Any) -> Any:
        return change(leaf) if isinstance(leaf, Tensor) else leaf

    return transform(value, visit, result=result)


def with_tensors(value: Any, tensors: Iterable[Tensor], *, result: bool = False) -> Any:
    """This is the inverse of `tensors_in`."""
    remaining = iter(tensors)
    return map_tensors(value, lambda _: next(remaining), result=result)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
