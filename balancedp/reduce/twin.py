"""The twin is the weighted sum in plain torch.

It is the kernels' reference, and serves where they cannot.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from balancedp._torch_compat import is_intercepted, storage_id


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Coefficients, products and partial sums have this precision for real tensors of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def weighted_sum(
    tensors: Sequence[Tensor], weights: Sequence[float] | Tensor, out: Tensor | None = None
) -> Tensor:
    """This sums checked arguments. `out` is written last, so it may overlap anything."""
    if tensors[0].is_complex():
        # A complex product would add inf * 0 to one part when the other is infinite.
        parts = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
        real = _accumulate(parts, weights, out is not None).to(parts[0].dtype)
        total = torch.view_as_complex(real)
    elif (own := _place_of(out, tensors, weights)) is not None:
        return _accumulate_in_place(tensors, weights, own)
    else:
        total = _accumulate(tensors, weights, out is not None)
    return total.to(tensors[0].dtype) if out is None else out.copy_(total)


def _place_of(
    out: Tensor | None, tensors: Sequence[Tensor], weights: Sequence[float] | Tensor
) -> int | None:
    """The result is 0 or 1 if `out` is that tensor, and can hold the partial sums."""
    given = [*tensors, weights] if isinstance(weights, Tensor) else tensors
    own = next((k for k, tensor in enumerate(tensors[:2]) if tensor is out), None)
    if own is None or tensors[0].dtype != accumulator_dtype(tensors[0].dtype) or is_intercepted():
        return None
    if any(type(tensor) is not Tensor or tensor.requires_grad for tensor in given):
        return None
    storages = list(map(storage_id, given))
    return own if all(storages) and storages.count(storages[own]) == 1 else None


def _accumulate_in_place(
    tensors: Sequence[Tensor], weights: Sequence[float] | Tensor, own: int
) -> Tensor:
    """The first two terms commute, so the bits are those of `_accumulate`."""
    total, scratch = tensors[own], None
    if isinstance(weights, Tensor):
        factors: Sequence[float | Tensor] = weights.to(total.device, total.dtype).unbind()
    else:
        factors = weights
    scaled = [isinstance(factor, Tensor) or factor != 1 for factor in factors]
    if any(scaled[:own] + scaled[own + 1 :]):
        scratch = torch.empty_like(total)  # before the first write, since it may not fit
    if scaled[own]:
        total.mul_(factors[own])
    for k, tensor in enumerate(tensors):
        if k != own:
            total.add_(torch.mul(tensor, factors[k], out=scratch) if scaled[k] else tensor)
    return total


def _accumulate(
    tensors: Sequence[Tensor], weights: Sequence[float] | Tensor, overwritten: bool
) -> Tensor:
    dtype = accumulator_dtype(tensors[0].dtype)
    factors: Sequence[float | Tensor]
    copy = False
    if isinstance(weights, Tensor):
        # Backward reads the factors of each product, which writing `out` could change.
        copy = overwritten and weights.requires_grad and torch.is_grad_enabled()
        factors = weights.to(tensors[0].device, dtype, copy=overwritten).unbind()
    else:
        factors = weights

    def term(index: int) -> Tensor:
        tensor, factor = tensors[index].to(dtype, copy=copy), factors[index]
        needless = len(tensors) > 1 and not isinstance(factor, Tensor) and factor == 1
        return tensor if needless else tensor * factor

    # `add(alpha=)` fuses the product on some devices only. Unfused, every path gives the same bits.
    total = term(0)
    for index in range(1, len(tensors)):
        total = total + term(index)
    return total
