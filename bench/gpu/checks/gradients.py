"""These functions make a module's gradients and compare them."""

import torch
from torch import Tensor, nn

ROUTES = ("plain call", "forward_backward")


def take_gradients(module: nn.Module) -> Tensor:
    """All of them in one vector on the host. The module is left with none."""
    flat = torch.cat([weight.grad.flatten().cpu() for weight in module.parameters()])
    module.zero_grad()
    return flat


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def backward(model: nn.Module, route: str, x: Tensor, target: Tensor) -> None:
    """By one of ROUTES, on a wrapper with a `loss_fn`."""
    if route == "forward_backward":
        model.forward_backward(x, target=target)
    else:
        model(x, target=target).backward()
