"""This module defines the wrapper that a trainer's `compute_loss` gets as its model."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.batch.window import window_of
from balancedp.parallel import BalancedDataParallel
from balancedp.request.scaling import loss_scaling


class WholeResults(BalancedDataParallel[nn.Module]):
    """This wrapper returns the whole batch's scalars, not one for each device.

    It treats them as results of `loss_fn` are treated.
    """

    has_loss = loss_only = False  # what compute_loss expects of the call, and needs

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__(module, loss_fn=_select, **options)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if "target" in kwargs:  # the model's own, which loss_fn would take
            call = inspect.signature(self.module.forward).bind(*args, **kwargs)
            call.apply_defaults()
            args, kwargs = call.args, call.kwargs
        output = super().forward(*args, **kwargs, target=self.loss_only)
        keyed = isinstance(output, Mapping)
        if keyed and self._is_by_device(output.get("aux_loss")):
            output["aux_loss"] = output["aux_loss"].mean()
        loss: Any = output.get("loss") if keyed else output[0] if self.has_loss else None
        if not self._is_by_device(loss):
            return output
        # The outputs were gathered first, so there is an entry for each device after all.
        loss = loss.mean() if kwargs.get("num_items_in_batch") is None else loss.sum()
        if not keyed:
            return (loss, *output[1:])
        output["loss"] = loss
        return output

    def run_window(
        self,
        around: nn.Module,
        batches: Sequence[Mapping[str, Any]],
        scaler: torch.amp.GradScaler | None,
    ) -> Tensor:
        """This is `forward_backward_many` for a module `around` this wrapper's own."""
        window = window_of([{**batch, "target": False} for batch in batches], has_loss_fn=True)
        loss: Tensor = self._running().run(around, (window,), {}, loss_scaling(scaler, 1.0))
        return loss

    def _is_by_device(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape == (len(self.device_ids),)


def _select(output: Any, loss_only: bool) -> Any:
    if loss_only and isinstance(output, Mapping):
        return {"loss": output["loss"]} if "loss" in output else output
    return output[:1] if loss_only and isinstance(output, tuple | list) else output
