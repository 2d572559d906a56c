"""This module stands in for a weight of which only a cast, or only some rows, have travelled.

Autocast's ops take the cast, and an embedding takes the rows. Any other use fetches the weight
itself, so a wrong guess costs time and nothing else.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from balancedp._torch_compat import (
    CAST,
    compiled_only_inline,
    give_highest_priority,
    in_backward,
    is_intercepted,
    subclasses_disabled,
    untracked,
    version_of,
    without_storage,
)
from balancedp.comm.copies import send
from balancedp.comm.rows import Indices, Rows, dense_gradient
from balancedp.comm.stand_ins import CASTING, RAW, WATCHING, changed_too_soon, replaced


class GradientSink(Protocol):
    """A sink may take a weight's gradient as it is made. It says whether it did."""

    def take_cast(self, position: int, grad: Tensor) -> bool: ...

    def take_rows(self, position: int, rows: Tensor, indices: Tensor, padding: int) -> bool: ...


@dataclass(slots=True)
class Reads:
    """The reads of one weight in one pass. The graph keeps them, so they hold no tensor."""

    position: int
    sink: Callable[[], GradientSink | None]
    casts: int = 0
    lookups: int = 0
    other: bool = False

    def open_sink(self) -> GradientSink | None:
        """Several reads' gradients must be added in full precision, and in autograd's order."""
        simple = not self.other and self.casts <= 1 and self.lookups <= 1
        return self.sink() if simple and not torch.is_grad_enabled() else None


class Cast(NamedTuple):
    """A cast is a weight in half precision, in a buffer that may still be on its way."""

    flat: Tensor
    slot: tuple[Any, ...] | None  # as `as_strided` takes it, unless it has the whole buffer
    wait: Callable[[], None]

    def alias(self) -> Tensor:
        with untracked():
            return self.flat.as_strided(*self.slot) if self.slot else self.flat.data


@dataclass(slots=True)
class WeightSource:
    """A source has what one device holds of one weight."""

    original: Tensor
    version: int  # of the original, as the call found it
    device: torch.device
    reads: Reads
    missed: set[int]  # it gets the weight's position if the weight itself has to be fetched
    cast: Cast | None = None
    rows: Rows | None = None
    argument: int = -1  # the leaf of the batch that has the rows' indices
    whole: Tensor | None = None
    first_cast: Tensor | None = None  # in the graph, for this pass's first read
    indices: Indices | None = None  # of this pass

    def has_rows_for(self, indices: Tensor) -> bool:
        return self.indices is not None and self.whole is None and self.indices.cover(indices)

    def has_cast(self, dtype: torch.dtype | None) -> bool:
        return self.cast is not None and self.whole is None and self.cast.flat.dtype == dtype

    def fetch(self) -> Tensor:
        self.reads.other = True
        if self.whole is None:
            if in_backward() and version_of(self.original) != self.version:
                raise changed_too_soon(self.original)
            self.missed.add(self.reads.position)
            with torch.inference_mode(False):
                self.whole = send(self.original.detach(), self.device)
        return self.whole


