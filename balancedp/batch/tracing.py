"""This module records how a pass makes its scalars: the reductions, and what is done with them.

torch.compile traces through the recorder, which makes the recorded tensors outputs of its graph.
So the code here keeps to what the compiler can follow.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from balancedp._torch_compat import compiled_only_inline, legacy_reduction
from balancedp.batch.ops import (
    ARITHMETIC,
    LABEL_LOSSES,
    ROW_LOSSES,
    SUMS,
    identify,
    is_uneventful,
    may_mix,
)

READ_ZERO = "a count of 0"  # Python may go on to replace it


class Reduction(NamedTuple):
    """A reduction makes a scalar of `size` elements.

    A mean divides by `divisor`: a number, a tensor to sum, or labels with the index to ignore and
    the class weights.
    """

    op: str  # "sum", "mean", or the name of any other function
    size: int
    divisor: Any
    result: Tensor
    grad_enabled: bool


class ScalarOp(NamedTuple):
    """A scalar op takes at least one operand that comes from a reduction."""

    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    before: Tensor | None  # a copy of the first operand, if the op overwrites that
    result: Tensor
    grad_enabled: bool


class ScalarTracer(TorchFunctionMode):
    """A tracer records one pass. It changes no value, and never makes the host wait."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[Reduction | ScalarOp] = []
        self.mixing: list[str] = []  # what may have made samples depend on each other
        self.columns: list[Reduction] = []  # along the first dimension only, as in `x.mean(0)`
        self._ids: set[int] = set()
        self._floats: list[tuple[float, Tensor]] = []  # that Python has read, with their tensors
        self._compared: tuple[Tensor, Tensor, float, bool] | None = None  # as the last op did
        self._larger: tuple[Any, Tensor, float] | None = None  # of a scalar and a number
        self._indexed = 0

    @compiled_only_inline
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_compiling() or self._is_eventful(func, args):
            return self._run(func, args, kwargs or {})
        result = func(*args, **kwargs) if kwargs else func(*args)
        if isinstance(result, Tensor) and not result.dim():
            self._note_scalar(func, args, kwargs or {}, result)
        return result

    def _is_eventful(self, func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
        """Most ops of a pass are not, and must cost the host little."""
        if self._floats or self._larger or not is_uneventful(getattr(func, "__name__", "")):
            return True
        return bool(self.records) and self._any_traced(args)

    def _run(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op, in_place, parameters = identify(func)
        if self._larger is not None and op == "div" and len(args) == 2:
            args = args[0], self._as_maximum(args[1])
        if self._any_traced(args[0] if op == "stack" and args else args):
            return self._scalar_op(func, op, args, kwargs, in_place)
        if op in LABEL_LOSSES and parameters and args:
            args = _with_finite_gradient(op, args, _named(parameters, args, kwargs))
        result = func(*args, **kwargs)
        if op in ARITHMETIC and self._floats and self.behind_numbers(args):
            self.mixing.append(op)
        if may_mix(op, args, kwargs):
            self.mixing.append(op)
            if op in ("sum", "mean") and result.numel():
                rows = args[0].numel() // result.numel()
                self.columns.append(Reduction(op, rows, rows, result, torch.is_grad_enabled()))
        if isinstance(result, Tensor) and result.dim() == 0:
            self._note_scalar(func, args, kwargs, result)
        return result

    def _note_scalar(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Tensor,
    ) -> None:
        op, _, parameters = identify(func)
        first, named = args[0] if args else kwargs.get("input"), _named(parameters, args, kwargs)
        if (
            result.dtype != torch.bool
            and isinstance(first, Tensor)
            and _reduces(op, first, len(named) > 0)  # torch 2.11 compiles no bool(dict)
        ):
            self.records.append(self._reduction(op, first, named, result))

    def behind_numbers(self, values: Sequence[Any]) -> list[Tensor]:
        """These are the scalars that some of `values` were read from."""
        return [tensor for number, tensor in self._floats if any(v is number for v in values)]

    def column_behind(self, op: str, tensor: Any) -> Reduction | None:
        """The result is what made `tensor`, if `op` only finishes that sum or mean."""
        return next((c for c in self.columns if c.result is tensor and op in ("sum", "mean")), None)

    def _reduction(
        self, op: str, first: Tensor, named: dict[str, Any], result: Tensor
    ) -> Reduction:
        if (column := self.column_behind(op, first)) is not None:
            return column._replace(result=result)
        kind, divisor = _describe(op, first, named)
        return Reduction(kind, first.numel(), divisor, result, torch.is_grad_enabled())

    def _as_maximum(self, divisor: Any) -> Any:
        """Python's `max(count, 1)` gives one or the other, and both stand for a clamped count."""
        assert self._larger is not None
        larger, count, floor = self._larger
        if divisor is not larger:
            return divisor
        self._larger = None
        return self._scalar_op(Tensor.clamp, "clamp", (count, floor), {}, False)

    def _note_read(self, name: str, op: str, args: tuple[Any, ...], result: Any) -> None:
        """This follows what Python itself does with a scalar."""
        compared, self._compared = self._compared, None
        if op == "compare" and len(args) == 2 and type(args[1]) in (int, float):
            self._compared = result, args[0], args[1], "g" in name
        elif op == "bool" and compared is not None and compared[0] is args[0]:
            _, count, number, is_greater = compared
            self._larger = count if result == is_greater else number, count, number
        elif op in ("item", "copy") and type(result) in (int, float):
            self.mixing += ["item", READ_ZERO] if result == 0 else ["item"]
            self._floats += [(result, args[0])] * (type(result) is float)

    def _any_traced(self, values: Sequence[Any]) -> bool:
        if torch.compiler.is_compiling():
            small = [t for t in values if isinstance(t, Tensor) and _is_small(t)]
            return any(record.result is tensor for tensor in small for record in self.records)
        if self._indexed < len(self.records):
            self._ids.update(id(record.result) for record in self.records[self._indexed :])
            self._indexed = len(self.records)
        return not self._ids.isdisjoint(map(id, values))

    def _scalar_op(
        self,
        func: Callable[..., Any],
        op: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        in_place: bool,
    ) -> Any:
        others = [
            each for each in args if isinstance(each, Tensor) and not self._any_traced([each])
        ]
        # A loss may start as torch.zeros(1).
        if any(each.numel() != 1 if op == "add" else each.dim() for each in others):
            if op in ARITHMETIC:
                self.mixing.append(op)
            return func(*args, **kwargs)
        before = args[0].clone() if in_place else None
        result: Any
        if op == "div" and not (in_place or kwargs) and torch.compiler.is_compiling():
            result = _divided(*args)
        else:
            result = func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._note_read(getattr(func, "__name__", ""), op, args, result)
        made = args[0] if in_place else result
        if isinstance(made, Tensor) and _is_small(made) and op != "fresh":
            operands = tuple(args[0]) if op == "stack" else args
            self.records.append(
                ScalarOp(op, operands, kwargs, before, made, torch.is_grad_enabled())
            )
        return result


def _named(
    parameters: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    return {"reduction": "mean", **dict(zip(parameters, args)), **kwargs} if parameters else {}  # noqa: B905


def _reduces(op: str, first: Tensor, is_loss: bool) -> bool:
    """After a bare `squeeze()`, the one element of a piece has no dimension."""
    if first.dim():
        return op not in ("fresh", "copy")
    return is_loss or op in ("sum", "mean")


def _is_small(tensor: Tensor) -> bool:
    """Scalars come in any shape, or stacked."""
    return tensor.dim() <= 1 or tensor.numel() == 1


def _describe(op: str, first: Tensor, named: dict[str, Any]) -> tuple[str, Any]:
    """The result is a `Reduction`'s op and divisor. `named` has the arguments of a loss."""
    reduction, weight = named.get("reduction"), named.get("weight")
    if named.get("size_average") is not None or named.get("reduce") is not None:
        reduction = legacy_reduction(named.get("size_average"), named.get("reduce"))
    if op in SUMS or reduction == "sum":
        return "sum", None
    if op == "nanmean":
        return "mean", ~first.isnan()
    if op != "mean" and reduction not in ("mean", "batchmean"):
        return op, None
    if op in LABEL_LOSSES:
        target = named["target"]
        if target.is_floating_point():  # probabilities are never ignored
            return "mean", target.numel() // target.shape[min(1, target.dim() - 1)]
        ignored = named.get("ignore_index")
        return "mean", (target, -100 if ignored is None else ignored, weight)
    if op in ("mse_loss", "l1_loss") and weight is not None:
        return "mean", weight
    if reduction == "batchmean" or op in ROW_LOSSES:
        return "mean", first.shape[0]
    return "mean", first.shape[1] if op == "ctc_loss" and first.dim() == 3 else first.numel()


def _divided(numerator: Any, divisor: Any) -> Tensor:
    """A compiled backward would turn an empty piece's 0 / 0 into NaN, even with nothing to add."""
    quotient: Tensor = numerator / divisor
    if not isinstance(divisor, Tensor):
        return quotient
    empty = divisor == 0
    return torch.where(empty, quotient.detach(), numerator / divisor.masked_fill(empty, 1))


def _with_finite_gradient(op: str, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """Labels that are not ignored but weigh nothing would get a gradient of 0 / 0."""
    if named.get("weight") is None or not (args[0].requires_grad and torch.is_grad_enabled()):
        return args
    divisor = _describe(op, args[0], named)[1]
    if not isinstance(divisor, tuple):
        return args
    empty, scores = count_labels(*divisor) == 0, args[0].view_as(args[0])
    scores.register_hook(lambda grad: grad.masked_fill(empty, 0))
    return scores, *args[1:]


def count_labels(target: Tensor, ignored: int, weight: Tensor | None) -> Tensor:
    kept = target != ignored
    return (kept if weight is None else weight.detach()[target.long() * kept] * kept).sum()
