"""This module sums fetched weights' gradients on their owners, as each pass makes them."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from balancedp._torch_compat import current_stream_id
from balancedp.comm.copies import send
from balancedp.comm.gradients import are_plain
from balancedp.comm.link import Link, chunks, link
from balancedp.comm.streams import Streams
from balancedp.hardware.devices import CPU

Factor = Tensor | float


@dataclass(slots=True)
class _Sum:
    """A sum is one weight's gradient so far, in float32 at least."""

    tensor: Tensor
    written: torch.Event | None  # by the latest addition, which the next one waits for
    used: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class OwnerSums:
    """These are the sums of one backward pass. They are apart from `.grad` until they are taken."""

    def __init__(
        self,
        weights: Mapping[int, Tensor],
        hosted: Iterable[tuple[Hashable, int]],
        streams: Mapping[torch.device, torch.Stream],
        parties: Iterable[Hashable],
    ) -> None:
        """Each of `parties` has sums of its own. The `hosted` ones wait in host memory."""
        self.weights, self.streams, self._hosted = weights, streams, set(hosted)
        self._parties, self._lock = list(parties), threading.RLock()
        self._sums: dict[tuple[Hashable, int], _Sum] = {}
        # Later, a new sum would have to wait for whatever its owner has queued.
        for party in self._parties:
            for position in weights:
                self._sum(party, position)

    def add(self, party: Hashable, position: int, add: Callable[[_Sum], None]) -> None:
        with self._lock:
            total = self._sum(party, position)
            total.lock.acquire()
        try:
            total.used = True
            add(total)
        finally:
            total.lock.release()

    def take(
        self, position: int, divisor: Callable[[torch.device], Factor] | None
    ) -> Tensor | None:
        """The result has the weight's dtype. It is None if nothing has been added."""
        result = None
        for party in self._parties:
            with self._lock:
                total = self._sums.get((party, position))
                if total is None or not total.used:
                    continue
                with total.lock:
                    self._settle(self._sums.pop((party, position)))
            result = (
                total.tensor if result is None else result.add_(send(total.tensor, result.device))
            )
        if result is not None and divisor is not None:
            result.div_(divisor(result.device))
        return None if result is None else result.to(self.weights[position].dtype)

    def close(self) -> None:
        with self._lock:
            while self._sums:
                self._settle(self._sums.popitem()[1])

    def _settle(self, total: _Sum) -> None:
        if total.written is not None:
            self.streams[total.tensor.device].wait_event(total.written)

    def _sum(self, party: Hashable, position: int) -> _Sum:
        if (party, position) not in self._sums:
            weight = self.weights[position].detach()
            dtype, total = torch.promote_types(weight.dtype, torch.float32), None
            if weight.device != CPU and (party, position) not in self._hosted:
                stream = self.streams[weight.device]
                # Another graph's sums may have taken the room.
                with contextlib.suppress(torch.OutOfMemoryError), Streams([weight.device]).kept():
                    torch.accelerator.set_stream(stream)
                    total = _Sum(torch.zeros_like(weight, dtype=dtype), stream.record_event())
            total = total or _Sum(torch.zeros_like(weight, dtype=dtype, device=CPU), None)
            self._sums[party, position] = total
        return self._sums[party, position]


class GradientSender:
    """A sender adds one device's gradients to the sums. Each method says whether it did."""

    def __init__(
        self, sums: OwnerSums, party: Hashable, device: torch.device, backlog: float
    ) -> None:
        """At the peak of a pass, `backlog` bytes of gradients may be waiting to leave."""
        self._sums, self._party, self._device, self._backlog = sums, party, device, backlog
        self.factor: Factor = 1.0  # for every gradient; it must be set before the first
        self.count, self._waiting, self._headroom = 0, 0, 0.0
        self._factors: dict[torch.device, Tensor] = {}
        self._leaving = deque[tuple[int, object, torch.Event]]()

    def add(self, position: int, grad: Tensor) -> bool:
        if not self._can_send(grad):
            return False
        weight = self._sums.weights[position]
        if grad.stride() != weight.stride() or grad.is_conj() or grad.is_neg():
            grad = torch.empty_like(weight, dtype=grad.dtype, device=grad.device).copy_(grad)

        def add(total: Tensor, way: Link | None) -> None:
            if way is None or total.device == grad.device:
                return self._add(total, send(grad, total.device))
            pairs = zip(chunks(grad, grad.dtype), chunks(total, grad.dtype), strict=True)
            for chunk, part in pairs:
                arrived = torch.empty_like(chunk, device=total.device)
                way.copy(chunk, arrived)
                self._add(part, arrived)
                del arrived  # the next one takes its memory
            return None

        self._send(position, add, grad.nbytes, grad)
        return True

    def add_rows(self, position: int, rows: Tensor, indices: Tensor, padding: int) -> bool:
        """`rows` are the gradient of an embedding's result."""
        if not self._can_send(rows):
            return False
        indices = indices.flatten()
        rows = rows.reshape(len(indices), rows.shape[-1])
        if padding >= 0:
            rows = rows.masked_fill((indices == padding)[:, None], 0)

        def add(total: Tensor, _: Link | None) -> None:
            terms = send(rows, total.device).to(total.dtype) * self._factor_on(total.device)
            total.index_add_(0, send(indices, total.device), terms)

        self._send(position, add, rows.nbytes, (rows, indices))
        return True

    def make_room(self, headroom: float) -> None:
        """The pass now leaves `headroom` bytes of its peak free, and gradients may wait there."""
        self._headroom = headroom
        while self._waiting > self._backlog + headroom:
            self._release()

    def flush(self) -> None:
        """The device waits until its gradients have left, and frees them."""
        while self._leaving:
            self._release()

    def _can_send(self, grad: Tensor) -> bool:
        """Under create_graph, autograd must see the sum."""
        if torch.is_grad_enabled() or not are_plain([grad]):
            return False
        stream = self._sums.streams.get(self._device)
        return stream is None or current_stream_id(self._device) == stream.stream_id

    def _send(
        self, position: int, add: Callable[[Tensor, Link | None], None], nbytes: int, held: object
    ) -> None:
        device = self._device

        def run(total: _Sum) -> None:
            owner = total.tensor.device
            if owner == CPU:
                return add(total.tensor, None)
            way = link(device, owner, "gradients")
            reader = way.inlet if owner == device else way.outlet
            if reader is not None:
                reader.wait_stream(self._sums.streams[device])
            assert total.written is not None
            way.inlet.wait_event(total.written)
            try:
                with Streams([device, owner]).kept():
                    for stream in filter(None, (way.outlet, way.inlet)):
                        torch.accelerator.set_stream(stream)
                    add(total.tensor, way)
            finally:
                total.written = way.inlet.record_event()
                if reader is not None:
                    self._leaving.append((nbytes, held, reader.record_event()))
                    self._waiting += nbytes
            return None

        self.count += 1
        self._sums.add(self._party, position, run)
        self.make_room(self._headroom)

    def _release(self) -> None:
        self._sums.streams[self._device].wait_event(self._leaving[0][2])
        self._waiting -= self._leaving.popleft()[0]

    def _add(self, total: Tensor, grad: Tensor) -> None:
        factor = self._factor_on(total.device)
        if isinstance(factor, Tensor):
            total.addcmul_(grad, factor)
        else:
            total.add_(grad, alpha=factor)

    def _factor_on(self, device: torch.device) -> Factor:
        if not isinstance(self.factor, Tensor):
            return self.factor
        if device not in self._factors:
            self._factors[device] = send(self.factor, device)
        return self._factors[device]
