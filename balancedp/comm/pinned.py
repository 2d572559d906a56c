"""This module owns the pinned memory that copies pass through, and bounds it.

torch rounds a pinned block up to a power of two and keeps it for good. Where the host allows no
more, pinning fails with "out of memory", which says nothing about any device.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from balancedp.comm.buckets import ALIGNMENT, ORDINARY, in_memory_order, kind_of
from balancedp.hardware.devices import CPU
from balancedp.hardware.events import current_stream

_BLOCK_BYTES, _MOST_BLOCKS = 32 << 20, 8  # in one device's ring
CHUNK_BYTES = 16 << 20  # one is uploaded while the next is downloaded
_MOST_STAGED = 512 << 20  # bytes of inputs and weights on their way to the devices

_staging = threading.Lock()
_uploads: list[tuple[int, torch.Event]] = []  # that may still be running, with their pinned bytes


class PinnedRing:
    """A ring carries all that one stream sends through the host, in a few blocks that it reuses.

    It is the stream that waits for a block to be read, and never the host.
    """

    def __init__(
        self, outlet: torch.Stream, block_bytes: int | None = None, blocks: int | None = None
    ) -> None:
        self._outlet, self._lock = outlet, threading.Lock()
        self._block_bytes = block_bytes or _BLOCK_BYTES
        self._full: deque[tuple[Tensor, list[torch.Event]]] = deque()  # each with its last reads
        self._block: Tensor | None = None  # the one that is being filled
        self._used = 0
        self._readers: set[torch.Stream] = set()
        self._most = blocks or _MOST_BLOCKS

    def copy(
        self, tensor: Tensor, copies: Sequence[Tensor], inlets: Sequence[torch.Stream]
    ) -> None:
        """Each copy of the dense `tensor` is filled on its inlet. The streams are left selected."""
        source, targets = in_memory_order(tensor), list(map(in_memory_order, copies))
        start = 0
        with self._lock:
            while start < source.numel():
                torch.accelerator.set_stream(self._outlet)
                staged = self._download(source[start : start + CHUNK_BYTES // source.itemsize])
                self._readers.update(inlets)
                for target, inlet in zip(targets, inlets, strict=True):
                    inlet.wait_stream(self._outlet)
                    torch.accelerator.set_stream(inlet)
                    target[start : start + staged.numel()].copy_(staged, non_blocking=True)
                start += staged.numel()

    def _download(self, values: Tensor) -> Tensor:
        """The result has as many of the first values as there is room for."""
        if self._block is None or self._used >= self._block_bytes:
            self._advance()
        if self._block is None:
            return values[: self._block_bytes // values.itemsize].to(CPU)
        room = self._block[self._used : self._used + values.nbytes].view(values.dtype)
        self._used += -(-room.nbytes // ALIGNMENT) * ALIGNMENT
        return room.copy_(values[: room.numel()], non_blocking=True)

    def _advance(self) -> None:
        if self._block is not None:
            self._full.append((self._block, [inlet.record_event() for inlet in self._readers]))
        self._block, self._used, self._readers = None, 0, set()
        idle = self._full and all(event.query() for event in self._full[0][1])
        if not idle and len(self._full) < self._most:
            try:
                with torch.inference_mode(False):  # a later call may train
                    self._block = torch.empty(
                        self._block_bytes, dtype=torch.uint8, device=CPU, pin_memory=True
                    )
            except RuntimeError:
                self._most = len(self._full)
        if self._block is None and self._full:
            for event in self._full[0][1]:
                self._outlet.wait_event(event)
            self._block = self._full.popleft()[0]


def upload_pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """The user may refill `tensor` at once, so the device reads a copy, or else the host waits."""
    return _upload(tensor, lambda source, staged: source.to(device, non_blocking=staged))


def upload_into(tensor: Tensor, place: Tensor) -> None:
    _upload(tensor, lambda source, staged: place.copy_(source, non_blocking=staged))


def _upload(tensor: Tensor, copy: Callable[[Tensor, bool], Tensor]) -> Tensor:
    with _staging:
        staged = _stage(tensor)
        if staged is not None:
            # torch reuses the staged block only once this copy has ended.
            uploaded = copy(staged, True)
            _uploads.append((_rounded(staged), current_stream(uploaded.device).record_event()))
            return uploaded
    return copy(tensor, False)


def _stage(tensor: Tensor) -> Tensor | None:
    """The result is a pinned copy, if there is room for one."""
    if kind_of(tensor) not in ORDINARY:
        return None
    _uploads[:] = [(size, ended) for size, ended in _uploads if not ended.query()]
    if _rounded(tensor) + sum(size for size, _ in _uploads) > _MOST_STAGED:
        return None
    try:
        staged = torch.empty_like(tensor, pin_memory=True)
    except RuntimeError:
        return None
    return staged.copy_(tensor)


def _rounded(tensor: Tensor) -> int:
    return 1 << (tensor.nbytes - 1).bit_length()
