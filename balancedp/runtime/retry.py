"""This module runs a step again after a failure that has a remedy."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from balancedp.batch.rules import OutputMismatchError
from balancedp.batch.tree import Path
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.pieces import cut_shard
from balancedp.request.request import LossDeviceError
from balancedp.runtime.context import CallContext
from balancedp.runtime.transaction import Phase, Transaction
from balancedp.scheduler.budget import DeviceBudget, nothing_fits_beside
from balancedp.scheduler.schedule import Strategy

T = TypeVar("T")
_Shrinking = tuple[int, int, DeviceBudget]  # a device, and the size that is taken to have failed


class ReplanError(Exception):
    """The step must start again. What the scheduler needs to know has been recorded."""


class RetryLoop:
    """A retry loop sees one call through, in as many attempts as that takes."""

    def __init__(self, call: CallContext) -> None:
        self._call = call
        self.shortages = 0  # times that memory ran out outside the workers' passes
        self._suspects: list[_Shrinking] | None = None

    def run(self, step: Callable[[CallContext, Transaction], T]) -> T:
        while True:
            transaction = Transaction()
            try:
                return step(self._call, transaction)
            except Exception as error:
                remedy = self._remedy(error, transaction.phase)
                if remedy is None:
                    raise
            remedy()  # only here, past the handler, are the failed attempt's tensors free

    def _remedy(self, error: Exception, phase: Phase) -> Callable[[], None] | None:
        if phase in (Phase.SPLIT, Phase.COMMIT):
            return None
        if isinstance(error, ReplanError):
            return lambda: None
        if isinstance(error, OutputMismatchError):
            return partial(self._reconsider, error.path, error.samples)
        if phase is Phase.EXCHANGE:  # all ranks raise the two above together, and no other
            return None
        if is_out_of_memory(error):  # in a copy, the join, the reduction or one shared backward
            return self.make_room
        if isinstance(error, LossDeviceError):
            why = "it uses a tensor that is on one device only"
            return partial(self._call.prober.gather_loss, why)
        return None

    def _reconsider(self, path: Path, samples: range | None) -> None:
        schedule = self._call.scheduler.latest
        if schedule.strategy is not Strategy.UNPROBED:
            largest = max(max(pieces, default=0) for pieces in schedule.plan.micro_batches)
            self._call.prober.reconsider(path, samples, largest)

    def make_room(self) -> None:
        """This looks at the memory again, and from the second time halves the largest pieces."""
        request, memory = self._call.request, self._call.memory
        schedule = self._call.scheduler.latest
        self.shortages += 1
        memory.refresh()
        if self.shortages == 1 and len(request.settings.devices) > 1:
            return
        shards = enumerate(zip(schedule.plan.micro_batches, schedule.budgets, strict=True))
        shrinking = [
            (k, max(pieces), budget)
            for k, (pieces, budget) in shards
            if pieces and len(cut_shard(max(pieces), max(pieces) // 2, budget.granularity)) > 1
        ]
        if schedule.whole_shards is not None:
            shrinking = self._next_suspect(shrinking)
        if not shrinking and self.shortages > 1:
            raise nothing_fits_beside(request, schedule.budgets)
        for k, size, budget in shrinking:
            memory.note_failure(request, k, memory.shrunk(request, k, size, budget))

    def _next_suspect(self, shards: list[_Shrinking]) -> list[_Shrinking]:
        """Whole shards can only trade samples, so one device at a time gives some up."""
        if self._suspects is None:
            fullest = sorted(shards, key=lambda shard: shard[2].one_pass / shard[1])
            self._suspects = [(k, n // part or 1, b) for part in (1, 2, 4) for k, n, b in fullest]
        elif self._suspects:
            self._call.memory.forgive(self._call.request, self._suspects.pop(0)[0])
        return self._suspects[:1]
