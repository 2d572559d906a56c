"""Chooses between a compiled kernel and the twin for each call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import twin
from .arguments import check_out, checked_tensors, checked_weights


def weighted_sum(
    tensors: Sequence[Tensor], weights: Sequence[float] | Tensor, *, out: Tensor | None = None
) -> Tensor:
    """Returns `weights[0] * tensors[0] + weights[1] * tensors[1] + ...`."""
    sources = checked_tensors(tensors)
    factors = checked_weights(weights, len(sources))
    if out is not None:
        check_out(out, sources[0])
    return twin.weighted_sum(sources, factors, out)


def reduction_path(device: torch.device) -> str:
    """Says in a few words what computes `weighted_sum` on `device`."""
    return "torch twin (no compiled library)"
