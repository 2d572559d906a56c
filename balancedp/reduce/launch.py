"""This module turns a sum into the name, grid and argument of a kernel in csrc/weighted_sum.cu."""

import struct
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from .limits import DTYPES, MAX_SOURCES

THREADS_PER_BLOCK = 256
KERNEL_NAMES = {dtype: f"weighted_sum_{str(dtype).removeprefix('torch.')}" for dtype in DTYPES}

_PACK_BYTES = 16
# A few waves fill any card, and the kernel strides over the rest.
_BLOCKS_PER_MULTIPROCESSOR = 32
# `Arguments` up to its `weights`: out, sources, device_weights, length, count.
_HEADER = struct.Struct(f"=Q{MAX_SOURCES}QQqq")


def block_count(nbytes: int, multiprocessors: int) -> int:
    needed = -(-nbytes // (THREADS_PER_BLOCK * _PACK_BYTES))
    return min(needed, multiprocessors * _BLOCKS_PER_MULTIPROCESSOR)


def pack_argument(
    tensors: Sequence[Tensor], weights: Sequence[float] | Tensor, out: Tensor
) -> bytes:
    """`weights`, if a tensor, must be contiguous, on the device, and of the accumulator's dtype."""
    address, values = (weights.data_ptr(), ()) if isinstance(weights, Tensor) else (0, weights)
    sources = [*map(Tensor.data_ptr, tensors), *[0] * (MAX_SOURCES - len(tensors))]
    header = _HEADER.pack(out.data_ptr(), *sources, address, out.numel(), len(tensors))
    # Like torch, and unlike struct, array rounds a coefficient too large for float32 to inf.
    by_value = array("d" if out.dtype == torch.float64 else "f", values)
    return header + by_value.tobytes().ljust(MAX_SOURCES * by_value.itemsize, b"\0")
