"""This module copies single tensors, and many at once under autograd.

Copies run on the current streams, where each one makes both devices wait for the other. So the
callers queue them together, before or after the devices' compute and never in the middle of it.
Parameters and gradients that are worth more trouble go through `side_streams`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import give_lowest_priority
from balancedp.comm.peers import THROUGH_HOST
from balancedp.comm.pinned import upload_pinned
from balancedp.comm.streams import Streams
from balancedp.hardware.devices import CPU

Callback = Callable[[], None]


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """This returns `tensor` on `device`, differentiably: the same object if it is there already."""
    if tensor.device == device:
        return tensor
    if THROUGH_HOST and (tensor.device, device) in THROUGH_HOST:
        tensor = tensor.to(CPU)  # autograd retraces both legs
    if tensor.device == CPU and tensor.is_pinned():
        return upload_pinned(tensor, device)
    return tensor.to(device, non_blocking=device != CPU)  # nothing orders the CPU after a download


def send_together(
    tensors: Sequence[Tensor],
    devices: Sequence[torch.device],
    *,
    anchors: Sequence[Tensor] = (),
    before_backward: Callback | None = None,
    after_backward: Callback | None = None,
) -> list[Tensor]:
    """This is like `send` for each, but the gradients go back together, once all are ready.

    `anchors` are empty tensors that get a gradient at that moment too.
    """
    tracked = [k for k, t in enumerate(tensors) if t.requires_grad and torch.is_grad_enabled()]
    copies: dict[int, Tensor] = {}
    if tracked:
        targets = [devices[k] for k in tracked]
        sources = [*(tensors[k] for k in tracked), *anchors]
        moved = _Transfer.apply(targets, before_backward, after_backward, *sources)
        copies = dict(zip(tracked, moved, strict=True))
    return [copies[k] if k in copies else send(t, devices[k]) for k, t in enumerate(tensors)]


def run_last(outputs: Sequence[Tensor]) -> None:
    """Their node makes its device wait for the others, so that device's own nodes must go first.

    Autograd orders nodes by a count that each thread keeps for itself.
    """
    node: Any = outputs[0].grad_fn if outputs else None
    if node is not None:
        give_lowest_priority(node)


class _Transfer(torch.autograd.Function):
    """A transfer is one autograd node that copies many tensors, and returns their gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        targets: list[torch.device],
        before: Callback | None,
        after: Callback | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.origins = [tensor.device for tensor in tensors]
        ctx.streams, ctx.before, ctx.after = Streams([*targets, *ctx.origins]), before, after
        return tuple(send(t.detach(), device) for t, device in zip(tensors, targets, strict=False))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.before is not None:
            ctx.before()
        with ctx.streams.entered():
            pairs = zip(grads, ctx.origins, strict=False)
            returned = [None if grad is None else send(grad, origin) for grad, origin in pairs]
            returned += [torch.empty(0, device=origin) for origin in ctx.origins[len(grads) :]]
        if ctx.after is not None:
            ctx.after()
        return None, None, None, *returned
