"""From each device's curve to the time of any split, and to the best one."""

import itertools
import statistics
from collections.abc import Sequence

import numpy as np

from balancedp.cli.profile.results import Point
from balancedp.planning.costs import Costs, Team
from balancedp.planning.plan import Grain, Sizes, equal_split, proportional_split

_ROUNDS = 6  # of moving the solver's lines onto the curves
_TEAM_GAIN = 0.02  # of a step; for less, one device alone is the simpler advice


class _Lane:
    """One device's part in a step."""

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
        self.after = statistics.median(point.after for point in large)
        self.host = statistics.median(point.host for point in large)

    def seconds(self, samples: int) -> float:
        """Between the measured points, since a card that is not full is far from a line."""
        return float(np.interp(samples, self._samples, self._seconds))


class Forecast:
    """For one batch size. A device with an empty curve cannot take part."""

    def __init__(self, curves: Sequence[Sequence[Point]], total: int, grain: Grain) -> None:
        self._lanes = {place: _Lane(curve) for place, curve in enumerate(curves) if curve}
        self._count, self._total, self._grain = len(curves), total, grain
        self._host = statistics.median(lane.host for lane in self._lanes.values())
        self._staggered = any(point.staggered for curve in curves for point in curve)
        # What is left of a step's end when no gradient has to travel.
        self._finish = self._lanes[0].after if 0 in self._lanes else 0.0

    def seconds(self, sizes: Sizes) -> float:
        """The weights go out and, once all devices are done, the last gradients come back."""
        lanes = {place: lane for place, lane in self._lanes.items() if sizes[place]}
        starts = start_times({place: lane.before for place, lane in lanes.items()}, self._staggered)
        ends = {place: starts[place] + lane.seconds(sizes[place]) for place, lane in lanes.items()}
        latest = max(ends.values())
        if self._staggered:  # those who finish early return their gradients meanwhile
            returned = 0.0
            for place in sorted(ends.keys() - {0}, key=ends.__getitem__):
                returned = max(returned, ends[place]) + lanes[place].after
            return max(returned, latest) + self._finish * (0 in lanes) + self._host
        return latest + sum(lane.after for lane in lanes.values()) + self._host

    def alone(self, place: int) -> float:
        """With the module on that device, so that no weights travel."""
        return self._lanes[place].seconds(self._total) + self._finish + self._host

    def fastest(self) -> int:
        return min(self._lanes, key=self.alone)

    def equal(self) -> Sizes:
        """As nn.DataParallel splits, where the wrapper can do that too."""
        sizes = equal_split(self._total, self._count)
        if all(not n or (k in self._lanes and n >= self._grain.least) for k, n in enumerate(sizes)):
            return sizes
        shares = [place in self._lanes for place in range(self._count)]
        return proportional_split(shares, self._total, self._grain)

    def best(self) -> Sizes | None:
        """None if no split beats the fastest device alone."""
        everyone = tuple(self._lanes)
        teams = [everyone, *self._lines(everyone, self.equal()).smaller_teams(everyone)]
        splits = [self.equal(), *(sizes for team in teams for sizes in self._approach(team))]
        shared = [sizes for sizes in splits if max(sizes) < self._total]
        best = min(shared, key=self.seconds, default=None)
        goal = self.alone(self.fastest()) * (1 - _TEAM_GAIN)
        return best if best is not None and self.seconds(best) < goal else None

    def _approach(self, team: Team) -> list[Sizes]:
        splits = [self.equal()]
        for _ in range(_ROUNDS):
            splits.append(self._lines(team, splits[-1]).split(team, self._total, self._grain))
        return splits[1:]

    def _lines(self, team: Team, near: Sizes) -> Costs:
        """Straight lines for the solver, which meet the curves at the sizes `near`."""
        per_sample, knee, toll = np.ones(self._count), np.zeros(self._count), np.zeros(self._count)
        starts = start_times({place: self._lanes[place].before for place in team}, self._staggered)
        for place in team:
            lane = self._lanes[place]
            finish = starts[place] + lane.seconds(near[place])
            per_sample[place], knee[place] = lane.slope, finish / lane.slope - near[place]
            toll[place] = lane.after + (0 if self._staggered else lane.before)
        # The same delay for all moves no split, and keeps every fixed cost positive.
        return Costs(per_sample, knee - min(0.0, (knee * per_sample).min()) / per_sample, toll)


def start_times(copies: dict[int, float], staggered: bool) -> dict[int, float]:
    """When each device has its weights, by position.

    In a `staggered` step they are relayed, at the pace of the slowest link so far. Otherwise the
    first device sends them in turn, and so starts last.
    """
    if staggered:
        return dict(zip(copies, itertools.accumulate(copies.values(), max), strict=True))
    starts = dict(zip(copies, np.cumsum(list(copies.values())).tolist(), strict=True))
    return {place: start if place else sum(copies.values()) for place, start in starts.items()}
