"""This module hands forward_backward's gradients to the user's tensors.

They go through autograd, so that hooks fire and the inputs' own graphs get their gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import foreach_mul_
from balancedp.batch.rules import find_loss
from balancedp.comm.copies import send
from balancedp.comm.gradients import Gradients, can_overwrite
from balancedp.request.request import Request

NO_GRADIENT = (
    "forward_backward got a loss that does not require a gradient. Unfreeze a parameter, and do "
    "not detach the loss; to evaluate, call the wrapper itself."
)


def differentiable_loss(result: Any) -> Tensor:
    loss = find_loss(result, "loss_fn")[1]
    if not loss.requires_grad:
        raise RuntimeError(NO_GRADIENT)
    return loss


def backward(request: Request, loss: Tensor, *, retain_graph: bool = False) -> None:
    """This scales the loss as the caller asked, and runs its backward pass."""
    assert request.scale_loss is not None
    with request.caller.autocast(enabled=False):
        request.scale_loss(loss).backward(retain_graph=retain_graph)


def deliver(request: Request, targets: Sequence[Tensor], grads: Gradients) -> None:
    """This adds each of `grads` to its target's gradient, and empties the list."""
    root = with_gradients(torch.empty(0, device=request.settings.first_device), targets, grads)
    if root.requires_grad:
        with request.caller.autocast(enabled=False):
            root.backward(root)


def deliver_singly(request: Request, pairs: list[tuple[Tensor, Tensor]]) -> None:
    """These gradients wait on the host, since their targets' devices have no room for them all."""
    while pairs:
        target, grad = pairs.pop()
        deliver(request, [target], [send(grad, target.device)])


def with_gradients(
    value: Tensor,
    targets: Sequence[Tensor],
    grads: Gradients,
    factor: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The result equals `value`, and its backward gives `grads` to `targets`. It takes the list.

    With `factor`, they are first multiplied by what that makes of the result's own gradient.
    """
    found = [k for k, grad in enumerate(grads) if grad is not None]
    box = [grads[k] for k in found]
    grads.clear()
    result: Tensor = _Deliver.apply([value], box, factor, *(targets[k] for k in found))
    return result


class _Deliver(torch.autograd.Function):
    """This node gives its gradients away, so that autograd can keep them without a copy."""

    @staticmethod
    def forward(
        ctx: Any, value: list[Tensor], box: list[Tensor], factor: Any, *_: Tensor
    ) -> Tensor:
        ctx.box, ctx.factor = box, factor
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.box = ctx.box, []
        if ctx.factor is not None:
            _scale(grads, ctx.factor(grad))
        return None, None, None, *grads


def _scale(grads: list[Tensor], factor: Tensor) -> None:
    own = []
    for k, grad in enumerate(grads):
        if can_overwrite(grad):
            own.append(grad)
        else:
            grads[k] = grad * factor
    if own:
        foreach_mul_(own, factor)
