"""This module models what a step costs, and which devices are worth using."""

from dataclasses import dataclass

import numpy as np

from balancedp.planning.plan import Granularity, Sizes
from balancedp.planning.solver import Floats, finish_times, solve, solve_with_all

Team = tuple[int, ...]  # positions in the device list


def team_of(sizes: Sizes) -> Team:
    return tuple(k for k, size in enumerate(sizes) if size)


@dataclass(frozen=True)
class Costs:
    """The costs are a model of a step's time, with a straight line for each device.

    Device k takes `scale * per_sample[k] * (fixed_cost[k] + n)` seconds for n samples. `scale` is
    the size of a sample. The fixed cost is counted in samples, so it stays valid when a device
    changes speed. Copies and sums that other devices' compute hides are its `wait`. A sync
    overhead is what everyone waits for because the device takes part.
    """

    per_sample: Floats
    fixed_cost: Floats
    sync_overhead: Floats
    wait: Floats | float = 0.0  # for copies and sums while others compute, also in samples

    @property
    def lead(self) -> Floats:
        return self.fixed_cost + self.wait

    @classmethod
    def from_speeds(cls, speeds: Floats) -> "Costs":
        return cls(1 / speeds, np.zeros(len(speeds)), np.zeros(len(speeds)))

    def step_time(self, sizes: Sizes, scale: float) -> float:
        counts = np.array(sizes)
        lead = self.lead if counts[1:].any() else self.fixed_cost  # it has nothing to sum
        busy = finish_times(self.per_sample * lead, self.per_sample, counts)
        return float(scale * busy.max() + self.sync_overhead[counts > 0].sum())

    def split(
        self, team: Team, total: int, granularity: Granularity, *, use_all: bool = False
    ) -> Sizes:
        """The result has the best sizes for the devices in `team`, with zeros for the rest."""
        members = list(team)
        per_sample = self.per_sample[members]
        sizes = np.zeros(len(self.per_sample), dtype=np.int64)
        method = solve_with_all if use_all else solve
        sizes[members] = method(per_sample * self.lead[members], per_sample, total, granularity)
        return tuple(sizes.tolist())

    def smaller_teams(self, team: Team) -> list[Team]:
        """These parts of `team` may beat it: all but its worst payers, or one device alone."""
        members = np.array(team)
        # A device gives its speed and costs its sync overhead.
        per_sample = self.per_sample[members]
        ranked = members[np.lexsort((per_sample, self.sync_overhead[members] * per_sample))]
        parts = [tuple(sorted(ranked[:count].tolist())) for count in range(1, len(team))]
        fastest = int(members[np.argmin(self.per_sample[members])])
        return [part for part in dict.fromkeys([*parts, (team[0],), (fastest,)]) if part != team]

    def lower_bound(self, team: Team, total: int, scale: float) -> float:
        """This is the team's step time if samples could be cut finely; far cheaper than `split`."""
        members = list(team)
        lead = self.fixed_cost if team == (0,) else self.lead
        level = (total + lead[members].sum()) / (1 / self.per_sample[members]).sum()
        return float(scale * level + self.sync_overhead[members].sum())
