"""This module brings the parameters to the devices of one step."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Protocol

import torch
from torch import Tensor

from balancedp._torch_compat import version_of
from balancedp.comm.arrivals import Arrivals
from balancedp.comm.buckets import Bucket, is_dense
from balancedp.comm.copies import send
from balancedp.comm.flat_buffers import pack_bucket
from balancedp.comm.frozen_cache import FrozenParamCache
from balancedp.comm.gradients import has_own_node
from balancedp.comm.incoming import IncomingParams
from balancedp.comm.lazy_weight import Cast, LazyWeight, Reads, WeightSource
from balancedp.comm.link_rate import LinkRate
from balancedp.comm.param_groups import ParamGroup, Wire, bucket_bytes, group_params
from balancedp.comm.rows import Rows, rows_of
from balancedp.comm.side_streams import AsyncCopy, Broadcast, BroadcastQueue
from balancedp.comm.tensor_list import TensorList
from balancedp.hardware.devices import CPU
from balancedp.hardware.events import current_stream
from balancedp.hardware.timer import Timer

Lookups = Mapping[int, tuple[int, Tensor]]  # for each embedding, a leaf's position and its values


class LinkTimers(Protocol):
    """These timers are by device index."""

    links: dict[int, Timer]  # for copies that hold up the first device too
    leads: dict[int, Timer]  # from the step's start until the device's own
    stalls: dict[int, Timer]  # while it waits for a group


class ParamBroadcaster:
    """A broadcaster gives each device of one step its inputs and its copy of the parameters."""

    def __init__(
        self,
        params: TensorList,
        first_device: torch.device,
        devices: Mapping[int, torch.device],
        timers: LinkTimers,
        rate: LinkRate,
    ) -> None:
        """`devices` are by device index."""
        self._params, self._first_device, self._devices = params, first_device, devices
        self._timers, self._rate, self._queue = timers, rate, BroadcastQueue()
        self._targets = list(dict.fromkeys(devices.values()))
        self._incoming = {k: IncomingParams([None] * len(params)) for k in devices}
        self._inputs: list[Broadcast] = []
        self.groups: Sequence[ParamGroup] = ()
        self.nbytes = 0  # of the parameters, for each device
        self.staggered = False  # no device waits for another's copies

    def send_input(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The result is `tensor`, unless it is worth a side stream. Use it only after `send`."""
        if device in (CPU, tensor.device) or not is_dense(tensor):
            return tensor
        if tensor.requires_grad or not self._rate.worth_streams(tensor.nbytes):
            return tensor
        if tensor.device == CPU:
            return AsyncCopy(tensor, device).receive()
        self._inputs.append(self._queue.add(Broadcast(tensor.device, [tensor], [device])))
        return self._inputs[-1].copies[device][0]

    def send(
        self,
        wire: Wire,
        frozen_cache: FrozenParamCache,
        indices: Mapping[int, Lookups],
        missed: set[int],
        *,
        private: bool,
    ) -> dict[int, IncomingParams]:
        """This queues all groups, and starts the first. If `private`, no memory is shared.

        `missed` gets the position of any weight that `wire` left behind, and a pass then needs.
        """
        params, incoming, self._missed = self._params, self._incoming, missed
        if not (private or self._inputs) and len({*params.devices, *self._targets}) == 1:
            return {k: IncomingParams(list(map(Tensor.detach, params))) for k in incoming}
        self.groups = group_params(params, wire)
        trained = (k for k in wire.narrow if params.requires_grad[k])
        self._sharing = {k for k in trained if not has_own_node(params[k])}
        size = self.nbytes = sum(
            bucket_bytes(bucket) for group in self.groups for bucket in group.weights
        )
        streamed = not private and bool(
            wire.narrow or wire.by_rows or self._rate.worth_streams(size)
        )
        self.staggered = bool(self._inputs) or (streamed and bool(self._cards(self._first_device)))
        if self.staggered:
            self._start_leads()
        self._send_frozen(wire, frozen_cache)
        for k, own in indices.items():
            self._send_rows(k, own)
        self._queue.make_ready()
        self._queue.start()
        for group in self.groups:
            self._send_group(group, streamed, private, first=group is self.groups[0])
        self._queue.make_ready()
        if not self.staggered:
            self._rate.note(self._timers.links[max(self._devices)], size)
        for broadcast in self._inputs:
            for device in broadcast.copies:
                current_stream(device).wait_event(broadcast.arrival(device))
        return incoming

    def stream(self) -> None:
        """This starts the other groups. The calling thread does it while the workers compute."""
        self._queue.start()

    def wait_for_all(self) -> None:
        """Each device waits for all of its parameters before it starts."""
        self.stream()
        for device in self._targets:
            self._queue.make_wait(device)
        for each in self._incoming.values():
            if each.arrivals is not None:
                each.arrivals.close()

    def finish(self) -> None:
        """This must run before anything may write what was sent."""
        self._queue.finish()
        for each in self._incoming.values():
            if each.arrivals is not None:
                each.arrivals.close()
        self._incoming, self._inputs = {}, []

    def _cards(self, owner: torch.device) -> list[torch.device]:
        return [
            target for target in self._targets if target != owner and CPU not in (target, owner)
        ]

    def _start_leads(self) -> None:
        """All devices count from the end of the first one's earlier work, such as the optimizer."""
        for k, device in self._devices.items():
            if CPU not in (device, self._first_device) and device != self._first_device:
                current_stream(device).wait_stream(current_stream(self._first_device))
            self._timers.leads[k].start()

    def _send_frozen(self, wire: Wire, cache: FrozenParamCache) -> None:
        positions = tuple(sorted(wire.cached))
        if not positions:
            return
        remote = [target for target in self._targets if target != self._first_device]
        cache.renew(self._params.part(positions), remote, self._copy_now)
        for k, device in self._devices.items():
            own = map(self._params.__getitem__, positions)
            copies = cache.tensors_on(device) if device in remote else map(Tensor.detach, own)
            for position, copy in zip(positions, copies, strict=True):
                self._incoming[k].tensors[position] = copy

    def _copy_now(self, flats: list[Tensor], targets: Sequence[torch.device]) -> list[list[Tensor]]:
        """The copies are for use on the targets' current streams."""
        cards = [card for card in self._cards(self._first_device) if card in targets]
        copies = {d: self._copy_plainly(flats, d) for d in targets if d not in cards}
        if cards:
            broadcast = self._queue.add(Broadcast(self._first_device, flats, cards))
            self._queue.make_ready()
            self._queue.start()
            for card in cards:
                current_stream(card).wait_event(broadcast.arrival(card))
            copies |= broadcast.copies
        return [copies[target] for target in targets]

    def _copy_plainly(self, flats: list[Tensor], target: torch.device) -> list[Tensor]:
        timers = [self._timers.links[k] for k, device in self._devices.items() if device == target]
        for timer in timers:
            timer.start()
        copies = [send(flat, target) for flat in flats]
        for timer in timers:
            timer.stop()
        return copies

    def _send_rows(self, device_index: int, indices: Lookups) -> None:
        device = self._devices[device_index]
        for position, (argument, values) in indices.items():
            weight, source = self._params[position], self._lazy(device_index, position)
            with torch.no_grad():
                rows = rows_of(weight, send(values, weight.device))
            broadcast = self._queue.add(Broadcast(weight.device, rows, [device]))
            wait = partial(self._arrivals(device_index).wait, broadcast)
            values, places = broadcast.copies[device]
            source.rows, source.argument = Rows(values, places, wait), argument

    def _send_group(self, group: ParamGroup, streamed: bool, private: bool, *, first: bool) -> None:
        params, owner = self._params, group.owner
        needed = private or self._targets != [owner]
        flats = [pack_bucket(bucket, params) for bucket in group.weights] if needed else []
        cards = self._cards(owner) if streamed and flats and all(map(is_dense, flats)) else []
        others = () if private else [d for d in self._targets if d not in (owner, *cards)]
        copies = {device: self._copy_plainly(flats, device) for device in others}
        broadcast = self._queue.add(Broadcast(owner, flats, cards)) if cards else None
        if broadcast is not None and first:
            timer = Timer(owner)
            self._queue.make_ready()
            self._queue.start(timer)
            self._rate.note(timer, broadcast.nbytes)
        for k, device in self._devices.items():
            if broadcast is not None and device in cards:
                self._unpack(k, group.weights, broadcast.copies[device], broadcast)
            elif private:
                own = [f.clone() for f in flats] if device == owner else None
                self._unpack(k, group.weights, own or self._copy_plainly(flats, device), None)
            elif device != owner:
                self._unpack(k, group.weights, copies[device], None)
            else:
                tensors = self._incoming[k].tensors
                for position in group.members:
                    tensors[position] = params[position].detach()

    def _unpack(
        self,
        device_index: int,
        buckets: Sequence[Bucket],
        flats: Sequence[Tensor],
        broadcast: Broadcast | None,
    ) -> None:
        tensors = self._incoming[device_index].tensors
        for bucket, flat in zip(buckets, flats, strict=True):
            if bucket.dtype != self._params.forms[bucket.members[0]][1]:
                wait = partial(self._arrivals(device_index).wait, broadcast)
                for position, slot in zip_longest(bucket.members, bucket.slots):
                    self._lazy(device_index, position).cast = Cast(flat, slot, wait)
                if shared := [k for k in bucket.members if k in self._sharing]:
                    self._incoming[device_index].shared.append(shared)
                continue
            for position, view in zip(bucket.members, bucket.views(flat), strict=True):
                tensors[position] = view
            if broadcast is not None:
                self._arrivals(device_index).groups.update(dict.fromkeys(bucket.members, broadcast))

    def _arrivals(self, device_index: int) -> Arrivals:
        incoming = self._incoming[device_index]
        if incoming.arrivals is None:
            stalls = self._timers.stalls[device_index]
            incoming.arrivals = Arrivals(self._devices[device_index], stalls)
        return incoming.arrivals

    def _lazy(self, device_index: int, position: int) -> WeightSource:
        incoming, device = self._incoming[device_index], self._devices[device_index]
        if position not in incoming.lazy:
            reads = Reads(position, lambda: None)
            weight = self._params[position]
            source = WeightSource(weight, version_of(weight), device, reads, self._missed)
            incoming.lazy[position], incoming.tensors[position] = source, LazyWeight(source)
        return incoming.lazy[position]
