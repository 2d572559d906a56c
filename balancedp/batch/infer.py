"""This module learns the rules from three passes: two unequal pieces, and their union."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.derivation import Derivation
from balancedp.batch.formula import Formula, Scaling
from balancedp.batch.rules import Join, Rule, Rules, for_output
from balancedp.batch.scalars import ScalarInference, Trial
from balancedp.batch.tree import Cycles, Path, parts, walk

ReductionOption = str | Mapping[Any, str]
_MOST_FORMULAS = 8
_LOOSEST = 0.25  # a tolerance that still tells a mean from a sum


class RuleInference:
    """An inference compares the trials, output by output, and gives each output a rule."""

    def __init__(
        self,
        trials: Sequence[Trial],
        reduction: ReductionOption,
        dim: int,
        tolerance: float,
        noise: float = 0.0,
    ) -> None:
        self._trials, self._reduction = trials, reduction
        self._dim, self._tolerance, self._noise = dim, tolerance, noise
        self.rules: Rules = {}
        self._cycles = Cycles()
        self._visit((), [trial.value for trial in trials])

    def rows(self) -> Iterator[tuple[Path, Tensor, Tensor]]:
        """This yields each output that has rows: joined from the pieces, and from the union."""
        first, second, union = (dict(walk(trial.value, result=True)) for trial in self._trials)
        for path, rule in self.rules.items():
            if rule.join is Join.ALONG:
                pieces = [first[path].detach(), second[path].detach()]
                if (
                    len(
                        {
                            t.shape[: rule.dim] + t.shape[rule.dim + 1 :]
                            for t in (*pieces, union[path])
                        }
                    )
                    == 1
                ):
                    yield path, torch.cat(pieces, rule.dim), union[path].detach()

    @property
    def rows_may_mix(self) -> bool:
        return (
            any(rule.join is Join.ALONG for rule in self.rules.values())
            and self._derivation.may_mix
        )

    @cached_property
    def _derivation(self) -> Derivation:
        return Derivation([trial.tracer for trial in self._trials], self._tolerance, self._noise)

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
        if contents[2] is None or not self._cycles.enter(union):
            return
        # Results of different structure get no rule here, and an error when they are joined.
        for key in contents[2]:
            if all(each is not None and key in each for each in contents):
                self._visit((*path, key), [each[key] for each in contents if each])
        self._cycles.leave(union)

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
        tolerance = max(self._tolerance, min(self._noise, _LOOSEST))
        scalar = ScalarInference(self._trials, self._derivation, path, values, tolerance)
        return scalar.rule(for_output(self._reduction, path))


def has_scalars(rules: Rules) -> bool:
    return any(rule.join not in (Join.ALONG, Join.ITEMS) for rule in rules.values())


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
    if old.unchecked is Scaling.COUPLED:  # that may be off in this batch, and on in the next
        new = replace(new, unchecked=old.unchecked)
    if old.count is not new.count or not (old.formulas and new.formulas):
        return new
    formulas = list(old.formulas)
    for formula in new.formulas:
        alike = [each for each in formulas if _form(each) == _form(formula)]
        formulas = [each for each in formulas if each not in alike]
        formulas.append(functools.reduce(_with_evidence, alike, formula))
    if any(bool(a.counts) != bool(b.counts) for a in old.formulas for b in new.formulas):
        formulas = list(new.formulas)
    return replace(new, formulas=tuple(formulas[-_MOST_FORMULAS:]), apart=old.apart or new.apart)


def _form(formula: Formula) -> Formula:
    return replace(formula, mixing=frozenset(), counts=())


def _with_evidence(new: Formula, old: Formula) -> Formula:
    """Counts that are in proportion all fit, so the batch that told them apart decides."""
    counts = tuple(key for key in new.counts if key in old.counts) or new.counts
    return replace(new, mixing=new.mixing | old.mixing, counts=counts)
