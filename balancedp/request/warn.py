"""This module gives a wrapper's warnings."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Hashable
from pathlib import Path

import torch

Warn = Callable[[Hashable, str], None]  # takes a key and a text
_OURS = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent), contextlib.__file__)


class WarnOnce:
    """This callable warns once for each key, at the line of the user's that led to it."""

    def __init__(self) -> None:
        self._warned: set[Hashable] = set()

    def __call__(self, key: Hashable, text: str) -> None:
        if key in self._warned:
            return
        level, frame = 1, inspect.currentframe()
        while frame is not None and frame.f_code.co_filename.startswith(_OURS):
            level, frame = level + 1, frame.f_back
        del frame
        warnings.warn(text, stacklevel=level)
        self._warned.add(key)
