"""This module deals a global batch to the ranks by its samples' lengths."""

import enum
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from balancedp.planning.length_fit import USUAL
from balancedp.planning.lengths import Ints, deal_batches
from balancedp.planning.plan import Granularity
from balancedp.planning.solver import Floats

_LENGTHS = "Pass each sample's number of tokens, as in [len(ids) for ids in dataset]."


class Layout(enum.IntEnum):
    """A layout is the form in which a rank computes its samples, and so decides what they cost."""

    PADDED = enum.auto()  # each costs as much as the longest
    TRIMMED = enum.auto()  # each costs its own length, if its neighbours are alike
    PACKED = enum.auto()  # each costs its own length, in one row or as a batch of a window


def check_lengths(lengths: Any, count: int) -> Ints:
    try:
        given = lengths.detach().cpu() if isinstance(lengths, Tensor) else lengths
        found = np.asarray(given if hasattr(given, "__len__") else list(given))
    except (TypeError, ValueError):
        found = None
    if found is None or found.ndim != 1 or (found.size and found.dtype.kind not in "iuf"):
        raise TypeError(f"lengths must be a list of numbers, got {lengths!r:.80}. {_LENGTHS}")
    if len(found) != count:
        raise ValueError(f"lengths has {len(found)} entries for {count} samples. {_LENGTHS}")
    bad = np.flatnonzero(~((found >= 0) & (found < 2**31) & (found == np.floor(found))))
    if bad.size:
        raise ValueError(
            f"lengths[{bad[0]}] is {found[bad[0]]}, which is no whole number from 0 to 2**31 - 1. "
            f"{_LENGTHS}"
        )
    checked: Ints = found.astype(np.int32)
    return checked


def cost_of(lengths: Ints, layout: Layout) -> float:
    """This is what one rank's samples cost, in tokens."""
    costs = _costs(lengths)
    return float(costs.max(initial=0) * len(costs) if layout is Layout.PADDED else costs.sum())


def deal(
    lengths: Ints, shares: Sequence[float], layout: Layout, granularity: Granularity
) -> list[list[int]] | None:
    """The result has each rank's positions in `lengths`, longest first.

    It is None if there are too few samples to give each rank with a share a piece.
    """
    ranks = [rank for rank, share in enumerate(shares) if share]
    if len(lengths) < granularity.least * len(ranks):
        return None
    order = np.argsort(-lengths, kind="stable")
    costs, speeds = _costs(lengths[order]), [shares[rank] / max(shares) for rank in ranks]
    parts: Sequence[Sequence[int]] = [()]
    if layout is Layout.PACKED and granularity.least == 1:
        parts = deal_batches(costs / np.array(speeds)[:, None], [0.0] * len(ranks))
    if not all(parts):
        bounds = _runs(costs, speeds, granularity, padded=layout is Layout.PADDED)
        parts = [range(*run) for run in pairwise(bounds)]
    dealt = dict(zip(ranks, parts, strict=True))
    return [order[list(dealt.get(rank, ()))].tolist() for rank in range(len(shares))]


def _costs(lengths: Ints) -> Floats:
    return USUAL.per_row(np.maximum(lengths, 1).astype(float))


def _runs(
    costs: Floats, speeds: Sequence[float], granularity: Granularity, *, padded: bool
) -> list[int]:
    """Each rank gets a run of neighbours, which need little padding. The last takes any remainder.

    The arithmetic is all correctly rounded, so that every host finds the same bounds.
    """
    count, step, least = len(costs), granularity.step, granularity.least
    each, sums = costs.tolist(), [0.0, *np.cumsum(costs).tolist()]

    def fill(level: float) -> list[int]:
        bounds = [0]
        for k, speed in enumerate(speeds):
            start, room, later = bounds[-1], level * speed, len(speeds) - 1 - k
            end = bisect_right(sums, sums[start] + room) - 1
            size = int(room / each[start]) if padded else end - start
            size = min(size, count - start - least * later)
            bounds.append(start + max(size // step * step if later else size, least))
        return bounds

    low, high = 0.0, 2 * count * each[0] / min(speeds)
    while high - low > 1e-3 * high and high > each[-1]:
        middle = (low + high) / 2
        low, high = (low, middle) if fill(middle)[-1] == count else (middle, high)
    return fill(high)
