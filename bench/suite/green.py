"""This module divides one GPU between two virtual devices, each with a green context."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._utils import (
    _flatten_dense_tensors,
    _reorder_tensors_as,
    _take_tensors,
    _unflatten_dense_tensors,
)

from suite.machines import Machine
from suite.rigs import UnavailableError

_SMALL_PART = 0.3  # of the multiprocessors; the driver rounds it up
_MEMORY = 0.48  # of the card's, for each device


class GreenContexts(Machine):
    """This machine is one card. Its process must have started with two virtual devices."""

    steps_in_turn = 3
    no_ddp = "processes on one GPU take turns at it, so it is no fair baseline"

    def __init__(self) -> None:
        torch.zeros(1, device="cuda:0").item()  # starts the primary context
        names = []
        for index, (stream, multiprocessors) in enumerate(_green_streams()):
            ctypes.CDLL(None).set_default_stream(index, ctypes.c_void_p(stream))
            torch.cuda.set_per_process_memory_fraction(_MEMORY, index)
            names.append(f"{multiprocessors} SMs of one {torch.cuda.get_device_name(0)}")
        super().__init__([torch.device("cuda", index) for index in range(2)], names)
        # NCCL sees through virtual devices, so stock takes the route that it has without it.
        torch.cuda.nccl.is_available = lambda tensors: False
        torch._C._broadcast_coalesced = _broadcast_coalesced


def _green_streams() -> list[tuple[int, int]]:
    """A stream on the large part and one on the small, with their multiprocessors.

    Each torch.cuda.GreenContext takes its share from the whole card, so two of them may overlap.
    These are the driver calls that it makes, but one context gets what the other leaves.
    """
    try:
        from cuda.bindings import driver

        card = _checked(driver.cuDeviceGet(0))
        kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        whole = _checked(driver.cuDeviceGetDevResource(card, kind))
        wanted = max(1, int(whole.sm.smCount * _SMALL_PART))
        groups, count, rest = _checked(driver.cuDevSmResourceSplitByCount(1, whole, 0, wanted))
        if count != 1 or not rest.sm.smCount:
            raise RuntimeError(f"{whole.sm.smCount} multiprocessors are too few to divide")
        streams = []
        for part in rest, groups[0]:
            description = _checked(driver.cuDevResourceGenerateDesc([part], 1))
            flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
            context = _checked(driver.cuGreenCtxCreate(description, card, flags))
            flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            handle = _checked(driver.cuGreenCtxStreamCreate(context, flags, 0))
            streams.append((int(handle), part.sm.smCount))
    except (ImportError, AttributeError, RuntimeError) as error:
        raise UnavailableError(
            f"green contexts do not work here ({error}). They need Linux and the cuda-bindings "
            "package. Choose other rigs with --rigs."
        ) from error
    return streams


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise RuntimeError(f"the driver returned {status!r}")
    return values[0] if len(values) == 1 else values


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    copies: list[list[Tensor]] = [[] for _ in devices[1:]]
    for group in _take_tensors(tensors, buffer_size):
        flat = _flatten_dense_tensors(group)
        for own, index in zip(copies, devices[1:], strict=True):
            views = _unflatten_dense_tensors(flat.to(index, non_blocking=True), group)
            own += [view.data for view in views]  # each needs its own version counter
    return [list(tensors), *(list(_reorder_tensors_as(own, tensors)) for own in copies)]
