"""This module finds out whether a device can run this build of torch, and a given precision."""

import torch

from balancedp.hardware.devices import CPU, properties_of
from balancedp.hardware.memory import is_out_of_memory, release_cache

_verdicts: dict[tuple[torch.device, torch.dtype | None], str | None] = {}


def why_unfit(device: torch.device, dtype: torch.dtype | None = None) -> str | None:
    """This says why `device` cannot run a kernel or, given `dtype`, autocast to it; None if it can.

    Only the first call for each pair of arguments uses the device.
    """
    key = device, dtype
    if key not in _verdicts:
        if dtype is not None and (why := why_unfit(device)) is not None:
            return why
        try:
            _verdicts[key] = None if device == CPU else try_kernel(device, dtype)
        except torch.OutOfMemoryError:
            release_cache(device)
            return None  # that may pass, so it is the memory budget's business
    return _verdicts[key]


def try_kernel(device: torch.device, dtype: torch.dtype | None = None) -> str | None:
    """This answers `why_unfit` afresh.

    It raises OutOfMemoryError where there is no room to find out.
    """
    what = "a kernel" if dtype is None else str(dtype).removeprefix("torch.")
    try:
        # Autocast, and torch's test for bfloat16, look only at the current device.
        with torch.accelerator.device_index(device.index):
            if dtype == torch.bfloat16 and not _takes_bfloat16(device):
                return f"it cannot run {what}"
            right = _computes_rightly(device, dtype)
    except Exception as error:
        if is_out_of_memory(error):
            raise torch.OutOfMemoryError(first_line(error)) from None
        return f"it cannot run {what}: {first_line(error)}{_build_hint(device, error)}"
    return None if right else f"it gives wrong results for {what}"


def has_native_bfloat16(device: torch.device) -> bool | None:
    """The answer is None where torch does not tell. Older cards emulate it, slowly."""
    major = getattr(properties_of(device), "major", None)
    return None if major is None or torch.version.hip else bool(major >= 8)


def first_line(error: BaseException) -> str:
    """CUDA's errors go on with lines of general advice."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def _takes_bfloat16(device: torch.device) -> bool:
    supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return supported is None or bool(supported())


def _computes_rightly(device: torch.device, dtype: torch.dtype | None) -> bool:
    # Small whole numbers are exact in every precision.
    numbers = (torch.arange(64, device=CPU) % 5).view(8, 8)
    values = numbers.to(device, torch.float32)
    if dtype is None:
        return torch.equal((values * values + 1).to(CPU).long(), numbers * numbers + 1)
    with torch.autocast(device.type, dtype, cache_enabled=False):
        product = values @ values
    return torch.equal(product.to(CPU).long(), numbers @ numbers)


def _build_hint(device: torch.device, error: Exception) -> str:
    if "no kernel image" not in str(error):
        return ""
    properties = properties_of(device)
    return f" (install a build of torch that covers sm_{properties.major}{properties.minor})"
