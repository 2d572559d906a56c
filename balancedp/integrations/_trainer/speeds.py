"""This module follows the speeds of a launched trainer's ranks, and divides windows by them."""

import heapq
import statistics
from collections import deque
from collections.abc import Sequence
from typing import TypeVar

from balancedp.diagnostics.report import COLUMNS, Figures, cells, flattened, split_figures, table
from balancedp.planning.plan import Granularity, Plan, proportional_split

T = TypeVar("T")
_RECENT, _FEWEST = 9, 3  # steps; a slow first one is outvoted
_NOISE = 1.1  # ranks whose speeds are within this factor are taken to be equal


class RankSpeeds:
    """This is a launched `BalancedTrainer`'s `wrapper`, with `plan` and the reports.

    Every rank sees the same numbers, and so makes the same split.
    """

    plan: Plan | None = None
    obstacle: str | None = None  # why the ranks get equal work

    def __init__(self, ranks: int, shares: Sequence[float] | None) -> None:
        self._shares = shares
        self._speeds = [deque[float](maxlen=_RECENT) for _ in range(ranks)]
        self._timed: list[tuple[int, float]] = []  # each rank's samples and seconds

    def part(self, rank: int, items: list[T]) -> list[T]:
        if self._shares is None:
            sizes = self._sizes(len(items))
        else:
            sizes = list(proportional_split(self._shares, len(items), Granularity()))
        return items[sum(sizes[:rank]) : sum(sizes[: rank + 1])]

    def observe(
        self, pieces: Sequence[Sequence[int]], timings: Sequence[tuple[int, float] | None]
    ) -> None:
        """This takes each rank's pieces in this step, and its work and seconds in the last."""
        if self.plan is not None and all(timings):
            self._timed = [(n, t[1]) for n, t in zip(self.plan.sizes, timings, strict=True) if t]
            for speeds, (work, seconds) in zip(self._speeds, filter(None, timings), strict=True):
                speeds.append(max(work, 1) / seconds)
        self.plan = Plan(tuple(map(tuple, pieces)))

    def report(self) -> str:
        """The report gives each rank's share, speed and idle time, and the reason."""
        if self.obstacle is not None:
            return f"Split: it stays equal, because {self.obstacle}."
        if self.plan is None:
            return "No step yet, so nothing is measured."
        ranks = enumerate(zip(self._figures(), self.plan.micro_batches, strict=True))
        rows = [("rank", *COLUMNS), *((str(rank), *cells(*each)) for rank, each in ranks)]
        reason = "shares fixes it" if self._shares else "it follows each rank's own compute time"
        return "\n".join([*table(rows), f"Split: {reason}."])

    def report_dict(self) -> dict[str, float]:
        """The keys, such as "rank1/share", name the numbers of `report()`."""
        return flattened({f"rank{rank}": own for rank, own in enumerate(self._figures())})

    def _sizes(self, total: int) -> list[int]:
        """Each rank gets one item, so that it is timed, and the rest go where they end first."""
        speeds = [statistics.median(own) if len(own) >= _FEWEST else 1.0 for own in self._speeds]
        if max(speeds) < _NOISE * min(speeds):
            speeds = [1.0] * len(speeds)
        ends = [(0.0, -speed, rank) for rank, speed in enumerate(speeds)]
        heapq.heapify(ends)
        sizes = [0] * len(speeds)
        for _ in range(total):
            rank = ends[0][2]
            sizes[rank] += 1
            heapq.heapreplace(ends, ((sizes[rank] + 1) / speeds[rank], -speeds[rank], rank))
        return sizes

    def _figures(self) -> list[Figures]:
        figures = [] if self.plan is None else split_figures(self.plan)
        slowest = max((seconds for _, seconds in self._timed), default=0.0)
        for own, (samples, seconds) in zip(figures, self._timed, strict=False):
            own.update(samples_per_second=samples / seconds, idle=1 - seconds / slowest)
        return figures
