"""This module brings the parameters to the devices of one step."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from balancedp.comm.buckets import is_dense
from balancedp.comm.copies import send
from balancedp.comm.flat_buffers import FlatBuffers
from balancedp.comm.frozen_cache import FrozenParamCache
from balancedp.comm.link_rate import LinkRate
from balancedp.comm.side_streams import Broadcast
from balancedp.comm.tensor_list import TensorList
from balancedp.hardware.devices import CPU
from balancedp.hardware.timer import Timer


class ParamBroadcaster:
    """A broadcaster gives each device of one step its copy of the parameters."""

    def __init__(
        self,
        first_device: torch.device,
        devices: Mapping[int, torch.device],
        links: Mapping[int, Timer],
        frozen_cache: FrozenParamCache,
        rate: LinkRate,
    ) -> None:
        """`devices` and `links` are by device index.

        A link's timer runs until its device may begin.
        """
        self._first_device, self._devices, self._links = first_device, devices, links
        self._frozen_cache = frozen_cache
        self._broadcast, self._rate, self._sent = Broadcast(first_device), rate, 0
        rate.update()
        self.staggered = False  # the first device did not wait for the copies
        self.filled_cache = False  # a device got its first copy of the frozen parameters

    def send(self, params: TensorList, *, private: bool) -> dict[int, list[Tensor]]:
        """Each device index gets its own tensors.

        If `private`, they share no memory with others.
        """
        if private or params.devices - {self._first_device}:
            return self._one_by_one(params, private)
        remote = [d for d in dict.fromkeys(self._devices.values()) if d != self._first_device]
        frozen = self._worth_keeping(params) if remote else ()
        moving = tuple(sorted(set(range(len(params))) - set(frozen))) if remote else ()
        packed = FlatBuffers.pack(params.part(moving))
        if frozen:
            stocked = len(self._frozen_cache.stocked)
            self._renew(params.part(frozen), remote)
            self.filled_cache = len(self._frozen_cache.stocked) > stocked
        flats = dict(zip(remote, self._copy(packed.flats, remote), strict=True))
        self._rate.note(self._links[max(self._devices)], self._sent)
        found = {}
        for k, device in self._devices.items():
            if device == self._first_device:
                found[k] = list(map(Tensor.detach, params))
                continue
            found[k] = FlatBuffers(packed.buckets, flats[device]).unpack()
            if frozen:
                own = [*found[k], *self._frozen_cache.tensors_on(device)]
                found[k] = [t for _, t in sorted(zip((*moving, *frozen), own, strict=True))]
        return found

    def finish(self) -> None:
        self._broadcast.finish()

    def _one_by_one(self, params: TensorList, private: bool) -> dict[int, list[Tensor]]:
        self._frozen_cache.clear()
        packed, found = FlatBuffers.pack(params), {}
        for device_index, device in self._devices.items():
            self._links[device_index].start()
            found[device_index] = packed.to(device, copy=private).unpack()
            self._links[device_index].stop()
        return found

    def _worth_keeping(self, params: TensorList) -> tuple[int, ...]:
        size = params.part(params.frozen).nbytes
        if not self._rate.worth_keeping(size) or self._frozen_cache.are_resting():
            self._frozen_cache.clear()
            return ()
        return params.frozen

    def _renew(self, frozen: Sequence[Tensor], remote: Sequence[torch.device]) -> None:
        frozen_cache = self._frozen_cache
        with torch.inference_mode(False), torch.no_grad():  # a later call may train with them
            packed = FlatBuffers.pack(frozen)
            frozen_cache.check(packed)
            wanted: dict[tuple[torch.device, ...], list[int]] = {}
            for position in range(len(packed.flats)):
                if lacking := tuple(d for d in remote if frozen_cache.lacks(d, position)):
                    wanted.setdefault(lacking, []).append(position)
            for targets, positions in wanted.items():
                copies = self._copy([packed.flats[k] for k in positions], targets)
                for target, flats in zip(targets, copies, strict=True):
                    for position, flat in zip(positions, flats, strict=True):
                        frozen_cache.keep(target, position, flat)

    def _copy(self, flats: Sequence[Tensor], targets: Sequence[torch.device]) -> list[list[Tensor]]:
        timers = {
            target: [self._links[k] for k, device in self._devices.items() if device == target]
            for target in targets
        }
        cards = [target for target in targets if CPU not in (target, self._first_device)]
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
