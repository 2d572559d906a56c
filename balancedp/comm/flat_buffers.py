"""This module packs many small tensors into a few flat buffers, to cross a link in a few copies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from balancedp.comm.buckets import Bucket
from balancedp.comm.copies import send
from balancedp.comm.tensor_list import TensorList


class FlatBuffers:
    """Flat buffers hold tensors in transit, cut off from autograd.

    Large tensors are not copied until they move.
    """

    def __init__(self, buckets: Sequence[Bucket], flats: list[Tensor]) -> None:
        self.buckets, self.flats = buckets, flats

    @classmethod
    def pack(cls, tensors: Sequence[Tensor]) -> "FlatBuffers":
        buckets = (tensors if isinstance(tensors, TensorList) else TensorList(tensors)).buckets()
        return cls(buckets, [pack_bucket(bucket, tensors) for bucket in buckets])

    def to(self, device: torch.device, *, copy: bool = False) -> "FlatBuffers":
        """With `copy`, the result shares no memory."""
        moved = [send(flat, device) for flat in self.flats]
        flats = [
            new.clone() if copy and new is old else new
            for new, old in zip(moved, self.flats, strict=True)
        ]
        return FlatBuffers(self.buckets, flats)

    def apart(self) -> "FlatBuffers":
        """This clones the tensors that go alone. It is for buffers that have just been packed."""
        pairs = zip(self.buckets, self.flats, strict=True)
        return FlatBuffers(
            self.buckets, [flat if each.slots else flat.clone() for each, flat in pairs]
        )

    def unpack(self) -> list[Tensor]:
        if len(self.buckets) == 1:
            return self.buckets[0].views(self.flats[0])
        found: dict[int, Tensor] = {}
        for bucket, flat in zip(self.buckets, self.flats, strict=True):
            found.update(zip(bucket.members, bucket.views(flat), strict=True))
        return [found[index] for index in range(len(found))]


def pack_bucket(bucket: Bucket, tensors: Sequence[Tensor]) -> Tensor:
    """The result has the bucket's members among `tensors`, in its dtype and without a graph."""
    if bucket.slots:
        with torch.no_grad():
            return bucket.pack([tensors[k] for k in bucket.members], bucket.device)
    alone = tensors[bucket.members[0]].detach()
    return alone if alone.dtype == bucket.dtype else alone.to(bucket.dtype)


def send_all(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """This brings the tensors to `device`, in few copies and with no gradient."""
    if all(tensor.device == device for tensor in tensors):
        return [tensor.detach() for tensor in tensors]
    return FlatBuffers.pack(tensors).to(device).unpack()
