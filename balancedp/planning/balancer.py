"""This module turns measured steps into sizes, and changes them only for a real gain."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from balancedp.planning.costs import Costs, Team, team_of
from balancedp.planning.history import History, Timing
from balancedp.planning.plan import Granularity, Sizes

_LEAST_GAIN = 0.015  # of a step: each new shape costs autotuning, compilation and allocation
_TEAM_GAIN = 0.04  # of a step, to change which devices take part
_SETTLED = 5  # measured steps after which a fit is trusted
_FIRST_TRIAL, _USUAL_TRIAL = 8, 64  # steps between trials of other devices, at first and later
_TRIAL_BUDGET = 0.01  # of the running time, that trials may cost in the long run
_WARM_UP = 1.5  # a shape's first run counts only if it took less than this many second runs
_MOST_COLD = 8  # slow first runs to ignore in a row; beyond that they are the normal cost


class Balancer:
    """A balancer chooses each device's share of a batch from the timings of earlier steps.

    Ask it for `sizes`, run the step, and let it `observe` the timing, at once or later.

    A team is the set of devices that take part. Each team has its own fit, since devices can slow
    each other down. The team that is not in use is tried again now and then.
    """

    def __init__(self, speeds: Sequence[float], *, keep_all: bool = False) -> None:
        """`speeds` is a first guess, in any unit. With `keep_all`, the team never changes."""
        self._keep_all = keep_all
        self._everyone: Team = tuple(range(len(speeds)))
        self._costs = Costs.from_speeds(np.array(speeds, dtype=float))  # behind today's sizes
        # Ranks take up a split only after their prefetched batches, too late for a burst.
        self._history = History(self._everyone, self._costs, patient=keep_all)
        self._others: dict[Team, Costs] = {}
        self._former: tuple[Costs, int, Sizes] | None = None  # before the last move
        self._splits: dict[tuple[int, Granularity], Sizes] = {}
        self._granularity = Granularity()
        self._use_all = True  # until measured, no member of the team is left out
        self._warm_up = _WarmUp()
        self._strays = 0
        self.typical_total, self._largest_work = 0, 0.0
        self._since_trial, self._trial_gap = 0, _FIRST_TRIAL
        self.steps = 0

    @property
    def team(self) -> Team:
        return self._history.team

    @property
    def settled(self) -> bool:
        """This is False while each new timing may change the sizes, and so is worth waiting for."""
        return len(self._history) >= _SETTLED and not self._history.uneasy

    @property
    def speeds(self) -> list[float]:
        """Each device's speed is relative to the fastest, on its share of a typical batch."""
        costs = self._history.costs
        sizes = np.maximum(costs.split(self._everyone, self.typical_total, Granularity()), 1)
        per_sample = costs.per_sample * (1 + costs.fixed_cost / sizes)
        return list((per_sample.min() / per_sample).tolist())

    def sizes(self, total: int, granularity: Granularity, scale: float = 1.0) -> Sizes:
        self._granularity = granularity
        if self.team != self._everyone and total * scale > 2 * self._largest_work:
            self._try(self._everyone)  # what did not pay for a small batch may for this one
        self._largest_work = max(self._largest_work, total * scale)
        return self._split(total)

    def observe(self, timing: Timing) -> None:
        self.steps += 1
        if not any(timing.sizes) or timing.scale <= 0:
            return  # an empty batch says nothing about speed
        if team_of(timing.sizes) != self.team and not self._follow_stray(timing):
            return
        self._strays = 0
        fit, timings = self._history.costs, self._warm_up.admit(timing)
        changes = [self._history.add(each, more=each is not timing) for each in timings]
        self._since_trial += bool(timings)
        if self._history.costs is fit:
            return
        if any(changes):
            self._others.clear()
            self._trial_gap = _FIRST_TRIAL
        # What would suit one short batch is no reason to change the plan for all the others.
        total, scale = self._history.typical_batch()
        self.typical_total = total
        if self._keep_all:
            self._rebalance(total, scale)
        elif not self._change_team(total, scale):
            self._rebalance(total, scale)
            self._consider_trial(timing, now=any(changes) and self.team != self._everyone)

    def _split(self, total: int) -> Sizes:
        key = total, self._granularity
        if key not in self._splits:
            if len(self._splits) > 1024:
                self._splits.clear()
            use_all = self._use_all or self._keep_all
            self._splits[key] = self._costs.split(self.team, *key, use_all=use_all)
        return self._splits[key]

    def _follow_stray(self, timing: Timing) -> bool:
        """A stray is a batch too small for the team. One is ignored; a second is the new normal."""
        if timing.sizes != self._split(sum(timing.sizes)):
            return False  # planned before the last change
        self._strays += 1
        if self._strays < 2:
            return False
        trial = self._costs.split(self.team, sum(timing.sizes), self._granularity, use_all=True)
        self._space_trials(*(self._costs.step_time(s, timing.scale) for s in (trial, timing.sizes)))
        self._join(team_of(timing.sizes), self._costs)
        self._largest_work = sum(timing.sizes) * timing.scale * 0.75
        return True

    def _rebalance(self, total: int, scale: float) -> None:
        history = self._history
        costs, now = history.costs, self._split(total)
        spent = costs.step_time(now, scale)
        # A guess gives way to any measurement; after that, a gain must stand out from the noise.
        doubt = 0.0 if self._use_all else history.noise / len(history) ** 0.5
        if self._keep_all:  # ranks are often equal, and a few steps can understate the noise
            doubt = max(history.noise, 0.5 / len(history)) / len(history) ** 0.5
        goal = spent * (1 - _LEAST_GAIN) / (1 + doubt * (2 if len(history) < 8 else 4))
        if self._use_all and len(history) >= 2:
            self._use_all = False
            self._splits = {(total, self._granularity): now}
        if self._former is not None and self._former[1] == total and len(history) >= 3:
            # A burst of load may have caused the last move, and the old sizes cost no warm-up.
            former, _, sizes = self._former
            if costs.step_time(sizes, scale) * (1 + doubt / 2) < spent * (1 - _LEAST_GAIN):
                self._costs, self._splits = former, {(total, self._granularity): sizes}
                self._former = None
                return
        if costs.lower_bound(self.team, total, scale) >= goal and not costs.lead.any():
            return
        best = costs.split(self.team, total, self._granularity, use_all=self._keep_all)
        if costs.step_time(best, scale) < goal:
            self._former = self._costs, total, now
            self._costs, self._splits = costs, {(total, self._granularity): best}
            self._use_all = False

    def _change_team(self, total: int, scale: float) -> bool:
        """This moves to a team that is clearly faster than the present one can be."""
        history = self._history
        rivals = dict(self._others)
        if len(history) >= _SETTLED:
            rivals = dict.fromkeys(history.costs.smaller_teams(self.team), history.costs) | rivals

        def best_time(team: Team, costs: Costs) -> float:
            return costs.step_time(costs.split(team, total, self._granularity), scale)

        limit = history.costs.step_time(self._split(total), scale) * (1 - _TEAM_GAIN)
        times = {
            team: best_time(team, costs)
            for team, costs in rivals.items()
            if costs.lower_bound(team, total, scale) < limit
        }
        if not times:
            return False
        winner, own = min(times, key=times.__getitem__), best_time(self.team, history.costs)
        if times[winner] >= own * (1 - _TEAM_GAIN):
            return False
        self._space_trials(own, times[winner])
        self._join(winner, rivals[winner])
        return True

    def _space_trials(self, tried: float, usual: float) -> None:
        """This stops the gap from doubling once trials with a step time of `tried` cost little."""
        affordable = int((tried / usual - 1) / _TRIAL_BUDGET)
        self._trial_gap = min(self._trial_gap, max(_USUAL_TRIAL, affordable))

    def _consider_trial(self, timing: Timing, *, now: bool) -> None:
        if not now and self._since_trial < self._trial_gap:
            return
        if self.team != self._everyone:
            self._try(self._everyone)
        elif timing.host_bound and len(self.team) > 1:
            self._try((0,))  # no fit can foresee how much faster one thread runs alone

    def _try(self, team: Team) -> None:
        self._trial_gap *= 2
        costs = self._others.get(team, self._history.costs)
        # Beside a stale fixed cost, a quick run of one sample would pass for enormous speed.
        fixed_cost = np.where(np.isin(self._everyone, self.team), costs.fixed_cost, 0.0)
        self._join(team, replace(costs, fixed_cost=fixed_cost))
        self._costs, self._use_all = costs, True

    def _join(self, team: Team, costs: Costs) -> None:
        if len(self._history):
            self._others[self.team] = self._history.costs
        self._others.pop(team, None)
        self._history = History(team, costs, self._history.noise)
        self._costs, self._splits, self._former = costs, {}, None
        self._use_all, self._since_trial = False, 0


