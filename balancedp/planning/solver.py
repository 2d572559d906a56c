"""This module finds the split that minimises the latest finish.

Times have the form fixed + per_sample * n.
"""

import numpy as np
from numpy.typing import NDArray

from balancedp.planning.plan import Granularity

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# A search narrows its interval by 48 bits: in wide rounds, unless many devices make those slow.
_WIDE, _NARROW = [np.linspace(0, 1, 65)] * 8, [np.linspace(0, 1, 9)] * 16


def finish_times(fixed: Floats, per_sample: Floats, sizes: Ints) -> Floats:
    """The result says when each device is done. An idle device costs nothing."""
    return np.where(sizes > 0, fixed + per_sample * sizes, 0.0)


def solve(fixed: Floats, per_sample: Floats, total: int, granularity: Granularity) -> Ints:
    """This finds the best legal sizes; a device gets 0 where it would only delay the others.

    The answer is exact where `granularity.step` divides `total`. Otherwise the remainder joins the
    piece that it delays least.
    """
    units, extra = divmod(total, granularity.step)
    sizes = np.zeros(len(fixed), dtype=np.int64)
    if units < 2 * granularity.units:
        sizes[np.argmin(fixed + per_sample * total)] = total
        return sizes
    sizes = (
        _share_units(fixed, per_sample * granularity.step, units, granularity.units)
        * granularity.step
    )
    sizes[np.argmin(np.where(sizes > 0, fixed + per_sample * (sizes + extra), np.inf))] += extra
    return sizes


def solve_with_all(fixed: Floats, per_sample: Floats, total: int, granularity: Granularity) -> Ints:
    """This is like `solve`, but every device gets a piece if there are enough samples."""
    rest = total - granularity.least * len(fixed)
    if rest < 0:
        return solve(fixed, per_sample, total, granularity)
    begun = fixed + per_sample * granularity.least
    return granularity.least + solve(begun, per_sample, rest, Granularity(granularity.step))


def _share_units(fixed: Floats, per_unit: Floats, units: int, least: int) -> Ints:
    most_devices = units // least

    def capacity(deadlines: Floats) -> Floats:
        counts = np.floor((deadlines[:, None] - fixed) / per_unit + 1e-9)
        return np.where(counts >= least, np.minimum(counts, units), 0)

    # Narrow down the earliest deadline that the devices can meet together.
    # `late` starts well past it, since a large fixed cost can round the samples' time away.
    early, late = fixed.min(), 2 * (fixed + per_unit * units).min()
    for fractions in _WIDE if len(fixed) <= 64 else _NARROW:
        deadlines = early * (1 - fractions) + late * fractions
        capacities = capacity(deadlines)
        usable = np.sort(capacities)[:, -most_devices:] if most_devices < len(fixed) else capacities
        enough = usable.sum(axis=1) >= units
        first = 1 + np.argmax(enough[1:])
        early, late = deadlines[first - 1], deadlines[first]
        if capacities[first].sum() == units:
            break  # no earlier deadline has room for other counts
    counts: Ints = capacities[first].astype(np.int64)

    order = np.argsort(-counts, kind="stable")
    counts[order[np.searchsorted(counts[order].cumsum(), units) + 1 :]] = 0
    while surplus := int(counts.sum()) - units:
        spare = np.flatnonzero(counts > least)[::-1]  # on a tie, earlier devices keep theirs
        latest_first = np.argsort(-(fixed + per_unit * counts)[spare], kind="stable")
        counts[spare[latest_first[:surplus]]] -= 1
    return counts
