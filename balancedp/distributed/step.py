"""This module runs one rank's side of a call, from top to bottom.

    split ─> send ─> compute ─> reduce ─> exchange ─> backward ─> commit

A failure before the exchange is retried by that rank alone. From there on, all ranks go together.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from balancedp.batch.rules import Count, Join, OutputMismatchError, find_loss
from balancedp.batch.tree import Path, tensors_in
from balancedp.distributed.accumulate import AccumulatingExecutor
from balancedp.distributed.agreement import agree, check_windows, with_terms
from balancedp.distributed.arrival import Arrival
from balancedp.distributed.by_length import Layout
from balancedp.distributed.group_state import RankGroupState
from balancedp.distributed.local import (
    LocalResult,
    as_one_piece,
    forward_once,
    no_pass,
    with_own_loss,
)
from balancedp.distributed.rank_report import RankReport, scalars_of
from balancedp.distributed.unprobed import UnprobedPass
from balancedp.distributed.weighting import LossWeighting
from balancedp.request.interrupts import interruptible
from balancedp.request.request import Goal
from balancedp.runtime.context import CallContext
from balancedp.runtime.direct import DirectExecutor
from balancedp.runtime.executor import Executor
from balancedp.runtime.graph import GraphExecutor
from balancedp.runtime.retry import ReplanError, RetryLoop
from balancedp.runtime.step import give_warnings
from balancedp.runtime.transaction import Phase, Transaction
from balancedp.scheduler.budget import nothing_fits_beside
from balancedp.scheduler.schedule import Schedule, Strategy, can_fuse
from balancedp.scheduler.timing import StepTimer

_MOST_ROUNDS = 12  # each settles an output, so this many means that something else is wrong
_PACKED = "its batch is one packed row, whose loss is not seen. Pass loss_fn or loss_count."
_STAND_IN = (
    "This batch only stands in for an empty shard, and adds no gradient. If the script counts "
    "anything across the ranks, leave it out where sampler.stand_in is true, or pass "
    "drop_last=True."
)
_NO_WINDOWS = (
    "forward_backward_many cannot run this module on ranks, since {why}. Call forward_backward "
    "for each batch, equally often on every rank, and all but the last under no_sync."
)


class RankCall:
    """A rank call is one call on one rank. It leaves `transaction` for its owner to commit."""

    def __init__(self, call: CallContext, group: RankGroupState, *, many: bool) -> None:
        """With `many` it is forward_backward_many."""
        self.request, self._call, self._group = call.request, call, group
        self._retries = RetryLoop(call, on_rank=True)
        self._many, expected = many, group.coordinator.expected()
        self._arrival = (Arrival.of_window if many else Arrival.of_batch)(call.request, expected)
        self._size, self._unsized = self._arrival.size, self._arrival.unsized
        self._counts = (*self._arrival.counts, expected if many else self._size)
        if self._size == 1 and expected and group.coordinator.rank_shares.layout is Layout.PACKED:
            self._counts = (expected,) * 3  # only its place shows how many samples a row has
        self.together = group.waits_for_others(many=many)
        self._unprobed = group.unprobed or (self._unsized and "its batch could not be read")
        self._rounds, self._typical = 0, True
        self._seeds: list[Tensor] = []  # the gradient of this rank's own loss
        self._repeatable: Schedule | None = None  # what ran, if its backward can be run again
        self.transaction = Transaction()
        self.row_factor = 1.0

    def run(self) -> Any:
        return self._retries.run(self._step)

    def _step(self, call: CallContext, transaction: Transaction) -> Any:
        """This is one attempt. The result's backward carries this rank's coefficient."""
        request, group = call.request, self._group
        with transaction:
            with transaction.enter(Phase.SPLIT):
                schedule = call.scheduler.for_rank(self._why_one_pass, overlap=group.overlaps)
                if self._many and (why := self._why_unprobed()):
                    raise ValueError(_NO_WINDOWS.format(why=why))
                executor, unprobed = self._executor(schedule, transaction)
                timer = StepTimer(request.settings.devices, (self._size,), request.sample_size)
            with group.computing(timer):
                with transaction.enter(Phase.SEND):
                    executor.send()
                with transaction.enter(Phase.COMPUTE):
                    direct = isinstance(executor, DirectExecutor)
                    with interruptible() if direct else nullcontext():
                        pieces = executor.compute()
                with transaction.enter(Phase.REDUCE):
                    piece = as_one_piece(
                        executor.reduce(pieces), pieces, request.settings.first_device
                    )
                    record = executor.finish()
            with transaction.enter(Phase.EXCHANGE):
                give_warnings(call, record)
                self._typical &= record.typical and not self._retries.shortages
                spec = (
                    replace(schedule.spec, rules=pieces[0].rules) if self._many else schedule.spec
                )
                local = LocalResult(piece, spec, record.schedule.plan.micro_batches[0])
                if unprobed is not None:
                    local = LocalResult(piece, unprobed.spec, (self._size,), unprobed.doubt)
                if group.as_ddp and request.goal is Goal.LOSS and not local.spec.loss_inside:
                    local = with_own_loss(request, local, transaction)
                result = self._exchange(schedule, local, timer, transaction)
        if self._size and not self._why_unprobed():
            call.prober.keep()
        if schedule.deal is not None and record.timer is not None and self._typical:
            timer.pieces = record.timer.pieces
            for each in (timer.forward, timer.backward):
                each.busy[0] = each.whole  # a rank has one device
            call.throughput.by_length.expect(schedule.dealt_as, schedule.deal, timer)
        self.transaction = transaction
        return result

    @property
    def recoverable(self) -> bool:
        return self._repeatable is not None and bool(self._seeds)

    def recover(self) -> None:
        """After backward ran out of memory, smaller pieces serve the parameters that it missed."""
        self.transaction.rollback()
        self._retries.make_room()
        delivered = set(self._group.backward.delivered)
        result = self._retries.run(partial(self._step_alone, delivered))
        find_loss(result, "loss_fn")[1].backward(self._seeds[0])

    def _step_alone(self, delivered: set[int], call: CallContext, transaction: Transaction) -> Any:
        """The ranks have had their exchange, so this must compute what they agreed on."""
        assert self._repeatable is not None
        with transaction:
            with transaction.enter(Phase.SPLIT):
                schedule = call.scheduler.for_rank(self._why_one_pass, overlap=False)
                if schedule.spec != self._repeatable.spec or not self._can_fuse(schedule):
                    raise nothing_fits_beside(call.request, schedule.budgets)
                fused = replace(schedule, strategy=Strategy.FUSED)
                executor = AccumulatingExecutor(call, fused, transaction, without=delivered)
            with transaction.enter(Phase.SEND):
                executor.send()
            with transaction.enter(Phase.COMPUTE):
                pieces = executor.compute()
            with transaction.enter(Phase.REDUCE):
                result = executor.reduce(pieces)
                executor.finish()
        self.transaction = transaction
        return result

    def _executor(
        self, schedule: Schedule, transaction: Transaction
    ) -> tuple[Executor, UnprobedPass | None]:
        call, spec = self._call, schedule.spec
        direct = partial(DirectExecutor, call, schedule, transaction)
        match schedule.strategy:
            case Strategy.UNPROBED if self._many:
                return direct(no_pass), None
            case Strategy.UNPROBED:
                seen = call.prober.result
                rules = seen.losses if self.request.goal is Goal.LOSS else seen.outputs
                unprobed = UnprobedPass(
                    self.request, self._size, {} if self._why_unprobed() else rules
                )
                return direct(unprobed.forward), unprobed
            case Strategy.DIRECT:
                return direct(partial(forward_once, spec)), None
            case Strategy.GRAPH:
                return GraphExecutor(call, schedule, transaction, whole_batch=False), None
            case _:
                return AccumulatingExecutor(call, schedule, transaction), None

    def _exchange(
        self, schedule: Schedule, local: LocalResult, timer: StepTimer, transaction: Transaction
    ) -> Any:
        """Where the ranks' results differ in kind, every rank raises, and they all go again."""
        try:
            reports = self._agreed_reports(self._report(schedule, local))
            return self._weigh(schedule, local, reports, timer, transaction)
        except (ReplanError, OutputMismatchError) as error:
            self._rounds += 1
            if self._rounds > _MOST_ROUNDS:
                raise RuntimeError(
                    "the ranks' results keep differing in kind. Return the same structure on "
                    "every rank, and state reduction."
                ) from None
            self._group.channel.expect_exchange()
            if isinstance(error, OutputMismatchError):  # its samples may be another rank's
                raise type(error)(error.path) from None
            raise

    def _report(self, schedule: Schedule, local: LocalResult) -> RankReport:
        request, settings = self.request, self.request.settings
        scalars, terms, doubt = scalars_of(request, local), float(self._size), local.doubt
        apart = any(rule.apart for rule in local.spec.rules.values())
        if request.scale_loss is not None and self._size and local.spec.loss_inside and not apart:
            find_loss(local.piece.value, "loss_fn")
        counted = settings.loss_fn is None and callable(settings.loss_count)
        if counted and self._size and request.caller.grad and not self._many:
            terms = request.user_count(request.batch.leaves, ()) or 0.0
        if settings.loss_count is None and settings.reduction != "sum":
            doubt = self._why_uncounted(local, scalars) or doubt
        if self._group.as_ddp:
            doubt = None
        elif self._group.channel.size > 1 and schedule.strategy is not Strategy.UNPROBED:
            self._caution()
        return RankReport(
            passes=local.passes if self._size else (),
            spec=local.spec,
            piece=replace(local.piece, value=scalars),
            tracked=frozenset(path for path, leaf in scalars.items() if leaf.requires_grad),
            terms=terms,
            assumed=schedule.strategy is Strategy.UNPROBED,
            unprobed=self._why_unprobed(),
            communicates=self._call.effects.collective or self._group.synchronised,
            doubt=doubt,
            without_result=not self._size and local.piece.value is None,
            probed=self._call.prober.result.units,
            counts=self._counts,
            layout=self._arrival.layout,
        )

    def _why_uncounted(self, local: LocalResult, scalars: dict[Path, Tensor]) -> str | None:
        """The number of samples does not matter to losses that show their own denominators."""
        rules = [local.spec.rules[path] for path, leaf in scalars.items() if leaf.requires_grad]
        by_samples = (r.join is Join.MEAN and r.count is Count.SAMPLES for r in rules)
        if self._many or (rules and not any(by_samples)):
            return None
        if self._unsized:
            return f"the number of samples is not known: {self._unsized} Or pass loss_count."
        gathered = self.request.goal is Goal.LOSS and not local.spec.loss_inside
        if self._arrival.layout is Layout.PACKED and self.request.caller.grad and not gathered:
            return _PACKED
        return None

    def _caution(self) -> None:
        """The global batch is in pieces even where this rank's is not."""
        probed = self._call.prober.result
        for path, text in probed.cautions(self.request.goal):
            self._call.warn(("unchecked", path), text)
        if probed.equal is not None:
            self._call.warn("rows", f"Each rank sees only its own samples, and {probed.equal}")

    def _agreed_reports(self, own: RankReport) -> list[RankReport]:
        if not self.together:
            if own.without_result:
                raise ValueError("the module fails on this empty batch. Skip it, under no_sync.")
            return [own]
        prober, reports = (
            self._call.prober,
            self._group.exchange(self.request, own, many=self._many),
        )
        if self._many:
            check_windows(reports, self._call.warn)
            return reports
        agreement = agree(
            self.request, self._group.channel, reports, prober.result, as_ddp=self._group.as_ddp
        )
        if agreement is not None:
            self._unprobed = self._unprobed or agreement.unprobed
            prober.adopt(agreement.now, agreement.lasting)
            raise ReplanError
        return reports

    def _weigh(
        self,
        schedule: Schedule,
        local: LocalResult,
        reports: list[RankReport],
        timer: StepTimer,
        transaction: Transaction,
    ) -> Any:
        request, group, value = self.request, self._group, local.piece.value
        if request.caller.grad:
            group.expect_timing(timer if self._typical else None, self._arrival.tokens)
        begin = partial(group.backward.begin, timer.backward.whole)
        inputs = [t for t in tensors_in(request.batch.leaves) if t.requires_grad]
        tie = partial(group.backward.tie, inputs, begin)
        rank, warn = group.channel.rank, self._call.warn
        if self.together:
            counting = group.counting(request, reports, warn)
            counting = with_terms(counting) if self._many and not group.as_ddp else counting
            idle = rank not in counting
        else:
            counting = {rank: reports[0]}
            idle = not self._size or group.coordinator.stands_in(self._counts[0])
        if group.as_ddp and idle and self._size:
            warn("stand-in", _STAND_IN)
        piece = replace(local.piece, value=None)  # or the graph would keep the outputs alive
        weighting = LossWeighting(
            request, group.channel, counting, begin, tie, piece, warn, idle, group.as_ddp
        )
        if weighting.idle:
            transaction.rollback()  # its samples only stood in
        elif self._can_fuse(schedule) and not inputs and not local.piece.external:
            self._prepare_recovery(value, schedule)
        if request.goal is Goal.LOSS and not weighting.spec.loss_inside:
            value = weighting.gathered(value, transaction)
        else:
            value = None if value is None else weighting.weighed(value)
            if any(report.without_result for report in reports):
                value = weighting.or_empty(value)
        self.row_factor = weighting.row_factor
        # Beside another rank's several rows, one row is one sample.
        packed = all(report.size == 1 for report in counting.values())
        own = (r.doubt for r in counting.values() if packed or r.doubt != _PACKED)
        doubts = [weighting.doubt, *own]
        if self.together:
            doubt = None if group.as_ddp else next(filter(None, doubts), None)
            group.record(reports, counting.keys(), doubt, warn)
        return value

    def _prepare_recovery(self, value: Any, schedule: Schedule) -> None:
        loss = find_loss(value, "loss_fn")[1]
        if loss.requires_grad:
            loss.register_hook(self._seeds.append)
            self._repeatable = schedule

    def _can_fuse(self, schedule: Schedule) -> bool:
        probed = schedule.strategy is not Strategy.UNPROBED and not self._many
        return probed and can_fuse(self.request, schedule, self._call.effects)

    def _why_unprobed(self) -> str | None:
        communicates = self._call.effects.collective and "it communicates with the other ranks"
        return self._unprobed or communicates or None

    def _why_one_pass(self) -> str | None:
        return self._why_unprobed() if self._size else "the batch is empty"
