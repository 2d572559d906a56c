"""This module checks all of `weighted_sum`'s arguments before anything is written."""

from collections.abc import Iterable, Mapping, Set
from numbers import Real

import torch
from torch import Tensor


def checked_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, list | tuple) and not _is_ordered(tensors):
        raise TypeError(
            f"tensors must be a sequence of tensors, but is a {type(tensors).__name__}. "
            "Pass a list, such as [a, b] or list(stacked.unbind())."
        )
    found = list(tensors)
    if not found:
        raise ValueError("tensors is empty. Pass at least one tensor.")
    first = found[0]
    _check_is_tensor("tensors[0]", first)
    if not (first.is_floating_point() or first.is_complex()):
        raise TypeError(
            f"tensors must have a floating-point or complex dtype, but tensors[0] has "
            f"{first.dtype}. Convert them first, for example with .float()."
        )
    for index in range(1, len(found)):
        _check_matches(f"tensors[{index}]", found[index], first)
    return found


def checked_weights(weights: Iterable[float] | Tensor, count: int) -> list[float] | Tensor:
    if isinstance(weights, Tensor):
        if weights.shape != (count,):
            raise ValueError(
                f"weights has shape {tuple(weights.shape)}, but {count} tensors need shape "
                f"({count},). Give one weight for each tensor."
            )
        if weights.is_complex():
            raise TypeError(f"weights must be real, but has dtype {weights.dtype}. Pass its .real.")
        return weights
    if not isinstance(weights, list | tuple) and not _is_ordered(weights):
        raise TypeError(
            f"weights must be a sequence of numbers or a 1-D tensor, but is {weights!r}. "
            "Pass a list with one weight for each tensor."
        )
    found = [w if type(w) is float else _as_float(k, w) for k, w in enumerate(weights)]
    if len(found) != count:
        raise ValueError(
            f"weights has length {len(found)}, but tensors has length {count}. "
            "Give one weight for each tensor."
        )
    return found


def check_out(out: Tensor, first: Tensor) -> None:
    _check_matches("out", out, first)
    if out.layout == torch.strided and not out.is_contiguous():
        steps = zip(out.shape, out.stride(), strict=True)
        if any(size > 1 and stride == 0 for size, stride in steps):
            raise ValueError(
                f"out has shape {tuple(out.shape)} and strides {out.stride()}, so its elements "
                "share memory. Pass out.clone(), or leave out unset."
            )
    if out.requires_grad and out.is_leaf and torch.is_grad_enabled():
        raise ValueError(
            "out is a leaf that requires grad, so it cannot be overwritten in grad mode. "
            "Make the call under torch.no_grad(), or leave out unset."
        )
    # torch.compile cannot trace these two queries.
    if (
        not torch.compiler.is_compiling()
        and out.is_inference()
        and not torch.is_inference_mode_enabled()
    ):
        raise ValueError(
            "out was made in inference mode, so it cannot be overwritten outside it. "
            "Make the call under torch.inference_mode(), or pass out.clone()."
        )


def _is_ordered(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, Tensor | Mapping | Set | str)


def _as_float(index: int, weight: object) -> float:
    if not isinstance(weight, Real):
        raise TypeError(
            f"weights[{index}] must be a real number, but is {weight!r}. Pass real numbers, or "
            "one 1-D tensor such as torch.stack(weights)."
        )
    return float(weight)


def _check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} must be a tensor, but is a {type(value).__name__}. "
            "Leave it out, or convert it with torch.as_tensor."
        )


def _check_matches(name: str, tensor: Tensor, first: Tensor) -> None:
    _check_is_tensor(name, tensor)
    if tensor.shape != first.shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but tensors[0] has {tuple(first.shape)}. "
            "Nothing is broadcast, so give them one shape."
        )
    if tensor.dtype != first.dtype:
        raise ValueError(
            f"{name} has dtype {tensor.dtype}, but tensors[0] has {first.dtype}. "
            f"Convert it with .to({first.dtype})."
        )
    if tensor.device != first.device:
        raise ValueError(
            f"{name} is on device {tensor.device}, but tensors[0] is on {first.device}. "
            f"Move it with .to('{first.device}')."
        )
    if tensor.layout != first.layout:
        raise ValueError(
            f"{name} has layout {tensor.layout}, but tensors[0] has {first.layout}. "
            "Give them one layout, for example with .to_dense()."
        )
