"""This module deals samples of unequal length, or whole batches, to the devices by cost."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from operator import add
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from balancedp.planning.solver import Floats

Ints = NDArray[np.int64]
Span = tuple[int, int]  # the first of the sorted samples, and how many
Number = TypeVar("Number", float, Floats)
_LEAST_STEP, _STEPS = 8, 8  # a length is one of this many in each doubling
_CORRECTIONS, _MOST_MOVES = 3, 12


@dataclass(frozen=True)
class PassCost:
    """A pass over n rows of length L takes `fixed + n * (linear * L + quadratic * L * L)`.

    A device that takes part also spends its `lead`, on copies.
    """

    fixed: float
    linear: float
    quadratic: float = 0.0
    lead: float = 0.0

    def per_row(self, length: Number) -> Number:
        return length * (self.linear + self.quadratic * length)


def rounded_up(lengths: Ints) -> Ints:
    """Each new shape costs autotuning or compilation, so there are few of these."""
    lengths = np.maximum(lengths, 1)
    steps = np.maximum(_LEAST_STEP, 2 ** np.log2(lengths).astype(np.int64) // _STEPS)
    rounded: Ints = -(-lengths // steps) * steps
    return rounded


def deal_samples(lengths: Ints, costs: Sequence[PassCost], caps: Ints) -> list[list[Span]] | None:
    """The result has each device's pieces. It is None if the longest sample fits nowhere.

    `lengths` must not rise. `caps[k, i]` is the most rows of `lengths[i]` in a pass on device k,
    and must not fall. Each device gets a run of neighbours, so that its pieces have little padding.
    """
    if not caps[:, 0].any():
        return None
    runs = _Runs(lengths, costs, caps)
    # The longest samples are the coarsest units, so they go to the fastest device that holds them.
    firsts = (caps > 0).argmax(1).tolist()
    able = [k for k in range(len(costs)) if caps[k, -1]]
    orders = [sorted(able, key=lambda k: (firsts[k], costs[k].per_row(float(lengths[0]))))]
    if 1 < len(able) <= 3 and not any(firsts):
        orders.append(orders[0][::-1])
    _, order, bounds = min(runs.divide(order) for order in orders)
    found: list[list[Span]] = [[] for _ in costs]
    for k, (start, end) in zip(order, pairwise(bounds), strict=True):
        found[k] = runs.pieces(k, start, end)
    return found


class _Runs:
    """These are the costs of any run of the sorted samples on any device."""

    def __init__(self, lengths: Ints, costs: Sequence[PassCost], caps: Ints) -> None:
        self._costs, self._count = costs, len(lengths)
        self._edges: list[int] = (np.flatnonzero(np.diff(lengths)) + 1).tolist()
        rows = np.array([cost.per_row(lengths.astype(float)) for cost in costs])
        passes = np.array([[cost.fixed] for cost in costs]) / np.maximum(caps, 1)
        self._rows, self._caps = rows.tolist(), caps.tolist()
        self._sums = np.pad(np.cumsum(rows + passes, 1), ((0, 0), (1, 0))).tolist()
        self._cut = cache(self._best_cut)

    def divide(self, order: list[int]) -> tuple[float, list[int], list[int]]:
        """The result has the step's time, `order`, and where each device's run starts and ends."""
        factors, tried = dict.fromkeys(order, 1.0), []
        for _ in range(_CORRECTIONS):
            bounds = self._level(factors)
            times = self._times(order, bounds)
            tried.append((max(times), bounds))
            for k, (start, end) in zip(order, pairwise(bounds), strict=True):
                if (bare := self._sums[k][end] - self._sums[k][start]) > 0:
                    factors[k] = max(
                        1.0, (self._cut(k, start, end)[0] - self._costs[k].fixed) / bare
                    )
        slowest, bounds = min(tried)
        for _ in range(_MOST_MOVES):
            times = self._times(order, bounds)
            j = times.index(slowest)
            moves = [(j, 1)] * (j > 0) + [(j + 1, -1)] * (j + 1 < len(order))
            others = [[*bounds[:b], bounds[b] + step, *bounds[b + 1 :]] for b, step in moves]
            best = min(((max(self._times(order, each)), each) for each in others), default=None)
            if best is None or best[0] >= slowest:
                break
            slowest, bounds = best
        return slowest, order, bounds

    def pieces(self, k: int, start: int, end: int) -> list[Span]:
        found = []
        for first, last in pairwise(self._cut(k, start, end)[1]):
            passes = -(-(last - first) // self._caps[k][first])
            # The smaller ones come first, where the samples are longest.
            ends = [first + (last - first) * j // passes for j in range(passes + 1)]
            found += [(a, b - a) for a, b in pairwise(ends)]
        return found

    def _times(self, order: list[int], bounds: list[int]) -> list[float]:
        return [
            self._cut(k, start, end)[0] + self._costs[k].lead * (end > start)
            for k, (start, end) in zip(order, pairwise(bounds), strict=True)
        ]

    def _level(self, factors: dict[int, float]) -> list[int]:
        """This fills the devices in turn, up to the least time at which all samples are dealt."""
        costs, sums = self._costs, self._sums

        def fill(level: float) -> list[int]:
            bounds = [0]
            for k, factor in factors.items():
                start, room = bounds[-1], (level - costs[k].lead - costs[k].fixed) / factor
                able = room > 0 and start < self._count and self._caps[k][start]
                bounds.append(bisect_right(sums[k], sums[k][start] + room) - 1 if able else start)
            return bounds

        k = next(iter(factors))
        low, high = 0.0, 1.001 * (costs[k].lead + costs[k].fixed + sums[k][-1] * factors[k])
        while high - low > 1e-3 * high:
            middle = (low + high) / 2
            low, high = (low, middle) if fill(middle)[-1] == self._count else (middle, high)
        return fill(high)

    def _best_cut(self, k: int, start: int, end: int) -> tuple[float, list[int]]:
        """This weighs what another pass costs against the padding that it saves."""
        if start == end:
            return 0.0, []
        if not self._caps[k][start]:
            return math.inf, []
        edges, rows, caps, fixed = self._edges, self._rows[k], self._caps[k], self._costs[k].fixed
        best = [
            (0.0, start, 0)
        ]  # the time up to each edge, that edge, and the previous one's index
        for edge in (*edges[bisect_right(edges, start) : bisect_left(edges, end)], end):
            times = [t + (edge - a) * rows[a] - (a - edge) // caps[a] * fixed for t, a, _ in best]
            best.append((least := min(times), edge, times.index(least)))
        cuts, j = [end], len(best) - 1
        while j:
            j = best[j][2]
            cuts.append(best[j][1])
        return best[-1][0], cuts[::-1]


def deal_batches(times: Floats, leads: Sequence[float]) -> list[list[int]]:
    """The result has each device's batches.

    `times[k, j]` is batch j's time on device k, or infinite where it does not fit. Each must fit
    somewhere.
    """
    count, columns = len(leads), times.T.tolist()
    loads, owners = list(leads), np.zeros(len(columns), dtype=np.int64)
    # Those with few homes choose first, and then the longest.
    for j in np.lexsort((-times.min(0), np.isfinite(times).sum(0))).tolist():
        ends = list(map(add, loads, columns[j]))
        k = owners[j] = ends.index(min(ends))
        loads[k] = ends[k]
    totals, batches = np.array(loads), np.arange(len(columns))
    # Among many batches, the last ones have levelled the devices already.
    for _ in range(_MOST_MOVES if len(columns) <= 16 * count else 0):
        slowest = int(np.where(np.bincount(owners, minlength=count), totals, 0).argmax())
        own, here = np.flatnonzero(owners == slowest), times[owners, batches]
        # It swaps one batch for another device's, or for nothing, as the last columns stand for.
        takers = np.append(owners, np.arange(count))
        gained, shed = np.append(times[slowest], [0] * count), np.append(here, [0] * count)
        left = totals[slowest] - here[own, None] + gained
        right = totals[takers] - shed + times[takers][:, own].T
        worst = np.where(takers == slowest, math.inf, np.maximum(left, right))
        row, column = np.unravel_index(worst.argmin(), worst.shape)
        if worst[row, column] >= totals[slowest] * (1 - 1e-9):
            break
        totals[slowest], totals[takers[column]] = left[row, column], right[row, column]
        owners[own[row]] = takers[column]
        owners[column : column + 1] = slowest
    return [np.flatnonzero(owners == k).tolist() for k in range(count)]
