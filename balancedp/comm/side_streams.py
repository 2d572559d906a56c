"""This module makes copies on side streams, which run while the devices compute.

Each copy waits for its producer, its consumer waits for it, and the allocator is told of every
stream that uses a tensor other than the one that allocated it.
"""

import contextlib
import functools
import itertools
import threading
from collections import deque
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from balancedp.comm.buckets import in_memory_order
from balancedp.comm.copies import send
from balancedp.comm.peers import THROUGH_HOST
from balancedp.comm.pinned import CHUNK_BYTES, PinnedRing
from balancedp.comm.streams import Streams
from balancedp.hardware.devices import CPU
from balancedp.hardware.events import current_stream, new_stream
from balancedp.hardware.timer import Timer

_STAGES, _LEAST_CHUNK = 4, 32 << 10  # a device passes on one chunk while it receives the next


@functools.cache
def side_stream(device: torch.device, role: Hashable) -> torch.Stream:
    return new_stream(device)


@functools.cache
def _ring(source: torch.device) -> PinnedRing:
    return PinnedRing(side_stream(source, "out"))


@functools.cache
def _are_peers(source: torch.device, target: torch.device) -> bool:
    ask = getattr(torch.get_device_module(source), "can_device_access_peer", None)
    return ask is None or bool(ask(source.index, target.index))


def is_direct(source: torch.device, target: torch.device) -> bool:
    return (source, target) not in THROUGH_HOST and _are_peers(source, target)


class BroadcastAbandoned(BaseException):
    """This stops a pass whose parameters will not come. The user's `except` must not catch it."""


class Broadcast:
    """A broadcast copies dense tensors from one accelerator to others.

    Peers form a chain, so that the source sends only once. The others share one download into
    pinned memory.
    """

    def __init__(
        self, source: torch.device, tensors: Sequence[Tensor], targets: Sequence[torch.device]
    ) -> None:
        self._held = {d: [torch.empty_like(t, device=d) for t in tensors] for d in targets}
        # These may be in a graph by the time that they are filled, which must not count as a write.
        self.copies = {d: [t.data for t in own] for d, own in self._held.items()}
        self.source, self._tensors = source, tensors
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        self.chain, self._hosted = [source], list[torch.device]()
        for target in targets:
            (self.chain if is_direct(self.chain[-1], target) else self._hosted).append(target)
        self._arrived: dict[torch.device, torch.Event] = {}
        self._settled = threading.Event()

    def start(self) -> None:
        """The side streams must be ready. They are left selected."""
        held = {self.source: self._tensors, **self._held}
        self._tensors, self._held = (), {}
        for sender in self.chain[:-1] or self.chain:
            for tensor in held[sender]:
                tensor.record_stream(side_stream(sender, "out"))
        for chunk in _chunks(held, staged=len(self.chain) > 2):
            self._pass_on(chunk)
        self._arrived = {target: side_stream(target, "in").record_event() for target in self.copies}
        self._settled.set()

    def abandon(self) -> None:
        self._tensors, self._held = (), {}
        self._settled.set()

    def arrival(self, target: torch.device) -> torch.Event:
        """If another thread has yet to start the copies, this waits until it has."""
        self._settled.wait()
        if target not in self._arrived:
            raise BroadcastAbandoned
        return self._arrived[target]

    def _pass_on(self, chunk: Mapping[torch.device, Tensor]) -> None:
        for sender, receiver in itertools.pairwise(self.chain):
            if sender != self.source:
                side_stream(sender, "out").wait_stream(side_stream(sender, "in"))
            torch.accelerator.set_stream(side_stream(sender, "out"))
            torch.accelerator.set_stream(side_stream(receiver, "in"))
            chunk[receiver].copy_(chunk[sender], non_blocking=True)
        if self._hosted:
            inlets = [side_stream(target, "in") for target in self._hosted]
            _ring(self.source).copy(chunk[self.source], [chunk[t] for t in self._hosted], inlets)


