"""Made-up devices that answer a balancer's sizes with timings, without any clock."""

from collections import deque
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np

from balancedp.planning.balancer import Balancer
from balancedp.planning.history import Timing
from balancedp.planning.plan import Granularity
from balancedp.planning.solver import solve

BATCH = 128


@dataclass
class Rig:
    """Device k takes `fixed[k] + n / speeds[k]` milliseconds, and adds `tolls[k]` to the step."""

    speeds: list[float]
    seed: int = 0
    fixed: float | list[float] = 0.0
    tolls: float | list[float] = 0.0
    noise: float = 0.01  # each device's time is off by up to this fraction
    bell: bool = False  # `noise` is the standard deviation of the log time instead
    power: float = 1.0  # time grows with this power of a sample's length
    tells_scale: bool = True
    warm_up: float | list[float] = 0.0  # milliseconds added to a device's first run of a shape
    lag: int = 0  # steps before the balancer sees a timing
    crowding: float = 1.0  # how much slower each device runs when it is not alone
    guess: list[float] | None = None
    grain: Granularity = Granularity()  # noqa: RUF009

    def __post_init__(self):
        self.speeds = list(self.speeds)
        self.balancer = Balancer(self.guess or [1.0] * len(self.speeds))
        self.random = np.random.default_rng(self.seed)
        self._shapes, self._pending = set(), deque()

    def step(self, total=BATCH, length=1.0):
        scale = length if self.tells_scale else 1.0
        sizes = self.balancer.sizes(total, self.grain, scale)
        assert sum(sizes) == total
        used = np.array(sizes) > 0
        shapes = [(k, size, length) for k, size in enumerate(sizes)]
        cold = np.array([shape not in self._shapes for shape in shapes])
        self._shapes.update(shapes)
        busy = (self._busy(sizes, length) * self._jitter() + cold * used * self.warm_up) / 1000
        link = used * self.tolls / 1000
        whole = busy.max() + link.sum()
        crowded = self.crowding > 1 and used.sum() > 1
        self._pending.append(Timing(sizes, tuple(busy), tuple(link), whole, scale, crowded))
        while len(self._pending) > self.lag:
            self.balancer.observe(self._pending.popleft())
        return sizes

    def run(self, steps, total=BATCH):
        return [self.step(total) for _ in range(steps)]

    def loss(self, *splits):
        """How much longer these splits take than the best ones would, without noise."""
        best = {total: self._best_time(total) for total in set(map(sum, splits))}
        return sum(map(self._time, splits)) / sum(best[sum(sizes)] for sizes in splits) - 1

    def _best_time(self, total):
        count = len(self.speeds)
        fixed, per_sample = np.zeros(count) + self.fixed, 1 / np.array(self.speeds)
        some = any(np.atleast_1d(self.tolls)) or self.crowding > 1
        times = []
        for members in range(1 if some else count, count + 1):
            for team in map(list, combinations(range(count), members)):
                sizes = np.zeros(count, dtype=int)
                sizes[team] = solve(fixed[team], per_sample[team], total, self.grain)
                times.append(self._time(sizes))
        return min(times)

    def _time(self, sizes):
        return self._busy(sizes, 1.0).max() + ((np.array(sizes) > 0) * self.tolls).sum()

    def _busy(self, sizes, length):
        counts = np.array(sizes)
        busy = (self.fixed + counts / self.speeds * length**self.power) * (counts > 0)
        return busy * (self.crowding if np.count_nonzero(counts) > 1 else 1.0)

    def _jitter(self):
        if self.bell:
            return self.random.lognormal(0, self.noise, len(self.speeds))
        return 1 + self.random.uniform(-self.noise, self.noise, len(self.speeds))


def moves(splits):
    """How often the sizes change."""
    return sum(before != after for before, after in pairwise(splits))
