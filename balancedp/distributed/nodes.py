"""These autograd nodes put a rank's coefficient on its gradients before DDP averages them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Factor:
    """A factor is a coefficient that may be set after its node is made."""

    value: float = 1.0


def reweigh(
    source: Tensor,
    factor: Factor,
    shown: Tensor | None = None,
    begin: Callable[[], None] | None = None,
) -> Tensor:
    """The result equals `shown`, or else `source`, which gets `factor` times its gradient."""
    value = (source if shown is None else shown).detach()
    return _Reweigh.apply(source, [value], factor, begin)  # type: ignore[no-any-return]


class _Reweigh(torch.autograd.Function):
    """This node shows one value in forward, and scales the gradient in backward."""

    @staticmethod
    def forward(
        ctx: Any, source: Tensor, shown: list[Tensor], factor: Factor, begin: Any
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.factor, ctx.begin = factor, begin
        return shown[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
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
    """The result's backward visits `targets` and adds nothing, so that DDP goes on."""
    return _Tie.apply([shown.detach()], zero, begin, *targets)  # type: ignore[no-any-return]


class _Tie(torch.autograd.Function):
    """This node shows a value in forward, and gives each target a zero in backward."""

    @staticmethod
    def forward(ctx: Any, shown: list[Tensor], zero: Any, begin: Any, *targets: Tensor) -> Tensor:
        ctx.zero, ctx.begin, ctx.targets = zero, begin, targets
        return shown[0]

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.begin is not None:
            ctx.begin()
        return None, None, None, *map(ctx.zero, ctx.targets)
