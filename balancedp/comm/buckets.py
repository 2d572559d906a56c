"""This module works out where each of many small tensors lies in a flat buffer."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import autocast_disabled, flatten_dense, foreach_copy_, untracked
from balancedp.reduce.limits import fills_memory

BUCKET_BYTES = 16 << 20
ALIGNMENT = 256  # bytes; matrix kernels choose slower paths for less
_ALONE_BYTES = 2 << 20  # from here on, packing costs more than a copy of its own
_HALVES = (torch.float16, torch.bfloat16)

kind_of = operator.attrgetter("__class__", "layout", "is_quantized", "is_nested")
ORDINARY = {(kind, torch.strided, False, False) for kind in (Tensor, torch.nn.Parameter)}

# A shape, a dtype, a device and, for an ordinary tensor, the strides.
Form = tuple[torch.Size, torch.dtype, torch.device, tuple[int, ...] | None]


@dataclass
class Bucket:
    """A bucket is the layout of one flat buffer.

    One without slots stands for a tensor that goes alone.
    """

    dtype: torch.dtype
    device: torch.device
    members: list[int] = field(default_factory=list)
    slots: list[tuple[torch.Size, tuple[int, ...], int]] = field(default_factory=list)
    gaps: dict[int, int] = field(default_factory=dict)  # after a slot, to align the next
    length: int = 0
    contiguous: bool = True  # every slot
    alone: Any = None  # the shape and strides of one that goes alone, for == to see

    def views(self, flat: Tensor) -> list[Tensor]:
        if not self.slots:
            return [flat]
        with untracked():
            return list(itertools.starmap(flat.as_strided, self.slots))

    def pack(
        self,
        tensors: Sequence[Tensor | None],
        device: torch.device,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """The result is a new buffer on `device`, where `tensors` are.

        Gaps, and missing tensors, are zeros.
        """
        present = [tensor for tensor in tensors if tensor is not None]
        with untracked(), autocast_disabled():
            dtype, full = dtype or self.dtype, len(present) == len(tensors)
            if self.contiguous and full and len(present) > 1 and present[0].dtype == dtype:
                return self._concatenate(present, device, dtype)
            allocate = torch.empty if full and not self.gaps else torch.zeros
            flat = allocate(self.length, dtype=dtype, device=device)
            slots = [slot for slot, t in zip(self.slots, tensors, strict=True) if t is not None]
            copy_exactly([flat.as_strided(*slot) for slot in slots], present)
        return flat

    def _concatenate(self, parts: list[Tensor], device: torch.device, dtype: torch.dtype) -> Tensor:
        """This takes one operation, where a view of each slot would cost the host one more."""
        if self.gaps:
            zeros = torch.zeros(max(self._gap_sizes), dtype=dtype, device=device)
            parts = list(self._interleave([*parts, *(zeros[:gap] for gap in self._gap_sizes)]))
        flat: Tensor = flatten_dense(parts)
        return flat if flat.dtype == dtype else flat.to(dtype)

    @functools.cached_property
    def _gap_sizes(self) -> list[int]:
        return list(set(self.gaps.values()))

    @functools.cached_property
    def _interleave(self) -> "operator.itemgetter[Any]":
        pads = {size: len(self.slots) + k for k, size in enumerate(self._gap_sizes)}
        order = []
        for slot in range(len(self.slots)):
            order += [slot, pads[self.gaps[slot]]] if slot in self.gaps else [slot]
        return operator.itemgetter(*order)


@functools.lru_cache(maxsize=256)
def lay_out(
    forms: tuple[Form, ...], limit: int, alignment: int, alone: int = _ALONE_BYTES
) -> Sequence[Bucket]:
    """This groups tensors by device and dtype.

    Each slot keeps its tensor's strides, as channels-last needs.
    """
    buckets: list[Bucket] = []
    filling: dict[tuple[torch.dtype, torch.device], Bucket] = {}
    for index, (shape, dtype, device, given) in enumerate(forms):
        size = shape.numel() * dtype.itemsize
        strides = given if given is not None and fills_memory(shape, given) else None
        if strides is None or size >= alone:
            buckets.append(Bucket(dtype, device, [index], alone=(shape, strides)))
            continue
        bucket = filling.get((dtype, device))
        if bucket is None or bucket.length * dtype.itemsize >= limit:
            bucket = filling[dtype, device] = Bucket(dtype, device)
            buckets.append(bucket)
        if gap := -size % alignment:
            bucket.gaps[len(bucket.slots)] = gap // dtype.itemsize
        bucket.members.append(index)
        bucket.slots.append((shape, strides, bucket.length))
        bucket.length += (size + gap) // dtype.itemsize
        spanned = [stride for stride, length in zip(strides, shape, strict=True) if length > 1]
        bucket.contiguous &= spanned == sorted(spanned, reverse=True)
    return tuple(buckets)


def copy_exactly(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """This keeps every bit, where the dtypes are equal.

    CUDA's `_foreach_copy_` takes half precision through float32, which makes all NaNs alike.
    Packed 4-bit weights may be stored in such a dtype.
    """
    pairs = []
    for target, source in zip(targets, sources, strict=True):
        if kind_of(source) not in ORDINARY or source.is_neg():
            target.copy_(source)
        elif source.dtype in _HALVES and target.dtype is source.dtype:
            pairs.append((target.view(torch.int16), source.view(torch.int16)))
        else:
            pairs.append((target, source))
    if pairs:
        foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def is_dense(tensor: Tensor) -> bool:
    """A dense tensor is an ordinary one that fills one block of memory."""
    if kind_of(tensor) not in ORDINARY:
        return False
    return tensor.is_contiguous() or fills_memory(tensor.shape, tensor.stride())


def in_memory_order(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))
