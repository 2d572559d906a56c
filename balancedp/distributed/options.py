"""This module checks the distributed wrapper's arguments for all ranks, and narrows them to one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from balancedp._torch_compat import BatchNormBase, delays_every_param, python_reducer_setting
from balancedp.distributed.channel import Channel
from balancedp.planning.plan import Granularity
from balancedp.request.settings import Settings


def check(module: nn.Module, options: Mapping[str, Any], ranks: int) -> Settings:
    """Lists keep an entry for each rank."""
    fixed = {"device_ids": ["cpu"] * ranks, "output_device": None, "sync_batchnorm": False}
    own = {"reduction": "auto"} if is_as_ddp(options) else {}  # for a rank's own micro-batches
    return Settings.check(module, {"dim": 0, **options, **own, **fixed}, each="rank")


def is_as_ddp(options: Mapping[str, Any]) -> bool:
    return isinstance(options["reduction"], str) and options["reduction"] == "ddp"


def narrowed(everyones: Settings, ddp: DistributedDataParallel, rank: int) -> Settings:
    tensors = (*ddp.module.parameters(), *ddp.module.buffers())
    return replace(
        everyones,
        devices=(ddp.device,),
        output_device=ddp.device,
        in_place=any(tensor.device != ddp.device for tensor in tensors),
        dim=ddp.dim,
        shares=None,
        max_micro_batch=(everyones.max_micro_batch[rank],),
        reserve_memory=(everyones.reserve_memory[rank],),
    )


def check_alike(settings: Settings, channel: Channel, *, as_ddp: bool) -> None:
    own = {
        "shares": settings.shares,
        "multiple_of": settings.multiple_of,
        "reduction": "ddp" if as_ddp else settings.reduction,
        "trim_padding": settings.padding_mask,
        "loss_fn": "given" if settings.loss_fn is not None else None,
        "loss_count": "given" if settings.loss_count is not None else None,
    }
    channel.check_alike("making a wrapper", own, "Pass the same on every rank.")


def granularity_of(module: nn.Module, settings: Settings) -> Granularity:
    """BatchNorm cannot train on one sample."""
    layers = [m for m in module.modules() if isinstance(m, BatchNormBase)]
    pairs = any(not isinstance(layer, nn.SyncBatchNorm) for layer in layers)
    return Granularity(settings.multiple_of, 2 if pairs else 1)


def is_synchronised(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())


def why_unprobed(ddp: DistributedDataParallel, settings: Settings) -> str | None:
    """The result says why throwaway replicas cannot stand in for the module."""
    if is_synchronised(ddp.module):
        return "it has SyncBatchNorm"
    if ddp.mixed_precision is not None:
        return "DDP's mixed_precision swaps its weights"
    return "it is on several devices" if settings.in_place else None


def refuse_other_reducers(ddp: DistributedDataParallel) -> None:
    """Other reducers bypass the forward pass in which the ranks' coefficients are found."""
    if delays_every_param(ddp):
        raise ValueError(
            "delay_all_reduce_named_params names every trainable parameter, which turns off the "
            "part of DDP that this wrapper builds on. Leave at least one out."
        )
    if setting := python_reducer_setting(ddp):
        raise ValueError(
            f"{setting}, which turns off the part of DDP that this wrapper builds on. Leave it at "
            "its default."
        )


def refuse_pooling(pool_memory: object) -> None:
    if pool_memory is not False:
        raise ValueError(
            f"pool_memory must be False on ranks, got {pool_memory!r}: DDP keeps all the weights "
            "and gradients on each rank, and a rank cannot fetch from another process. Use "
            "BalancedDataParallel(module, pool_memory=True) in one process, or divide the "
            "optimizer's state with torch.distributed.optim.ZeroRedundancyOptimizer."
        )
