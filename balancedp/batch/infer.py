"""This module learns the rules from three passes: two unequal pieces, and their union."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.labels import LabelCounter, Origin
from balancedp.batch.rules import Count, Join, Rule, Rules, for_output
from balancedp.batch.tree import Path, parts, walk

ReductionOption = str | Mapping[Any, str]


@dataclass(frozen=True)
class Trial:
    """A trial is one of the three passes, with what it returned."""

    size: int
    value: Any
    counter: LabelCounter
    user_count: Callable[[Path], float | None]


def close(actual: Tensor, expected: Tensor, tolerance: float, scale: float = 0.0) -> bool:
    if actual.shape != expected.shape:
        return False
    actual, expected = _wide(actual), _wide(expected)
    return bool((actual - expected).norm() <= tolerance * max(scale, float(expected.norm())))


def _wide(tensor: Tensor) -> Tensor:
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().cpu().to_dense().to(dtype)


class RuleInference:
    """An inference compares the trials, output by output, and gives each output a rule."""

    def __init__(
        self, trials: Sequence[Trial], reduction: ReductionOption, dim: int, tolerance: float
    ) -> None:
        self._trials, self._reduction = trials, reduction
        self._dim, self._tolerance = dim, tolerance
        self.rules: Rules = {}
        self._visit((), [trial.value for trial in trials])

    def piece_coefficients(self, path: Path, values: Sequence[Tensor]) -> list[float] | None:
        """The result is what each piece counts for in a scalar.

        It is None if the reduction was stated, or if the scalar is no mean or sum.
        """
        rule = self.rules.get(path)
        if rule is None or for_output(self._reduction, path) in ("mean", "sum"):
            return None
        if rule.join is Join.SUM:
            return [1.0, 1.0]
        counts = self._counts(path, values, rule.count) if rule.join is Join.MEAN else []
        return [count / sum(counts) for count in counts] if any(counts) else None

    def check_rows(self) -> None:
        """This marks as coupled each output whose rows depend on the other samples."""
        first, second, union = (dict(walk(trial.value, result=True)) for trial in self._trials)
        for path, rule in self.rules.items():
            if rule.join is Join.ALONG:
                rows = torch.cat([first[path], second[path]], rule.dim)
                if not close(rows, union[path], self._tolerance):
                    self.rules[path] = Rule(Join.COUPLED)

    def _counts(self, path: Path, values: Sequence[Tensor], count: Count) -> list[float]:
        """The result has the two pieces' denominators."""
        pieces = self._trials[:2]
        if count is Count.USER:
            return [trial.user_count(path) or 0.0 for trial in pieces]
        if count is Count.LABELS:
            origins = [t.counter.origin(v) for t, v in zip(pieces, values, strict=False)]
            return [float(o.labels[0].count) if o.labels else 0.0 for o in origins]
        return [trial.size for trial in pieces]

    def _visit(self, path: Path, values: list[Any]) -> None:
        first, second, union = values
        if all(isinstance(value, Tensor) for value in values):
            self.rules[path] = self._tensor_rule(path, values)
            return
        if all(type(value) in (list, tuple) for value in values) and (
            len(union) == len(first) + len(second) > 0
        ):
            self.rules[path] = Rule(Join.ITEMS)
            return
        contents = [parts(value, result=True) for value in values]
        # Results of different structure get no rule here, and an error when they are joined.
        for key in contents[2] or ():
            if all(each is not None and key in each for each in contents):
                self._visit((*path, key), [each[key] for each in contents if each])

    def _tensor_rule(self, path: Path, values: list[Tensor]) -> Rule:
        first, second, union = (value.shape for value in values)
        if not len(first) == len(second) == len(union):
            return Rule(Join.COUPLED)
        dims = [d for d in range(len(union)) if union[d] == first[d] + second[d]]
        growing = [d for d in dims if union[d]]
        if len(growing) > 1:
            return Rule(Join.COUPLED)  # such as the similarities of all pairs
        if dims:
            usual = [d for d in dims if d == self._dim % len(union)]
            dim = (growing or usual or dims)[0]
            rows = {
                s[dim] / t.size for s, t in zip((first, second, union), self._trials, strict=True)
            }
            return Rule(Join.ALONG, dim, rows=rows.pop() if len(rows) == 1 else 0)
        if not first == second == union:
            return Rule(Join.COUPLED)
        stated = for_output(self._reduction, path)
        if stated == "sum":
            return Rule(Join.SUM, stated=True)
        rule = self._scalar_rule(path, values)
        if stated != "mean":
            return rule
        if rule.join is Join.MEAN:
            return replace(rule, guards=frozenset())
        if self._trials[0].user_count(path) is not None:
            return Rule(Join.MEAN, count=Count.USER)
        labels = self._trials[2].counter.origin(values[2]).labels
        return Rule(Join.MEAN, count=Count.LABELS if labels and labels[0].mean else Count.SAMPLES)

    def _scalar_rule(self, path: Path, values: list[Tensor]) -> Rule:
        first, second, union = wide = [_wide(value) for value in values]
        origins = [trial.counter.origin(v) for trial, v in zip(self._trials, values, strict=True)]
        labels = origins[2].labels
        mixed = self._others_vary(origins)
        scale = max((float(v.norm()) for v in wide if v.isfinite().all()), default=0.0)
        has_user_count = self._trials[0].user_count(path) is not None

        def is_mean(count: Count) -> bool:
            counts = self._counts(path, values, count)
            terms = [v * (n / sum(counts)) for v, n in zip(wide, counts, strict=False) if n]
            return bool(terms) and close(torch.stack(terms).sum(0), union, self._tolerance, scale)

        blank = not scale or not union.isfinite().all()
        is_sum = close(first + second, union, self._tolerance, scale)
        if not (values[2].is_floating_point() or values[2].is_complex()):
            if torch.equal(first, union) and torch.equal(second, union):
                return Rule(Join.CONSTANT if scale else Join.ZERO)
            counts = values[2].dtype != torch.bool and torch.equal(first + second, union)
            return Rule(Join.SUM if counts else Join.COUPLED)
        if origins[2].curved:
            return Rule(Join.COUPLED)
        if has_user_count and (blank or is_mean(Count.USER)):
            return Rule(Join.MEAN, count=Count.USER)
        if len(labels) == 1 and labels[0].mean and not mixed and (blank or is_mean(Count.LABELS)):
            return Rule(Join.MEAN, count=Count.LABELS)
        if blank:
            return Rule(Join.ZERO if union.isfinite().all() else Join.UNCLEAR)

        by_labels = bool(labels) and is_mean(Count.LABELS)
        if is_sum:
            # Beside a piece with no labels, a sum and a mean over labels are the same.
            return Rule(Join.UNCLEAR if by_labels and mixed else Join.SUM)
        by_samples = is_mean(Count.SAMPLES)
        has_mean = any(each.mean for each in labels)
        if not by_labels and not has_mean:
            return Rule(Join.MEAN if by_samples else Join.COUPLED)
        if not by_labels and not by_samples:
            return Rule(Join.COUPLED)
        guards = {Count.LABELS} if has_mean or len(labels) > 1 or by_samples else set()
        if mixed if has_mean else by_samples:
            guards.add(Count.SAMPLES)
        count = Count.LABELS if has_mean or mixed or not by_samples else Count.SAMPLES
        return Rule(Join.MEAN, count=count, guards=frozenset(guards))

    def _others_vary(self, origins: Sequence[Origin]) -> bool:
        """They do if anything but the losses over labels, and constants, went into the value."""
        if len({len(origin.others) for origin in origins}) > 1:
            return True
        columns = zip(*(origin.others for origin in origins), strict=True)
        return not all(close(a, u, 1e-7) and close(b, u, 1e-7) for a, b, u in columns)


