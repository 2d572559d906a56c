"""This module says what the compiled kernels can sum. The twin takes everything else."""

from collections.abc import Sequence

import torch
from torch import Tensor

from balancedp._torch_compat import has_storage, is_intercepted

MAX_SOURCES = 16
# In the order of `Dtype` in csrc/weighted_sum.h.
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def kernel_can_sum(
    tensors: Sequence[Tensor], weights: Sequence[float] | Tensor, out: Tensor | None
) -> bool:
    """It can if a loop over raw memory gives what the twin would, for these checked arguments."""
    if is_intercepted() or len(tensors) > MAX_SOURCES or tensors[0].dtype not in DTYPES:
        return False
    arrays = tensors if out is None else [*tensors, out]
    grad_mode = torch.is_grad_enabled()
    for tensor in [*arrays, weights] if isinstance(weights, Tensor) else arrays:
        if (
            type(tensor) not in (Tensor, torch.nn.Parameter)
            or (grad_mode and tensor.requires_grad)
            or tensor.is_neg()
            or not has_storage(tensor)  # sparse, or batched by is_grads_batched
            or not tensor.data_ptr()  # empty, on the meta device, or autograd's lazy zeros
        ):
            return False
    return _laid_out_alike(arrays) and (out is None or not _partly_overlaps(out, tensors))


def _laid_out_alike(tensors: Sequence[Tensor]) -> bool:
    """They are if each fills one block of memory in the same order, as channels-last tensors do."""
    if all(map(Tensor.is_contiguous, tensors)):
        return True
    shape, strides = tensors[0].shape, tensors[0].stride()
    return fills_memory(shape, strides) and all(tensor.stride() == strides for tensor in tensors)


def _partly_overlaps(out: Tensor, tensors: Sequence[Tensor]) -> bool:
    start, size = out.data_ptr(), out.nbytes
    return any(0 < abs(tensor.data_ptr() - start) < size for tensor in tensors)


def fills_memory(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != expected and shape.numel():
            return False
        expected *= length
    return True
