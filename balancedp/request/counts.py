"""This module gives each scalar of a whole batch its rule and its count, as its pass ends."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from torch import Tensor

from balancedp.batch.counting import Basis, Counted, count
from balancedp.batch.denominators import Denominator
from balancedp.batch.expression import TENSOR, Expression, Expressions
from balancedp.batch.formula import Reading
from balancedp.batch.rules import Count, Join, Piece, Rule, for_output
from balancedp.batch.split import Batch
from balancedp.batch.tracing import ScalarTracer
from balancedp.batch.tree import Path, transform
from balancedp.batch.window import WholeBatch
from balancedp.request.settings import Settings

_MEAN, _SUM = Rule(Join.MEAN, count=Count.TRACED), Rule(Join.SUM)
_DIVIDED = "num_items_in_batch"  # transformers divides by it, so the batches' losses add up
_NEAR = 4  # nodes between a mean and a selection of what it runs over


def count_scalars(
    settings: Settings,
    whole: WholeBatch,
    tracer: ScalarTracer,
    piece: Piece,
    user_count: Callable[[Path], float | None],
) -> bool:
    """The result is false if a count rests on a tensor whose origin the tracer has not seen."""
    expressions, used = Expressions(tracer), list[Expression]()
    divided = is_divided(whole.batch)

    def visit(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.numel() != 1:
            return leaf
        stated, rows = for_output(settings.reduction, path), piece.size * bool(whole.rows)
        if stated == "sum" or (divided and stated != "mean"):
            found = Counted(Basis.SUM, leaf)
        elif (given := user_count(path)) is not None:
            value = leaf if given else leaf.new_zeros(leaf.shape)
            found = Counted(Basis.USER, value, Denominator.of(given))
        elif path in ((), ("loss",)) and leaf.grad_fn is None:  # a guard's constant
            found = Counted(Basis.EMPTY, leaf.detach())
        else:
            numbers = whole.is_sequence or "item" in tracer.mixing or _selects(leaf)
            is_mean = stated in ("mean", "gather")
            used.append(expressions.of(leaf))
            found = count(used[-1], rows, numbers_count=numbers, is_mean=is_mean)
        value = found.value if whole.rows else leaf.new_zeros(leaf.shape)
        piece.rules[path] = _SUM if found.denominator is None else _MEAN
        piece.counted[path] = found.basis, found.mixed, found.opaque and stated in ("auto", None)
        piece.denominators[path] = found.others
        if found.denominator is not None:
            piece.readings[path] = Reading(0, (), (found.denominator,))
        return value

    piece.value = transform(piece.value, visit, result=True)
    return not any(each.op == TENSOR for expression in used for each in expression.walk())


def is_divided(batch: Batch) -> bool:
    """This is true if the batch has transformers' `num_items_in_batch`."""
    pairs = zip(batch.names, batch.leaves, strict=True)
    return any(name == _DIVIDED and leaf is not None for name, leaf in pairs)


def _selects(scalar: Tensor) -> bool:
    """A mean over `x[mask]` has a count of tokens, although the host knows that."""
    level = [scalar.grad_fn] if scalar.grad_fn is not None else []
    for _ in range(_NEAR):
        if any(node.name().startswith(("IndexBackward", "MaskedSelectBackward")) for node in level):
            return True
        level = list(islice((n for node in level for n, _ in node.next_functions if n), 64))
    return False