def has_sums(rules: Rules) -> bool:
    return any(rule.join is Join.SUM and not rule.stated for rule in rules.values())


def confirm_sums(rules: Rules, twice: Rules) -> Rules:
    """`twice` comes from the same samples twice over, on which a true sum doubles."""
    refuted = [
        path
        for path, rule in rules.items()
        if rule.join is Join.SUM and twice.get(path, rule).join not in (Join.SUM, Join.ZERO)
    ]
    return {**rules, **dict.fromkeys(refuted, Rule(Join.COUPLED))}


def merge(old: Rules, new: Rules) -> Rules:
    """The result is what two batches show together."""
    return {**old, **{p: _merged(old[p], rule) if p in old else rule for p, rule in new.items()}}


def _merged(old: Rule, new: Rule) -> Rule:
    if old.join is Join.UNCLEAR or (old.join is Join.ZERO and new.join is not Join.UNCLEAR):
        return new
    if new.join in (Join.UNCLEAR, Join.ZERO) or old.join is Join.COUPLED:
        return old
    if old.join is not new.join:
        return Rule(Join.COUPLED)
    if old.join is Join.ALONG:
        return new if old.rows == new.rows or old.dim != new.dim else replace(new, rows=0)
    # Where denominators are in proportion, they all fit. The batch that told them apart counts.
    return old if (new.guards and not old.guards) or new.count is Count.USER else new
