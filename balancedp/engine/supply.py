"""Brings the weights to the devices of one step."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from balancedp.hardware.devices import CPU
from balancedp.hardware.timer import Timer
from balancedp.transport.buckets import is_dense
from balancedp.transport.copies import send
from balancedp.transport.manifest import Manifest
from balancedp.transport.parcel import Parcel
from balancedp.transport.rate import LinkRate
from balancedp.transport.relay import Broadcast
from balancedp.transport.resident import Residents


class Supply:
    def __init__(
        self,
        home: torch.device,
        devices: Mapping[int, torch.device],
        links: Mapping[int, Timer],
        residents: Residents,
        rate: LinkRate,
    ) -> None:
        """`devices` and `links` are by place. A link's timer runs until its device may begin."""
        self._home, self._devices, self._links, self._residents = home, devices, links, residents
        self._broadcast, self._rate, self._sent = Broadcast(home), rate, 0
        rate.update()
        self.staggered = False  # the first device did not wait for the copies

    def weights(self, weights: Manifest, *, private: bool) -> dict[int, list[Tensor]]:
        """Each place's own tensors. If `private`, they share no memory with any others."""
        if private or weights.devices - {self._home}:
            return self._one_by_one(weights, private)
        remote = [d for d in dict.fromkeys(self._devices.values()) if d != self._home]
        frozen = self._worth_keeping(weights) if remote else ()
        moving = tuple(sorted(set(range(len(weights))) - set(frozen))) if remote else ()
        parcel = Parcel.pack(weights.part(moving))
        if frozen:
            self._renew(weights.part(frozen), remote)
        flats = dict(zip(remote, self._send(parcel.flats, remote), strict=True))
        self._rate.note(self._links[max(self._devices)], self._sent)
        found = {}
        for place, device in self._devices.items():
            if device == self._home:
                found[place] = list(map(Tensor.detach, weights))
                continue
            found[place] = Parcel(parcel.buckets, flats[device]).unpack()
            if frozen:
                own = [*found[place], *self._residents.tensors_on(device)]
                found[place] = [w for _, w in sorted(zip((*moving, *frozen), own, strict=True))]
        return found

    def finish(self) -> None:
        self._broadcast.finish()

    def _one_by_one(self, weights: Manifest, private: bool) -> dict[int, list[Tensor]]:
        self._residents.clear()
        parcel, found = Parcel.pack(weights), {}
        for place, device in self._devices.items():
            self._links[place].start()
            found[place] = parcel.to(device, copy=private).unpack()
            self._links[place].stop()
        return found

    def _worth_keeping(self, weights: Manifest) -> tuple[int, ...]:
        size = weights.part(weights.frozen).nbytes
        if not self._rate.worth_keeping(size) or self._residents.are_resting():
            self._residents.clear()
            return ()
        return weights.frozen

    def _renew(self, frozen: Sequence[Tensor], remote: Sequence[torch.device]) -> None:
        residents = self._residents
        with torch.inference_mode(False), torch.no_grad():  # a later call may train with them
            parcel = Parcel.pack(frozen)
            residents.check(parcel)
            wanted: dict[tuple[torch.device, ...], list[int]] = {}
            for position in range(len(parcel.flats)):
                if lacking := tuple(d for d in remote if residents.lacks(d, position)):
                    wanted.setdefault(lacking, []).append(position)
            for targets, positions in wanted.items():
                copies = self._send([parcel.flats[k] for k in positions], targets)
                for target, flats in zip(targets, copies, strict=True):
                    for position, flat in zip(positions, flats, strict=True):
                        residents.keep(target, position, flat)

    def _send(self, flats: Sequence[Tensor], targets: Sequence[torch.device]) -> list[list[Tensor]]:
        timers = {
            target: [self._links[k] for k, device in self._devices.items() if device == target]
            for target in targets
        }
        cards = [target for target in targets if CPU not in (target, self._home)]
        size = sum(flat.numel() * flat.itemsize for flat in flats)
        self._sent += size
        if not all(map(is_dense, flats)) or not self._rate.worth_streams(size):
            cards = []
        copies = {}
        for target in (target for target in targets if target not in cards):
            for timer in timers[target]:
                timer.start()
            copies[target] = [send(flat, target) for flat in flats]
            for timer in timers[target]:
                timer.stop()
        self.staggered = bool(cards)
        if cards:
            copies.update(zip(cards, self._broadcast.send(flats, cards, timers), strict=True))
        return [copies[target] for target in targets]
