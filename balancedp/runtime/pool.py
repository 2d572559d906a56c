"""This module gives one step's replicas the weights that stay with their owners."""

import functools
import weakref
from collections.abc import Collection, Iterable, Sequence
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
from balancedp.hardware.devices import CPU
from balancedp.hardware.events import current_stream
from balancedp.planning.reads import NO_READS, Read, ReadOrder
from balancedp.request.request import Request
from balancedp.runtime.shard import Shard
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
        footprint = schedule.budgets[0].footprint
        self._reads = footprint.reads if footprint else NO_READS
        self._sums: OwnerSums | None = None
        self._senders: list[GradientSender] = []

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
        for k in self._accesses:
            self._open_fetcher(k, self._reads.forward + self._reads.backward * with_backward)
        if with_backward:
            self._open_sums()

    def open_for_backward(self) -> None:
        """The user's backward pass has reached the replicas. The pool closes as that ends."""
        if self._sums is not None:
            return
        for k in self._accesses:
            again = k in self._schedule.recomputed
            self._open_fetcher(k, self._reads.forward * again + self._reads.backward)
        self._open_sums()
        for access, sender in zip(self._accesses.values(), self._senders, strict=True):
            access.sink = sender

        def end() -> None:
            closing()

        closing = weakref.finalize(end, self.close)  # a pass that fails only drops its callbacks
        after_backward(end)

    def sender(self, device_index: int) -> GradientSender:
        return self._senders[list(self._accesses).index(device_index)]

    def stop_fetching(self) -> None:
        for access in self._accesses.values():
            access.fetcher.close()

    def close(self) -> None:
        self.stop_fetching()
        for access in self._accesses.values():
            access.sink = None
        sums, self._sums = self._sums, None
        while self._senders:
            self._senders.pop().flush()
        if sums is not None:
            sums.close()

    def hosted(self) -> set[int]:
        """These sums wait in host memory, since their owners have no room beside `.grad`."""
        budgets = zip(self._devices, self._schedule.budgets, strict=True)
        rooms, found = {device: budget.pool.second_sums for device, budget in budgets}, set()
        for k, weight in self.trained.items():
            if weight.grad is not None and weight.device in rooms:
                rooms[weight.device] -= weight.numel() * max(weight.itemsize, 4)
                found.update([k] if rooms[weight.device] < -1 else [])
        return found

    def take(self, positions: Iterable[int], divisor: Amount | None = None) -> Gradients:
        """Each result is on its weight's owner, or on the host."""
        sums = self._sums

        @functools.cache
        def divisor_on(device: torch.device) -> Amount:
            return send(divisor, device) if isinstance(divisor, Tensor) else divisor or 1.0

        divide = None if divisor is None else divisor_on
        return [None if sums is None else sums.take(k, divide) for k in positions]

    def _open_fetcher(self, device_index: int, reads: Sequence[Read]) -> None:
        pieces = self._schedule.plan.micro_batches[device_index]
        order = ReadOrder([read for read in reads if read.position in self._weights], len(pieces))
        capacity = self._schedule.budgets[device_index].fetch_capacity(pieces)
        self._accesses[device_index].fetcher.open(order, capacity, self._streams)

    def _open_sums(self) -> None:
        # Devices add to a shared sum in whatever order they get there.
        apart = torch.are_deterministic_algorithms_enabled()
        parties = {k: k if apart else None for k in self._accesses}
        sums = OwnerSums(
            self.trained, self.hosted(), self._streams, dict.fromkeys(parties.values())
        )
        self._senders = [
            GradientSender(sums, party, self._devices[k], self._schedule.budgets[k].pool.backlog)
            for k, party in parties.items()
        ]
        self._sums = sums
