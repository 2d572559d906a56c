"""This module gives one step's replicas the weights that stay with their owners."""

import functools
import weakref
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from balancedp._torch_compat import after_backward
from balancedp.batch.denominators import Amount
from balancedp.comm.copies import send
from balancedp.comm.fetched_weight import WeightAccess, stand_in
from balancedp.comm.fetcher import Fetcher, Traffic
from balancedp.comm.gradients import Gradients
from balancedp.comm.owner_sums import GradientSender, OwnerSums
from balancedp.comm.tensor_list import sum_bytes
from balancedp.hardware.devices import CPU
from balancedp.hardware.events import current_stream
from balancedp.planning.reads import NO_READS, ReadOrder
from balancedp.request.request import Request
from balancedp.runtime.shard import Shard
from balancedp.scheduler.pooled import sums_apart
from balancedp.scheduler.schedule import Schedule


class WeightPool:
    """A pool has each device's fetcher and, during a backward pass, the sums on the owners."""

    def __init__(self, request: Request, schedule: Schedule, positions: Collection[int]) -> None:
        params, devices = request.snapshot.params, request.settings.devices
        self._weights = {k: params[k] for k in sorted(positions)}
        self.trained = {k: p for k, p in self._weights.items() if params.requires_grad[k]}
        self._schedule, self._devices = schedule, devices
        self._streams = {d: current_stream(d) for d in {*devices, *params.devices} - {CPU}}
        self._accesses = {
            k: WeightAccess(Fetcher(devices[k], self._weights)) for k in schedule.device_indices
        }
        apart = sums_apart(request.settings)
        self._parties = {k: k if apart else None for k in self._accesses}
        footprint = schedule.budgets[0].footprint
        self._reads = footprint.reads if footprint else NO_READS
        self._sums: OwnerSums | None = None
        self.senders: dict[int, GradientSender] = {}  # by device index

    @property
    def written(self) -> set[int]:
        return {k for access in self._accesses.values() for k in access.fetcher.written}

    @property
    def traffic(self) -> dict[int, Traffic]:
        return {k: access.fetcher.traffic for k, access in self._accesses.items()}

    def supply(self, shard: Shard) -> Shard:
        access = self._accesses[shard.device_index]
        for position in self._weights:
            shard.params[position] = stand_in(access, position)
        return replace(shard, access=access)

    def open(self, *, with_backward: bool) -> None:
        """The workers are about to run their passes."""
        if with_backward:
            self._open_sums()
        for k in self._accesses:
            self._open_fetcher(k, slice(None if with_backward else len(self._reads.forward)))

    def open_for_backward(self) -> None:
        """The user's backward pass has reached the replicas. The pool closes as that ends."""
        if self._sums is not None:
            return
        self._open_sums()
        for k, access in self._accesses.items():
            start = 0 if k in self._schedule.recomputed else len(self._reads.forward)
            self._open_fetcher(k, slice(start, None))
            access.sink = self.senders[k]

        def end() -> None:
            closing()

        closing = weakref.finalize(end, self.close)  # a pass that fails only drops its callbacks
        after_backward(end)

    def stop_fetching(self) -> None:
        for access in self._accesses.values():
            access.fetcher.close()

    def close(self) -> None:
        self.stop_fetching()
        for access in self._accesses.values():
            access.sink = access.fetcher.on_read = None
        sums, self._sums = self._sums, None
        while self.senders:
            self.senders.popitem()[1].flush()
        if sums is not None:
            sums.close()

    def hosted(self) -> set[int]:
        """These weights' sums will be in host memory."""
        first = next(iter(self._parties.values()))
        return {k for party, k in self._without_room() if party == first}

    def take(self, positions: Iterable[int], divisor: Amount | None = None) -> Gradients:
        """Each result is on its weight's owner, or on the host."""
        sums = self._sums

        @functools.cache
        def divisor_on(device: torch.device) -> Amount:
            return send(divisor, device) if isinstance(divisor, Tensor) else divisor or 1.0

        divide = None if divisor is None else divisor_on
        return [None if sums is None else sums.take(k, divide) for k in positions]

    def _open_fetcher(self, device_index: int, part: slice) -> None:
        """Each of the device's pieces will make this `part` of a pass's reads."""
        pieces = self._schedule.plan.micro_batches[device_index]
        budget, fetcher = self._schedule.budgets[device_index], self._accesses[device_index].fetcher
        reads = [*self._reads.forward, *self._reads.backward]
        pairs = list(zip(reads, budget.headroom(pieces), strict=True))[part]
        pairs = [pair for pair in pairs if pair[0].position in self._weights]
        passes = len(pieces)
        if part.start:  # backward goes through all the pieces' graphs, and no forward marks them
            pairs, passes = [(read, room * (passes == 1)) for read, room in pairs] * passes, 1
        if (sender := self.senders.get(device_index)) is not None:
            headroom = [*(room for _, room in pairs), 0.0]  # the last is for any other read
            fetcher.on_read = lambda _, place: sender.make_room(headroom[place])
        order = ReadOrder([read for read, _ in pairs], passes)
        fetcher.open(order, budget.fetch_capacity(pieces), self._streams)

    def _without_room(self) -> set[tuple[int | None, int]]:
        """An owner has room for one gradient of a weight, and for more only as its budget says."""
        budgets = zip(self._devices, self._schedule.budgets, strict=True)
        rooms, found = {device: budget.pool.second_sums for device, budget in budgets}, set()
        for later, party in enumerate(dict.fromkeys(self._parties.values())):
            for k, weight in self.trained.items():
                if (later or weight.grad is not None) and weight.device in rooms:
                    rooms[weight.device] -= sum_bytes(weight)
                    found.update([(party, k)] if rooms[weight.device] < -1 else [])
        return found

    def _open_sums(self) -> None:
        parties = self._parties
        distinct = dict.fromkeys(parties.values())
        sums = OwnerSums(self.trained, self._without_room(), self._streams, distinct)
        self.senders = {
            k: GradientSender(sums, party, self._devices[k], self._schedule.budgets[k].pool.backlog)
            for k, party in parties.items()
        }
        self._sums = sums
