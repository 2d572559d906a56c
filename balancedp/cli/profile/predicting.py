"""From each device's curve to the time of any split, and to the best one."""

import itertools
import statistics
from collections.abc import Sequence

import numpy as np

from balancedp.cli.profile.results import Chores, Point
from balancedp.planning.costs import Costs, Team, team_of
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
        self.host = statistics.median(point.host for point in large)
        self.in_pieces = curve[-1].passes > 1
        # After micro-batches no gradient has left early, so one whole pass must be among these.
        self._large = curve[-max(3, 1 + sum(point.passes > 1 for point in curve)) :]

    def seconds(self, samples: int) -> float:
        """Between the measured points, since a card that is not full is far from a line."""
        return float(np.interp(samples, self._samples, self._seconds))

    def after(self, samples: int) -> float:
        sizes, afters = zip(*((point.samples, point.after) for point in self._large), strict=True)
        return float(np.interp(samples, sizes, afters))


class Forecast:
    """For one batch size. A device with an empty curve cannot take part."""

    def __init__(
        self,
        curves: Sequence[Sequence[Point]],
        total: int,
        grain: Grain,
        chores: Chores | None = None,
    ) -> None:
        """`chores` are needed where the curves are staggered."""
        self._lanes = {place: _Lane(curve) for place, curve in enumerate(curves) if curve}
        self._count, self._total, self._grain = len(curves), total, grain
        self._host = statistics.median(lane.host for lane in self._lanes.values())
        self._chores = chores

    def seconds(self, sizes: Sizes) -> float:
        """The weights go out and, once all devices are done, the last gradients come back."""
        team = team_of(sizes)
        ends = self._ends(team, sizes)
        if self._chores is None:
            afters = (self._lanes[place].after(sizes[place]) for place in team)
            return max(ends.values()) + sum(afters) + self._host
        # Those who finish early return their gradients meanwhile, one device at a time.
        returned = 0.0
        for place in sorted(ends.keys() - {0}, key=ends.__getitem__):
            journey = max(0.0, self._lanes[place].after(sizes[place]) - self._finish(0))
            returned = max(returned + journey, ends[place])
        latest = max(returned, ends.get(0, 0.0))
        return latest + self._chores.term * (len(team) - 1) + self._host

    def alone(self, place: int) -> float:
        """With the module on that device, so that no weights travel."""
        lane = self._lanes[place]
        # A device that is given the module and the whole batch has nothing to add up.
        finish = self._finish(place) if lane.in_pieces or not lane.before else 0.0
        return lane.seconds(self._total) + finish + self._host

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
        for place, end in self._ends(team, near).items():
            lane = self._lanes[place]
            per_sample[place], knee[place] = lane.slope, end / lane.slope - near[place]
            copies = lane.before + lane.after(near[place])
            toll[place] = copies if self._chores is None else self._chores.term
        # The same delay for all moves no split, and keeps every fixed cost positive.
        return Costs(per_sample, knee - min(0.0, (knee * per_sample).min()) / per_sample, toll)

    def _ends(self, team: Team, sizes: Sizes) -> dict[int, float]:
        """When each device is done. If staggered: when the step would end for its sake alone."""
        lanes = {place: self._lanes[place] for place in team}
        starts = start_times({k: lane.before for k, lane in lanes.items()}, bool(self._chores))
        ends = {place: starts[place] + lane.seconds(sizes[place]) for place, lane in lanes.items()}
        if self._chores is None:
            return ends
        if len(team) > 1 and 0 in team:  # the others' own steps included it
            ends[0] += self._chores.packing
        return {place: end + lanes[place].after(sizes[place]) for place, end in ends.items()}

    def _finish(self, place: int) -> float:
        """The end of a step in which no gradient has to travel, at that device's pace."""
        home = self._lanes.get(0)
        return home.after(self._total) * self._lanes[place].slope / home.slope if home else 0.0


def start_times(copies: dict[int, float], staggered: bool) -> dict[int, float]:
    """When each device has its weights, by position.

    In a `staggered` step they are relayed, at the pace of the slowest link so far. Otherwise the
    first device sends them in turn, and so starts last.
    """
    if staggered:
        return dict(zip(copies, itertools.accumulate(copies.values(), max), strict=True))
    starts = dict(zip(copies, np.cumsum(list(copies.values())).tolist(), strict=True))
    return {place: start if place else sum(copies.values()) for place, start in starts.items()}
