"""From each device's curve to the time of any split, and to the best one."""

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
        granularity: Granularity,
        first_costs: FirstDeviceCosts | None = None,
    ) -> None:
        """`first_costs` are needed where the curves are staggered."""
        self._models = {
            device_index: _DeviceModel(curve) for device_index, curve in enumerate(curves) if curve
        }
        self._count, self._total, self._granularity = len(curves), total, granularity
        self._host = statistics.median(model.host for model in self._models.values())
        self._first_costs = first_costs

    def seconds(self, sizes: Sizes) -> float:
        """The weights go out and, once all devices are done, the last gradients come back."""
        team = team_of(sizes)
        ends = self._ends(team, sizes)
        if self._first_costs is None:
            afters = (
                self._models[device_index].after(sizes[device_index]) for device_index in team
            )
            return max(ends.values()) + sum(afters) + self._host
        # Those who finish early return their gradients meanwhile, one device at a time.
        returned = 0.0
        for device_index in sorted(ends.keys() - {0}, key=ends.__getitem__):
            journey = max(
                0.0, self._models[device_index].after(sizes[device_index]) - self._finish(0)
            )
            returned = max(returned + journey, ends[device_index])
        latest = max(returned, ends.get(0, 0.0))
        return latest + self._first_costs.term * (len(team) - 1) + self._host

    def alone(self, device_index: int) -> float:
        """With the module on that device, so that no weights travel."""
        model = self._models[device_index]
        # A device that is given the module and the whole batch has nothing to add up.
        finish = self._finish(device_index) if model.in_pieces or not model.before else 0.0
        return model.seconds(self._total) + finish + self._host

    def fastest(self) -> int:
        return min(self._models, key=self.alone)

    def equal(self) -> Sizes:
        """As nn.DataParallel splits, where the wrapper can do that too."""
        sizes = equal_split(self._total, self._count)
        if all(
            not n or (k in self._models and n >= self._granularity.least)
            for k, n in enumerate(sizes)
        ):
            return sizes
        shares = [device_index in self._models for device_index in range(self._count)]
        return proportional_split(shares, self._total, self._granularity)

    def best(self) -> Sizes | None:
        """None if no split beats the fastest device alone."""
        everyone = tuple(self._models)
        teams = [everyone, *self._lines(everyone, self.equal()).smaller_teams(everyone)]
        rank_shares = [self.equal(), *(sizes for team in teams for sizes in self._approach(team))]
        shared = [sizes for sizes in rank_shares if max(sizes) < self._total]
        best = min(shared, key=self.seconds, default=None)
        goal = self.alone(self.fastest()) * (1 - _TEAM_GAIN)
        return best if best is not None and self.seconds(best) < goal else None

    def _approach(self, team: Team) -> list[Sizes]:
        rank_shares = [self.equal()]
        for _ in range(_ROUNDS):
            rank_shares.append(
                self._lines(team, rank_shares[-1]).split(team, self._total, self._granularity)
            )
        return rank_shares[1:]

    def _lines(self, team: Team, near: Sizes) -> Costs:
        """Straight lines for the solver, which meet the curves at the sizes `near`."""
        per_sample, fixed_cost, sync_overhead = (
            np.ones(self._count),
            np.zeros(self._count),
            np.zeros(self._count),
        )
        for device_index, end in self._ends(team, near).items():
            model = self._models[device_index]
            per_sample[device_index], fixed_cost[device_index] = (
                model.slope,
                end / model.slope - near[device_index],
            )
            copies = model.before + model.after(near[device_index])
            sync_overhead[device_index] = (
                copies if self._first_costs is None else self._first_costs.term
            )
        # The same delay for all moves no split, and keeps every fixed cost positive.
        return Costs(
            per_sample,
            fixed_cost - min(0.0, (fixed_cost * per_sample).min()) / per_sample,
            sync_overhead,
        )

    def _ends(self, team: Team, sizes: Sizes) -> dict[int, float]:
        """When each device is done. If staggered: when the step would end for its sake alone."""
        models = {device_index: self._models[device_index] for device_index in team}
        starts = start_times(
            {k: model.before for k, model in models.items()}, bool(self._first_costs)
        )
        ends = {
            device_index: starts[device_index] + model.seconds(sizes[device_index])
            for device_index, model in models.items()
        }
        if self._first_costs is None:
            return ends
        if len(team) > 1 and 0 in team:  # the others' own steps included it
            ends[0] += self._first_costs.packing
        return {
            device_index: end + models[device_index].after(sizes[device_index])
            for device_index, end in ends.items()
        }

    def _finish(self, device_index: int) -> float:
        """The end of a step in which no gradient has to travel, at that device's pace."""
        first_device = self._models.get(0)
        return (
            first_device.after(self._total) * self._models[device_index].slope / first_device.slope
            if first_device
            else 0.0
        )


def start_times(copies: dict[int, float], staggered: bool) -> dict[int, float]:
    """When each device has its weights, by position.

    In a `staggered` step they are relayed, at the pace of the slowest link so far. Otherwise the
    first device sends them in turn, and so starts last.
    """
    if staggered:
        return dict(zip(copies, itertools.accumulate(copies.values(), max), strict=True))
    starts = dict(zip(copies, np.cumsum(list(copies.values())).tolist(), strict=True))
    return {
        device_index: start if device_index else sum(copies.values())
        for device_index, start in starts.items()
    }
