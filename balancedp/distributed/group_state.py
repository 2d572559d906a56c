"""What one wrapper knows of all ranks, from call to call."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch

from balancedp.distributed.backward import BackwardMonitor
from balancedp.distributed.channel import Channel
from balancedp.distributed.coordinator import SamplerCoordinator, SamplerStatus
from balancedp.distributed.rank_report import RankReport
from balancedp.distributed.shares import RankTiming
from balancedp.hardware.timer import Timer
from balancedp.planning.plan import Plan
from balancedp.request.request import Goal, Request


@dataclass(frozen=True)
class _Watch:
    size: int
    scale: float
    forward: Timer
    backward: Timer


@dataclass
class RankGroupState:
    channel: Channel
    coordinator: SamplerCoordinator
    reduction: BackwardMonitor
    unprobed: str | None  # why the module can never be probed
    synchronised: bool  # it has SyncBatchNorm
    plan: Plan | None = None
    timings: Sequence[RankTiming] = ()  # of the last step in which every rank was timed
    doubt: str | None = None
    _clock: Timer | None = None  # of the forward pass that is running
    _watch: _Watch | None = None
    _first: SamplerStatus | None = None  # rank 0's

    @contextlib.contextmanager
    def computing(self, device: torch.device) -> Iterator[Timer]:
        clock = self._clock = Timer(device)
        clock.start()
        try:
            yield clock
        finally:
            self._clock = None
        clock.stop()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a collective within forward, which is not this rank's own time."""
        clock, self._clock = self._clock, None
        if clock is not None:
            clock.stop()
        yield
        if clock is not None:
            clock.start()
        self._clock = clock

    def meet(self, request: Request, report: RankReport) -> list[RankReport]:
        """The exchange after a forward pass, which also carries timings and the next shares."""
        timing, rank_shares = self._last_timing(), self.coordinator.rank_shares
        with rank_shares.lock:
            own = report, timing, self.coordinator.status(report.size, request.caller.grad)
            reports, timings, device_indices = zip(
                *self.channel.exchange(self._topic(request), own), strict=True
            )
            self.coordinator.agree(device_indices)
        self._first = device_indices[0]
        if all(timings):
            self.timings = timings
            if self.doubt is None:
                rank_shares.observe(timings)
        return list(reports)

    def counting(self, request: Request, reports: Sequence[RankReport]) -> dict[int, RankReport]:
        """Those whose samples belong to the global batch, by rank."""
        assert self._first is not None
        arrived = tuple(report.size for report in reports)
        idle = self.coordinator.stand_ins(self._first, arrived, request.caller.grad)
        working = {rank: report for rank, report in enumerate(reports) if report.size}
        return {rank: each for rank, each in working.items() if rank not in idle} or working

    def lap(self, request: Request, size: int, forward: Timer | None) -> Timer:
        """The timer for this call's backward. With no `forward`, the step is not typical."""
        backward = Timer(request.settings.first_device)
        if request.caller.grad:
            self._watch = _Watch(size, request.sample_size, forward, backward) if forward else None
        return backward

    def record(
        self,
        reports: Sequence[RankReport],
        counting: Collection[int],
        doubt: str | None,
        warn: Callable[[Hashable, str], None],
    ) -> None:
        passes = (each.passes if rank in counting else () for rank, each in enumerate(reports))
        self.plan, self.doubt = Plan(tuple(passes)), doubt
        if len(counting) < len(reports):
            self._watch = None
        if doubt is not None and len(reports) > 1:
            self.coordinator.rank_shares.propose([1.0] * len(reports))
            warn("doubt", f"Each rank counts by its samples and is not rebalanced, because {doubt}")

    def _last_timing(self) -> RankTiming | None:
        """It waits for the device, so that no rank's timing depends on luck."""
        timer = self._watch
        if timer is None or not timer.backward.complete:
            return None
        self._watch = None
        return timer.size, timer.forward.seconds() + timer.backward.seconds(), timer.scale

    def _topic(self, request: Request) -> str:
        what = "forward_backward" if request.scale_loss else "a call"
        what += " with target=" * (request.goal is Goal.LOSS and not request.scale_loss)
        mode = " under no_grad" if not request.caller.grad else " under no_sync"
        usual = request.caller.grad and self.reduction.will_sync
        return f"in {what} of a {type(request.snapshot.module).__name__}{'' if usual else mode}"
