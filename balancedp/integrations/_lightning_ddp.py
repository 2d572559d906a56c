"""This module has the strategy for Lightning's Trainer."""

import contextlib
from collections.abc import Sized
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from balancedp.distributed.options import refuse_pooling
from balancedp.distributed.sampler import BalancedBatchSampler
from balancedp.distributed.wrapper import BalancedDistributedDataParallel
from balancedp.integrations._options import refuse

_ONE_PASS = "training_step runs in one pass. Use the Trainer's accumulate_grad_batches."
_REFUSED = {
    "loss_fn": "Return the loss from training_step.",
    "max_micro_batch": _ONE_PASS,
    "reserve_memory": _ONE_PASS,
}


class BalancedDDPStrategy(DDPStrategy):
    """This is the "ddp" strategy with `BalancedDistributedDataParallel`, whose keywords it takes.

    The loss of `training_step` is taken to be a mean, unless `reduction` says otherwise.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse("BalancedDDPStrategy", kwargs, _REFUSED)
        refuse_pooling(kwargs.get("pool_memory", False))
        super().__init__(*args, **{"reduction": "mean", **kwargs})

    @property
    def wrapper(self) -> BalancedDistributedDataParallel | None:
        """The wrapper gives `plan` and `report()`. It is None outside `fit`."""
        return self.model if isinstance(self.model, BalancedDistributedDataParallel) else None

    def batch_sampler(self, dataset: Sized, *args: Any, **kwargs: Any) -> BalancedBatchSampler:
        """This is the wrapper's `batch_sampler`, for `train_dataloader` and `val_dataloader`."""
        if self.wrapper is None or self.lightning_module is None:
            raise RuntimeError(
                "batch_sampler needs the wrapped model, which exists only during fit. Call "
                "self.trainer.strategy.batch_sampler in train_dataloader or val_dataloader."
            )
        if self.lightning_module.trainer._accelerator_connector.use_distributed_sampler:
            raise ValueError(
                "use_distributed_sampler is True, so Lightning would divide these batches again. "
                "Pass use_distributed_sampler=False to the Trainer."
            )
        return self.wrapper.batch_sampler(dataset, *args, **kwargs)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        """`self.log(sync_dist=True)` waits here for the slowest rank."""
        group = self.wrapper and self.wrapper._running().group
        with group.waiting() if group else contextlib.nullcontext():
            return super().reduce(*args, **kwargs)

    def _setup_model(self, model: nn.Module) -> BalancedDistributedDataParallel:
        if not getattr(model, "automatic_optimization", True):
            raise ValueError(
                "automatic_optimization is False, so backward would run inside training_step, "
                'before the ranks know their weights. Set it to True, or use strategy="ddp".'
            )
        ids = self.determine_ddp_device_ids()
        # As in DDPStrategy: CUDA graphs need DDP to be made on a side stream.
        on_cuda = self.root_device.type == "cuda"
        with torch.cuda.stream(torch.cuda.Stream()) if on_cuda else contextlib.nullcontext():
            return _Unprobed(model, device_ids=ids, **self._ddp_kwargs)


class _Unprobed(BalancedDistributedDataParallel):
    """This wrapper never probes its module, so `training_step` runs once for each batch."""

    _unprobed = "training_step logs, and Lightning lets it run only once"
