"""This module works out what fetched weights, and their gradients' sums, take on each device."""

from dataclasses import dataclass

import torch

from balancedp.comm.pinned import CHUNK_BYTES
from balancedp.comm.tensor_list import sum_bytes
from balancedp.planning.footprint import Footprint
from balancedp.request.request import Request
from balancedp.request.settings import Settings

_AHEAD_PART, _BACKLOG_PART = 6, 16  # of the room for passes


@dataclass(frozen=True)
class PoolBudget:
    """A pool budget has one device's bytes for fetching and summing."""

    window: float = 0  # for the largest weight that it fetches
    work: float = 0  # for the largest cast of its own weights, and the chunks on its links
    ahead: float = 0  # for weights that it fetches ahead, at least
    backlog: float = 0  # for gradients on their way out
    sums: float = 0  # for its own weights' sums
    second_sums: float = 0  # the part of those that is beyond one gradient for each weight
    as_owner: float = 0  # what it needs even if it runs no pass


def sums_apart(settings: Settings) -> bool:
    """Devices add to a shared sum in whatever order they get there, which no run repeats."""
    return settings.repeatable or torch.are_deterministic_algorithms_enabled()


def pool_budget(
    request: Request, device: torch.device, footprint: Footprint | None, free: float
) -> PoolBudget:
    """`free` is what the device has left for all of this, and for its passes."""
    params, sharers = request.snapshot.params, request.settings.devices.count(device)
    reads = {*footprint.reads.forward, *footprint.reads.backward} if footprint else set()
    reads = {read for read in reads if read.position in request.fetched}
    remote = [read.nbytes for read in reads if params[read.position].device != device]
    own = [read for read in reads if params[read.position].device == device]
    casts = [read.nbytes for read in own if read.dtype != params[read.position].dtype]
    trained = [params[k] for k in request.fetched if params[k].requires_grad & request.caller.grad]
    owned = [weight for weight in trained if weight.device == device]
    parties = len(request.settings.devices) if sums_apart(request.settings) else 1
    first = sum(sum_bytes(weight) for weight in owned if weight.grad is None)
    second = parties * sum(map(sum_bytes, owned)) - first
    largest = max((weight.nbytes for weight in owned), default=0)
    links = len(set(request.settings.devices)) - 1
    chunks = sum(min(CHUNK_BYTES, size) for size in (largest, max(casts, default=0))) * links
    window, work = max(remote, default=0), max(casts, default=0) + chunks / sharers
    room = free - window - work - first / sharers
    one_piece = footprint.need(request.settings.multiple_of) if footprint else 0
    beside = min(second / sharers, max(0.0, room - 1.5 * one_piece))
    room = max(0.0, room - beside - one_piece)
    ahead = min(room / _AHEAD_PART, sum(remote))
    backlog = min(room / _BACKLOG_PART, sum(weight.nbytes for weight in trained))
    sums = first / sharers + beside, beside * sharers
    return PoolBudget(window, work, ahead, backlog, *sums, as_owner=(first + chunks) / sharers)
