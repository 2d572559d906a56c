"""This module replaces the batch statistics of every `batch_norm` call, in any layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class NormCall:
    """This record holds the arguments of one call to `F.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    @property
    def count(self) -> int:
        return self.input.numel() // self.input.shape[1]

    def moments(self) -> Tensor:
        """The moments are the mean and the biased variance of each channel, in at least float32."""
        wide = self.input.to(torch.promote_types(self.input.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, [0, *range(2, wide.dim())], correction=0)
        return torch.stack([mean, variance])

    def normalise(self, moments: Tensor) -> Tensor:
        shape = [-1] + [1] * (self.input.dim() - 2)
        scale = (moments[1] + self.eps).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        result = (self.input - moments[0].view(shape)) * scale.view(shape)
        if self.bias is not None:
            result = result + self.bias.view(shape)
        return result.to(self.input.dtype)


class BatchNormMode(TorchFunctionMode):
    """While this mode is entered, `moments_for` supplies training BatchNorm's statistics."""

    def __init__(self, moments_for: Callable[[NormCall], Tensor]) -> None:
        super().__init__()
        self._moments_for = moments_for

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is F.batch_norm:
            call = NormCall(*args, **(kwargs or {}))
            if call.training:
                return call.normalise(self._moments_for(call))
        return func(*args, **(kwargs or {}))


class HeldMoments:
    """This class holds the first pass's statistics, and gives them to later passes.

    Samples then do not affect each other.
    """

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def mode(self) -> BatchNormMode:
        """Each mode serves one pass."""
        earlier = iter(list(self._held))

        def moments_for(call: NormCall) -> Tensor:
            moments = next(earlier, None)
            if moments is None or moments.shape[1] != call.input.shape[1]:
                moments = call.moments().detach()
                moments[1] += variance_floor(moments[0])
                self._held.append(moments)
            return moments

        return BatchNormMode(moments_for)


def variance_floor(mean: Tensor) -> Tensor:
    """Few samples can have almost no variance, which would magnify rounding errors."""
    return 0.1 * mean.square() + 1e-3
