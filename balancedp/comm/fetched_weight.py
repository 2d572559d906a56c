"""This module stands in for a weight that stays with its owner, and is fetched for each use.

Views and autocast's casts of it have no memory either. So a graph saves nothing of the weight, and
backward fetches it again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from balancedp._torch_compat import (
    compiled_only_inline,
    give_highest_priority,
    in_backward,
    is_transformed,
    schema_of,
    subclasses_disabled,
    version_of,
    without_storage,
)
from balancedp.comm.copies import send
from balancedp.comm.fetcher import Fetcher
from balancedp.comm.rows import dense_gradient
from balancedp.comm.stand_ins import CASTING, RAW, WATCHING, changed_too_soon, replaced

_View = tuple[Any, tuple[Any, ...], dict[str, Any], int | None]  # an op, and which of its results
_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
_POINTERS = frozenset({"data_ptr", "const_data_ptr", "__dlpack__"})
_VALUES = RAW - {"detach", "untyped_storage"}


class GradientSink(Protocol):
    """A sink may take a weight's gradient as it is made. It says whether it did."""

    def add(self, position: int, grad: Tensor) -> bool: ...

    def add_rows(self, position: int, rows: Tensor, indices: Tensor, padding: int) -> bool: ...


@dataclass(slots=True)
class WeightAccess:
    """An access is how one replica, or one call of the bare module, reaches its weights."""

    fetcher: Fetcher
    sink: GradientSink | None = None  # only during a backward pass of the wrapper's
    bare: bool = False  # so a write is meant for the original


class Origin:
    """An origin is what all stand-ins for one weight on one device share."""

    __slots__ = ("access", "position", "version", "watched", "whole")

    def __init__(self, access: WeightAccess, position: int) -> None:
        self.access, self.position = access, position
        self.version = self._current_version()
        self.whole: Tensor | None = None  # a lasting copy, once it is written or pointed at
        self.watched = False  # somebody wants to see the whole of its gradient

    @property
    def original(self) -> Tensor:
        return self.access.fetcher.weights[self.position]

    @property
    def sink(self) -> GradientSink | None:
        """This is where a part of the gradient may go."""
        return None if self.watched else self.access.sink

    def read(self, dtype: torch.dtype) -> Tensor:
        if self.whole is not None:
            return self.whole.detach().to(dtype)
        if in_backward() and self._current_version() != self.version:
            raise changed_too_soon(self.original)
        return self.access.fetcher.read(self.position, dtype)

    def keep(self) -> None:
        if self.whole is None:
            with torch.inference_mode(False):
                self.whole = self.read(self.original.dtype).clone()

    def after_write(self) -> None:
        if not self.access.bare:
            self.access.fetcher.written.add(self.position)
        elif self.whole is not None:
            self.original.data, self.whole = send(self.whole, self.original.device), None

    def _current_version(self) -> int:
        return 0 if self.original.is_inference() else version_of(self.original)


