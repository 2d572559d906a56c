"""Many small tensors in a few flat buffers, so that they cross a link in a few copies."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from balancedp.transport.copies import send

BUCKET_BYTES = 16 << 20
_ALONE_BYTES = 2 << 20  # from here on, packing costs more than a copy of its own
_ALIGNMENT = 256  # bytes; kernels choose slower paths for less
_data = operator.attrgetter("data")
_form = operator.attrgetter("shape", "dtype", "device")
_kind = operator.attrgetter("__class__", "layout", "is_quantized", "is_nested")
_ORDINARY = {(kind, torch.strided, False, False) for kind in (Tensor, torch.nn.Parameter)}


@dataclass
class Bucket:
    """The layout of one flat buffer. One without slots stands for a tensor that goes alone."""

    dtype: torch.dtype
    device: torch.device
    members: list[int] = field(default_factory=list)
    slots: list[tuple[torch.Size, tuple[int, ...], int]] = field(default_factory=list)
    gaps: list[int] = field(default_factory=list)  # after each slot, to align the next
    length: int = 0
    contiguous: bool = True  # every slot
    alone: Any = None  # the shape and strides of a tensor that goes alone

    def views(self, flat: Tensor) -> list[Tensor]:
        if not self.slots:
            return [flat]
        # `.data` gives each view a version counter of its own.
        return list(map(_data, itertools.starmap(flat.as_strided, self.slots)))

    def pack(self, tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
        """A new buffer on `device`, where `tensors` are. Gaps, and missing tensors, are zeros."""
        present = [tensor for tensor in tensors if tensor is not None]
        if self.contiguous and len(present) == len(tensors):
            return self._concatenate(present, device)
        flat = torch.zeros(self.length, dtype=self.dtype, device=device)
        slots = [slot for slot, t in zip(self.slots, tensors, strict=True) if t is not None]
        torch._foreach_copy_([flat.as_strided(*slot) for slot in slots], present)
        return flat

    def _concatenate(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        """One operation, where a view of each slot would cost the host one more."""
        parts = [t if t.dim() == 1 else t.flatten() for t in tensors]
        if any(self.gaps):
            zeros = torch.zeros(max(self.gaps), dtype=self.dtype, device=device)
            pads = {gap: (zeros[:gap],) if gap else () for gap in set(self.gaps)}
            parts = [
                t for part, gap in zip(parts, self.gaps, strict=True) for t in (part, *pads[gap])
            ]
        with torch._C._DisableAutocast():
            return torch.cat(parts).to(self.dtype)


def make_buckets(tensors: Sequence[Tensor], limit: int = BUCKET_BYTES) -> Sequence[Bucket]:
    """Groups by device and dtype. Each slot keeps its tensor's strides, as channels-last needs."""
    forms = list(map(_form, tensors))
    if not _ORDINARY.issuperset(map(_kind, tensors)):
        return _layout(
            [
                (*f, t.stride() if is_dense(t) else None)
                for f, t in zip(forms, tensors, strict=True)
            ],
            limit,
        )
    return _known_layout(tuple(forms), tuple(map(Tensor.stride, tensors)), limit)


@functools.lru_cache(maxsize=64)
def _known_layout(
    forms: tuple[Any, ...], strides: tuple[tuple[int, ...], ...], limit: int
) -> Sequence[Bucket]:
    """The same tensors come back in every step."""
    pairs = zip(forms, strides, strict=True)
    return _layout([(*f, s if _fills_memory(f[0], s) else None) for f, s in pairs], limit)


def _layout(forms: Sequence[Any], limit: int) -> Sequence[Bucket]:
    """Each form is a shape, a dtype, a device and, for a dense tensor, the strides."""
    buckets: list[Bucket] = []
    filling: dict[tuple[torch.dtype, torch.device], Bucket] = {}
    for index, (shape, dtype, device, strides) in enumerate(forms):
        size = shape.numel() * dtype.itemsize
        if strides is None or size >= _ALONE_BYTES:
            buckets.append(Bucket(dtype, device, [index], alone=(shape, strides)))
            continue
        bucket = filling.get((dtype, device))
        if bucket is None or bucket.length * dtype.itemsize >= limit:
            bucket = filling[dtype, device] = Bucket(dtype, device)
            buckets.append(bucket)
        gap = -size % _ALIGNMENT
        bucket.members.append(index)
        bucket.slots.append((shape, strides, bucket.length))
        bucket.gaps.append(gap // dtype.itemsize)
        bucket.length += (size + gap) // dtype.itemsize
        spanned = [stride for stride, length in zip(strides, shape, strict=True) if length > 1]
        bucket.contiguous &= spanned == sorted(spanned, reverse=True)
    return tuple(buckets)


def _fills_memory(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != expected and shape.numel():
            return False
        expected *= length
    return True


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor that fills one block of memory."""
    if _kind(tensor) not in _ORDINARY:
        return False
    return tensor.is_contiguous() or _fills_memory(tensor.shape, tensor.stride())


def in_memory_order(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


class Parcel:
    """Tensors in transit, cut off from autograd. Large ones are not copied until they move."""

    def __init__(self, buckets: Sequence[Bucket], flats: list[Tensor]) -> None:
        self.buckets, self.flats = buckets, flats

    @classmethod
    def pack(cls, tensors: Sequence[Tensor]) -> "Parcel":
        buckets = make_buckets(tensors)
        with torch.no_grad():
            flats = [
                bucket.pack([tensors[k] for k in bucket.members], bucket.device)
                if bucket.slots
                else tensors[bucket.members[0]].detach()
                for bucket in buckets
            ]
        return cls(buckets, flats)

    def to(self, device: torch.device, *, copy: bool = False) -> "Parcel":
        """With `copy`, the result shares no memory."""
        moved = [send(flat, device) for flat in self.flats]
        flats = [
            new.clone() if copy and new is old else new
            for new, old in zip(moved, self.flats, strict=True)
        ]
        return Parcel(self.buckets, flats)

    def apart(self) -> "Parcel":
        """For one that has just been packed: with copies of the tensors that go alone."""
        pairs = zip(self.buckets, self.flats, strict=True)
        return Parcel(self.buckets, [flat if each.slots else flat.clone() for each, flat in pairs])

    def unpack(self) -> list[Tensor]:
        if len(self.buckets) == 1:
            return self.buckets[0].views(self.flats[0])
        found: dict[int, Tensor] = {}
        for bucket, flat in zip(self.buckets, self.flats, strict=True):
            found.update(zip(bucket.members, bucket.views(flat), strict=True))
        return [found[index] for index in range(len(found))]


def send_all(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """The tensors on `device`, in few copies and with no gradient."""
    if all(tensor.device == device for tensor in tensors):
        return [tensor.detach() for tensor in tensors]
    return Parcel.pack(tensors).to(device).unpack()
