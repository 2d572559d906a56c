"""This module runs a trainer's methods with another model, or without leaving a trace."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

_DEPTH = 3  # of the dicts and lists in which a trainer keeps its metrics
_DATA = 4096  # entries; a longer list is no metric


def view_of(trainer: Any, own: Mapping[str, Any], *, throwaway: bool) -> Any:
    """The view has its `own` attributes, and shares the others unless it is a `throwaway`."""
    if throwaway:
        own = {**own, "log": lambda *args, **kwargs: None}
    view: Any = object.__new__(_with_slots(trainer.__class__, tuple(own)))
    view.__dict__ = copied_state(trainer) if throwaway else vars(trainer)
    for name, value in own.items():
        setattr(view, name, value)
    return view


def copied_state(trainer: Any) -> dict[str, Any]:
    """The result has the trainer's attributes, with copies of its dicts and lists."""
    return {k: v if k.endswith("_dataset") else _copied(v) for k, v in vars(trainer).items()}


@contextlib.contextmanager
def patched(owner: Any, **attributes: Any) -> Iterator[None]:
    """An instance's attribute comes before any subclass's method, which an override would not."""
    table = vars(owner)
    before = {name: table[name] for name in attributes if name in table}
    table.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            table.pop(name, None)
        table.update(before)


@functools.cache
def _with_slots(kind: type, names: tuple[str, ...]) -> type:
    """A slot hides the entry of that name in a shared `__dict__`."""
    return type(kind.__name__, (kind,), {"__slots__": names})


def _copied(value: Any, depth: int = _DEPTH) -> Any:
    if not (depth and isinstance(value, dict | list | set)) or len(value) > _DATA:
        return value
    value = copy.copy(value)
    for key in list(value) if isinstance(value, dict) else ():
        value[key] = _copied(value[key], depth - 1)
    return value