class FetchedWeight(Tensor):
    """A fetched weight has the form of the original, or of a view of that, but no memory."""

    origin: Origin
    read_dtype: torch.dtype
    views: tuple[_View, ...]  # they lead from what is read to this tensor

    @staticmethod
    def __new__(
        cls: Any, origin: Origin, like: Tensor, dtype: torch.dtype, views: tuple[_View, ...] = ()
    ) -> "FetchedWeight":
        device, own = origin.access.fetcher.device, None if views else dtype
        with subclasses_disabled():
            weight: FetchedWeight = without_storage(cls, like, device, own)
        weight.origin, weight.read_dtype, weight.views = origin, dtype, views
        return weight

    @property
    def is_whole(self) -> bool:
        """This is true if it stands for the original, and not for a view or a cast."""
        return not self.views and self.read_dtype == self.origin.original.dtype

    @property
    def data(self) -> Tensor:
        return _alias(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, FetchedWeight) and value.origin is self.origin and value.is_whole:
            return
        if not self.is_whole or (value.shape, value.dtype) != (self.shape, self.dtype):
            if self.origin.access.bare:
                raise _cannot_reshape(self)
        else:
            self.origin.whole = torch.empty_like(self, requires_grad=False).copy_(value.detach())
        self.origin.after_write()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return _real(self).clone().requires_grad_(self.requires_grad)

    @classmethod
    @compiled_only_inline
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with subclasses_disabled():
            if func is Tensor.detach:
                return _alias(args[0])
            if func is F.embedding and (rows := _look_up(*args, **kwargs)) is not None:
                return rows
            if func is F.linear and (result := _on_owner(*args, **kwargs)) is not None:
                return result
            if func in CASTING and "out" not in kwargs and not is_transformed():
                args = [
                    _as_cast(each) if isinstance(each, FetchedWeight) else each for each in args
                ]
            elif name in WATCHING:
                replaced(FetchedWeight, _watch, (args, kwargs))
            elif name in _POINTERS:
                args[0].origin.keep()
            if name in _VALUES:
                args, kwargs = replaced(FetchedWeight, _real, (args, kwargs))
            elif all(kind is Tensor or issubclass(kind, FetchedWeight) for kind in types):
                return func(*args, **kwargs)
            else:  # another subclass must have its turn
                args, kwargs = replaced(FetchedWeight, torch.clone, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    @compiled_only_inline
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with subclasses_disabled():
            # In inference mode, torch cannot make a view of an ordinary tensor from a new one.
            if getattr(func, "is_view", False) and not torch.is_inference_mode_enabled():
                weight = args[0]
                if isinstance(weight, FetchedWeight):
                    return _alias(weight) if func in _ALIASES else _view(func, args, kwargs)
            if (schema := schema_of(func)) is not None and schema.is_mutable:
                return _write(func, schema, args, kwargs)
            args, kwargs = replaced(FetchedWeight, _real, (args, kwargs))
        return func(*args, **kwargs)


def stand_in(access: WeightAccess, position: int) -> FetchedWeight:
    original = access.fetcher.weights[position]
    return FetchedWeight(Origin(access, position), original, original.dtype)


def tied_stand_in(access: WeightAccess, position: int) -> Tensor:
    """The result's gradient goes to the original."""
    weight: Tensor = _Return.apply(access.fetcher.weights[position], access, position)
    return weight


def for_one_pass(params: Sequence[Tensor]) -> list[Tensor]:
    """In the result, each stand-in offers its gradient to the sink as soon as that is complete."""
    if not torch.is_grad_enabled():
        return list(params)
    with subclasses_disabled():
        return [
            _Offer.apply(p)
            if isinstance(p, FetchedWeight) and p.requires_grad and p.is_whole
            else p
            for p in params
        ]


def with_memory(tensor: Tensor) -> Tensor:
    """A result that is a weight, or a view of one, must not follow later changes."""
    return tensor.clone() if isinstance(tensor, FetchedWeight) else tensor


def _alias(weight: FetchedWeight) -> FetchedWeight:
    return FetchedWeight(weight.origin, weight, weight.read_dtype, weight.views)


def _real(weight: FetchedWeight) -> Tensor:
    tensor = weight.origin.read(weight.read_dtype)
    for func, args, kwargs, index in weight.views:
        result = func(tensor, *args, **kwargs)
        tensor = result if index is None else result[index]
    return tensor


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    weight, rest = args[0], tuple(args[1:])
    blank = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device="meta")

    def lazy(like: Tensor, index: int | None) -> Tensor:
        views = *weight.views, (func, rest, kwargs, index)
        return FetchedWeight(weight.origin, like, weight.read_dtype, views)

    result = func(blank, *rest, **kwargs)
    if not isinstance(result, Tensor):
        return [lazy(each, k) for k, each in enumerate(result)]
    if result.is_conj() or result.is_neg():  # a stand-in cannot carry these flags
        return func(_real(weight), *rest, **kwargs)
    return lazy(result, None)


