"""This module keeps the recent steps of one set of devices, and fits the costs that they imply."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from balancedp.planning.costs import Costs, Team
from balancedp.planning.plan import Sizes
from balancedp.planning.solver import Floats

WINDOW = 64  # steps remembered
_MOST_CELLS = 24 * 1024  # steps times devices: a fit's cost, bounded by a shorter window
_RECENT = 16  # steps that give the level of times; with fewer, every step refits
_REFIT_EVERY = 4  # steps, after that
_RUNS = np.arange(3, 9)  # a change of speed shows as a run of this many unusual steps
_BURST = 4  # steps; a neighbour's load is alike over fewer, and so hides in their differences
_LEAST_CHANGE = 0.04  # in log time; a smaller one is left to the moving average
_FIXED_PARTS = np.linspace(0, 0.95, 39)  # candidates for the fixed part of a device's time


@dataclass(frozen=True)
class Timing:
    """A timing is one measured step, in seconds. Tuples have an entry for each device."""

    sizes: Sizes
    busy: tuple[float, ...]  # computing, without the waits before it
    link: tuple[float, ...]  # receiving parameters
    whole: float
    scale: float = 1.0  # the size of a sample, in any unit
    host_bound: bool = False  # the threads seem to have queued for the interpreter
    staggered: bool = False  # each device began after its own `link`, not after everyone's
    tail: tuple[
        float, ...
    ] = ()  # after computing: sending gradients or, on the first, summing them


class History:
    """A history fits `Costs` to one team's recent steps.

    Speeds come from comparing devices within a step, in logarithms. Whatever slows all devices
    alike, such as a longer batch, cancels there and cannot move the split.
    """

    def __init__(
        self, team: Team, prior: Costs, noise: float = 0.0, *, patient: bool = False
    ) -> None:
        """If `patient`, a change must also stand out from the bursts that have come and gone."""
        self.team = team
        self.costs = prior
        self.noise = noise  # the spread of one device's log time from step to step
        self.uneasy = False  # the last step was unusual: a change may be under way
        self._members = list(team)
        self._prior_fixed_cost = prior.fixed_cost[self._members]
        self._prior_noise = noise
        self._rows = np.empty((0, 3 * len(team) + 2))
        self._window = min(WINDOW, max(_RECENT + 8, _MOST_CELLS // len(team)))
        self._unfitted, self._staggered = 0, False
        self._past = deque[Floats](maxlen=self._window if patient else 0)  # through any changes

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, timing: Timing, *, more: bool = False) -> bool:
        """This takes a step, and says whether a device's speed has changed.

        `more` defers the fit.
        """
        sizes, busy, link = (
            np.array(values, dtype=float)[self._members]
            for values in (timing.sizes, timing.busy, timing.link)
        )
        self._staggered = timing.staggered
        if timing.staggered and timing.tail:
            link += np.array(timing.tail)[self._members]
            link -= link.min()  # what all devices wait for is the step's overhead
        overhead = max(0.0, timing.whole - (busy + link * timing.staggered).max())
        log_times = np.log(np.maximum(busy, 1e-9) / timing.scale)
        row = np.concatenate([sizes, log_times, link, [timing.scale, overhead]])
        self._rows = np.vstack([self._rows[1 - self._window :], row])
        run = self._changed_run()
        if run:
            self._rows = self._rows[-run:]
            self._prior_fixed_cost = self.costs.fixed_cost[self._members]
            self._prior_noise = self.noise
        self._unfitted += 1
        if not more and (len(self) < _RECENT or self._unfitted >= _REFIT_EVERY):
            self._refit()
            self._unfitted = 0
        return run > 0

    def typical_batch(self) -> tuple[int, float]:
        """This gives the size of a typical recent sample's batch, and the mean scale."""
        sizes, _, _, scales, _ = self._columns()
        totals = np.sort(sizes[-_RECENT:].sum(axis=1))
        return int(totals[np.searchsorted(totals.cumsum(), totals.sum() / 2)]), float(scales.mean())

    def _columns(self) -> tuple[Floats, Floats, Floats, Floats, Floats]:
        rows, count = self._rows, len(self.team)
        sizes, log_times, links = (rows[:, k * count : (k + 1) * count] for k in range(3))
        return sizes, log_times, links, rows[:, -2], rows[:, -1]

    def _rates(self, fixed_cost: Floats) -> tuple[Floats, Floats]:
        """Rates are log seconds for each sample.

        The result has each device's against its step's mean, and that mean.
        """
        sizes, log_times, *_ = self._columns()
        rates = log_times - np.log(fixed_cost + sizes)
        level = rates.mean(axis=1, keepdims=True)
        return rates - level, level

    def _changed_run(self) -> int:
        """The result is how many of the last steps belong to a new speed; 0 if none do."""
        contrasts, level = self._rates(self.costs.fixed_cost[self._members])
        scales = self._columns()[3]
        # A device that works alone can only be compared with its own past.
        series = level if len(self.team) == 1 and np.ptp(scales) == 0 else contrasts
        count = len(series)
        self.uneasy = False
        self._past.append(series[-1].copy())
        if count < 4:
            return 0
        spread = max(_spread(series), self._prior_noise * 0.7 if count < 12 else 0.0)
        spread *= 1 + 4 / count  # few steps can understate it
        offsets = series - _median(series[: max(2, count - _RUNS[-1])])
        self.uneasy = bool(np.abs(offsets[-1]).max() > max(3.5 * spread, 2 * _LEAST_CHANGE))
        runs = _RUNS[count - 2 >= _RUNS, None]
        shifts = offsets[::-1][: _RUNS[-1]].cumsum(axis=0)[runs[:, 0] - 1] / runs
        needed = np.maximum(4 * spread * (1 / runs + 1 / (count - runs)) ** 0.5, _LEAST_CHANGE)
        if len(self._past) >= _RECENT and (np.abs(shifts) > needed).any():
            needed = np.maximum(needed, 3 * _spread(np.array(self._past), _BURST))
        scores = np.abs(shifts) / needed
        best, best_score = 0, 1.0
        for k in np.flatnonzero(scores.max(axis=1) > 1):
            run, shift = int(runs[k, 0]), shifts[k]
            # A spike or two is no change: the run must start, end and mostly stay shifted.
            # The bar is set by the largest step, or noise beside a spike would clear it.
            moved = offsets[-run:] * np.sign(shift)
            shifted = moved > 0.4 * moved.max(axis=0)
            lasting = shifted[0] & shifted[-1] & (shifted.sum(axis=0) >= max(3, 0.7 * run))
            if (score := (scores[k] * lasting).max()) > best_score:
                best, best_score = run, score
        return best

    def _refit(self) -> None:
        _, _, links, scales, overheads = self._columns()
        fixed_cost = self._estimate_fixed_cost()
        contrasts, level = self._rates(fixed_cost)
        count, devices = contrasts.shape
        spread = _spread(contrasts) * (devices / max(1, devices - 1)) ** 0.5
        trust = min(1.0, count / 12) if self._prior_noise else 1.0
        self.noise = trust * spread + (1 - trust) * self._prior_noise

        centre, limit = _median(contrasts), 2.5 * self.noise
        rates = centre + np.clip(contrasts - centre, -limit, limit).mean(axis=0)
        per_sample, fixed_costs, sync_overhead = (
            array.copy()
            for array in (self.costs.per_sample, self.costs.fixed_cost, self.costs.sync_overhead)
        )
        measured = np.exp(rates + _median(level[-_RECENT:]))
        # Absent devices keep their standing beside the measured ones.
        per_sample *= np.exp(np.log(measured / per_sample[self._members]).mean())
        per_sample[self._members], fixed_costs[self._members] = measured, fixed_cost
        # The first device holds the parameters, so it is the others that cause the overhead.
        link = _median(links[-_RECENT:])
        cause = np.where(np.array(self.team) > 0, link + 1e-9, 1e-18)
        sync_overhead[self._members] = _median(overheads[-_RECENT:]) * cause / cause.sum()
        wait = self.costs.wait + np.zeros(len(sync_overhead))
        wait[self._members] = link * self._staggered / (scales.mean() * measured)
        self.costs = Costs(per_sample, fixed_costs, sync_overhead, wait)

    def _estimate_fixed_cost(self) -> Floats:
        """Each estimate comes from steps that had the same samples in different numbers."""
        sizes, log_times, _, scales, _ = self._columns()
        alike = scales == scales[-1]
        sizes, log_times = sizes[alike], log_times[alike]
        varied = np.ptp(sizes, axis=0) > 0
        known: Floats = self.costs.fixed_cost[self._members]
        if not varied.any():
            return known
        typical = sizes.mean(axis=0)
        fixed_costs = (_FIXED_PARTS / (1 - _FIXED_PARTS))[:, None] * typical
        misfit = _misfit(fixed_costs, sizes, log_times)
        # Noise looks like a fixed cost, so stay near the prior until the evidence is clear.
        noise = np.sqrt(misfit.min(axis=0) / max(1, len(sizes) - 2))
        # A few steps can lie on a line by chance, and two always do.
        noise = np.maximum(noise, max(self.noise, 0.4 / len(sizes) ** 2, 0.005))
        doubt = np.abs(
            _FIXED_PARTS[:, None] - self._prior_fixed_cost / (self._prior_fixed_cost + typical)
        )
        best = np.argmin(misfit / noise**2 + doubt * 20, axis=0)
        return np.where(varied, fixed_costs[best, np.arange(len(typical))], known)


