"""This module divides one GPU's multiprocessors between two green contexts.

Each torch.cuda.GreenContext takes its share from the whole card, so two of them may overlap. These
are the driver calls that it makes, but the second context gets what the first one leaves.
"""

from typing import Any

import torch

from suite.rigs import UnavailableError

_SMALL_PART = 0.3  # of the multiprocessors; the driver rounds it up


def green_streams() -> list[tuple[torch.Stream, str]]:
    """A stream on the large part and one on the small, with their names."""
    try:
        from cuda.bindings import driver

        torch.zeros(1, device="cuda:0")  # starts the primary context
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
            name = f"{part.sm.smCount} SMs of one {torch.cuda.get_device_name(0)}"
            streams.append((torch.cuda.ExternalStream(int(handle), 0), name))
    except (ImportError, AttributeError, RuntimeError) as error:
        raise UnavailableError(
            f"green contexts do not work here ({error}). They need Linux, an NVIDIA driver for "
            "CUDA 12.8 or later and the cuda-bindings package. Choose other rigs with --rigs."
        ) from error
    return streams


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise RuntimeError(f"the driver returned {status!r}")
    return values[0] if len(values) == 1 else values
