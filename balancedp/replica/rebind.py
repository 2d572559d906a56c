"""This module points a replica's stored methods, closures and lists at the replica."""

import contextlib
import copy
import functools
from collections.abc import Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

PLAIN = frozenset({bool, int, float, str, bytes, type(None)})
_DEPTH = 6  # decorators nest, and a closure can hold itself


def rebind(value: Any, replacements: Mapping[int, Any], depth: int = _DEPTH) -> Any:
    """The result is `value` with each object in `replacements`, by id, replaced.

    It is `value` itself if that holds none of them.
    """
    if id(value) in replacements:
        return replacements[id(value)]
    if not depth:
        return value
    depth -= 1
    if isinstance(value, MethodType):
        old = [value.__func__, value.__self__]
        new = _each(old, replacements, depth)
        return value if new is None else MethodType(*new)
    if type(value) is functools.partial:
        new = _each([value.func, value.args, value.keywords], replacements, depth)
        if new is None:
            return value
        duplicate = functools.partial(new[0], *new[1], **new[2])
        vars(duplicate).update(rebind(vars(value), replacements, depth + 1))  # for its signature
        return duplicate
    if isinstance(value, FunctionType):
        return _function(value, replacements, depth)
    if type(value) in (list, tuple) and not _is_data(value):
        new = _each(value, replacements, depth)
        return value if new is None else type(value)(new)
    if isinstance(value, dict) and not _is_data(value.values()):
        new = _each(list(value.values()), replacements, depth)
        if new is not None:
            value = copy.copy(value)
            value.update(zip(list(value), new, strict=True))
    return value


def _is_data(values: Any) -> bool:
    """Vocabularies and logs can be huge, and are not worth a search."""
    return len(values) > 64 and (len(values) > 4096 or type(next(iter(values))) in PLAIN)


def _each(values: Any, replacements: Mapping[int, Any], depth: int) -> list[Any] | None:
    new = [v if type(v) in PLAIN else rebind(v, replacements, depth) for v in values]
    return None if all(a is b for a, b in zip(new, values, strict=True)) else new


def _function(function: FunctionType, replacements: Mapping[int, Any], depth: int) -> FunctionType:
    cells = list(function.__closure__ or ())
    changed = False
    for k, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # an empty cell
            old = cell.cell_contents
            # A captured list or dict is often where a hook writes, so only the module's own go.
            stays = isinstance(old, list | dict) and id(old) not in replacements
            new = old if stays else rebind(old, replacements, depth)
            if new is not old:
                cells[k], changed = CellType(new), True
    defaults = rebind(function.__defaults__, replacements, depth)
    if not changed and defaults is function.__defaults__:
        return function
    duplicate = FunctionType(
        function.__code__, function.__globals__, function.__name__, defaults, tuple(cells)
    )
    duplicate.__kwdefaults__ = function.__kwdefaults__
    # Decorators note what they wrap, and the compiler follows these notes.
    duplicate.__dict__.update(rebind(function.__dict__, replacements, depth + 1))
    return duplicate
