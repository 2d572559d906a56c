"""This module knows which weights are quantized, and where their scales are.

torchao's weights wrap their tensors. bitsandbytes keeps scales in attributes of the weight or of
its layer, and hands its kernels their addresses with no check of the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.comm.copies import send
from balancedp.replica.flattening import FlatWeights, has_fields, holds_tensor, is_wrapper

# bitsandbytes' weights have one of these even when trainable, or when a pickle has lost the class.
_SCALES = frozenset({"quant_state", "SCB"})


def flatten(weight: Tensor, layer: nn.Module | None, flat: FlatWeights) -> list[Any]:
    """This adds a quantized weight and its layer's states to `flat`, and returns them.

    The result is empty for any other weight.
    """
    if is_wrapper(weight):
        if weight.requires_grad:
            return []
        flat.add(weight, (), ())
        return [weight]
    known = not _SCALES.isdisjoint(vars(weight))
    if not (known or _may_be_quantized(weight)):
        return []
    own = () if layer is None else vars(layer).values()
    states = [each for each in own if _is_state(each)]
    packed = type(weight) not in (Tensor, nn.Parameter) and weight.itemsize == 1
    if not (known or packed or states or holds_tensor(vars(weight))):
        return []
    flat.add(weight, states, _scratch(weight))
    return [weight, *states]


def parts_of(weight: Tensor, layer: nn.Module | None = None) -> list[Tensor]:
    """These are a weight's plain tensors, which share its memory. An ordinary one is its own.

    With `layer`, those that the layer keeps for it follow.
    """
    flat = FlatWeights()
    return list(flat.parts.values()) if flatten(weight, layer, flat) else [weight]


def rebuilt(weight: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """The result is a weight like `weight`, around tensors like those of `parts_of(weight)`."""
    flat = FlatWeights()
    if not flatten(weight, None, flat):
        return parts[0]
    result: Tensor = flat.rebuild(dict(zip(flat.parts, parts, strict=True)))[-1]
    return result


def move_in_place(weight: Tensor, device: torch.device, layer: nn.Module | None = None) -> None:
    """This moves a weight with its parts and its gradient, and quantizes it if its `to` would.

    An 8-bit weight needs its `layer`, which takes its scales on first use.
    """
    if layer is None and weight.dtype == torch.int8 and getattr(weight, "SCB", True) is None:
        raise ValueError("the scales of this 8-bit weight are on its layer, which must move too")
    flat = FlatWeights()
    with torch.no_grad():
        grad = None if weight.grad is None else send(weight.grad, device)
        found = flatten(weight, layer, flat)
        if is_wrapper(weight) and not found:
            torch.utils.swap_tensors(weight, nn.Parameter(send(weight, device)))
        elif is_wrapper(weight) or len(flat.parts) > 1:
            moved = {key: send(part.detach(), device) for key, part in flat.parts.items()}
            flat.replace_parts(moved)
            if is_wrapper(weight):
                torch.utils.swap_tensors(weight, moved[id(weight)])
        else:  # a weight that has no scales yet gets them from its own `to`
            weight.data = (weight.to(device) if found else send(weight, device)).data
        weight.grad = grad
    for state in found[1:]:
        for name in vars(state).keys() & _scratch(weight):
            setattr(state, name, None)


def _scratch(weight: Tensor) -> set[str]:
    """An 8-bit layer's pass makes these fields of its state anew, or does if they are None."""
    return {"idx", "CB", "SCB"} if weight.requires_grad else {"idx"}


def _may_be_quantized(weight: Tensor) -> bool:
    if weight.requires_grad or nn.parameter.is_lazy(weight):
        return False
    subclass = isinstance(weight, nn.Parameter) and type(weight) is not nn.Parameter
    return (subclass or weight.itemsize == 1) and weight.layout is torch.strided


def _is_state(value: Any) -> bool:
    """An 8-bit layer's state is empty until forward moves the weight's scales there."""
    if isinstance(value, Tensor | dict) or callable(value) or not has_fields(value):
        return False
    return not _SCALES.isdisjoint(vars(value)) or holds_tensor(value)
