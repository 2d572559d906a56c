"""This module predicts the time of any split from each device's curve, and finds the best one."""

import itertools
import statistics
from collections.abc import Sequence

import numpy as np

from balancedp.cli.profile.results import FirstDeviceCosts, Point
from balancedp.planning.costs import Costs, Team, team_of
from balancedp.planning.plan import Granularity, Sizes, equal_split, proportional_split

_ROUNDS = 6  # of moving the solver's lines onto the curves
_TEAM_GAIN = 0.02  # of a step; for less, one device alone is the simpler advice


class _DeviceModel:
    """This model predicts one device's part in a step."""

    def __init__(self, curve: Sequence[Point]) -> None:
        self._samples = np.array([point.samples for point in curve], dtype=float)
        # Noise must not make more samples look quicker.
        self._seconds = np.minimum.accumulate([point.seconds for point in reversed(curve)])[::-1]
        self.slope = float(self._seconds[-1] / self._samples[-1])
        if len(curve) > 1:
            self.slope = max(np.polyfit(self._samples, self._seconds, 1)[0], self.slope / 20)
        # With few samples the device waits for the host, which hides in these three.
        large = curve[-3:]
        self.before = statistics.median(point.before for point in large)
        self.host = statistics.median(point.host for point in large)
        self.in_pieces = curve[-1].passes > 1
        # After micro-batches no gradient has left early, so one whole pass must be among these.
        self._large = curve[-max(3, 1 + sum(point.passes > 1 for point in curve)) :]

    def seconds(self, samples: int) -> float:
        """This interpolates the points, since a card that is not full is far from a line."""
        return float(np.interp(samples, self._samples, self._seconds))

    def after(self, samples: int) -> float:
        sizes, afters = zip(*((point.samples, point.after) for point in self._large), strict=True)
        return float(np.interp(samples, sizes, afters))


class Forecast:
    """A forecast predicts step times for one batch size.

    A device with an empty curve cannot take part.
    """

    def __init__(
        self,
        curves: Sequence[Sequence[Point]],
        total: int,
        granularity: Granularity,
        first_costs: FirstDeviceCosts | None = None,
    ) -> None:
        """`first_costs` are needed where the curves are staggered."""
        self._models = {k: _DeviceModel(curve) for k, curve in enumerate(curves) if curve}
        self._count, self._total, self._granularity = len(curves), total, granularity
        self._host = statistics.median(model.host for model in self._models.values())
        self._first_costs = first_costs

    def seconds(self, sizes: Sizes) -> float:
        """The parameters go out and, once all devices are done, the last gradients come back."""
        team = team_of(sizes)
        ends = self._ends(team, sizes)
        if self._first_costs is None:
            afters = (self._models[k].after(sizes[k]) for k in team)
            return max(ends.values()) + sum(afters) + self._host
        # Those who finish early return their gradients meanwhile, one device at a time.
        returned = 0.0
        for k in sorted(ends.keys() - {0}, key=ends.__getitem__):
            journey = max(0.0, self._models[k].after(sizes[k]) - self._finish(0))
            returned = max(returned + journey, ends[k])
        latest = max(returned, ends.get(0, 0.0))
        return latest + self._first_costs.term * (len(team) - 1) + self._host

    def alone(self, device_index: int) -> float:
        """This is the step's time with the module on that device, so that no parameters travel."""
        model = self._models[device_index]
        # A device that is given the module and the whole batch has nothing to add up.
        finish = self._finish(device_index) if model.in_pieces or not model.before else 0.0
        return model.seconds(self._total) + finish + self._host

    def fastest(self) -> int:
        return min(self._models, key=self.alone)

    def equal(self) -> Sizes:
        """This splits as nn.DataParallel does, where the wrapper can do that too."""
        sizes = equal_split(self._total, self._count)
        if all(
            not n or (k in self._models and n >= self._granularity.least)
            for k, n in enumerate(sizes)
        ):
            return sizes
        shares = [k in self._models for k in range(self._count)]
        return proportional_split(shares, self._total, self._granularity)

    def best(self) -> Sizes | None:
        """The result is None if no split beats the fastest device alone."""
        everyone = tuple(self._models)
        teams = [everyone, *self._lines(everyone, self.equal()).smaller_teams(everyone)]
        splits = [self.equal(), *(sizes for team in teams for sizes in self._approach(team))]
        shared = [sizes for sizes in splits if max(sizes) < self._total]
        best = min(shared, key=self.seconds, default=None)
        goal = self.alone(self.fastest()) * (1 - _TEAM_GAIN)
        return best if best is not None and self.seconds(best) < goal else None

    def _approach(self, team: Team) -> list[Sizes]:
        splits = [self.equal()]
        for _ in range(_ROUNDS):
            splits.append(self._lines(team, splits[-1]).split(team, self._total, self._granularity))
        return splits[1:]

    def _lines(self, team: Team, near: Sizes) -> Costs:
        """The solver gets straight lines, which meet the curves at the sizes `near`."""
        per_sample = np.ones(self._count)
        fixed_cost, sync_overhead = np.zeros(self._count), np.zeros(self._count)
        for k, end in self._ends(team, near).items():
            model = self._models[k]
            per_sample[k], fixed_cost[k] = (model.slope, end / model.slope - near[k])
            copies = model.before + model.after(near[k])
            sync_overhead[k] = copies if self._first_costs is None else self._first_costs.term
        # The same delay for all moves no split, and keeps every fixed cost positive.
        return Costs(
            per_sample,
            fixed_cost - min(0.0, (fixed_cost * per_sample).min()) / per_sample,
            sync_overhead,
        )

    def _ends(self, team: Team, sizes: Sizes) -> dict[int, float]:
        """The result says when each device is done.

        If the step is staggered, it says when the step would end for that device's sake alone.
        """
        models = {k: self._models[k] for k in team}
        starts = start_times(
            {k: model.before for k, model in models.items()}, bool(self._first_costs)
        )
        ends = {k: starts[k] + model.seconds(sizes[k]) for k, model in models.items()}
        if self._first_costs is None:
            return ends
        if len(team) > 1 and 0 in team:  # the others' own steps included it
            ends[0] += self._first_costs.packing
        return {k: end + models[k].after(sizes[k]) for k, end in ends.items()}

    def _finish(self, device_index: int) -> float:
        """This is the end of a step in which no gradient has to travel, at that device's speed."""
        first = self._models.get(0)
        return (
            first.after(self._total) * self._models[device_index].slope / first.slope
            if first
            else 0.0
        )


def start_times(copies: dict[int, float], staggered: bool) -> dict[int, float]:
    """The result says when each device has its parameters, by device index.

    In a `staggered` step they pass along a chain, at the speed of the slowest link so far.
    Otherwise the first device sends them in turn, and so starts last.
    """
    if staggered:
        return dict(zip(copies, itertools.accumulate(copies.values(), max), strict=True))
    starts = dict(zip(copies, np.cumsum(list(copies.values())).tolist(), strict=True))
    return {k: start if k else sum(copies.values()) for k, start in starts.items()}
