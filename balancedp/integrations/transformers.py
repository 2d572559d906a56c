"""This module runs transformers' `Trainer` on unequal devices."""

import contextlib
import copy
import gc
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from balancedp.integrations._options import NAMES, check_options
from balancedp.parallel import BalancedDataParallel

__all__ = ["BalancedTrainer"]


class BalancedTrainer(Trainer):
    """This `Trainer` trains as one device would with the whole batch.

    It takes `Trainer`'s arguments and, by keyword, `BalancedDataParallel`'s. A batch has
    `per_device_train_batch_size` samples times the number of devices. `wrapper` is the
    `BalancedDataParallel`, for `plan` and `report()`.
    """

    wrapper: "_WholeResults"
    _prepared: nn.Module  # the wrapper, with accelerate's autocast

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._options = {name: kwargs.pop(name) for name in NAMES if name in kwargs}
        check_options(
            "BalancedTrainer",
            self._options,
            loss_fn="Let the model compute the loss, or pass compute_loss_func.",
            output_device="Trainer needs the results on the first device.",
        )
        super().__init__(*args, **kwargs)
        if self.args.world_size > 1 or self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise ValueError(
                "BalancedTrainer drives every device from one process, but these arguments are "
                "for a distributed run. Start the script with python, without deepspeed or fsdp."
            )
        for half in ("fp16", "bf16") if self._options.get("pool_memory") else ():
            if getattr(self.args, f"{half}_full_eval"):
                raise ValueError(
                    f"{half}_full_eval=True moves the whole model to {self.args.device}, which "
                    f"undoes pool_memory=True. Leave it out: {half}=True evaluates under autocast."
                )
        if self.args.device.type == "cpu":
            self._options["device_ids"] = self._options.get("device_ids") or ["cpu"]
        self.model_wrapped = self._wrap_anew(self.model)
        self.args = copy.copy(self.args)  # another Trainer may be given the same ones
        self.args._n_gpu = max(1, len(self.wrapper.device_ids))
        self._train_batch_size = self.args.train_batch_size

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        # Logits are most of the traffic and of the first device's memory, and are seldom needed.
        outside = self.label_smoother is not None or self.compute_loss_func is not None
        self.wrapper.has_loss = not outside
        self.wrapper.loss_only = not (return_outputs or outside)
        try:
            with self._as_one_device():
                return super().compute_loss(model, inputs, return_outputs, *args, **kwargs)
        finally:
            self.wrapper.has_loss = self.wrapper.loss_only = False

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_device():
            return super()._get_num_items_in_batch(*args, **kwargs)

    @contextlib.contextmanager
    def _as_one_device(self) -> Iterator[None]:
        """Trainer's corrections for nn.DataParallel would scale a loss that is already whole."""
        devices, self.args._n_gpu = self.args._n_gpu, 1
        try:
            yield
        finally:
            self.args._n_gpu = devices

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        # A pooled model may not fit there, and the wrapper takes it from wherever it is.
        if device.type == "cpu" or not self._options.get("pool_memory"):
            super()._move_model_to_device(model, device)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        # Each evaluation asks again, and a new wrapper would have to measure the devices again.
        same = model is self._prepared or model is self.wrapper.module
        return self._prepared if same else self._wrap_anew(model)

    def _wrap_anew(self, model: Any) -> nn.Module:
        if isinstance(model, nn.DataParallel):
            raise TypeError("model is already wrapped. Pass model.module to BalancedTrainer.")
        pooled = self._options.get("pool_memory")
        if self.is_model_parallel and not pooled:
            raise ValueError(
                f"model has a device_map that puts weights elsewhere than {self.args.device}. "
                "Pass pool_memory=True, or load it whole on that device."
            )
        if pooled and "wrapper" in vars(self):  # owners go by free memory, so the last model goes
            del self.wrapper, self._prepared
            self.callback_handler.model = model
            gc.collect()
        self.wrapper = _WholeResults(model, loss_fn=_select, **self._options)
        first = self.wrapper.src_device_obj
        if first != self.args.device:
            raise ValueError(
                f"device_ids starts with {first}, but Trainer puts the model on "
                f"{self.args.device}. Put that first, reorder the cards with "
                "CUDA_VISIBLE_DEVICES, or pass use_cpu=True for CPU workers."
            )
        if len(self.wrapper.device_ids) > 1 and getattr(model, "use_kernels", False):
            model.use_kernels = False  # as Trainer does: they were chosen for the first device
        # Trainer does not prepare a wrapped model, and bf16 and fp16 would have no autocast.
        prepared: nn.Module = self.accelerator.prepare_model(
            self.wrapper, device_placement=False, evaluation_mode=True
        )
        self._prepared = prepared
        return prepared


class _WholeResults(BalancedDataParallel[nn.Module]):
    """This wrapper returns the whole batch's scalars, not one for each device.

    It treats them as results of `loss_fn` are treated.
    """

    has_loss = loss_only = False  # what compute_loss expects of the call, and needs

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if "target" in kwargs:  # the model's own, which loss_fn would take
            call = inspect.signature(self.module.forward).bind(*args, **kwargs)
            call.apply_defaults()
            args, kwargs = call.args, call.kwargs
        output = super().forward(*args, **kwargs, target=self.loss_only)
        keyed = isinstance(output, Mapping)
        loss = output.get("loss") if keyed else output[0] if self.has_loss else None
        if not isinstance(loss, Tensor) or loss.shape != (len(self.device_ids),):
            return output
        # The outputs were gathered first, so there is an entry for each device after all.
        loss = loss.mean() if kwargs.get("num_items_in_batch") is None else loss.sum()
        if not keyed:
            return (loss, *output[1:])
        output["loss"] = loss
        return output


def _select(output: Any, loss_only: bool) -> Any:
    if loss_only and isinstance(output, Mapping):
        return {"loss": output["loss"]} if "loss" in output else output
    return output[:1] if loss_only and isinstance(output, tuple | list) else output
