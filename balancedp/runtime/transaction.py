"""This module says where a step is, and holds back its writes until the commit."""

import enum
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from balancedp._torch_compat import profiler_label


class Phase(enum.IntEnum):
    """A step goes through these phases in order."""

    SPLIT = enum.auto()  # probes, and the choice of sizes and strategy
    SEND = enum.auto()  # inputs, parameters and buffers go to the devices
    COMPUTE = enum.auto()  # the passes run
    REDUCE = enum.auto()  # results are joined, and gradients summed
    EXCHANGE = enum.auto()  # other ranks take part, so a rank cannot go back alone
    BACKWARD = enum.auto()  # a forward_backward whose result is a graph differentiates it
    COMMIT = enum.auto()  # the user's tensors change, so there is no going back


class Transaction:
    """A transaction is one attempt at a step. As a context, it rolls back if the step raises."""

    def __init__(self) -> None:
        self.phase = Phase.SPLIT
        self._writes: list[Callable[[], None]] = []
        self._undos: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.rollback()

    def advance(self, phase: Phase) -> None:
        self.phase = max(self.phase, phase)

    def enter(self, phase: Phase) -> AbstractContextManager[Any]:
        """This advances to `phase`, and returns a context that labels it for torch.profiler."""
        self.advance(phase)
        return profiler_label(f"balancedp::{phase.name.lower()}")

    def gradients_leave(self) -> None:
        """An autograd node calls this before it hands gradients to tensors of the user's."""
        if self.phase is Phase.BACKWARD:
            self.phase = Phase.COMMIT

    def on_commit(self, write: Callable[[], None]) -> None:
        """Writes run in order. Only the delivery of gradients, which runs user code, may fail."""
        self._writes.append(write)

    def on_rollback(self, undo: Callable[[], None]) -> None:
        self._undos.append(undo)

    def commit(self) -> None:
        self.advance(Phase.COMMIT)
        while self._writes:
            self._writes.pop(0)()
        self._undos.clear()

    def rollback(self) -> None:
        self._writes.clear()
        while self._undos:
            self._undos.pop()()