class _WarmUp:
    """This filter holds back the first run of a shape, which pays for autotuning and allocation."""

    def __init__(self) -> None:
        self._runs: dict[Sizes, dict[float, Timing | None]] = {}  # None once a shape has repeated
        self._held: list[Timing] = []  # the steps since the last one admitted
        self._slow = False  # the latest shape to repeat had been slow the first time

    def admit(self, timing: Timing) -> list[Timing]:
        """The result has the timings to learn from, now that this one is known."""
        if len(self._runs) > 1024 or len(self._runs.get(timing.sizes, ())) > 1024:
            self._runs.clear()
        runs = self._runs.setdefault(timing.sizes, {})
        admitted = [timing]
        if timing.scale not in runs:
            # Lengths may never repeat, so waiting for each needs proof that first runs are slow.
            patience = _MOST_COLD if self._slow else 0 if runs else 1
            runs[timing.scale] = timing
            if len(self._held) < patience:
                self._held.append(timing)
                return []
        elif first := runs[timing.scale]:
            runs[timing.scale] = None
            self._slow = any(a > _WARM_UP * b for a, b in zip(first.busy, timing.busy, strict=True))
            laden = sum(first.link) - sum(timing.link) > (_WARM_UP - 1) * timing.whole
            if first in self._held and not (self._slow or laden):
                admitted = [first, timing]
        self._held.clear()
        return admitted
