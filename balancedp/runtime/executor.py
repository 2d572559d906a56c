"""This module defines what a strategy must do in each phase of a step."""

from collections.abc import Sequence
from typing import Any, Protocol

from balancedp.batch.rules import Piece
from balancedp.runtime.record import StepRecord


class Executor(Protocol):
    """An executor runs one step in one way. It queues its writes on the step's `Transaction`."""

    def send(self) -> None:
        """This queues every copy that the passes need."""

    def compute(self) -> list[Piece]:
        """This runs the passes, and returns their results in the order of the batch."""

    def reduce(self, pieces: Sequence[Piece]) -> Any:
        """This joins the results, and sums the gradients if the passes have made them."""

    def finish(self) -> StepRecord:
        """This queues the writes to the module's buffers."""
