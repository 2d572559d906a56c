"""This module keeps what one wrapper knows of all ranks, from call to call."""

import contextlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from balancedp.distributed.backward import BackwardMonitor
from balancedp.distributed.by_length import Layout
from balancedp.distributed.channel import Channel
from balancedp.distributed.coordinator import SamplerCoordinator, SamplerStatus
from balancedp.distributed.rank_report import RankReport
from balancedp.distributed.shares import RankTiming
from balancedp.hardware.timer import Timer
from balancedp.planning.plan import Plan
from balancedp.request.request import Goal, Request
from balancedp.request.warn import Warn
from balancedp.scheduler.timing import StepTimer

_JOINED = (
    "This call seems to join the batches of several loaders, and one of them is too short for all "
    "ranks, so some have samples that only stand in. The wrapper cannot tell those apart, and "
    "counts them twice. Pass drop_last=True, or call the model once for each loader."
)
_MOST_CALLS = 1024  # between two exchanges, whose times are added up


@dataclass
class RankGroupState:
    """The group state has a wrapper's links to the other ranks, and their last plan and timings."""

    channel: Channel
    coordinator: SamplerCoordinator
    backward: BackwardMonitor
    unprobed: str | None  # why the module can never be probed
    synchronised: bool  # it has SyncBatchNorm
    as_ddp: bool  # the script weights the ranks itself
    plan: Plan | None = None
    timings: Sequence[RankTiming] = ()  # of the last step in which every rank was timed
    doubt: str | None = None
    _clock: Timer | None = None  # of the forward pass that is running
    # Each call since the last exchange has a timer, and its tokens if samples differ in cost.
    _timers: deque[tuple[StepTimer | None, float]] = field(
        default_factory=lambda: deque(maxlen=_MOST_CALLS)
    )
    _layout: Layout | None = None  # the latest that any rank has shown
    _first: SamplerStatus | None = None  # rank 0's

    @contextlib.contextmanager
    def computing(self, timer: StepTimer) -> Iterator[None]:
        clock = self._clock = timer.forward.whole
        clock.start()
        try:
            yield
        finally:
            self._clock = None
        clock.stop()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """This surrounds a collective within forward, which is not this rank's own time."""
        clock, self._clock = self._clock, None
        if clock is not None:
            clock.stop()
        yield
        if clock is not None:
            clock.start()
        self._clock = clock

    def waits_for_others(self, *, many: bool) -> bool:
        """A mean's coefficient needs every rank's count, even under no_sync. DDP's needs none."""
        return not self.as_ddp or self.backward.will_sync or many or not torch.is_grad_enabled()

    @property
    def overlaps(self) -> bool:
        """This says whether the all-reduce should overlap the last micro-batch's backward pass.

        Trimmed ones differ in cost, so the ranks would wait for each other before it and after it.
        """
        cut = self.plan is not None and any(len(own) > 1 for own in self.plan.micro_batches)
        return not (cut and self._layout is Layout.TRIMMED and self.channel.size > 1)

    def exchange(self, request: Request, report: RankReport, *, many: bool) -> list[RankReport]:
        """This exchange follows a forward pass, and also carries timings and the next shares."""
        (timing, work), rank_shares = self._last_timing(), self.coordinator.rank_shares
        with rank_shares.lock:
            status = self.coordinator.status(0 if many else report.size, request.caller.grad)
            own, topic = (report, timing, work, status), self._topic(request, many)
            reports, timings, tokens, statuses = zip(
                *self.channel.exchange(topic, own), strict=True
            )
            self._layout = min(
                (each.layout for each in reports if each.layout), default=self._layout
            )
            self.coordinator.agree(statuses, self._layout)
        self._first = statuses[0]
        if all(timings):
            self.timings = timings
            if self.doubt is None and all(tokens):
                rank_shares.observe_tokens(tokens, [seconds for _, seconds, _ in timings])
            elif self.doubt is None:
                rank_shares.observe(timings)
        return list(reports)

    def counting(
        self, request: Request, reports: Sequence[RankReport], warn: Warn
    ) -> dict[int, RankReport]:
        """These are the reports whose samples belong to the global batch, by rank."""
        assert self._first is not None
        arrived = list(zip(*(report.counts for report in reports), strict=True))
        idle = self.coordinator.stand_ins(self._first, arrived, request.caller.grad)
        if not idle and request.caller.grad and self.coordinator.hides_stand_ins(arrived):
            warn("joined", _JOINED)
        working = {rank: report for rank, report in enumerate(reports) if report.size}
        return {rank: each for rank, each in working.items() if rank not in idle} or working

    def expect_timing(self, timer: StepTimer | None, tokens: float) -> None:
        """The next exchange carries this step's time. None stands for an untypical step."""
        uneven = self._layout in (Layout.TRIMMED, Layout.PACKED)
        # The sampler's own measure is the one in which its shares are to come out even.
        self._timers.append((timer, self.coordinator.cost() or tokens * uneven))

    def record(
        self,
        reports: Sequence[RankReport],
        counting: Collection[int],
        doubt: str | None,
        warn: Warn,
    ) -> None:
        passes = (each.passes if rank in counting else () for rank, each in enumerate(reports))
        self.plan, self.doubt = Plan(tuple(passes)), doubt
        if len(counting) < len(reports):
            self._timers.clear()
        if doubt is not None and len(reports) > 1:
            self.coordinator.rank_shares.propose([1.0] * len(reports))
            warn("doubt", f"Each rank counts by its samples and is not rebalanced, because {doubt}")

    def _last_timing(self) -> tuple[RankTiming | None, float]:
        """It waits for the device, so that no rank's timing depends on luck."""
        calls = [(t, tokens) for t, tokens in self._timers if t and t.backward.complete]
        self._timers.clear()
        if not calls:
            return None, 0.0
        timings = [timer.timing() for timer, _ in calls]
        size, seconds = sum(t.sizes[0] for t in timings), sum(t.whole for t in timings)
        return (size, seconds, timings[-1].scale), sum(tokens for _, tokens in calls)

    def _topic(self, request: Request, many: bool) -> str:
        what = f"forward_backward{'_many' * many}" if request.scale_loss else "a call"
        what += " with target=" * (request.goal is Goal.LOSS and not request.scale_loss)
        mode = " under no_grad" if not request.caller.grad else " under no_sync"
        usual = request.caller.grad and self.backward.will_sync
        return f"in {what} of a {type(request.snapshot.module).__name__}{'' if usual else mode}"
