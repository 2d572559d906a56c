"""This module brings weights from their owners to one device, ahead of use, and frees them again.

A buffer is allocated on the stream that computes, and that stream has waited for the copy by the
time that it is freed. So the allocator reuses it at once, and no more is held than was planned.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from balancedp._torch_compat import current_stream_id
from balancedp.comm.copies import send
from balancedp.comm.link import chunks, link
from balancedp.comm.side_streams import side_stream
from balancedp.comm.streams import Streams
from balancedp.hardware.devices import CPU
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.reads import Read, ReadOrder

_MOST_STARTS = 3  # of copies in one read, so that the first kernel need not wait for the host
_STRIDE, _LEAD = 4, 3  # the host is at most this many reads, times this, ahead of its device


@dataclass(slots=True)
class _Copy:
    """A copy is a weight's buffer on the device."""

    tensor: Tensor
    arrival: torch.Event | None  # until the device has waited for it
    next_use: float


@dataclass(slots=True)
class Traffic:
    """This count of the bytes that were fetched outlives the fetcher, for the report."""

    nbytes: int = 0


class Fetcher:
    """A fetcher serves one device. While it is closed, each read is a plain copy."""

    def __init__(self, device: torch.device, weights: Mapping[int, Tensor]) -> None:
        """`weights` are the originals, by position."""
        self.device, self.weights = device, weights
        self.on_read: Callable[[Read, int], None] | None = None  # with its place in the pass
        self.traffic = Traffic()
        self.written: set[int] = set()  # the positions of weights that a pass has changed
        self._lock = threading.RLock()
        self._order: ReadOrder | None = None
        self._streams: Mapping[torch.device, torch.Stream] = {}
        self._owners: set[torch.device] = set()
        self._copies: dict[Read, _Copy] = {}
        self._latest: Read | None = None
        self._marks = deque[torch.Event]()
        self._capacity, self._held, self._ahead, self._count = 0.0, 0, 0, 0

    def open(
        self, order: ReadOrder, capacity: float, streams: Mapping[torch.device, torch.Stream]
    ) -> None:
        """Until `close`, nobody may write the weights. `streams` are those that compute."""
        if self.device == CPU:
            return
        with self._lock:
            self._owners = {weight.device for weight in self.weights.values()} - {self.device}
            for owner in self._owners - {CPU}:
                for stream in self._owners_streams(owner):
                    stream.wait_stream(streams[owner])
            self._order, self._capacity, self._streams, self._ahead = order, capacity, streams, 0

    def close(self) -> None:
        with self._lock:
            if self._order is None:
                return
            self._order = None
            self.release()
            self._marks.clear()
            for owner in self._owners - {CPU}:
                for stream in self._owners_streams(owner):
                    self._streams[owner].wait_stream(stream)

    def release(self) -> None:
        """From now on, the device holds only the weight that it is using."""
        with self._lock:
            self._capacity = 0
            while self._copies:
                self._evict(next(iter(self._copies)))

    def begin_pass(self) -> None:
        if self._order is not None:
            self._order.begin_pass()

    def read(self, position: int, dtype: torch.dtype) -> Tensor:
        """The result is for the next operation on the current stream, which must not write it."""
        weight = self.weights[position].detach()
        read = Read(position, dtype, weight.numel() * dtype.itemsize)
        with self._lock:
            order = self._open_order()
            place = -1 if order is None else order.reach(read)
            if self.on_read is not None:
                self.on_read(read, place)
            if order is None:
                self.traffic.nbytes += weight.nbytes * (weight.device != self.device)
                return send(weight, self.device).to(dtype)
            self._keep_pace()
            self._drop_if_done(self._latest, read)
            if weight.device == self.device:
                self._prefetch(order)
                return weight.to(dtype)
            if read not in self._copies:
                self._make_room(read.nbytes, order, None)
                self._start(read, order.now)
            copy = self._await(self._copies[read])
            copy.next_use = order.now
            self._prefetch(order)
            copy.next_use = order.next_use(read, order.now + 1)
            return copy.tensor

    def look_up(self, position: int, indices: Tensor) -> Tensor:
        """The owner picks an embedding's rows, so that only those travel."""
        weight = self.weights[position].detach()
        owner = weight.device
        if owner in (self.device, CPU) or self._open_order() is None:
            return send(F.embedding(send(indices, owner), weight), self.device)
        with Streams([self.device, owner]).kept():
            torch.accelerator.set_stream(self._owners_streams(owner)[1])
            return send(F.embedding(send(indices, owner), weight), self.device)

    def _owners_streams(self, owner: torch.device) -> tuple[Any, torch.Stream]:
        return link(owner, self.device, "weights").outlet, side_stream(owner, ("rows", self.device))

    def _open_order(self) -> ReadOrder | None:
        """A stream of the module's own could still be reading a buffer when that is reused."""
        order = self._order
        if order is None or current_stream_id(self.device) != self._streams[self.device].stream_id:
            return None
        return order

    def _keep_pace(self) -> None:
        """Devices queue casts and sums on each other, which must not wait behind a whole pass."""
        self._count += 1
        if self._count % _STRIDE == 0:
            self._marks.append(self._streams[self.device].record_event())
            if len(self._marks) > _LEAD and not (mark := self._marks.popleft()).query():
                mark.synchronize()

    def _drop_if_done(self, latest: Read | None, read: Read) -> None:
        """Another graph's backward pass may need the room before this fetcher closes."""
        self._latest = read
        if latest != read and latest in self._copies and self._copies[latest].next_use == math.inf:
            self._evict(latest)

    def _prefetch(self, order: ReadOrder) -> None:
        """Each copy starts as soon as there is room for it."""
        self._ahead, starts = max(self._ahead, order.now + 1), 0
        while self._ahead < order.end and starts < _MOST_STARTS:
            read = order[self._ahead]
            if read not in self._copies and self.weights[read.position].device != self.device:
                if not self._make_room(read.nbytes, order, self._ahead):
                    return
                try:
                    self._start(read, self._ahead)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    self._capacity = self._held / 2
                    return
                starts += 1
            self._ahead += 1

    def _make_room(self, nbytes: int, order: ReadOrder, place: int | None) -> bool:
        """This frees the copies that are needed last. For a read that is due, it frees any.

        Fetching for a later `place` must not cost a copy that would have to come back soon after.
        """
        copies, excess = self._copies, self._held + nbytes - self._capacity
        if excess <= 0:
            return True
        for read, copy in copies.items():
            if copy.next_use < order.now:  # the pass took another branch
                copy.next_use = order.next_use(read, order.now)
        soon = -1 if place is None else 2 * place - order.now
        later = [read for read, copy in copies.items() if copy.next_use > soon]
        if place is not None and sum(read.nbytes for read in later) < excess:
            return False
        later.sort(key=lambda read: copies[read].next_use)
        while later and self._held + nbytes > self._capacity:
            self._ahead = int(min(self._ahead, copies[later[-1]].next_use))
            self._evict(later.pop())
        return True

    def _evict(self, read: Read) -> None:
        self._await(self._copies.pop(read))
        self._held -= read.nbytes

    def _await(self, copy: _Copy) -> _Copy:
        if copy.arrival is not None:
            self._streams[self.device].wait_event(copy.arrival)
            copy.arrival = None
        return copy

    def _start(self, read: Read, place: int) -> None:
        weight, stream = self.weights[read.position].detach(), self._streams[self.device]
        dtype: Any = read.dtype
        way = link(weight.device, self.device, "weights")
        with torch.inference_mode(False):
            tensor = torch.empty_like(weight, dtype=dtype, device=self.device)
        way.inlet.wait_stream(stream)  # earlier kernels may still be using the buffer's memory
        try:
            with Streams([self.device, weight.device]).kept():
                for chunk, part in zip(chunks(weight, dtype), chunks(tensor, dtype), strict=True):
                    way.copy(chunk, part)
        except BaseException:
            stream.wait_stream(way.inlet)
            raise
        self._copies[read] = _Copy(tensor, way.inlet.record_event(), place)
        self._held += read.nbytes
        self.traffic.nbytes += read.nbytes
