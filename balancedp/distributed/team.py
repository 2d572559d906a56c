"""What one wrapper knows of all ranks, from call to call."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch

from balancedp.distributed.account import Account
from balancedp.distributed.channel import Channel
from balancedp.distributed.reduction import Reduction
from balancedp.distributed.roster import Roster, Whereabouts
from balancedp.distributed.splits import Lapse
from balancedp.engine.task import Goal, Task
from balancedp.hardware.timer import Timer
from balancedp.planning.plan import Plan


@dataclass(frozen=True)
class _Watch:
    size: int
    scale: float
    forward: Timer
    backward: Timer


@dataclass
class Team:
    channel: Channel
    roster: Roster
    reduction: Reduction
    opaque: str | None  # why the module can never be probed
    synchronised: bool  # it has SyncBatchNorm
    plan: Plan | None = None
    lapses: Sequence[Lapse] = ()  # of the last step in which every rank was timed
    doubt: str | None = None
    _clock: Timer | None = None  # of the forward pass that is running
    _watch: _Watch | None = None
    _first: Whereabouts | None = None  # rank 0's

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

    def meet(self, task: Task, account: Account) -> list[Account]:
        """The exchange after a forward pass, which also carries timings and the next shares."""
        lapse, splits = self._lapse(), self.roster.splits
        with splits.lock:
            own = account, lapse, self.roster.whereabouts(account.size, task.caller.grad)
            accounts, lapses, places = zip(
                *self.channel.exchange(self._topic(task), own), strict=True
            )
            self.roster.agree(places)
        self._first = places[0]
        if all(lapses):
            self.lapses = lapses
            if self.doubt is None:
                splits.observe(lapses)
        return list(accounts)

    def counting(self, task: Task, accounts: Sequence[Account]) -> dict[int, Account]:
        """Those whose samples belong to the global batch, by rank."""
        assert self._first is not None
        arrived = tuple(account.size for account in accounts)
        idle = self.roster.stand_ins(self._first, arrived, task.caller.grad)
        working = {rank: account for rank, account in enumerate(accounts) if account.size}
        return {rank: each for rank, each in working.items() if rank not in idle} or working

    def lap(self, task: Task, size: int, forward: Timer | None) -> Timer:
        """The timer for this call's backward. With no `forward`, the step is not typical."""
        backward = Timer(task.settings.home)
        if task.caller.grad:
            self._watch = _Watch(size, task.sample_size, forward, backward) if forward else None
        return backward

    def record(
        self,
        accounts: Sequence[Account],
        counting: Collection[int],
        doubt: str | None,
        warn: Callable[[Hashable, str], None],
    ) -> None:
        passes = (each.passes if rank in counting else () for rank, each in enumerate(accounts))
        self.plan, self.doubt = Plan(tuple(passes)), doubt
        if len(counting) < len(accounts):
            self._watch = None
        if doubt is not None and len(accounts) > 1:
            self.roster.splits.propose([1.0] * len(accounts))
            warn("doubt", f"Each rank counts by its samples and is not rebalanced, because {doubt}")

    def _lapse(self) -> Lapse | None:
        """It waits for the device, so that no rank's timing depends on luck."""
        watch = self._watch
        if watch is None or not watch.backward.complete:
            return None
        self._watch = None
        return watch.size, watch.forward.seconds() + watch.backward.seconds(), watch.scale

    def _topic(self, task: Task) -> str:
        what = "forward_backward" if task.scale_loss else "a call"
        what += " with target=" * (task.goal is Goal.LOSS and not task.scale_loss)
        mode = " under no_grad" if not task.caller.grad else " under no_sync"
        usual = task.caller.grad and self.reduction.will_sync
        return f"in {what} of a {type(task.blueprint.module).__name__}{'' if usual else mode}"
