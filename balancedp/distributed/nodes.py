"""The autograd nodes that put a rank's weight on its gradients before DDP averages them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.labels import nonzero
from balancedp.comm.gradients import Gradients


@dataclass
class Factor:
    """It may be set after the node is made."""

    value: float = 1.0


def reweigh(
    source: Tensor,
    factor: Factor,
    shown: Tensor | None = None,
    begin: Callable[[], None] | None = None,
) -> Tensor:
    """The value of `shown`, or else of `source`, with `factor` times the gradient of `source`."""
    value = (source if shown is None else shown).detach()
    return _Reweigh.apply(source, [value], factor, begin)  # type: ignore[no-any-return]


class _Reweigh(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Tensor, shown: list[Tensor], factor: Factor, begin: Any
    ) -> Tensor:
        ctx.factor, ctx.begin = factor, begin
        return shown[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.begin is not None:
            ctx.begin()
        factor = ctx.factor.value
        # Not by multiplying: the mean of an empty shard has a gradient of NaN.
        scaled = grad if factor == 1 else grad * factor if factor else torch.zeros_like(grad)
        if scaled.requires_grad and factor != 1:
            # A penalty on this gradient crosses the same boundary the other way.
            scaled = reweigh(scaled, Factor(1 / factor))
        return scaled, None, None, None


def tie(
    shown: Tensor,
    targets: Sequence[Tensor],
    zero: Callable[[Tensor], Tensor | None],
    begin: Callable[[], None] | None = None,
) -> Tensor:
    """A value whose backward visits `targets` and adds nothing, so that DDP goes on."""
    return _Tie.apply([shown.detach()], zero, begin, *targets)  # type: ignore[no-any-return]


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shown: list[Tensor], zero: Any, begin: Any, *targets: Tensor) -> Tensor:
        ctx.zero, ctx.begin, ctx.targets = zero, begin, targets
        return shown[0]

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.begin is not None:
            ctx.begin()
        return None, None, None, *map(ctx.zero, ctx.targets)


def carry(
    shown: Tensor,
    live: Tensor | None,
    sums: Gradients,
    targets: Sequence[Tensor],
    correction: Tensor | float,
    scale: Tensor,
) -> Tensor:
    """A loss whose gradient is `correction * (d live + sums / scale)`. It takes `sums` over.

    It runs before the graph of `live`, so each parameter is complete when that reaches it.
    """
    found = [k for k, grad in enumerate(sums) if grad is not None]
    box = [sums[k] for k in found]
    sums.clear()
    inputs = [live, *(targets[k] for k in found)]
    return _Carry.apply([shown], box, correction, scale, *inputs)  # type: ignore[no-any-return]


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shown: list[Tensor], box: list[Tensor], correction: Any, scale: Tensor, *ins: Any
    ) -> Tensor:
        ctx.box, ctx.correction, ctx.scale = box, correction, scale
        ctx.live = None if ins[0] is None else ins[0].shape
        return shown[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factor = grad.reshape(()) * ctx.correction
        unscaled = factor / nonzero(ctx.scale)
        grads = []
        while ctx.box:  # one at a time, so that each sum is freed as its product appears
            grads.append(ctx.box.pop() * unscaled)
        live = None if ctx.live is None else factor.expand(ctx.live)
        return None, None, None, None, live, *reversed(grads)
