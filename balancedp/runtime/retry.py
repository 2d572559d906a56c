"""This module runs a step again after a failure that has a remedy."""

import re
import traceback
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from balancedp.batch.merge import UnmergeableError
from balancedp.batch.mixing import NewMixingError
from balancedp.batch.rules import DisproportionError, OutputMismatchError
from balancedp.batch.tree import Path
from balancedp.hardware.memory import is_out_of_memory, release_cache
from balancedp.planning.pieces import cut_shard
from balancedp.probe.advice import fails_on_pieces
from balancedp.probe.outputs import describe
from balancedp.request.request import LossDeviceError
from balancedp.runtime.context import CallContext
from balancedp.runtime.transaction import Phase, Transaction
from balancedp.scheduler.budget import DeviceBudget, nothing_fits_beside
from balancedp.scheduler.schedule import Strategy

T = TypeVar("T")
_ALONE_CALLS = 64  # before a split is tried again
_SIZES = re.compile(
    r"shape|size|dimension|number of el|divisible|multiple of|\beven|unpack|% ?\w|len\(",
    re.IGNORECASE,
)
_Shrinking = tuple[int, int, DeviceBudget]  # a device, and the size that is taken to have failed


class ReplanError(Exception):
    """The step must start again. What the scheduler needs to know has been recorded."""


class RetryLoop:
    """A retry loop sees one call through, in as many attempts as that takes."""

    def __init__(self, call: CallContext, *, on_rank: bool = False) -> None:
        self._call, self._on_rank = call, on_rank
        self._phase = Phase.SPLIT  # in which the latest attempt failed
        self.shortages = 0  # times that memory ran out outside the workers' passes
        self._trimming_error: str | None = None  # until another error shows that it was not that
        self._suspects: list[_Shrinking] | None = None

    def run(self, step: Callable[[CallContext, Transaction], T]) -> T:
        """If nothing fits in replicas, the last attempt is the bare module's."""
        try:
            return self._attempts(step)
        except torch.OutOfMemoryError as error:
            if not self._may_run_bare():
                raise
            explanation = str(error)
        self._call.memory.forget_failures()
        self._call.prober.run_alone(_ALONE_CALLS)
        try:
            return step(self._call, Transaction())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        raise torch.OutOfMemoryError(explanation)

    def _attempts(self, step: Callable[[CallContext, Transaction], T]) -> T:
        while True:
            transaction = Transaction()
            try:
                result = step(self._call, transaction)
                if self._trimming_error is not None:
                    self._call.prober.doubt_trimming(
                        f"it fails without it ({self._trimming_error})"
                    )
                return result
            except Exception as error:
                self._phase, self._trimming_error = transaction.phase, None
                remedy = self._remedy(error, transaction.phase)
                if remedy is None and self._may_be_merging(error):
                    raise UnmergeableError(f"as one batch they raise {describe(error)}") from None
                if remedy is None:
                    self._explain(error)
                    raise
            remedy()  # only here, past the handler, are the failed attempt's tensors free

    def _may_run_bare(self) -> bool:
        return (
            not self._on_rank
            and self._phase is not Phase.COMMIT
            and self._call.scheduler.can_run_bare()
        )

    def _remedy(self, error: Exception, phase: Phase) -> Callable[[], None] | None:
        if phase in (Phase.SPLIT, Phase.COMMIT):
            return None
        if isinstance(error, ReplanError):
            return lambda: None
        if self._is_trimmed() and phase is not Phase.EXCHANGE and _may_be_trimming(error):
            return partial(self._without_trimming, error=describe(error))
        if isinstance(error, NewMixingError):
            return partial(self._call.prober.judge_mixing, error.ops, error.samples)
        if isinstance(error, OutputMismatchError):
            disproportion = isinstance(error, DisproportionError)
            return partial(self._reconsider, error.path, error.samples, disproportion)
        if phase is Phase.EXCHANGE:  # all ranks raise the two above together, and no other
            return None
        prober, scheduler = self._call.prober, self._call.scheduler
        if is_out_of_memory(error):  # in a copy, the join, the reduction or one shared backward
            strategy = scheduler.latest.strategy
            scheduler.bare_failed |= strategy in (Strategy.DIRECT, Strategy.ALONE)
            return partial(prober.run_alone, 0) if strategy is Strategy.ALONE else self.make_room
        if isinstance(error, LossDeviceError):
            return partial(prober.gather_loss, "it uses a tensor that is on one device only")
        if phase is Phase.COMPUTE and _is_about_sizes(error) and scheduler.can_split_equally():
            return partial(prober.split_equally, fails_on_pieces(describe(error)))
        return None

    def _is_trimmed(self) -> bool:
        request = self._call.request
        return self._call.scheduler.latest.deal is not None and not (
            request.window or request.merge
        )

    def _may_be_merging(self, error: Exception) -> bool:
        """If it was not, the whole batches raise it again, and say which of them is at fault."""
        settled = self._phase is Phase.COMMIT or isinstance(error, Warning | UnmergeableError)
        return self._call.request.merge is not None and not settled

    def _without_trimming(self, error: str) -> None:
        """The whole rows show what is wrong. If nothing is, it was the trimming."""
        self._call.scheduler.trimming_failed, self._trimming_error = True, error

    def _explain(self, error: Exception) -> None:
        """A doubt is warned of only after the passes, and may be why they failed."""
        if self._phase not in (Phase.COMPUTE, Phase.REDUCE) or isinstance(error, Warning):
            return
        schedule = self._call.scheduler.latest
        if note := dict(schedule.warnings).get("doubt"):
            error.add_note(note)
        elif _is_about_sizes(error) and sum(map(len, schedule.plan.micro_batches)) > 1:
            error.add_note(f"It may be that {fails_on_pieces(str(schedule.plan.micro_batches))}")

    def _reconsider(self, path: Path, samples: range | None, disproportion: bool) -> None:
        schedule, prober = self._call.scheduler.latest, self._call.prober
        if schedule.strategy is Strategy.UNPROBED or (disproportion and prober.weigh_apart(path)):
            return
        largest = max(max(pieces, default=0) for pieces in schedule.plan.micro_batches)
        prober.reconsider(path, samples, largest)

    def make_room(self) -> None:
        """This looks at the memory again, and from the second time halves the largest pieces."""
        request, memory = self._call.request, self._call.memory
        schedule = self._call.scheduler.latest
        self.shortages += 1
        release_cache(request.settings.first_device)
        memory.refresh()
        if self.shortages == 1 and len(request.settings.devices) > 1:
            return
        if schedule.deal is not None:
            for k, own in enumerate(schedule.deal):
                for piece in sorted(own, key=lambda each: each.tokens)[-1:]:
                    memory.note_dealt_failure(request, k, piece)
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


def _may_be_trimming(error: Exception) -> bool:
    contradiction = isinstance(error, NewMixingError | OutputMismatchError)
    learnt_as_it_is = isinstance(error, DisproportionError) or is_out_of_memory(error)
    return not learnt_as_it_is and (contradiction or _is_about_sizes(error))


def _is_about_sizes(error: Exception) -> bool:
    """Any other error would only be raised a second time, and later."""
    if not isinstance(error, RuntimeError | ValueError | IndexError | AssertionError):
        return False
    bare_assert = isinstance(error, AssertionError) and traceback.extract_tb(error.__traceback__)
    return _SIZES.search(f"{error} {bare_assert[-1].line if bare_assert else ''}") is not None
