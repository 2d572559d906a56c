"""This module checks a real pass's scalar against what the probe learnt, and reads its counts."""

import enum
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.denominators import Amount, Denominator, nonzero
from balancedp.batch.expression import NUMBER, CountKey, Expression, Expressions
from balancedp.batch.tracing import READ_ZERO

ANYTHING = frozenset({"*"})
_TINY = 1e-30  # as a floor, it turns a batch with no terms into 0 and not NaN


class Scaling(enum.Enum):
    """A scaling says how the whole batch's value of an expression follows from the pieces'."""

    CONSTANT = enum.auto()
    SUM = enum.auto()
    MEAN = enum.auto()
    PADDED = enum.auto()  # a sum with a floor or an offset, which makes it safe to divide by
    INVERSE = enum.auto()  # one over a sum
    OPAQUE = enum.auto()  # the tracer could not see into it, but it may be a mean or a sum
    COUPLED = enum.auto()  # something in it is neither


@dataclass(frozen=True)
class Formula:
    """A formula is the form of an expression, with the scaling of each of its parts."""

    op: str
    scaling: Scaling
    operands: tuple["Formula", ...] = ()
    ops: frozenset[str] | None = None  # in place of `operands`, the ops that it may consist of
    repeats: bool = False  # a loop adds any number of these
    bounds: tuple[float, float] = -math.inf, math.inf  # of a number, for the scaling to hold
    frozen: bool = False  # a tensor of 0 that takes no gradient
    floor: float = 0.0
    offset: float = 0.0
    # The rest describe a whole scalar.
    mixing: frozenset[str] = frozenset()  # ops that were seen to leave it a mean or a sum
    counts: tuple[CountKey | None, ...] = ()  # that fit an opaque mean; None is the samples


@dataclass(frozen=True)
class Reading:
    """A reading is what one piece's scalar turned out to be."""

    formula: int  # among its rule's
    constants: tuple[float, ...]  # that must be the same in every piece
    denominators: tuple[Denominator, ...]


