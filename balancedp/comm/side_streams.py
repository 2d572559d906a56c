"""This module makes copies on side streams, which run while the devices compute.

Each copy waits for its producer, its consumer waits for it, and the allocator is told of every
stream that uses a tensor other than the one that allocated it.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from balancedp.comm.buckets import BUCKET_BYTES, in_memory_order
from balancedp.comm.peers import THROUGH_HOST
from balancedp.comm.pinned import PinnedRing
from balancedp.comm.streams import Streams
from balancedp.hardware.events import current_stream, new_stream
from balancedp.hardware.timer import Timer

_STAGES, _LEAST_CHUNK = 8, 32 << 10  # a device passes on one chunk while it receives the next


@functools.cache
def _side(device: torch.device, role: Hashable) -> torch.Stream:
    return new_stream(device)


@functools.cache
def _ring(source: torch.device) -> PinnedRing:
    return PinnedRing(_side(source, "out"))


@functools.cache
def _are_peers(source: torch.device, target: torch.device) -> bool:
    ask = getattr(torch.get_device_module(source), "can_device_access_peer", None)
    return ask is None or bool(ask(source.index, target.index))


def _is_direct(source: torch.device, target: torch.device) -> bool:
    return (source, target) not in THROUGH_HOST and _are_peers(source, target)


class Broadcast:
    """A broadcast copies tensors from one accelerator to others.

    Peers form a chain, so that the source sends only once. The others share one download into
    pinned memory.
    """

    def __init__(self, source: torch.device) -> None:
        self._source = source
        self._senders: set[torch.device] = set()

    def send(
        self,
        tensors: Sequence[Tensor],
        targets: Sequence[torch.device],
        timers: Mapping[torch.device, Sequence[Timer]],
    ) -> list[list[Tensor]]:
        """Each target gets copies of dense `tensors`, for use on its current stream."""
        copies = [[torch.empty_like(t, device=target) for t in tensors] for target in targets]
        chain, hosted = [self._source], list[torch.device]()
        for target in targets:
            (chain if _is_direct(chain[-1], target) else hosted).append(target)
        held = {self._source: tensors, **dict(zip(targets, copies, strict=True))}
        senders = chain[:-1] or chain
        self._senders.update(senders)
        for sender in senders:
            for tensor in held[sender]:
                tensor.record_stream(_side(sender, "out"))
        _side(self._source, "out").wait_stream(current_stream(self._source))
        for target in targets:
            inlet = _side(target, "in")
            inlet.wait_stream(current_stream(target))
            inlet.wait_stream(current_stream(self._source))
            for timer in timers.get(target, ()):
                timer.start(inlet)
        try:
            with Streams(held).kept():
                for chunk in _chunks(held, staged=len(chain) > 2 or bool(hosted)):
                    self._pass_on(chunk, chain, hosted)
        finally:
            for target in targets:
                for timer in timers.get(target, ()):
                    timer.stop(_side(target, "in"))
                current_stream(target).wait_stream(_side(target, "in"))
        return copies

    def finish(self) -> None:
        """This must run before anything may write what was sent."""
        while self._senders:
            sender = self._senders.pop()
            current_stream(sender).wait_stream(_side(sender, "out"))

    def _pass_on(
        self,
        chunk: Mapping[torch.device, Tensor],
        chain: Sequence[torch.device],
        hosted: Sequence[torch.device],
    ) -> None:
        for sender, receiver in itertools.pairwise(chain):
            if sender != self._source:
                _side(sender, "out").wait_stream(_side(sender, "in"))
            torch.accelerator.set_stream(_side(sender, "out"))
            torch.accelerator.set_stream(_side(receiver, "in"))
            chunk[receiver].copy_(chunk[sender], non_blocking=True)
        if hosted:
            inlets = [_side(target, "in") for target in hosted]
            _ring(self._source).copy(chunk[self._source], [chunk[t] for t in hosted], inlets)


def _chunks(
    held: Mapping[torch.device, Sequence[Tensor]], *, staged: bool
) -> Iterator[dict[torch.device, Tensor]]:
    total = sum(tensor.nbytes for tensor in next(iter(held.values())))
    most = min(BUCKET_BYTES, max(_LEAST_CHUNK, total // _STAGES))
    for row in zip(*held.values(), strict=True):
        count = -(-row[0].nbytes // most) if staged else 1
        parts = [in_memory_order(t).chunk(count) if count > 1 else [t] for t in row]
        yield from (dict(zip(held, each, strict=True)) for each in zip(*parts, strict=True))


class AsyncCopy:
    """An async copy is a dense tensor on its way from one accelerator to another.

    Nobody may write that tensor again.
    """

    def __init__(self, tensor: Tensor, target: torch.device) -> None:
        source = tensor.device
        outlet, inlet = _side(source, "out"), _side(target, source)
        outlet.wait_stream(current_stream(source))
        tensor.record_stream(outlet)
        with Streams([source, target]).kept():
            torch.accelerator.set_stream(inlet)
            self._copy = torch.empty_like(tensor, device=target)
            if _is_direct(source, target):
                torch.accelerator.set_stream(outlet)
                self._copy.copy_(tensor, non_blocking=True)
            else:
                _ring(source).copy(tensor, [self._copy], [inlet])
        self._arrived = inlet.record_event()

    def receive(self) -> Tensor:
        """The result is for use on the target's current stream."""
        stream = current_stream(self._copy.device)
        stream.wait_event(self._arrived)
        self._copy.record_stream(stream)
        return self._copy