class LazyWeight(Tensor):
    """A lazy weight has the original's form and takes its gradient, but has no memory."""

    weight_source: WeightSource
    is_detached: bool  # so its gradient is not the original's

    @staticmethod
    def __new__(cls: Any, source: WeightSource, *, detached: bool = False) -> "LazyWeight":
        weight: LazyWeight = without_storage(cls, source.original, source.device)
        weight.weight_source, weight.is_detached = source, detached
        return weight

    @property
    def data(self) -> Tensor:
        return self.weight_source.fetch().data

    @data.setter
    def data(self, value: Tensor) -> None:
        self.weight_source.whole, self.weight_source.reads.other = value.detach(), True

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.weight_source.fetch().clone().requires_grad_(self.requires_grad)

    @classmethod
    @compiled_only_inline
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in CASTING and "out" not in kwargs and not is_intercepted():
            with subclasses_disabled():
                args = [_as_cast(each) if type(each) is cls else each for each in args]
                if len(types) == 1:
                    return func(*args, **kwargs)
        elif func is F.embedding and not is_intercepted():
            with subclasses_disabled():
                if (rows := _look_up(*args, **kwargs)) is not None:
                    return rows
        name = getattr(func, "__name__", "")
        if name in WATCHING:
            replaced(cls, _watched, (args, kwargs))
        with subclasses_disabled():
            if name not in RAW and {cls, Tensor}.issuperset(types):
                return func(*args, **kwargs)
            args, kwargs = replaced(cls, torch.ops.aten.alias, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @compiled_only_inline
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:
            return cls(args[0].weight_source, detached=True)
        if func is CAST and (source := args[0].weight_source).has_cast(kwargs.get("dtype")):
            source.reads.other = True
            source.cast.wait()
            return func(source.cast.alias(), **kwargs)
        args, kwargs = replaced(cls, lambda weight: weight.weight_source.fetch(), (args, kwargs))
        return func(*args, **kwargs)


def _watched(weight: LazyWeight) -> None:
    weight.weight_source.reads.other = True


def _reads_in_graph(weight: LazyWeight) -> Reads | None:
    """The result is None where this read's gradient must go the usual way."""
    reads = weight.weight_source.reads
    if not (weight.requires_grad and torch.is_grad_enabled()) or in_backward():
        return None
    reads.other |= weight.is_detached
    return reads


def _as_cast(weight: LazyWeight) -> Tensor:
    source, kind = weight.weight_source, weight.weight_source.device.type
    if not (torch.is_autocast_enabled(kind) and source.has_cast(torch.get_autocast_dtype(kind))):
        return weight
    assert source.cast is not None
    source.cast.wait()
    if (reads := _reads_in_graph(weight)) is not None:
        reads.casts += 1
        if source.first_cast is not None and not reads.other:
            cast, source.first_cast = source.first_cast, None
            return cast
    return _casts_of([weight], [reads])[0]


def share_a_node(weights: Sequence[LazyWeight]) -> None:
    """The first reads of these weights' casts get one node, which costs the host far less."""
    with subclasses_disabled():
        casts = _casts_of(weights, [weight.weight_source.reads for weight in weights])
    give_highest_priority(casts[0].grad_fn)
    for weight, cast in zip(weights, casts, strict=True):
        weight.weight_source.first_cast = cast


def _casts_of(weights: Sequence[LazyWeight], reads: Sequence[Reads | None]) -> Sequence[Tensor]:
    casts: Sequence[Tensor] = _Cast.apply(reads, *weights)
    return casts


def _look_up(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    """This takes the arguments of `F.embedding`."""
    if not isinstance(weight, LazyWeight) or max_norm is not None or scale_grad_by_freq or sparse:
        return None
    source, count = weight.weight_source, weight.shape[0]
    if not source.has_rows_for(input) or not -count <= (padding_idx or 0) < count:
        return None
    if (reads := _reads_in_graph(weight)) is not None:
        reads.lookups += 1
    padding = -1 if padding_idx is None else padding_idx % count
    rows: Tensor = _Lookup.apply(weight, input, source.rows, padding, reads)
    return rows


class _Cast(torch.autograd.Function):
    """This node gives the casts that travel. Their gradients may travel as they are, too."""

    @staticmethod
    def forward(ctx: Any, reads: Sequence[Reads | None], *weights: Any) -> tuple[Tensor, ...]:
        ctx.reads = reads
        ctx.set_materialize_grads(False)
        return tuple(weight.weight_source.cast.alias() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *map(_unless_taken, ctx.reads, grads)


def _unless_taken(reads: Reads | None, grad: Tensor | None) -> Tensor | None:
    if reads is None or grad is None or (sink := reads.open_sink()) is None:
        return grad
    return None if sink.take_cast(reads.position, grad) else grad


class _Lookup(torch.autograd.Function):
    """This node is an embedding of the rows that have travelled. Their gradient may travel back."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, indices: Tensor, rows: Rows, padding: int, reads: Reads | None
    ) -> Tensor:
        ctx.reads, ctx.padding, ctx.count = reads, padding, weight.shape[0]
        ctx.save_for_backward(indices)
        rows.wait()
        places = rows.places.index_select(0, indices.flatten())
        return F.embedding(places.view(indices.shape), rows.values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (indices,), sink = ctx.saved_tensors, ctx.reads and ctx.reads.open_sink()
        if sink and sink.take_rows(ctx.reads.position, grad, indices, ctx.padding):
            return (None,) * 5
        return dense_gradient(grad, indices, ctx.count, ctx.padding), *(None,) * 4
