"""This module keeps what one wrapper knows of all ranks, from call to call."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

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


@dataclass
class RankGroupState:
    """The group state has a wrapper's links to the other ranks, and their last plan and timings."""

    channel: Channel
    coordinator: SamplerCoordinator
    backward: BackwardMonitor
    unprobed: str | None  # why the module can never be probed
    synchronised: bool  # it has SyncBatchNorm
    plan: Plan | None = None
    timings: Sequence[RankTiming] = ()  # of the last step in which every rank was timed
    doubt: str | None = None
    _clock: Timer | None = None  # of the forward pass that is running
    _timer: StepTimer | None = None
    _tokens: float | None = None  # of that timer's step, if its samples differed in cost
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

    def exchange(self, request: Request, report: RankReport, *, many: bool) -> list[RankReport]:
        """This exchange follows a forward pass, and also carries timings and the next shares."""
        timing, rank_shares = self._last_timing(), self.coordinator.rank_shares
        with rank_shares.lock:
            status = self.coordinator.status(0 if many else report.size, request.caller.grad)
            own, topic = (report, timing, self._tokens, status), self._topic(request, many)
            reports, timings, tokens, statuses = zip(
                *self.channel.exchange(topic, own), strict=True
            )
            self._layout = max(
                (each.layout for each in reports if each.layout), default=self._layout
            )
            self.coordinator.agree(statuses, self._layout or rank_shares.layout)
        self._first = statuses[0]
        if all(timings):
            self.timings = timings
            if self.doubt is None and all(tokens):
                rank_shares.observe_tokens(tokens, [seconds for _, seconds, _ in timings])
            elif self.doubt is None:
                rank_shares.observe(timings)
        return list(reports)

    def counting(self, request: Request, reports: Sequence[RankReport]) -> dict[int, RankReport]:
        """These are the reports whose samples belong to the global batch, by rank."""
        assert self._first is not None
        arrived = list(zip(*(report.counts for report in reports), strict=True))
        idle = self.coordinator.stand_ins(self._first, arrived, request.caller.grad)
        working = {rank: report for rank, report in enumerate(reports) if report.size}
        return {rank: each for rank, each in working.items() if rank not in idle} or working

    def expect_timing(self, timer: StepTimer | None, tokens: float) -> None:
        """The next exchange carries this step's time. None stands for an untypical step."""
        uneven = self._layout in (Layout.TRIMMED, Layout.PACKED)
        # The sampler's own measure is the one in which its shares are to come out even.
        self._timer, self._tokens = timer, self.coordinator.cost() or (tokens if uneven else None)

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
            self._timer = None
        if doubt is not None and len(reports) > 1:
            self.coordinator.rank_shares.propose([1.0] * len(reports))
            warn("doubt", f"Each rank counts by its samples and is not rebalanced, because {doubt}")

    def _last_timing(self) -> RankTiming | None:
        """It waits for the device, so that no rank's timing depends on luck."""
        timer = self._timer
        if timer is None or not timer.backward.complete:
            return None
        self._timer = None
        timing = timer.timing()
        return timing.sizes[0], timing.whole, timing.scale

    def _topic(self, request: Request, many: bool) -> str:
        what = f"forward_backward{'_many' * many}" if request.scale_loss else "a call"
        what += " with target=" * (request.goal is Goal.LOSS and not request.scale_loss)
        mode = " under no_grad" if not request.caller.grad else " under no_sync"
        usual = request.caller.grad and self.backward.will_sync
        return f"in {what} of a {type(request.snapshot.module).__name__}{'' if usual else mode}"
