"""This module reads what a whole batch's scalar counts for, from its one pass and with no probe."""

import enum
from dataclasses import dataclass

import torch
from torch import Tensor

from balancedp.batch.denominators import Amount, Denominator, nonzero
from balancedp.batch.expression import NUMBER, TENSOR, Expression
from balancedp.batch.formula import unless_empty, wide


class Basis(enum.Enum):
    """A basis is what the batches of a window are weighted by."""

    SUM = "is a sum"
    TOKENS = "is a mean over labels or a mask"
    LENGTH = "counts by the batch's length"
    USER = "counts by loss_count"
    EMPTY = "is a 0 that stands for no terms"


@dataclass(frozen=True)
class Counted:
    """This is one batch's scalar, with what it counts for."""

    basis: Basis
    value: Tensor  # finite, where it has no terms
    denominator: Denominator | None = None
    others: tuple[Denominator, ...] = ()  # of all its means, if it has several
    mixed: bool = False  # it has a sum beside them
    opaque: bool = False  # the tracer could not see how it was made


def count(expression: Expression, length: int, *, numbers_count: bool, is_mean: bool) -> Counted:
    """A mean counts by its tokens, if it shows any, and otherwise by the batch's `length`.

    With `numbers_count`, a denominator that the host worked out is a count of tokens too. A scalar
    that `is_mean` is never taken for a sum.
    """
    value, means = expression.value, _means(expression)
    found = [(mean, each) for mean in means if (each := _denominator(mean, value)) is not None]
    masked = [pair for pair in found if isinstance(pair[1].terms, Tensor)]
    others = tuple(each for _, each in found) if len(found) > 1 else ()
    mixed = bool(means) and any(map(_is_tracked_sum, _beside_means(expression, means)))
    if expression.op == "mul" and any(e.op == NUMBER and not e.value for e in expression.operands):
        return Counted(Basis.EMPTY, value)
    for mean, denominator in (masked or found * numbers_count)[:1]:
        if mean is expression and mean.op == "div" and not mean.sealed:
            value = (mean.operands[0].value / nonzero(denominator.divisor)).to(value.dtype)
            return Counted(Basis.TOKENS, value.reshape(expression.value.shape), denominator)
        labels = all(m.reduction and isinstance(m.reduction.divisor, tuple) for m, _ in masked)
        (denominator,), value = unless_empty(value, [denominator], is_safe=labels)
        return Counted(Basis.TOKENS, value, denominator, others, mixed)
    if not (is_mean or means) and _is_sum(expression):
        return Counted(Basis.SUM, value)
    opaque = not means and any(
        _is_tracked(each) and each.op == TENSOR for each in expression.walk()
    )
    return Counted(Basis.LENGTH, value, Denominator.of(float(length)), others, mixed, opaque)


def _means(expression: Expression) -> list[Expression]:
    if expression.op == "mean()":
        return [expression]
    quotient = expression.op == "div" and _is_sum(expression.operands[0])
    if quotient and not _is_tracked(expression.operands[1]):
        return [expression]
    return [mean for operand in expression.operands for mean in _means(operand)]


def _beside_means(expression: Expression, means: list[Expression]) -> list[Expression]:
    if any(expression is mean for mean in means):
        return []
    return [expression, *(e for part in expression.operands for e in _beside_means(part, means))]


def _is_tracked_sum(expression: Expression) -> bool:
    return expression.op == "sum()" and _is_tracked(expression)


def _is_sum(expression: Expression) -> bool:
    if expression.op == "mul":
        others = [each for each in expression.operands if each.op != NUMBER]
        return len(others) == 1 and _is_sum(others[0])
    if expression.op == "add":
        terms = [each for each in expression.operands if each.op != NUMBER or each.value]
        return bool(terms) and all(map(_is_sum, terms))
    return expression.op == "sum()"


def _is_tracked(expression: Expression) -> bool:
    return isinstance(expression.given, Tensor) and expression.given.requires_grad


def _denominator(mean: Expression, like: Tensor) -> Denominator | None:
    if mean.reduction is not None:
        return Denominator.of(wide(mean.count()[1], like))
    under = mean.operands[1]
    counts = [each for each in under.operands if each.op != NUMBER]
    numbers = [float(each.value) for each in under.operands if each.op == NUMBER]
    divisor = _detached(wide(under.value, like))
    if under.op in ("maximum", "add") and len(counts) == len(numbers) == 1:
        floor, offset = (numbers[0], 0.0) if under.op == "maximum" else (0.0, numbers[0])
        return Denominator(_detached(wide(counts[0].value, like)), divisor, floor, offset)
    is_count = under.op == NUMBER or any(each.op == "sum()" for each in under.walk())
    return Denominator.of(divisor) if is_count else None


def _detached(amount: Amount) -> Amount:
    return amount.detach() if isinstance(amount, torch.Tensor) else amount
