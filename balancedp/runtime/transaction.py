"""This module says where a step is, and holds back its writes until the commit."""

import enum
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from balancedp._torch_compat import profiler_label
from balancedp.request.interrupts import check_interrupt, uninterrupted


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
        self._delivering = False  # gradients are on their way, so the user's hooks may run

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self.rollback()

    def advance(self, phase: Phase) -> None:
        self.phase = max(self.phase, phase)

    def enter(self, phase: Phase) -> AbstractContextManager[Any]:
        """This advances to `phase`, and returns a context that labels it for torch.profiler."""
        if phase <= Phase.REDUCE:  # from there on, a Ctrl-C waits for the step to finish
            check_interrupt()
        self.advance(phase)
        self._delivering |= phase is Phase.BACKWARD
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
        with uninterrupted():
            self.advance(Phase.COMMIT)
            while self._writes:
                write, self._delivering = self._writes.pop(0), True
                write()
            self._undos.clear()

    def commit_before_nested_call(self) -> None:
        """A call from this step's backward pass must find the buffers as its forward left them."""
        if self._delivering:
            self.commit()

    def rollback(self) -> None:
        with uninterrupted():
            self._writes.clear()
            while self._undos:
                self._undos.pop()()
