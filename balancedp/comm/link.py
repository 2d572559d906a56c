"""This module copies tensors from one device to another, in chunks, on streams of their own."""

import functools
from collections.abc import Hashable

import torch
from torch import Tensor

from balancedp.comm.buckets import in_memory_order
from balancedp.comm.pinned import CHUNK_BYTES, PinnedRing, upload_into
from balancedp.comm.side_streams import is_direct, side_stream
from balancedp.hardware.devices import CPU


class Link:
    """A link carries one kind of traffic to an accelerator, and never queues behind another kind.

    The source reads on the outlet, which the host lacks, and the target writes on the inlet.
    """

    def __init__(self, source: torch.device, target: torch.device, kind: Hashable) -> None:
        self.inlet = side_stream(target, (kind, "from", source))
        remote = source not in (CPU, target)
        self.outlet = side_stream(source, (kind, "to", target)) if remote else None
        self._source, self._target = source, target
        self._ring = None if self.outlet is None else PinnedRing(self.outlet, CHUNK_BYTES, 2)

    def copy(self, chunk: Tensor, place: Tensor) -> None:
        """The chunk travels in the dtype of `place`. The streams are left selected."""
        if self.outlet is not None:
            torch.accelerator.set_stream(self.outlet)
        chunk = chunk.to(place.dtype)
        torch.accelerator.set_stream(self.inlet)
        if self._ring is None:
            upload_into(chunk, place)
        elif is_direct(self._source, self._target):
            place.copy_(chunk, non_blocking=True)
        else:
            self._ring.copy(chunk, [place], [self.inlet])


link = functools.cache(Link)


def chunks(dense: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """These views each take one chunk's bytes in `dtype`, so that a cast needs little memory."""
    flat, count = in_memory_order(dense), CHUNK_BYTES // dtype.itemsize
    return (flat,) if len(flat) <= count else flat.split(count)