def _chunks(
    held: Mapping[torch.device, Sequence[Tensor]], *, staged: bool
) -> Iterator[dict[torch.device, Tensor]]:
    for row in zip(*held.values(), strict=True):
        most = min(CHUNK_BYTES, max(_LEAST_CHUNK, row[0].nbytes // _STAGES))
        count = -(-row[0].nbytes // most) if staged else 1
        parts = [in_memory_order(t).chunk(count) if count > 1 else [t] for t in row]
        yield from (dict(zip(held, each, strict=True)) for each in zip(*parts, strict=True))


class BroadcastQueue:
    """A queue starts one step's broadcasts in order, some of them while the devices compute."""

    def __init__(self) -> None:
        self._all: list[Broadcast] = []
        self._unready: list[Broadcast] = []
        self._ready: deque[Broadcast] = deque()

    def add(self, broadcast: Broadcast) -> Broadcast:
        self._all.append(broadcast)
        self._unready.append(broadcast)
        return broadcast

    def make_ready(self) -> None:
        """What was added waits for the current streams as they are now, and for no later work."""
        added, self._unready = self._unready, []
        for source in {each.source for each in added}:
            side_stream(source, "out").wait_stream(current_stream(source))
        for source, target in {(each.source, target) for each in added for target in each.copies}:
            side_stream(target, "in").wait_stream(current_stream(target))
            side_stream(target, "in").wait_stream(current_stream(source))
        self._ready.extend(added)

    def start(self, timer: Timer | None = None) -> None:
        """This starts all that are ready. `timer` runs on the last one's last target."""
        if not self._ready:
            return
        inlet = side_stream([*self._ready[-1].copies][-1], "in")
        devices = {device for each in self._ready for device in (each.source, *each.copies)}
        try:
            with Streams(devices).kept():
                if timer is not None:
                    timer.start(inlet)
                while self._ready:
                    self._ready[0].start()
                    self._ready.popleft()
                if timer is not None:
                    timer.stop(inlet)
        finally:
            while self._ready:
                self._ready.pop().abandon()

    def make_wait(self, target: torch.device) -> None:
        """The device's current stream waits for all that have begun."""
        if any(target in each.copies for each in self._all):
            current_stream(target).wait_stream(side_stream(target, "in"))

    def finish(self) -> None:
        """This must run before anything may write what was sent. It abandons what has not begun."""
        for target in {target for each in self._all for target in each.copies}:
            self.make_wait(target)
        everything, self._all, self._unready = self._all, [], []
        self._ready.clear()
        for sender in {d for each in everything for d in each.chain[:-1] or each.chain}:
            current_stream(sender).wait_stream(side_stream(sender, "out"))
        for each in everything:
            each.abandon()
            each.copies = {}


class AsyncCopy:
    """An async copy is a dense tensor on its way to an accelerator.

    If it is on another accelerator, nobody may write that tensor again.
    """

    def __init__(self, tensor: Tensor, target: torch.device) -> None:
        source = tensor.device
        inlet = side_stream(target, source)
        if source != CPU:
            side_stream(source, "out").wait_stream(current_stream(source))
            tensor.record_stream(side_stream(source, "out"))
        with Streams([source, target]).kept():
            torch.accelerator.set_stream(inlet)
            self._copy = send(tensor, target) if source == CPU else _across(tensor, target, inlet)
        self._arrived = inlet.record_event()

    def receive(self) -> Tensor:
        """The result is for use on the target's current stream."""
        stream = current_stream(self._copy.device)
        stream.wait_event(self._arrived)
        self._copy.record_stream(stream)
        return self._copy


def _across(tensor: Tensor, target: torch.device, inlet: torch.Stream) -> Tensor:
    source, copy = tensor.device, torch.empty_like(tensor, device=target)
    if is_direct(source, target):
        torch.accelerator.set_stream(side_stream(source, "out"))
        return copy.copy_(tensor, non_blocking=True)
    _ring(source).copy(tensor, [copy], [inlet])
    return copy


def time_departures(timer: Timer, device: torch.device) -> None:
    """`timer` runs from the end of the device's work so far until its async copies have left."""
    marks = side_stream(device, "marks")  # both of a timer's events must be of one stream's context
    marks.wait_stream(current_stream(device))
    timer.start(marks)
    marks.wait_stream(side_stream(device, "out"))
    timer.stop(marks)


@contextlib.contextmanager
def as_of(events: Mapping[torch.device, Sequence[torch.Event]]) -> Iterator[None]:
    """Inside, these devices' ops and copies wait for their events, and not for later work.

    What they read must outlive the context.
    """
    if not events:
        yield
        return
    try:
        with Streams(events).kept():
            for device, own in events.items():
                for event in own:
                    side_stream(device, "early").wait_event(event)
                with torch.accelerator.device_index(device.index):
                    torch.accelerator.set_stream(side_stream(device, "early"))
            yield
    finally:
        for device in events:
            current_stream(device).wait_stream(side_stream(device, "early"))
