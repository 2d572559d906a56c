"""This module lets a replica's modules last from pass to pass."""

import operator
import sys
import threading
from collections import deque
from typing import Any

from torch import nn


class ModuleCopies:
    """These are copies of a snapshot's modules, which can be put back as they were made.

    New ones for each pass would be most of what a step gives the garbage collector to do.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        attributes: list[dict[str, Any]],
        tables: list[dict[str, Any]],
        hook_tables: list[Any],
    ) -> None:
        """They must hold no tensors yet. Other copies may share the empty `hook_tables`."""
        self.modules, self.attributes, self.tables = modules, attributes, tables
        self.hook_tables, self.thread = hook_tables, threading.get_ident()
        self._dicts = [*attributes, *tables]
        self._contents = list(map(dict.copy, self._dicts))
        self._kinds, self._counts = list(map(type, modules)), self._reference_counts()

    def are_intact(self) -> bool:
        """This is true if each still has its class and its `__dict__`."""
        same_dicts = map(operator.is_, map(vars, self.modules), self.attributes)
        return self._kinds == list(map(type, self.modules)) and all(same_dicts)

    def reset(self) -> bool:
        """This is false if they are still in use, as by a checkpoint, or have become others."""
        if self._counts != self._reference_counts() or not self.are_intact():
            return False
        deque(map(dict.clear, self._dicts), maxlen=0)
        deque(map(dict.update, self._dicts, self._contents), maxlen=0)
        return True

    def _reference_counts(self) -> list[int]:
        return list(map(sys.getrefcount, self.modules))
