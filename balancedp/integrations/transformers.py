"""This module runs transformers' `Trainer` on unequal devices."""

import contextlib
import copy
import gc
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import nn
from transformers import Trainer

from balancedp.distributed import options as rank_options
from balancedp.integrations._options import DEFAULTS, NAMES, check_options, refuse
from balancedp.integrations._trainer.devices import DeviceWindows
from balancedp.integrations._trainer.ranks import RankWindows
from balancedp.integrations._trainer.results import WholeResults
from balancedp.integrations._trainer.speeds import RankSpeeds
from balancedp.integrations._trainer.window import WindowRunner
from balancedp.request.warn import WarnOnce

__all__ = ["BalancedTrainer"]


class BalancedTrainer(Trainer):
    """This `Trainer` trains as one device would with the whole batch.

    It takes `Trainer`'s arguments and, by keyword, `BalancedDataParallel`'s. A step has
    `per_device_train_batch_size` samples times the number of devices or ranks, times
    `gradient_accumulation_steps`. `wrapper` has `plan`, `report()` and `report_dict()`.
    Put it first among the bases to balance another subclass of `Trainer`.
    """

    wrapper: Any  # a WholeResults in one process, and a RankSpeeds under a launcher
    _prepared: Any = None  # the wrapper, with accelerate's autocast and any DDP
    _runner: WindowRunner | None = None  # during train()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._options = {name: kwargs.pop(name) for name in NAMES if name in kwargs}
        check_options(
            "BalancedTrainer",
            self._options,
            loss_fn="Let the model compute the loss, or pass compute_loss_func.",
            output_device="Trainer needs the results on the first device.",
        )
        self._warn = WarnOnce()
        with contextlib.ExitStack() as self._constructing:
            super().__init__(*args, **kwargs)
        del self._constructing
        self.args = copy.copy(self.args)  # another Trainer may be given the same ones
        parallel = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or parallel > 1:
            raise ValueError(
                "BalancedTrainer needs a whole model on each device, but these arguments divide it "
                "or its sequences. Leave out deepspeed, fsdp and parallelism_config. For a model "
                "that does not fit, pass pool_memory=True and start the script with python."
            )
        if self.args.world_size > 1:
            self._set_up_ranks()
        else:
            self._set_up_devices()

    def _set_up_ranks(self) -> None:
        rank_options.refuse_pooling(self._options.pop("pool_memory", False))
        refused = {
            "device_ids": "The launcher gives each rank its device.",
            "sync_batchnorm": "Convert the model with nn.SyncBatchNorm.convert_sync_batchnorm.",
        }
        given = {name: value for name, value in self._options.items() if value}
        refuse("Under a launcher, BalancedTrainer", given, refused)
        ranks, model = self.args.world_size, cast(nn.Module, self.model)
        settings = rank_options.check(model, DEFAULTS | given, ranks)
        self.wrapper = RankSpeeds(ranks, settings.shares)
        for name in {"max_micro_batch", "reserve_memory"} & set(given):
            if isinstance(given[name], Sequence):
                given[name] = given[name][self.args.process_index]
        self._options = {name: value for name, value in given.items() if name != "shares"}

    def _set_up_devices(self) -> None:
        for half in ("fp16", "bf16") if self._options.get("pool_memory") else ():
            if getattr(self.args, f"{half}_full_eval"):
                raise ValueError(
                    f"{half}_full_eval=True moves the whole model to {self.args.device}, which "
                    f"undoes pool_memory=True. Leave it out: {half}=True evaluates under autocast."
                )
        if self.args.device.type == "cpu":
            self._options["device_ids"] = self._options.get("device_ids") or ["cpu"]
        self.model_wrapped = self._wrap_anew(self.model)
        self.args._n_gpu = max(1, len(self.wrapper.device_ids))
        self._train_batch_size = self.args.train_batch_size

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if "_constructing" in vars(self) and self.args.n_gpu > 1:
            self._constructing.enter_context(self._as_one_device())  # TRL refuses several

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inherited: Any = super().compute_loss
        return_outputs = args[0] if args else kwargs.get("return_outputs")
        wrapper = self._wrapper_in(model)
        with self._as_one_device():
            if wrapper is None or inherited.__func__ is not Trainer.compute_loss:
                return inherited(model, inputs, *args, **kwargs)
            # Logits are most of the traffic and of the first device's memory, and seldom needed.
            outside = self.label_smoother is not None or self.compute_loss_func is not None
            wrapper.has_loss, wrapper.loss_only = not outside, not (return_outputs or outside)
            try:
                return inherited(model, inputs, *args, **kwargs)
            finally:
                wrapper.has_loss = wrapper.loss_only = False

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update({f"balance/{k}": v for k, v in self.wrapper.report_dict().items()})
        super().log(logs, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.world_size == 1 and self.args.n_gpu == 1:
            return super()._inner_training_loop(*args, **kwargs)
        kind = RankWindows if self.args.world_size > 1 else DeviceWindows
        self._runner = kind(self, self._warn)
        try:
            with self._runner.installed():
                return super()._inner_training_loop(*args, **kwargs)
        finally:
            self._runner = None

    def _run_epoch(self, model: nn.Module, epoch: int, *args: Any, **kwargs: Any) -> Any:
        if self._runner is not None:
            self._runner.set_epoch(epoch)
        return super()._run_epoch(model, epoch, *args, **kwargs)  # type: ignore[no-untyped-call]

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        control = self.control
        due = control.should_log or control.should_save or control.should_evaluate
        if due and isinstance(self._runner, RankWindows):
            self._runner.merge_metrics()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_device():
            return super()._get_num_items_in_batch(*args, **kwargs)

    @contextlib.contextmanager
    def _as_one_device(self) -> Iterator[None]:
        """Trainer's corrections for nn.DataParallel would scale a loss that is already whole."""
        args = self.args
        devices, args._n_gpu = args._n_gpu, min(args._n_gpu, 1)
        try:
            yield
        finally:
            args._n_gpu = devices

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        # A pooled model may not fit there, and the wrapper takes it from wherever it is.
        if device.type == "cpu" or not self._options.get("pool_memory"):
            super()._move_model_to_device(model, device)

    def _wrap_model(
        self, model: nn.Module, training: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        if self.args.world_size == 1:
            # Each evaluation asks again, and a new wrapper would have to measure the devices again.
            same = model is self._prepared or model is self.wrapper.module
            return self._prepared if same else self._wrap_anew(model)
        if not (training and self._options and model is self.model):
            return super()._wrap_model(model, training, *args, **kwargs)
        local = WholeResults(model, device_ids=[self.args.device], **self._options)
        return self.accelerator.prepare_model(local)

    def _wrapper_in(self, model: Any) -> WholeResults | None:
        outermost = (module for _, module in zip(range(3), model.modules(), strict=False))
        return next((each for each in outermost if isinstance(each, WholeResults)), None)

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
        self.wrapper = WholeResults(model, **self._options)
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