@dataclass(frozen=True)
class _Match:
    """A match pairs a formula with an expression of that form."""

    formula: Formula
    expression: Expression
    operands: tuple["_Match", ...] = ()

    def walk(self) -> Iterator["_Match"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()


@dataclass(frozen=True)
class _Term:
    """A term is one mean in a scalar, or a constant, which has no denominator."""

    key: Hashable  # terms with equal keys have equal denominators
    denominator: Denominator | None
    value: Callable[[], Any]  # it is computed only if it is needed, and is finite if it is empty
    plain: bool = True  # its divisor is its terms, also where those are 0

    def times(self, change: Callable[[Any], Any]) -> "_Term":
        return replace(self, value=lambda: change(self.value()))


def read(
    formulas: Sequence[Formula],
    value: Tensor,
    expressions: Expressions,
    mixing: Sequence[str],
    size: int,
    *,
    apart: bool,
) -> tuple[Reading, Tensor] | None:
    """The result is None if `value`, from `size` samples, has none of these forms.

    The tensor stands in for `value`. It is finite where a mean has no terms and, with `apart`, it
    has an entry for each denominator.
    """
    expression = expressions.of(value)
    for position, formula in enumerate(formulas):
        match = _match(formula, expression)
        if match is None or any(key and key not in expressions.totals for key in formula.counts):
            continue
        on_host = [each.expression.value for each in match.walk() if _is_host_count(each.formula)]
        harmless = {READ_ZERO} if formula.counts or 0 in on_host else set()
        if formula.ops != ANYTHING and not formula.mixing.union(harmless).issuperset(mixing):
            continue
        if size > 1 and 1 in on_host:  # Python's `max(count, 1)` shows only as a 1
            return None
        constants = tuple(
            float(each.expression.value)
            for each in match.walk()
            if (each.formula.op, each.formula.scaling) == (NUMBER, Scaling.CONSTANT)
        )
        found: tuple[list[Denominator], Tensor] | None = [], value
        if formula.counts:
            counts = [expressions.counted(key) if key else float(size) for key in formula.counts]
            denominators = [Denominator.of(wide(count, value)) for count in counts]
            is_safe = formula.counts[0] is not None and formula.counts[0][1] == "labels"
            found = unless_empty(value, denominators, is_safe=is_safe)
        elif formula.scaling is not Scaling.SUM:
            found = _means(match, value, size, apart)
        return found and (Reading(position, constants, tuple(found[0])), found[1])
    return None


def trusted_mean(expressions: Expressions, value: Tensor) -> Formula | None:
    """A mean that cannot be read counts by the labels of its first cross-entropy, if it has one."""
    origins = {each.origin for each in expressions.of(value).walk()}
    keys = [k for k, e in expressions.totals.items() if k[1] == "labels" and e.origin in origins]
    return Formula("", Scaling.OPAQUE, ops=ANYTHING, counts=(keys[0],)) if keys else None


def _is_host_count(formula: Formula) -> bool:
    return (formula.op, formula.scaling) == (NUMBER, Scaling.SUM)


def _match(formula: Formula, expression: Expression) -> _Match | None:
    if formula.ops is not None:
        fits = formula.ops == ANYTHING or all(e.op in formula.ops for e in expression.walk())
        return _Match(formula, expression) if fits else None
    if formula.op != expression.op:
        return None
    if formula.op == NUMBER and not formula.bounds[0] <= expression.value <= formula.bounds[1]:
        return None
    if formula.frozen and expression.value.requires_grad:
        return None
    found: list[_Match] = []
    for part in formula.operands:
        start = len(found)
        while len(found) < len(expression.operands) and (part.repeats or len(found) == start):
            if (match := _match(part, expression.operands[len(found)])) is None:
                break
            found.append(match)
        if len(found) == start:
            return None
    complete = len(found) == len(expression.operands)
    return _Match(formula, expression, tuple(found)) if complete else None


def _means(
    match: _Match, value: Tensor, size: int, apart: bool
) -> tuple[list[Denominator], Tensor] | None:
    terms = _terms(match, value, match.expression.sealed)
    means = [term for term in terms or () if term.denominator is not None]
    if terms is None or (apart and match.expression.sealed):
        return None
    # A constant must count once in all, which coefficients do only if they add up to 1.
    by_samples = _Term(float(size), Denominator.of(float(size)), float)
    shared = means[0] if means and not apart and all(t.plain for t in means) else by_samples
    groups: dict[Hashable, list[_Term]] = {}
    for position, term in enumerate(terms):
        if term.denominator is None:
            term = replace(term, key=shared.key, denominator=shared.denominator)
        on_host = isinstance(term.key, float)  # equal in this piece, but perhaps not in the next
        groups.setdefault(position if on_host else term.key, []).append(term)
    denominators = [each[0].denominator for each in groups.values() if each[0].denominator]
    if not apart and all(isinstance(d.terms, float) and d.terms for d in denominators):
        return denominators, value
    if match.expression.sealed:
        is_safe = all(t.plain for t in means) or all(d.floor or d.offset for d in denominators)
        return unless_empty(value, denominators, is_safe=is_safe)
    parts = [
        _like(functools.reduce(operator.add, (term.value() for term in group)), value)
        for group in (groups.values() if apart else [terms])
    ]
    return denominators, torch.stack(parts) if apart else parts[0]


def _terms(match: _Match, like: Tensor, sealed: bool) -> list[_Term] | None:
    """The result is None if a denominator takes a gradient, which couples the samples."""
    formula, expression = match.formula, match.expression
    if formula.scaling is Scaling.CONSTANT:
        return [_Term(None, None, lambda: expression.value)]
    if expression.reduction is not None:
        key, count = expression.count()
        denominator = Denominator.of(wide(count, like))
        return [_Term(key, denominator, lambda: _zero_if_empty(expression.value, count))]
    if any(each.formula.scaling is Scaling.SUM for each in match.operands):
        return _quotient(match, like, sealed)
    means = [m for m in match.operands if formula.op == "add" or m.formula.scaling is Scaling.MEAN]
    found = [_terms(each, like, sealed) for each in means]
    if None in found:
        return None
    terms = [term for each in found for term in each or ()]
    if formula.op == "nan_to_num":
        return [_with_floor(term.times(torch.nan_to_num)) for term in terms]
    if formula.op == "add":
        return terms
    [factor] = [each.expression for each in match.operands if each is not means[0]]
    scale = operator.mul if formula.op == "mul" else operator.truediv
    return [term.times(lambda mean: scale(mean, factor.value)) for term in terms]


def _quotient(match: _Match, like: Tensor, sealed: bool) -> list[_Term] | None:
    total, under = match.operands
    if match.formula.op == "mul":  # by a number that is one over a count
        number = next(m for m in match.operands if m.formula.scaling is Scaling.INVERSE)
        count = 1 / (number.expression.value or math.inf)
        return [_Term(count, Denominator.of(count), lambda: match.expression.value)]
    floor, offset, used = under.formula.floor, under.formula.offset, under.expression.value
    if isinstance(used, Tensor) and used.requires_grad:
        return None
    padded, counts = under.formula.scaling is Scaling.PADDED, _unpadded(under)
    terms = wide(functools.reduce(operator.add, (count.value for count in counts)), like)
    divisor = wide(used, like) if padded else terms
    safe = divisor if sealed else nonzero(divisor)
    key = terms if isinstance(terms, float) else (*(c.origin for c in counts), floor, offset)
    denominator = Denominator(terms, safe, floor, offset)
    plain = isinstance(terms, float) and terms > 0 and not padded
    return [_Term(key, denominator, lambda: total.expression.value / safe, plain)]


def _unpadded(match: _Match) -> list[Expression]:
    if match.formula.scaling is not Scaling.PADDED:
        return [match.expression] * (match.formula.scaling is Scaling.SUM)
    return [count for operand in match.operands for count in _unpadded(operand)]


def _with_floor(term: _Term) -> _Term:
    if term.denominator is None or term.denominator.floor:
        return term
    return replace(term, denominator=replace(term.denominator, floor=_TINY))


def wide(count: Any, like: Tensor) -> Amount:
    if not isinstance(count, Tensor):
        return float(count)
    dtype = torch.promote_types(like.real.dtype, torch.float32)
    return (count.reshape(()) if count.dim() else count).to(dtype)


def unless_empty(
    value: Tensor, denominators: list[Denominator], *, is_safe: bool
) -> tuple[list[Denominator], Tensor]:
    """Unless it `is_safe`, an empty mean's backward may give NaN, so the host must leave it out."""
    if is_safe:
        return denominators, _zero_if_empty(value, denominators[0].divisor)
    known = [replace(d, terms=float(d.terms), divisor=float(d.divisor)) for d in denominators]
    return known, value if known[0].divisor else torch.zeros_like(value)


def _zero_if_empty(mean: Tensor, count: Amount) -> Tensor:
    if isinstance(count, Tensor):
        return mean.masked_fill((count == 0).to(mean.device), 0)
    return mean if count else mean.masked_fill(torch.ones_like(mean, dtype=torch.bool), 0)


def _like(part: Any, value: Tensor) -> Tensor:
    if not isinstance(part, Tensor):
        return torch.full_like(value, part)
    return (part if part.shape == value.shape else part.reshape(value.shape)).to(value)
