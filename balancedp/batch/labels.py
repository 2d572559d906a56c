"""This module finds the denominators of the cross-entropy and NLL losses behind a scalar."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from balancedp._torch_compat import legacy_reduction, saved_tensor_hooks

_PARAMETERS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction")
_LINEAR = frozenset(
    "add radd iadd sub rsub isub neg sum mean stack cat clone copy detach get getitem setitem "  # noqa: SIM905
    "to type type_as float double half bfloat16 cpu cuda contiguous view view_as reshape flatten "
    "squeeze unsqueeze expand repeat unbind nan_to_num zeros_like new_zeros dot".split()
)


@dataclass(frozen=True, eq=False)
class Labels:
    """This record holds the denominator of one loss over labels."""

    count: Tensor  # the labels that are not ignored, or their class weights
    mean: bool  # it divided by that count itself


@dataclass(frozen=True)
class Origin:
    """An origin is what has gone into a value since a loss over labels did."""

    labels: tuple[Labels, ...] = ()
    others: tuple[Tensor, ...] = ()  # only a careful counter keeps them
    curved: bool = False  # a mean went through something that is not linear, as in a perplexity

    def __add__(self, other: "Origin") -> "Origin":
        labels = tuple(dict.fromkeys(self.labels + other.labels))
        return Origin(labels, self.others + other.others, self.curved or other.curved)


class LabelCounter(TorchFunctionMode):
    """A counter follows each loss over labels into the values that are computed from it.

    A mean over no labels comes out as 0 with a gradient of 0, since a piece that is all padding
    must add nothing to the batch.
    """

    def __init__(self, *, careful: bool = False) -> None:
        """A `careful` counter checks the labels' range, which makes the host wait."""
        super().__init__()
        self._careful = careful
        # Both hold on to their tensors, so that no id is used twice.
        self._origins: dict[int, tuple[Tensor, Origin]] = {}
        self._labels: dict[Hashable, tuple[Any, Labels]] = {}

    @property
    def used(self) -> bool:
        return bool(self._labels)

    def origin(self, tensor: Tensor) -> Origin:
        return self._origins[id(tensor)][1] if id(tensor) in self._origins else Origin()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.cross_entropy or func is F.nll_loss:
            call = {**dict(zip(_PARAMETERS, args, strict=False)), **kwargs}
            if not call["target"].is_floating_point():  # probabilities are never ignored
                return self._count(func, call)
        if not self._origins:
            return func(*args, **kwargs)
        operands = list(_tensors((*args, *kwargs.values())))
        if not any(id(tensor) in self._origins for tensor in operands):
            return func(*args, **kwargs)
        origin = Origin()
        for tensor in operands:
            if id(tensor) in self._origins:
                origin += self.origin(tensor)
            elif self._careful:
                origin += Origin(others=(tensor.detach().clone(),))
        if self._careful and any(each.mean for each in origin.labels):
            origin += Origin(curved=not self._is_linear(func, args))
        result = func(*args, **kwargs)
        for tensor in _tensors((args[0] if func is Tensor.__setitem__ else result,)):
            self._origins[id(tensor)] = tensor, origin
        return result

    def _is_linear(self, func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
        name = getattr(func, "__name__", "").strip("_")
        followed = [id(arg) in self._origins for arg in args[:2]]
        if name in ("mul", "rmul", "imul", "multiply"):
            return followed != [True, True]
        if name in ("div", "truediv", "idiv", "itruediv", "divide", "true_divide"):
            return followed[1:] != [True]
        return name in _LINEAR

    def _count(self, func: Callable[..., Tensor], call: dict[str, Any]) -> Tensor:
        scores, target, weight = call["input"], call["target"], call.get("weight")
        ignored, reduction = call.get("ignore_index", -100), call.get("reduction", "mean")
        size_average, reduce = call.pop("size_average", None), call.pop("reduce", None)
        if size_average is not None or reduce is not None:
            reduction = legacy_reduction(size_average, reduce)
        if self._careful:
            _check_range(scores, target[target != ignored])
        mean = reduction == "mean"
        key = id(target), id(weight), ignored, mean
        if key not in self._labels:
            kept = target != ignored
            terms = kept if weight is None else weight.detach()[target.long() * kept] * kept
            dtype = torch.promote_types(scores.dtype, torch.float32)
            self._labels[key] = (target, weight), Labels(terms.sum(dtype=dtype), mean)
        labels = self._labels[key][1]
        empty = labels.count == 0
        if mean and weight is not None and scores.requires_grad and torch.is_grad_enabled():
            # Labels that are not ignored but weigh nothing get a gradient of 0 / 0.
            call["input"] = scores.view_as(scores)
            call["input"].register_hook(lambda grad: grad.masked_fill(empty, 0))
        result = func(**{**call, "reduction": reduction})
        if mean:
            with _unseen_by_checkpoints():
                result = result.masked_fill(empty, 0)
        # Smoothing gives such labels a loss after all, which no count can carry.
        smoothed = self._careful and call.get("label_smoothing")
        lost = bool(smoothed and weight is not None and not weight.all())
        self._origins[id(result)] = result, Origin((labels,), (), lost)
        return result


def _unseen_by_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """A checkpoint recomputes without the counter, and must save the same tensors both times."""
    if saved_tensor_hooks() is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)


def nonzero(count: Tensor, instead: float = 1.0) -> Tensor:
    """The result is a count that is safe to divide by."""
    return count.masked_fill(count == 0, instead)


def _tensors(values: tuple[Any, ...]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))


def _check_range(scores: Tensor, labels: Tensor) -> None:
    """On CUDA a label out of range is a device-side assert, which ends the process's GPU work."""
    classes = scores.shape[min(1, scores.dim() - 1)]
    outside = labels[(labels < 0) | (labels >= classes)]
    if len(outside):
        raise IndexError(f"Target {int(outside[0])} is out of bounds.")
