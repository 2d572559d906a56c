"""One rank's side of a call: compute its share, agree with the others, and weigh the result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from balancedp.batch.rules import OutputMismatchError, Piece, find_loss
from balancedp.batch.split import Leaves
from balancedp.batch.tree import tensors_in
from balancedp.distributed.agreement import agree
from balancedp.distributed.group_state import RankGroupState
from balancedp.distributed.local import LocalResult, run_accumulated, run_itself, run_replayed
from balancedp.distributed.rank_report import RankReport, scalars_of
from balancedp.distributed.unprobed import counts_labels_in_module, run_unprobed
from balancedp.distributed.weighting import LossWeighting
from balancedp.hardware.memory import is_out_of_memory
from balancedp.hardware.timer import Timer
from balancedp.planning.plan import Plan
from balancedp.probe.prober import ProbeCacheEntry
from balancedp.replica.compiling import stance
from balancedp.request.request import Goal, OutputSpec, Request
from balancedp.runtime.graph import save_loss_buffers
from balancedp.runtime.replicas import ReplanError, Step
from balancedp.runtime.retry import Call, StepRecord, Warn
from balancedp.runtime.workers import Workers
from balancedp.scheduler.memory import MemoryPlanner, nothing_fits_beside
from balancedp.scheduler.scheduler import Schedule
from balancedp.scheduler.timing import ThroughputTracker

_MOST_ROUNDS = 12  # each settles an output, so this many means that something else is wrong


class RankCall(Call):
    """Retries that concern one rank come before its exchange. After it, all ranks go again."""

    def __init__(
        self,
        request: Request,
        known: ProbeCacheEntry,
        workers: Workers,
        memory: MemoryPlanner,
        throughput: ThroughputTracker,
        warn: Warn,
        group: RankGroupState,
        unread: str | None,
    ) -> None:
        """`unread` says why the size of the batch is not known."""
        super().__init__(request, known, workers, memory, throughput, warn)
        self._group, self._unread = group, unread
        self._size = (group.coordinator.expected() or 1) if unread else request.batch.size
        self._unprobed = group.unprobed or (unread and "its batch could not be read")
        self._rounds = 0
        self._seeds: list[Tensor] = []  # the gradient of this rank's own loss
        self._delivered: set[int] | None = None  # while recovering
        self._again: Schedule | None = None  # if backward can be run again: what it ran
        self._share: LocalResult | None = None
        self.row_factor = 1.0

    def commit(self) -> None:
        assert self._share is not None
        self._share.commit()

    def undo(self) -> None:
        assert self._share is not None
        self._share.undo()

    def recover(self) -> None:
        """After backward ran out of memory: smaller pieces, for the parameters it did not reach."""
        assert self._again is not None
        self.undo()
        self._delivered, self._final = set(self._group.reduction.delivered), False
        self._make_room(self._again)
        loss = find_loss(self.run()[0], "loss_fn")[1]
        loss.backward(self._seeds[0])

    @property
    def recoverable(self) -> bool:
        return self._again is not None and bool(self._seeds)

    def _why_unprobed(self) -> str | None:
        communicates = self._effects.collective and "it communicates with the other ranks"
        return self._unprobed or communicates or None

    def _schedule(self) -> Schedule:
        def obstacle() -> str | None:
            return self._why_unprobed() if self._size else "the batch is empty"

        if not obstacle() and not self._probed and self._result.due(self._prober.units):
            self._result = self._lasting = self._prober.probe(self._result)
        self._probed = True
        if why := obstacle():
            return self._scheduler.alone(f"the module runs in one pass, since {why}.")
        schedule = self._scheduler.with_probe(self._result)
        return replace(schedule, warnings=()) if schedule.as_stock else schedule

    def _reconsider(self, schedule: Schedule, path: Any, samples: range | None) -> None:
        if not schedule.as_stock:
            super()._reconsider(schedule, path, samples)

    def _attempt(self, schedule: Schedule) -> tuple[Any, StepRecord]:
        if self._delivered is not None:
            return self._attempt_again(schedule, self._delivered), StepRecord(schedule, None)
        with self._group.computing(self._request.settings.first_device) as timer:
            share, compiled = self._compute(schedule)
        self._final = True
        try:
            self._give_warnings(replace(schedule, plan=Plan((share.passes,))), compiled)
            value = self._meet(schedule, share, timer)
        except (ReplanError, OutputMismatchError) as error:
            share.undo()
            self._final, self._rounds = False, self._rounds + 1
            if self._rounds > _MOST_ROUNDS:
                raise RuntimeError(
                    "the ranks' results keep differing in kind. Return the same structure on "
                    "every rank, and state reduction."
                ) from None
            self._group.channel.expect_exchange()
            if isinstance(error, OutputMismatchError):  # its samples may be another rank's
                raise OutputMismatchError(error.path) from None
            raise
        except BaseException:
            share.undo()
            raise
        if self._size and not self._why_unprobed():
            self._prober.keep(self._lasting)
        share.piece.value, self._share = None, share
        return value, StepRecord(schedule, None)

    def _compute(self, schedule: Schedule) -> tuple[LocalResult, bool]:
        """The share, and whether compiled code ran as such."""
        request, spec = self._request, schedule.spec
        if schedule.as_stock:
            return self._compute_opaque(), not counts_labels_in_module(request)
        here = request.snapshot.devices <= {request.settings.first_device}
        if here and len(schedule.plan.micro_batches[0]) == 1:
            counting = spec.needs_labels and spec.labels_in_module

            def run(leaves: Leaves, piece: Piece) -> OutputSpec:
                with stance("force_eager", counting):
                    request.run(spec, request.snapshot, leaves, piece)
                return spec

            return run_itself(request, run), not counting
        step = Step(request, schedule, self._known, self._workers, self._memory)
        if self._can_accumulate(schedule):
            share = run_accumulated(step, live=here and not self._effects.reentrant)
        else:
            share = run_replayed(step)
        self._shortages += step.timer.spoiled
        return share, step.compiled

    def _compute_opaque(self) -> LocalResult:
        request, self._final = self._request, True  # a second pass here would have no partner
        seen = self._result.losses if request.goal is Goal.LOSS else self._result.outputs
        try:
            return run_unprobed(request, self._size, {} if self._why_unprobed() else seen)
        except Exception as error:
            if self._size or is_out_of_memory(error):
                raise
            return LocalResult(Piece(0, 0, 0, None), OutputSpec({}, False), ())

    def _meet(self, schedule: Schedule, share: LocalResult, timer: Timer) -> Any:
        request, group, value = self._request, self._group, share.piece.value
        reports = group.meet(request, self._report(schedule, share))
        agreement = agree(request, group.channel, reports, self._result)
        if agreement is not None:
            self._unprobed = self._unprobed or agreement.unprobed
            if self._lasting is self._result:
                self._lasting = agreement.lasting
            self._result = agreement.now
            raise ReplanError
        lap = group.lap(request, self._size, None if self._shortages else timer)
        begin = partial(group.reduction.begin, lap)
        inputs = [t for t in tensors_in(request.batch.leaves) if t.requires_grad]
        tie = partial(group.reduction.tie, inputs, begin)
        weighting = LossWeighting(
            request, group.channel, group.counting(request, reports), begin, tie
        )
        if weighting.idle:
            share.undo()
            share.commit = share.undo = lambda: None
        elif self._can_accumulate(schedule) and not inputs and not share.piece.external:
            self._watch_seed(value, schedule)
        value = self._weigh(weighting, share, any(report.without_result for report in reports))
        self.row_factor = weighting.row_factor
        doubts = [weighting.doubt, *(report.doubt for report in weighting.reports.values())]
        group.record(
            reports, weighting.reports.keys(), next(filter(None, doubts), None), self._warn
        )
        return value

    def _weigh(self, weighting: LossWeighting, share: LocalResult, without_result: bool) -> Any:
        request, value = self._request, share.piece.value
        if request.goal is Goal.LOSS and not weighting.spec.loss_inside:
            share.undo = partial(_both, save_loss_buffers(request), share.undo)
            value, commit = weighting.gathered(value)
            share.commit = partial(_both, share.commit, commit)
            return value
        value = None if value is None else weighting.weighed(value)
        return weighting.without_result(value) if without_result else value

    def _report(self, schedule: Schedule, share: LocalResult) -> RankReport:
        request, settings = self._request, self._request.settings
        scalars, terms, doubt = scalars_of(request, share), float(self._size), share.doubt
        if request.scale_loss is not None and self._size and share.spec.loss_inside:
            find_loss(share.piece.value, "loss_fn")
        counted = settings.loss_fn is None and callable(settings.loss_count)
        if counted and self._size and request.caller.grad:
            terms = request.user_count(request.batch.leaves, ()) or 0.0
        if self._unread and settings.loss_count is None and settings.reduction != "sum":
            doubt = f"the number of samples is not known: {self._unread} Or pass loss_count."
        return RankReport(
            passes=share.passes if self._size else (),
            spec=share.spec,
            piece=replace(share.piece, value=scalars),
            tracked=frozenset(path for path, leaf in scalars.items() if leaf.requires_grad),
            terms=terms,
            assumed=schedule.as_stock,
            unprobed=self._why_unprobed(),
            communicates=self._effects.collective or self._group.synchronised,
            doubt=doubt,
            without_result=not self._size and share.piece.value is None,
            probed=self._result.units,
        )

    def _watch_seed(self, value: Any, schedule: Schedule) -> None:
        loss = find_loss(value, "loss_fn")[1]
        if loss.requires_grad:
            loss.register_hook(self._seeds.append)
            self._again = schedule

    def _can_accumulate(self, schedule: Schedule) -> bool:
        request = self._request
        gathered = request.goal is Goal.LOSS and not schedule.spec.loss_inside
        simple = not (gathered or schedule.as_stock or self._effects.external)
        return request.scale_loss is not None and simple

    def _attempt_again(self, schedule: Schedule, delivered: set[int]) -> Any:
        assert self._again is not None
        if schedule.spec != self._again.spec or not self._can_accumulate(schedule):
            self._final = True
            raise nothing_fits_beside(self._request, schedule.budgets)
        step = Step(self._request, schedule, self._known, self._workers, self._memory)
        self._share = run_accumulated(step, live=False, without=delivered)
        return self._share.piece.value


def _both(first: Callable[[], None], second: Callable[[], None]) -> None:
    first()
    second()
