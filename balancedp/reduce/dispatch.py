"""This module chooses between a compiled kernel and the twin for each call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import twin
from .arguments import check_out, checked_tensors, checked_weights
from .cpu import CpuKernel
from .cuda import CudaDevice, CudaKernel
from .limits import kernel_can_sum

# Filled on first use, so that importing loads no library and does not start CUDA.
_kernels: dict[torch.device, CpuKernel | CudaKernel | None] = {}


def weighted_sum(
    tensors: Sequence[Tensor], weights: Sequence[float] | Tensor, *, out: Tensor | None = None
) -> Tensor:
    """This computes `weights[0] * tensors[0] + weights[1] * tensors[1] + ...`.

    It makes one pass over memory. The terms are added in that order, in float32 (float64 for
    float64), and the total is rounded once. The arithmetic is plain IEEE, so a zero coefficient
    times inf or NaN gives NaN. The result is differentiable in `tensors` and `weights`.

    Args:
        tensors: One or more floating-point or complex tensors of one shape, dtype and device.
        weights: A real number for each tensor, as a sequence or a 1-D tensor. A tensor on the
            same device is used without waiting for that device.
        out: Where to write the result. It may be one of the tensors, or overlap them.

    Raises:
        TypeError, ValueError: An argument breaks these rules. `out` is left as it was.
    """
    sources = checked_tensors(tensors)
    factors = checked_weights(weights, len(sources))
    if out is not None:
        check_out(out, sources[0])
    if kernel_can_sum(sources, factors, out):
        kernel = _kernel_for(sources[0].device)
        result = None if kernel is None else kernel.try_sum(sources, factors, out)
        if result is not None:
            if out is not None:
                # Autograd must learn that a tensor it may have saved has changed.
                torch.autograd.graph.increment_version((out,))
            return result
    return twin.weighted_sum(sources, factors, out)


def reduction_path(device: torch.device | str) -> str:
    """This says in a few words what sums ordinary tensors on `device`. It never warns.

    On a GPU this counts as a use: it compiles and checks the kernel, so the answer is true.
    """
    device = torch.device(device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            return "torch twin (no CUDA device)"
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
    kernel = _kernel_for(torch.device("cpu") if device.type == "cpu" else device)
    return "torch twin (no kernel for this kind of device)" if kernel is None else kernel.path()


def _kernel_for(device: torch.device) -> CpuKernel | CudaKernel | None:
    if device not in _kernels:
        kernel: CpuKernel | CudaKernel | None = None
        if device.type == "cpu":
            kernel = CpuKernel()
        elif device.type == "cuda" and torch.version.hip is None:
            kernel = CudaKernel(CudaDevice(device.index))
        # Threads that race here all get the first one, and no lock is left held across a fork.
        _kernels.setdefault(device, kernel)
    return _kernels[device]
