"""This module gives a wrapper's warnings, and silences those of its probes."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Warn = Callable[[Hashable, str], None]  # takes a key and a text
_OURS = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent), contextlib.__file__)


class _QuietThreads(threading.local):
    """This stands in for a filter's pattern, and matches every message in a quiet thread only.

    `match` runs no Python, so no other thread can edit the filters while one is reading them.
    """

    pattern = "(?!)"  # for code that copies the filters
    match: Callable[[str], Any] = frozenset[str]().__contains__


_quiet = _QuietThreads()
_FILTER: Any = ("ignore", _quiet, Warning, None, 0)


def quietly(job: Callable[..., T], *args: Any) -> T:
    """This ignores the warnings of one thread, where `catch_warnings` would affect them all."""
    # Another thread's `catch_warnings` may put a copy in the list's place meanwhile.
    filters: Any = warnings.filters
    _quiet.match = type
    filters.insert(0, _FILTER)
    try:
        return job(*args)
    finally:
        del _quiet.match
        current: Any = warnings.filters
        for each in (filters,) if current is filters else (filters, current):
            with contextlib.suppress(ValueError):
                each.remove(_FILTER)


class WarnOnce:
    """This callable warns once for each key, at the line of the user's that led to it."""

    def __init__(self) -> None:
        self._warned: set[Hashable] = set()

    def __call__(self, key: Hashable, text: str) -> None:
        if key in self._warned or _quiet.match(text):  # another wrapper's probe must not use it up
            return
        level, frame = 1, inspect.currentframe()
        while frame is not None and frame.f_code.co_filename.startswith(_OURS):
            level, frame = level + 1, frame.f_back
        del frame
        warnings.warn(text, stacklevel=level)
        self._warned.add(key)
