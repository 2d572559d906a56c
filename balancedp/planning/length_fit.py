"""This module learns what a pass costs in time and memory, as a function of rows and length."""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from balancedp.planning.footprint import Footprint
from balancedp.planning.lengths import PassCost
from balancedp.planning.solver import Floats

# A transformer's pass costs about as much as this many tokens, and attention doubles a token's cost
# at some thousands.
USUAL = PassCost(fixed=128.0, linear=1.0, quadratic=2e-4)
_USUAL = np.array([USUAL.fixed, USUAL.linear, USUAL.quadratic])
_REMEMBERED, _RECENT = 48, 3  # steps
_PULL = 3e-4  # towards the usual costs, which decides whatever the steps leave open
_NOISE, _SHIFT = 0.05, 1.3  # of a step's time; two steps beyond the second mean a new speed
Shape = tuple[float, float]  # a pass's rows and length


class CostFit:
    """A fit follows one device's steps, no two of which need have the same shapes."""

    def __init__(self) -> None:
        self._loads, self._seconds = (
            deque[Floats](maxlen=_REMEMBERED),
            deque[float](maxlen=_REMEMBERED),
        )
        # A step has a row for each pass that was timed: its load, over its part of the time.
        self._rows = deque[Floats](maxlen=_REMEMBERED)
        self._leads = deque[float](maxlen=2 * _RECENT - 1)
        self._terms: Floats | None = None
        self.steps = 0

    @property
    def cost(self) -> PassCost | None:
        if self._terms is None:
            return None
        fixed, linear, quadratic = self._terms.tolist()
        return PassCost(fixed, linear, quadratic, statistics.median_low(self._leads))

    def observe(
        self, pieces: Sequence[Shape], seconds: float, lead: float = 0.0, each: Sequence[float] = ()
    ) -> None:
        """`each` pass's own time, in any unit, tells the terms apart far sooner than their sum."""
        if seconds <= 0 or not pieces:
            return
        passes = np.array([(1, rows * length, rows * length**2) for rows, length in pieces], float)
        load, timed = passes.sum(0), len(each) == len(pieces) and min(each) > 0
        self.steps += 1
        if self.steps == 2:  # the first paid for warming up
            self._loads.clear()
            self._seconds.clear()
            self._rows.clear()
        self._rows.append(passes * sum(each) / np.array(each)[:, None] if timed else load[None])
        self._loads.append(load)
        self._seconds.append(seconds)
        self._leads.append(lead)
        loads = np.array(self._loads, dtype=float)
        self._follow_shift(loads)
        times = np.array(self._seconds)
        rows = np.concatenate(self._rows) / np.repeat(times, list(map(len, self._rows)))[:, None]
        shape = _fit(rows * _USUAL) * _USUAL
        self._terms = shape * np.median((times / (loads @ shape))[-2 * _RECENT + 1 :])

    def _follow_shift(self, loads: Floats) -> None:
        """Older steps still show the costs' proportions, once they are brought to the new speed."""
        if self._terms is None or len(loads) <= _RECENT:
            return
        ratios = np.array(self._seconds)[-2:] / (loads[-2:] @ self._terms)
        if ratios.min() > _SHIFT or ratios.max() < 1 / _SHIFT:
            for k in range(len(loads) - 2):
                self._seconds[k] *= float(ratios.mean())


def _fit(rows: Floats) -> Floats:
    """The result's terms are positive, and bring each row's sum near 1. Stalls count for little."""
    unit = 1 / np.median(rows.sum(1))
    rows, weights, terms = rows * unit, np.ones(len(rows)), np.ones(3)
    for _ in range(4):
        weighted = rows * weights[:, None]
        # A term that has proved large is held back less.
        pull = _PULL / np.maximum(terms, 1) ** 2
        terms = np.linalg.solve(weighted.T @ rows + np.diag(pull), weighted.sum(0) + pull)
        terms = np.maximum(terms, 0.02 * terms[1] if terms[1] > 0 else 0.02)
        weights = 1 / np.maximum(1, np.abs(rows @ terms - 1) / _NOISE)
    fitted: Floats = terms * unit
    return fitted


def with_guesses(fits: Sequence[CostFit], speeds: Sequence[float]) -> list[PassCost]:
    """A device that has not been timed is taken to be like one that has, but for its `speeds`."""
    pairs = [(fit.cost, speed) for fit, speed in zip(fits, speeds, strict=True)]
    known, its_speed = next(((cost, speed) for cost, speed in pairs if cost), (USUAL, 1.0))
    return [cost or at_speed(known, speed / its_speed) for cost, speed in pairs]


def at_speed(cost: PassCost, speed: float) -> PassCost:
    return PassCost(cost.fixed / speed, cost.linear / speed, cost.quadratic / speed)


@dataclass(frozen=True)
class LengthFootprint:
    """This footprint knows how a sample's memory goes with its length."""

    footprint: Footprint  # at `length`
    length: float
    terms: tuple[float, float, float]  # a sample's constant, linear and quadratic parts; sum 1

    @classmethod
    def fit(
        cls, long: Footprint, length: float, short: Footprint | None, fraction: float
    ) -> "LengthFootprint":
        """`short` was measured at this `fraction` of the length."""
        if short is None or short.rough != long.rough or not 0 < fraction < 1:
            return cls(long, length, (0.0, 1.0, 0.0))
        ratio = short.per_sample.max() / max(long.per_sample.max(), 1e-9)
        quadratic = float(np.clip((fraction - ratio) / (fraction - fraction**2), 0, 1))
        constant = float(np.clip((ratio - fraction) / (1 - fraction), 0, 1))
        return cls(long, length, (constant, 1 - constant - quadratic, quadratic))

    def factors(self, lengths: Floats) -> Floats:
        """A sample of each length needs this many times the memory of a measured one."""
        x = lengths / self.length
        factors: Floats = self.terms[0] + x * (self.terms[1] + x * self.terms[2])
        return factors

    def at(self, length: float) -> Footprint:
        return self.footprint.scaled(float(self.factors(np.array(length))))
