"""This module finds the rule for an output whose shape does not follow the batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from balancedp.batch.dataflow import SAMPLES, DataflowTracer
from balancedp.batch.denominators import in_proportion
from balancedp.batch.derivation import Derivation, approximation
from balancedp.batch.expression import CountKey
from balancedp.batch.formula import ANYTHING, Formula, Scaling, read, trusted_mean
from balancedp.batch.rules import Count, Join, Rule
from balancedp.batch.tree import Path
from balancedp.hardware.devices import CPU


@dataclass(frozen=True)
class Trial:
    """A trial is one of the three passes, with what it returned."""

    size: int
    value: object
    tracer: DataflowTracer
    user_count: Callable[[Path], float | None]
    # A scalar's gradient by something that all three share, or None if that cannot be had.
    gradient: Callable[[Path], Tensor | None]
    cheap_gradient: bool = False


def error_of(actual: Tensor, expected: Tensor, scale: float = 0.0) -> float:
    """The error is relative to the larger of `scale` and the norm of `expected`."""
    actual, expected = _wide(actual), _wide(expected)
    agree = (actual == expected) | (actual.isnan() & expected.isnan())  # masked logits are infinite
    difference = float((actual - expected).masked_fill(agree, 0).norm().nan_to_num(math.inf))
    expected = expected[expected.isfinite()]
    return difference and difference / (max(scale, float(expected.norm())) or math.ulp(0))


def _wide(tensor: Tensor) -> Tensor:
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().cpu().to_dense().to(dtype)


class ScalarInference:
    """An inference takes one output's values on two pieces and on their union.

    The formula decides where the tracer could follow it. Elsewhere values and gradients do.
    """

    def __init__(
        self,
        trials: Sequence[Trial],
        derivation: Derivation,
        path: Path,
        values: Sequence[Tensor],
        tolerance: float,
    ) -> None:
        self._trials, self._derivation, self._path = trials, derivation, path
        self._outputs, self._tolerance = values, tolerance
        self._wide = [_wide(value) for value in values]
        self._scale = max((float(v.norm()) for v in self._wide if v.isfinite().all()), default=0.0)
        self._user = [trial.user_count(path) for trial in trials[:2]]
        self._gradients: list[Tensor | None] | None = None

    def rule(self, stated: str | None) -> Rule:
        if stated == "sum":
            return Rule(Join.SUM, stated=True)
        whole = self._outputs[2]
        rule = (
            self._of_floats()
            if whole.is_floating_point() or whole.is_complex()
            else self._of_integers()
        )
        if stated != "mean":
            return rule
        if rule.join is Join.MEAN and rule.unchecked is None:
            return replace(rule, stated=True)
        if self._user[0] is not None:
            return Rule(Join.MEAN, count=Count.USER, stated=True)
        formula = trusted_mean(self._derivation.expressions[2], whole)
        return Rule(Join.MEAN, stated=True).with_formula(formula)

    def _of_integers(self) -> Rule:
        first, second, union = self._wide
        if torch.equal(first, union) and torch.equal(second, union):
            return Rule(Join.CONSTANT if self._scale else Join.ZERO)
        counts = self._outputs[2].dtype != torch.bool and torch.equal(first + second, union)
        return Rule(Join.SUM if counts else Join.COUPLED)

    def _of_floats(self) -> Rule:
        whole = self._outputs[2]
        formula = self._derivation.formula(self._outputs)
        if formula.scaling not in (Scaling.OPAQUE, Scaling.COUPLED):
            return self._by_formula(formula)
        if None in self._user and (near := approximation(formula)) is not None:
            return replace(self._by_formula(near, exact=False), unchecked=Scaling.COUPLED)
        if whole.numel() == 1:
            return self._by_values(formula)
        same = all(error_of(v, whole) <= self._tolerance for v in self._outputs[:2])
        if same and SAMPLES not in self._trials[2].tracer.sources(whole):
            return Rule(Join.MEAN)  # such as a parameter
        return self._by_values(Formula("", Scaling.OPAQUE, ops=ANYTHING))

    def _by_formula(self, formula: Formula, *, exact: bool = True) -> Rule:
        rule = Rule(Join.SUM if formula.scaling is Scaling.SUM else Join.MEAN).with_formula(formula)
        tables = self._derivation.expressions
        found = [
            read([formula], value, table, (), trial.size, apart=False)
            for value, table, trial in zip(self._outputs, tables, self._trials[:2], strict=False)
        ]
        columns = list(zip(*(each[0].denominators for each in found if each), strict=False))
        if len(columns) > 1 and not in_proportion(columns, CPU):
            return replace(rule, apart=True)
        if not (exact and self._trials[2].cheap_gradient):
            return rule
        coefficients = [1.0, 1.0]
        if rule.join is Join.MEAN:
            counts = [float(each.terms) for each in columns[0]] if columns else []
            if len(counts) < 2 or not all(counts) or columns[0][0].floor or columns[0][0].offset:
                return rule
            coefficients = [count / sum(counts) for count in counts]
        # A backward of the user's own need not be the derivative of what was traced.
        return rule if self._gradient_error(coefficients) <= self._tolerance else Rule(Join.COUPLED)

    def _by_values(self, formula: Formula) -> Rule:
        unchecked = Rule(Join.MEAN, unchecked=formula.scaling)
        opaque, union = formula.scaling is Scaling.OPAQUE, self._wide[2]
        blank = not self._scale or not union.isfinite().all()
        if None not in self._user and (blank or self._error(self._user) <= self._tolerance):
            return replace(
                unchecked, count=Count.USER, unchecked=None if opaque else formula.scaling
            )
        if blank:
            return Rule(Join.ZERO if union.isfinite().all() else Join.UNCLEAR)
        counts: dict[CountKey | None, list[float]] = {}
        counts.update(self._derivation.counts().items())
        counts[None] = [trial.size for trial in self._trials[:2]]
        errors = {key: self._error(each) for key, each in counts.items()}
        best = min(errors.values())
        fitting = tuple(k for k, e in errors.items() if e <= min(self._tolerance, 2 * best + 1e-7))
        # Beside a piece with nothing to count, a sum and a mean are the same.
        if not fitting and self._error(None) <= self._tolerance:
            summed = replace(unchecked, join=Join.SUM)
            return (
                Rule(Join.SUM).with_formula(replace(formula, scaling=Scaling.SUM))
                if opaque
                else summed
            )
        if not fitting:
            return Rule(Join.COUPLED)
        if not all(counts[fitting[0]]) and self._error(None) <= self._tolerance and not opaque:
            return Rule(Join.UNCLEAR)
        if opaque and fitting[0] is not None and formula.ops != ANYTHING:
            return Rule(Join.MEAN).with_formula(replace(formula, counts=fitting))
        if fitting[0] is None:
            return unchecked
        return unchecked.with_formula(Formula("", Scaling.OPAQUE, ops=ANYTHING, counts=fitting[:1]))

    def _error(self, counts: Sequence[float | None] | None) -> float:
        """This is how far a mean by `counts`, or with None a sum, is from the union's."""
        coefficients = [1.0, 1.0]
        if counts is not None:
            total = sum(count or 0.0 for count in counts)
            coefficients = [(count or 0.0) / (total or math.inf) for count in counts]
        terms = [value * c for value, c in zip(self._wide, coefficients, strict=False) if c]
        error = error_of(torch.stack(terms).sum(0), self._wide[2], self._scale) if terms else 1.0
        if error > self._tolerance:
            return math.inf
        return max(error, self._gradient_error(coefficients))

    def _gradient_error(self, coefficients: Sequence[float]) -> float:
        """Gradients differ between samples where values hardly do."""
        if self._gradients is None:
            single = self._outputs[2].numel() == 1
            self._gradients = [t.gradient(self._path) if single else None for t in self._trials]
        *pieces, whole = self._gradients
        terms = [g * c for g, c in zip(pieces, coefficients, strict=True) if c and g is not None]
        if (
            whole is None
            or not whole.isfinite().all()
            or len({t.shape for t in (*terms, whole)}) > 1
        ):
            return 0.0
        return error_of(torch.stack(terms).sum(0), whole) if terms else 0.0
