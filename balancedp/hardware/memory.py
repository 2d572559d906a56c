"""This module finds how much memory a device has left, and knows how it says that it has none."""

import math
import re
from pathlib import Path

import torch

from balancedp.hardware.devices import CPU, driver_free_memory

_OUT_OF_MEMORY = re.compile(
    r"((CUDA|HIP|driver) error|Triton Error \[\w+\]): out of memory|(CUDA|backend) out of memory"
    r"|(_STATUS|FFT)_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED|DefaultCPUAllocator: (can't|not enough)"
    r"|unable to find an engine"  # cuDNN's words for a workspace that does not fit
)
# A container's limit, its use, and the reclaimable part of that use, in cgroup v2 and v1.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def is_out_of_memory(error: BaseException) -> bool:
    """A failure counts only if it leaves the device usable, and a smaller piece may avoid it."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def release_cache(device: torch.device) -> None:
    """This precedes a retry: cuBLAS and the driver allocate outside torch's cache of blocks."""
    if device != CPU:
        with torch.accelerator.device_index(device.index):
            torch.accelerator.empty_cache()


def free_memory(device: torch.device) -> float:
    """The result is the bytes that this process could still allocate; infinite if nothing tells.

    It is too slow to call on every step.
    """
    if device == CPU:
        return _free_host_memory()
    try:
        free, total = torch.accelerator.get_memory_info(device)
        stats = torch.accelerator.memory_stats(device)
    except RuntimeError as error:  # a full card cannot even start a context
        return 0.0 if is_out_of_memory(error) else math.inf
    free = int(min(free, driver_free_memory(device)))  # on Windows only NVML sees other processes
    allocated = stats.get("allocated_bytes.all.current", 0)
    free += stats.get("reserved_bytes.all.current", 0) - allocated  # torch's idle cache
    if device.type == "cuda":
        free = min(free, total * torch.cuda.get_per_process_memory_fraction(device) - allocated)
    return float(free)


def allocated_memory(device: torch.device) -> int:
    """The allocator counts on the host, so this does not wait. The CPU's does not count."""
    return 0 if device == CPU else torch.accelerator.memory_allocated(device)


def format_bytes(size: float) -> str:
    if math.isinf(size):
        return "unknown"
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"


def _free_host_memory() -> float:
    free = _number(Path("/proc/meminfo"), "MemAvailable:", math.inf) * 1024
    for folder, limit, used, cache in _CGROUPS:
        room = _number(Path(folder, limit), "", math.inf) - _number(Path(folder, used), "", 0)
        free = min(free, room + _number(Path(folder, "memory.stat"), cache, 0))
    return free


def _number(path: Path, label: str, default: float) -> float:
    try:
        found = re.search(rf"^{label}\s*(\d+)", path.read_text(), re.MULTILINE)
    except OSError:
        return default
    return default if found is None else float(found[1])
