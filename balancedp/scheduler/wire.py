"""This module decides how one step's parameters travel."""

from functools import partial

import torch
from torch import Tensor

from balancedp.comm.buckets import is_dense
from balancedp.comm.frozen_cache import FrozenParamCache
from balancedp.comm.link_rate import LinkRate
from balancedp.comm.param_groups import Wire
from balancedp.comm.param_uses import ParamUses
from balancedp.comm.tensor_list import TensorList
from balancedp.hardware.devices import CPU
from balancedp.request.request import Request
from balancedp.scheduler.schedule import Schedule

_LEAST_LAZY = 32 << 10  # bytes; a smaller weight costs the host more than it saves the link


def can_stream(request: Request, uses: ParamUses) -> bool:
    """This is true if every read of a parameter can be seen in time."""
    return uses.can_stream and not request.snapshot.compiled


def choose_wire(
    request: Request,
    schedule: Schedule,
    uses: ParamUses,
    rate: LinkRate,
    frozen_cache: FrozenParamCache,
) -> Wire:
    settings, params = request.settings, request.snapshot.params
    remote = {settings.devices[k] for k in schedule.device_indices} - {settings.first_device}
    if not remote:
        return Wire(params.nbytes)
    cached = _cached(params, settings.first_device, rate, frozen_cache)
    size = params.nbytes - (params.part(params.frozen).nbytes if cached else 0)
    if not rate.worth_streams(size):
        return Wire(size, cached=cached)
    wire = Wire(rate.least_group(size), tuple(uses.order), cached=cached)
    # A replay in backward would need the weights as the call found them.
    plain = schedule.recomputed or CPU in (settings.first_device, *remote)
    if plain or not can_stream(request, uses):
        return wire
    dtype = dict(request.caller.precision).get(settings.first_device.type, torch.float32)
    lazy = params.kept("lazy", partial(_may_be_lazy, params, settings.first_device))
    lazy = lazy - uses.whole - cached
    by_rows = {k for k in uses.lookups.keys() & lazy if _rows_pay(request, schedule, k, uses)}
    lazy -= uses.lookups.keys() - by_rows
    narrow = {k for k in uses.casts.keys() & lazy if params[k].dtype == torch.float32}
    narrow = {k for k in narrow if uses.casts[k] == dtype}
    # The casts wait on the first device, beside its activations.
    slack = schedule.budgets[0].slack(schedule.plan.micro_batches[0])
    if sum(params[k].nbytes for k in narrow) / 2 > slack:
        narrow = set()
    by_rows -= uses.casts.keys() - narrow
    return Wire(wire.least_bytes, wire.order, dtype, frozenset(narrow), frozenset(by_rows), cached)


def _cached(
    params: TensorList, first_device: torch.device, rate: LinkRate, cache: FrozenParamCache
) -> frozenset[int]:
    size = params.part(params.frozen).nbytes
    if params.devices != {first_device} or not rate.worth_keeping(size) or cache.are_resting():
        cache.clear()
        return frozenset()
    return frozenset(params.frozen)


def _may_be_lazy(params: TensorList, first_device: torch.device) -> frozenset[int]:
    return frozenset(
        k
        for k, param in enumerate(params)
        if is_dense(param) and param.nbytes >= _LEAST_LAZY and param.device == first_device
        if param.is_floating_point() and not param.is_inference()
    )


def _rows_pay(request: Request, schedule: Schedule, position: int, uses: ParamUses) -> bool:
    """Tensors made in inference mode have no version, which shows that indices are unchanged."""
    if request.window:  # each of its batches has leaves of its own
        return False
    weight, indices = (
        request.snapshot.params[position],
        request.batch.leaves[uses.lookups[position]],
    )
    if request.caller.inference or type(indices) is not Tensor or not weight.is_contiguous():
        return False
    share = 1 - schedule.plan.sizes[0] / max(request.batch.size, 1)
    return 0 < indices.numel() * share < len(weight) / 2
