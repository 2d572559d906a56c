"""This module predicts the time of any split from each device's curve, and finds the best one."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from balancedp.cli.profile.results import FirstDeviceCosts, Point
from balancedp.planning.costs import Costs, Team, team_of
from balancedp.planning.plan import Granularity, Sizes, equal_split, proportional_split

_ROUNDS = 6  # of moving the solver's lines onto the curves
_FORWARD = 1 / 3  # of a pass
_UNQUEUED = 1 / 4  # of the workers' forward launches, before every device has a backlog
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
        self.host = statistics.median(point.host for point in curve[-3:])
        self.in_pieces, self.receives = curve[-1].passes > 1, any(p.before for p in curve)
        self._curve = curve

    def seconds(self, samples: int) -> float:
        """This interpolates the points, since a card that is not full is far from a line."""
        return float(np.interp(samples, self._samples, self._seconds))

    def before(self, samples: int) -> float:
        """A larger shard hides more of the copies."""
        return float(np.interp(samples, self._samples, [point.before for point in self._curve]))

    def after(self, samples: int) -> float:
        return float(np.interp(samples, self._samples, [point.after for point in self._curve]))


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
        """The planner's own model gives the time, with lines that meet the curves at `sizes`."""
        return self._lines(team_of(sizes), sizes).step_time(sizes, 1) + self._host

    def alone(self, device_index: int) -> float:
        """This is the step's time with the module on that device, so that no parameters travel."""
        model = self._models[device_index]
        # A device that is given the module and the whole batch has nothing to add up.
        finish = self._finish(device_index) if model.in_pieces or not model.receives else 0.0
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
            costs = self._lines(team, splits[-1])
            # The same delay for all moves no split, and keeps every fixed cost positive.
            delay = -min(0.0, (costs.fixed_cost * costs.per_sample).min()) / costs.per_sample
            costs = replace(costs, fixed_cost=costs.fixed_cost + delay)
            splits.append(costs.split(team, self._total, self._granularity))
        return splits[1:]

    def _lines(self, team: Team, near: Sizes) -> Costs:
        """The result has straight lines, which meet the curves at the sizes `near`."""
        per_sample, first = np.ones(self._count), self._first_costs
        fixed_cost, sync_overhead, wait = np.zeros((3, self._count))
        models = {k: self._models[k] for k in team}
        starts = start_times({k: m.before(near[k]) for k, m in models.items()}, first is not None)
        for k, model in models.items():
            own, after = model.seconds(near[k]), model.after(near[k])
            if first is not None and len(team) > 1:
                # A device waits for its first kernels, and for all if the host is the slower.
                launching = first.launch * len(team)
                own += max(launching * _UNQUEUED, launching - own * _FORWARD)
                starts[k] = max(starts[k], first.packing)
            if first is None:
                sync_overhead[k] = after
            elif k == 0 and len(team) > 1:
                starts[k] = first.packing + max(after, first.term * (len(team) - 1))
            else:
                own += after
            per_sample[k], fixed_cost[k] = model.slope, own / model.slope - near[k]
            wait[k] = starts[k] / model.slope
        return Costs(per_sample, fixed_cost, sync_overhead, wait)

    def _finish(self, device_index: int) -> float:
        """This is the end of a step in which no gradient has to travel, at that device's speed."""
        first = self._models.get(0)
        return (
            first.after(self._total) * self._models[device_index].slope / first.slope
            if first
            else 0.0
        )


def start_times(copies: dict[int, float], staggered: bool) -> dict[int, float]:
    """The result says how long each device waits for its parameters, by device index.

    Unless the step is `staggered`, the first device sends them in turn, and so starts last.
    """
    if staggered:
        return copies
    starts = dict(zip(copies, np.cumsum(list(copies.values())).tolist(), strict=True))
    return {k: start if k else sum(copies.values()) for k, start in starts.items()}