def _write(func: Any, schema: torch.FunctionSchema, args: Any, kwargs: dict[str, Any]) -> Any:
    named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    written: list[FetchedWeight] = []
    for each in schema.arguments:
        if each.alias_info is not None and each.alias_info.is_write:
            replaced(FetchedWeight, written.append, named.get(each.name))
    for weight in written:
        if torch.Tag.inplace_view in func.tags and weight.origin.access.bare:
            raise _cannot_reshape(weight)
        weight.origin.keep()
    real_args, real_kwargs = replaced(FetchedWeight, _real, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    for weight in written:
        weight.origin.after_write()
    return written[0] if written and isinstance(result, Tensor) else result


def _cannot_reshape(weight: Tensor) -> RuntimeError:
    return RuntimeError(
        f"forward changes the shape or dtype of a parameter of shape {tuple(weight.shape)} that "
        "pool_memory has put on another device. Make that change before wrapping the module."
    )


def _watch(weight: FetchedWeight) -> None:
    weight.origin.watched = True


def _as_cast(weight: FetchedWeight) -> Tensor:
    """The result is what autocast would make of the weight."""
    kind = weight.device.type
    eligible = weight.is_whole and weight.is_floating_point() and weight.dtype != torch.float64
    if not (eligible and torch.is_autocast_enabled(kind)):
        return weight
    dtype = torch.get_autocast_dtype(kind)
    cast: Tensor = weight if dtype == weight.dtype else _Cast.apply(weight, dtype)
    return cast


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
    if (
        not isinstance(weight, FetchedWeight)
        or max_norm is not None
        or scale_grad_by_freq
        or sparse
    ):
        return None
    plain = weight.is_whole and weight.origin.whole is None and input.device == weight.device
    if not plain or is_transformed() or not -len(weight) <= (padding_idx or 0) < len(weight):
        return None
    padding = -1 if padding_idx is None else padding_idx % len(weight)
    rows: Tensor = _Lookup.apply(weight, input, padding)
    return rows


def _on_owner(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """This takes the arguments of `F.linear`. In generation, a few rows travel and no weight."""
    if not isinstance(weight, FetchedWeight) or type(input) is not Tensor or weight.dim() != 2:
        return None
    origin = weight.origin
    if not (origin.access.bare and weight.is_whole) or torch.is_grad_enabled():
        return None
    owner, rows = origin.original.device, input.numel() // max(weight.shape[1], 1)
    few = rows * sum(weight.shape) < weight.numel()
    if not few or owner.type != weight.device.type or input.device != weight.device:
        return None
    bias = None if bias is None else send(bias, owner)
    return send(F.linear(send(input, owner), origin.original.detach(), bias), weight.device)


def _leads_to_sink(weight: FetchedWeight) -> Callable[[], GradientSink | None]:
    """A detached stand-in that requires a gradient again has a gradient of its own."""
    origin, node = weight.origin, weight.grad_fn
    offered = node is not None and getattr(node, "origin", None) is origin
    return lambda: origin.sink if offered else None


class _Offer(torch.autograd.Function):
    """This node gets what reaches a weight in one pass, other than by a cast or a lookup."""

    @staticmethod
    def forward(ctx: Any, weight: FetchedWeight) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.origin = weight.origin
        give_highest_priority(ctx)
        return _alias(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        sink = ctx.origin.access.sink
        taken = grad is None or (sink is not None and sink.add(ctx.origin.position, grad))
        return None if taken else grad


class _Cast(torch.autograd.Function):
    """This node is one of autocast's casts. Its gradient travels in half precision, as it is."""

    @staticmethod
    def forward(ctx: Any, weight: FetchedWeight, dtype: torch.dtype) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.position, ctx.sink = weight.origin.position, _leads_to_sink(weight)
        return FetchedWeight(weight.origin, weight, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        sink = ctx.sink()
        taken = grad is None or (sink is not None and sink.add(ctx.position, grad))
        return None if taken else grad, None


class _Lookup(torch.autograd.Function):
    """This node is an embedding whose rows come from the owner. Their gradient goes back there."""

    @staticmethod
    def forward(ctx: Any, weight: FetchedWeight, indices: Tensor, padding: int) -> Tensor:
        ctx.position, ctx.sink = weight.origin.position, _leads_to_sink(weight)
        ctx.padding, ctx.count = padding, len(weight)
        ctx.save_for_backward(indices)
        return weight.origin.access.fetcher.look_up(ctx.position, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (indices,), sink = ctx.saved_tensors, ctx.sink()
        if sink is not None and sink.add_rows(ctx.position, grad, indices, ctx.padding):
            return None, None, None
        return dense_gradient(grad, indices, ctx.count, ctx.padding), None, None


class _Return(torch.autograd.Function):
    """This node makes a stand-in from the original, and sends its gradient to the owner."""

    @staticmethod
    def forward(ctx: Any, original: Tensor, access: WeightAccess, position: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.owner = original.device
        give_highest_priority(ctx)
        return stand_in(access, position)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if grad is None else send(grad, ctx.owner), None, None