def _misfit(fixed_costs: Floats, sizes: Floats, log_times: Floats) -> Floats:
    """The misfit is the sum of squares that each row of `fixed_costs` leaves.

    Steps with one split share the work.
    """
    groups: dict[bytes, list[int]] = {}
    for step, split in enumerate(sizes):
        groups.setdefault(split.tobytes(), []).append(step)
    counts = np.array([len(steps) for steps in groups.values()])
    means = np.array([log_times[steps].mean(axis=0) for steps in groups.values()])
    within = log_times.var(axis=0) * len(sizes) - counts @ (means - log_times.mean(axis=0)) ** 2
    splits = sizes[[steps[0] for steps in groups.values()]]
    # Single precision is far finer than the noise, and its logarithm is several times as fast.
    rates = means - np.log(np.add(fixed_costs[:, None, :], splits, dtype=np.float32))
    rates -= np.einsum("g,kgd->kd", counts / len(sizes), rates)[:, None, :]
    misfit: Floats = np.maximum(within, 0) + np.einsum("g,kgd,kgd->kd", counts, rates, rates)
    return misfit


def _median(values: Floats) -> Floats:
    """This works along the first axis; `np.median` takes ten times as long on arrays this small."""
    ordered = np.sort(values, axis=0)
    middle: Floats = (ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2
    return middle


def _spread(series: Floats, lag: int = 1) -> float:
    """The spread is the noisiest column's standard deviation.

    Neither spikes nor a lasting shift move it.
    """
    if len(series) < 2:
        return 0.0
    return float(_median(np.abs(series[lag:] - series[:-lag])).max() / 0.954)
