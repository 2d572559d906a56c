"""This module has what the Trainer's strategy does, under either of Lightning's package names."""

import contextlib
from collections.abc import Iterable, Sized
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from balancedp.distributed.by_length import check_lengths
from balancedp.distributed.options import check, refuse_pooling
from balancedp.distributed.order import EpochOrder
from balancedp.distributed.sampler import BalancedBatchSampler
from balancedp.distributed.shares import RankShares
from balancedp.distributed.wrapper import BalancedDistributedDataParallel
from balancedp.integrations._options import refuse
from balancedp.planning.plan import Granularity

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy
else:
    DDPStrategy = object  # each package has its own

_ONE_PASS = "training_step runs in one pass. Use the Trainer's accumulate_grad_batches."
_REFUSED = {
    "loss_fn": "Return the loss from training_step.",
    "max_micro_batch": _ONE_PASS,
    "reserve_memory": _ONE_PASS,
    "trim_padding": "training_step runs in one pass. Pass lengths= to batch_sampler instead.",
}


class BalancedDDPMixin(DDPStrategy):
    """This mixin gives a `DDPStrategy` the distributed wrapper in DDP's place."""

    _fitted: RankShares | None = None  # the shares of the latest fit

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse("BalancedDDPStrategy", kwargs, _REFUSED)
        refuse_pooling(kwargs.get("pool_memory", False))
        super().__init__(*args, **{"reduction": "mean", **kwargs})

    @property
    def wrapper(self) -> BalancedDistributedDataParallel | None:
        """The wrapper gives `plan` and `report()`. It is None outside `fit`."""
        return self.model if isinstance(self.model, BalancedDistributedDataParallel) else None

    def batch_sampler(
        self,
        dataset: Sized,
        global_batch_size: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        lengths: Iterable[int] | None = None,
    ) -> BalancedBatchSampler:
        """This is the wrapper's `batch_sampler`. Outside `fit` it keeps the shares that it has."""
        if self.lightning_module is None or not torch.distributed.is_initialized():
            raise RuntimeError(
                "batch_sampler needs the ranks, which the Trainer has not started yet. Call "
                "self.trainer.strategy.batch_sampler in a hook such as train_dataloader."
            )
        if self.lightning_module.trainer._accelerator_connector.use_distributed_sampler:
            raise ValueError(
                "use_distributed_sampler is True, so Lightning would divide these batches again. "
                "Pass use_distributed_sampler=False to the Trainer."
            )
        arguments = dataset, global_batch_size, shuffle, seed, drop_last
        if self.wrapper is not None:
            return self.wrapper.batch_sampler(*arguments, lengths)
        order = EpochOrder.check(*arguments)
        known = None if lengths is None else check_lengths(lengths, order.dataset_length)
        return BalancedBatchSampler(order, self._fitted or self._given_shares(), known)

    def _given_shares(self) -> RankShares:
        unset = "loss_fn", "loss_count", "batch_dims", "max_micro_batch", "reserve_memory"
        given: dict[str, Any] = dict.fromkeys(unset) | {
            "reduction": "auto",
            "shares": self._ddp_kwargs.get("shares"),
            "multiple_of": self._ddp_kwargs.get("multiple_of", 1),
        }
        settings = check(nn.Module(), given, self.world_size)
        granularity = Granularity(settings.multiple_of)
        return RankShares(self.global_rank, self.world_size, settings.shares, granularity)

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
            wrapper = _Unprobed(model, device_ids=ids, **self._ddp_kwargs)
        self._fitted = wrapper._running().group.coordinator.rank_shares
        return wrapper

    def __getstate__(self) -> dict[str, Any]:
        """A launcher pickles the strategy, and its new ranks have measured nothing."""
        state: dict[str, Any] = super().__getstate__()
        return state | {"_fitted": None}


class _Unprobed(BalancedDistributedDataParallel):
    """This wrapper never probes its module, so `training_step` runs once for each batch."""

    _unprobed = "training_step logs, and Lightning lets it run only once"
