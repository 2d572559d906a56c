"""This module checks and applies the factor that forward_backward multiplies a loss by."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from balancedp.comm.copies import send

ScaleLoss = Callable[[Tensor], Tensor]


def loss_scaling(scaler: Any, loss_scale: Any) -> ScaleLoss:
    _check(scaler, loss_scale)

    def scale(loss: Tensor) -> Tensor:
        factor = send(loss_scale, loss.device) if isinstance(loss_scale, Tensor) else loss_scale
        scaled: Tensor = loss * factor if scaler is None else scaler.scale(loss * factor)
        return scaled

    return scale


def _check(scaler: Any, loss_scale: Any) -> None:
    if not torch.is_grad_enabled():
        raise RuntimeError(
            "forward_backward needs gradients, but it was called under no_grad or inference_mode. "
            "To evaluate, call the wrapper itself."
        )
    if scaler is not None and not callable(getattr(scaler, "scale", None)):
        raise TypeError(f"scaler must be a torch.amp.GradScaler or None, got {scaler!r}.")
    if isinstance(loss_scale, Tensor) and loss_scale.dim() == 0 and not loss_scale.requires_grad:
        return
    if not isinstance(loss_scale, numbers.Real):
        raise TypeError(f"loss_scale must be a number, such as 1 / steps, got {loss_scale!r}.")
    if not math.isfinite(loss_scale):
        raise ValueError(f"loss_scale must be finite, such as 1 / steps, got {loss_scale!r}.")
