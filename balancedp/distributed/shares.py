"""This module keeps the shares that all ranks have agreed on, and the sizes that follow."""

import functools
import operator
import statistics
import threading
from collections import deque
from collections.abc import Iterable, Sequence

from balancedp.distributed.by_length import Layout
from balancedp.planning.balancer import Balancer
from balancedp.planning.history import Timing
from balancedp.planning.plan import Granularity, Sizes, proportional_split

Shares = tuple[float, ...]
RankTiming = tuple[int, float, float]  # one rank's step: samples, seconds, and the size of a sample
_RECENT, _REMEMBERED = 9, 45  # steps
_LEAST_MOVE, _SHIFT = 0.005, 0.06  # of a rank's share; beyond the second, its speed has changed


class RankShares:
    """These shares say what part of each global batch each rank gets.

    Only rank 0 plans, since hosts may round differently. The others take its shares.
    """

    def __init__(
        self,
        rank: int,
        ranks: int,
        shares: Shares | None,
        granularity: Granularity,
        layout: Layout = Layout.PADDED,
    ) -> None:
        self.rank, self.ranks, self.granularity = rank, ranks, granularity
        self.fixed = shares is not None
        self.shares: Shares = shares or (1.0,) * ranks
        self.layout = layout
        self._speeds = deque[list[float]](maxlen=_REMEMBERED)  # each step's, as parts of their sum
        self.proposal: Shares | None = None  # rank 0's, for its next message
        self.lock = threading.RLock()  # no batch is issued while the ranks agree on a change
        self._balancer = Balancer([1.0] * ranks, keep_all=True) if rank == 0 else None

    def sizes(self, shares: Shares, total: int) -> Sizes:
        return _sizes(shares, total, self.granularity, self.fixed)

    def observe(self, timings: Sequence[RankTiming]) -> None:
        """This takes the timings of a step in which every rank worked."""
        if self._balancer is None or self.fixed or self.ranks == 1:
            return
        sizes, seconds, scales = zip(*timings, strict=True)
        total = sum(sizes)
        scale = sum(map(operator.mul, scales, sizes)) / total
        self._balancer.observe(Timing(sizes, seconds, (0.0,) * self.ranks, max(seconds), scale))
        typical = self._balancer.typical_total or total
        self.propose(self._balancer.sizes(typical, self.granularity, scale))

    def observe_tokens(self, tokens: Sequence[float], seconds: Sequence[float]) -> None:
        """This takes the place of `observe` where samples differ in cost, so no size repeats."""
        if self.rank or self.fixed or min(*tokens, *seconds) <= 0:
            return
        speeds = list(map(operator.truediv, tokens, seconds))
        total = sum(speeds)
        self._speeds.append([speed / total for speed in speeds])
        if len(self._speeds) >= 3:  # so that a slow first step is outvoted
            recent = list(self._speeds)[-_RECENT:]
            if _move(_medians(recent), _medians(self._speeds)) > _SHIFT:
                self._speeds = deque(recent, _REMEMBERED)
            usual = _medians(self._speeds)
            self.propose(usual if _move(usual, self.shares) > _LEAST_MOVE else self.shares)

    def propose(self, shares: Sequence[float]) -> None:
        if self.rank == 0 and not self.fixed and all(shares):
            own, new = sum(self.shares), sum(shares)
            moved = any(a * new != b * own for a, b in zip(self.shares, shares, strict=True))
            self.proposal = tuple(shares) if moved else None


def _medians(steps: Iterable[Sequence[float]]) -> list[float]:
    return [statistics.median(each) for each in zip(*steps, strict=True)]


def _move(new: Sequence[float], old: Sequence[float]) -> float:
    scale = sum(old) / sum(new)
    return max(abs(a * scale / b - 1) for a, b in zip(new, old, strict=True))


@functools.lru_cache(maxsize=64)
def _sizes(shares: Shares, total: int, granularity: Granularity, fixed: bool) -> Sizes:
    """Unless the shares are the user's, no rank goes empty where there are enough samples."""
    sizes = proportional_split(shares, total, granularity)
    rest = total - granularity.least * len(shares)
    if fixed or all(sizes) or rest < 0:
        return sizes
    return tuple(
        granularity.least + n
        for n in proportional_split(shares, rest, Granularity(granularity.step))
    )
