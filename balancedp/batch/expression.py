"""This module turns a tracer's records into one expression for each scalar.

The many spellings of a loss come down to `add`, `mul`, `div` and `maximum` over reductions.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.denominators import Amount
from balancedp.batch.tracing import Reduction, ScalarOp, ScalarTracer, count_labels

NUMBER, TENSOR = "number", "tensor"
_MOST_NODES, _DEEPEST = 20_000, 64  # beyond these, an expression counts as one unknown tensor
_OPERATORS = {"add": operator.add, "mul": operator.mul, "div": operator.truediv}

# A reduction's op, what it counts, which of the reductions like that it is, and how many there are.
CountKey = tuple[str, str, int, int]


@dataclass(eq=False)
class Expression:
    """An expression is a number, a tensor of unknown origin, a reduction, or an op on others."""

    op: str
    operands: tuple["Expression", ...] = ()
    given: Any = None  # the value, unless the pass never computed it in this form
    reduction: Reduction | None = None
    # Autograd does not see it as the tracer did, so it must not be computed again from its parts.
    sealed: bool = False
    origin: object = field(default_factory=object)  # copies and casts keep it
    nodes: int = 1
    depth: int = 1

    @property
    def value(self) -> Any:
        if self.given is None:
            self.given = functools.reduce(_OPERATORS[self.op], (e.value for e in self.operands))
        return self.given

    def walk(self) -> Iterator["Expression"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()

    def count(self) -> tuple[Any, Amount]:
        """The result is what a mean divided by, after a key that equal counts may share."""
        assert self.reduction is not None
        divisor = self.reduction.divisor
        if isinstance(divisor, tuple):
            return (id(divisor[0]), divisor[1], id(divisor[2])), count_labels(*divisor)
        if isinstance(divisor, Tensor):
            return self.origin, divisor.detach().sum()
        return float(divisor), float(divisor)


class Expressions:
    """This table has the expression behind each tensor that a tracer recorded."""

    def __init__(self, tracer: ScalarTracer) -> None:
        self._known: dict[int, Expression] = {}
        self._reductions: list[Expression] = []
        for record in tracer.records:
            if isinstance(record, Reduction):
                made = Expression(f"{record.op}()", (), record.result, record)
                self._reductions.append(made)
            else:
                made = self._from_op(record)
            made.sealed |= record.result.requires_grad and not record.grad_enabled
            self._known[id(record.result)] = made
        for column in tracer.columns:
            made = Expression(f"{column.op}()", (), column.result, column)
            self._known.setdefault(id(column.result), made)

    def of(self, value: Any) -> Expression:
        if not isinstance(value, Tensor):
            return Expression(NUMBER, (), value)
        return self._known.get(id(value)) or Expression(TENSOR, (), value)

    @functools.cached_property
    def totals(self) -> dict[CountKey, Expression]:
        """These are the sums and means, which include any count that the pass made."""
        alike: dict[tuple[str, str], list[Expression]] = {}
        for each in self._reductions:
            assert each.reduction is not None
            if each.reduction.op in ("sum", "mean"):
                kind = "floats" if each.value.is_floating_point() else "integers"
                kind = "labels" if isinstance(each.reduction.divisor, tuple) else kind
                alike.setdefault((each.reduction.op, kind), []).append(each)
        return {
            (*kind, k, len(group)): each
            for kind, group in alike.items()
            for k, each in enumerate(group)
        }

    def counted(self, key: CountKey) -> Amount:
        total = self.totals[key]
        assert total.reduction is not None
        if key[1] == "labels":
            return total.count()[1]
        value: Tensor = total.value.detach()
        return value if key[0] == "sum" else value * total.reduction.size

    def _from_op(self, record: ScalarOp) -> Expression:
        values = [*record.args, *(record.kwargs[k] for k in ("other", "min") if k in record.kwargs)]
        operands = [self.of(v) for v in values if isinstance(v, Tensor | int | float)]
        if record.before is not None:
            operands[0].given = record.before
        made = _normal_form(record, operands)
        if made.given is not record.result:
            made = replace(made, given=record.result)
        if not record.result.requires_grad:  # as after `detach`
            made.sealed |= any(_is_tracked(each.given) for each in operands)
        too_large = made.nodes > _MOST_NODES or made.depth > _DEEPEST
        return Expression(TENSOR, (), record.result) if too_large else made


def _normal_form(record: ScalarOp, operands: list[Expression]) -> Expression:
    op, first, options = record.op, operands[0], record.kwargs
    single = all(not isinstance(e.given, Tensor) or e.given.numel() == 1 for e in operands)
    if op == "copy" and (record.result.is_floating_point() or not first.value.is_floating_point()):
        return first
    if first.op == "stack" and op in ("sum", "mean"):
        total = _add(*first.operands)
        return total if op == "sum" else _div(total, _number(len(first.operands)))
    if first.op == "stack" and op == "getitem" and isinstance(record.args[1], int):
        return first.operands[record.args[1]]
    if not single or options.get("rounding_mode") or options.get("max") is not None:
        return _node("other", *operands)
    if op in ("sum", "mean", "getitem"):
        return first
    if op == "neg":
        return _mul(first, _number(-1))
    if op == "reciprocal":
        return _div(_number(1), first)
    if len(operands) != 2:
        return _node(op, *operands)
    if op in ("rsub", "rdiv"):
        op, operands = op[1:], operands[::-1]
    left, right = operands
    if op in ("add", "sub"):
        factor = options.get("alpha", 1) * (-1 if op == "sub" else 1)
        return _add(left, right if factor == 1 else _mul(right, _number(factor)))
    if op in ("mul", "div"):
        return (_mul if op == "mul" else _div)(left, right)
    is_floor = op == "clamp" and (len(record.args) < 3 or record.args[1] is not None)
    return _node("maximum" if is_floor else op, left, right)


def _add(*terms: Expression) -> Expression:
    flat = [part for term in terms for part in (term.operands if term.op == "add" else [term])]
    made = Expression("add", tuple(flat), sealed=any(term.sealed for term in terms))
    made.nodes = sum(term.nodes for term in terms)
    made.depth = max(term.depth + (term.op != "add") for term in terms)
    return made


def _mul(left: Expression, right: Expression) -> Expression:
    for factor, other in ((left, right), (right, left)):
        if factor.op == "div" and factor.operands[0].op == NUMBER:  # total * (1 / count)
            return _node("div", _node("mul", other, factor.operands[0]), factor.operands[1], factor)
    return _node("mul", left, right)


def _div(left: Expression, right: Expression) -> Expression:
    if right.op == "mul":
        for count, factor in (right.operands, right.operands[::-1]):
            if factor.op == NUMBER:  # total / (count.clamp(min=1) * channels)
                return _node("div", _node("div", left, factor), count, right)
    return _node("div", left, right)


def _node(op: str, *parts: Expression) -> Expression:
    """A division's third part is the expression that it replaces."""
    operands = parts[:2] if op == "div" else parts
    nodes, depth = sum(e.nodes for e in operands) + 1, max(e.depth for e in operands) + 1
    return Expression(op, operands, sealed=any(e.sealed for e in parts), nodes=nodes, depth=depth)


def _number(value: float) -> Expression:
    return Expression(NUMBER, (), value)


def _is_tracked(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad
