"""This module lets a probe run the user's code, notes its side effects, and leaves no trace."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from balancedp._torch_compat import storage_id
from balancedp.batch.split import Leaves
from balancedp.batch.tree import map_tensors
from balancedp.batch.window import unboxed
from balancedp.comm.copies import send
from balancedp.comm.fetched_weight import FetchedWeight, WeightAccess, for_one_pass, stand_in
from balancedp.comm.fetcher import Fetcher
from balancedp.comm.flat_buffers import send_all
from balancedp.hardware.devices import CPU
from balancedp.hardware.randomness import RandomState
from balancedp.probe.monitor import OpMonitor
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.buffers import constant_positions, mark_written
from balancedp.replica.replica import Replica
from balancedp.request.request import Request


class Sandbox:
    """A sandbox makes throwaway replicas on one device."""

    def __init__(
        self, request: Request, device: torch.device, effects: SideEffects, *, spread: bool = False
    ) -> None:
        """With `spread`, the parameters stay where they are, and the caller must fetch them."""
        snapshot = self._snapshot = request.snapshot
        self.device, self._effects = device, effects
        fetched = () if spread else effects.fetchable(request.fetched)
        self.fetcher = Fetcher(device, {k: snapshot.params[k] for k in fetched})
        self._access = WeightAccess(self.fetcher, _Discarding())
        copied = [k for k in range(len(snapshot.params)) if not (spread or k in fetched)]
        with torch.inference_mode(False), torch.no_grad():  # a probe may need their gradients
            copies = send_all(snapshot.params.part(tuple(copied)), device)
        own = dict(zip(copied, copies, strict=True))
        self._params = [own[k] if k in own else p.detach() for k, p in enumerate(snapshot.params)]
        self._state = [send(buffer, device) for buffer in snapshot.buffers]
        self._own: set[int] = set()  # storages that nobody else has
        self._handed: list[Tensor] = []  # the latest replica's parameters
        self._handed_buffers: list[Tensor] = []  # and its buffers

    def replica(self, *, private: bool = False, discarding: bool = False) -> Replica:
        """Unless it is `private`, it shares the constant buffers and must run inside `watched`.

        A `discarding` one keeps none of the fetched weights' gradients.
        """
        params = [copy.data for copy in self._params]
        for k in self.fetcher.weights:
            params[k] = stand_in(self._access, k)
        params = list(map(Tensor.requires_grad_, params, self._snapshot.params.requires_grad))
        params = for_one_pass(params) if discarding else params
        shared = () if private else constant_positions(self._snapshot)
        buffers = [t.data if k in shared else t.clone() for k, t in enumerate(self._state)]
        self._own.update(storage_id(t) for k, t in enumerate(buffers) if k not in shared)
        self._handed, self._handed_buffers = params, buffers
        return Replica(self._snapshot, params, buffers)

    def fill_zeros(self) -> None:
        """From now on, trainable parameters that are all 0, such as a new gate, are not."""
        for k in self._snapshot.params.trainable:
            self._params[k] = unless_zero(self._params[k])
        self.fetcher.weights = {k: self._params[k] for k in self.fetcher.weights}

    def inputs(self, leaves: Leaves) -> Leaves:
        """The results are copies that are cut off from the user's graph."""

        def copy(tensor: Tensor) -> Tensor:
            moved = send(tensor.detach(), self.device).clone()
            self._own.add(storage_id(moved))
            return moved.requires_grad_(tensor.requires_grad)

        return unboxed(map_tensors(leaves, copy), self.device)

    @contextlib.contextmanager
    def watched(self, *, still: bool, in_loss: bool = False) -> Iterator[OpMonitor]:
        """Afterwards the user's tensors and the random state are as they were."""
        monitor = OpMonitor(self._params, self._effects, still=still, own=self._own)
        state = RandomState(self.device, host=True)
        try:
            # `inference_mode(False)` hands backward to autograd's threads, and one may be waiting.
            with monitor, torch.autograd.set_multithreading_enabled(False):
                yield monitor
        finally:
            drew = state.device_has_drawn()
            self._effects.draws_on_device |= drew
            self._effects.draws_on_host |= state.host_has_drawn() or (drew and self.device == CPU)
            self._effects.loss_writes_outside |= in_loss and monitor.wrote_outside
            self._effects.written.update(self._rebound(), self.fetcher.written)
            self._note_buffers(monitor.written - {0})
            state.restore()
            monitor.undo()

    def _note_buffers(self, written: set[int]) -> None:
        snapshot = self._snapshot
        for k in snapshot.watched_buffers if self._handed_buffers else ():
            if storage_id(self._handed_buffers[k]) in written:
                self._effects.written_buffers.add(snapshot.buffer_names[k])
                mark_written(snapshot.buffers[k])

    def _rebound(self) -> list[int]:
        """These parameters were given other data, as in `p.data = ...`, which is no operation."""
        handed = enumerate(zip(self._handed, self._params, strict=False))
        pairs = [(k, pair) for k, pair in handed if not isinstance(pair[0], FetchedWeight)]
        moved = [k for k, (now, before) in pairs if storage_id(now) != storage_id(before)]
        # bitsandbytes casts a bias this way, and each replica can do that for itself.
        moved = [k for k in moved if not _is_cast(self._handed[k], self._params[k])]
        # cuDNN moves an RNN's parameters into one block, with their values unchanged.
        rnns = [m for m in self._snapshot.modules if moved and isinstance(m, torch.nn.RNNBase)]
        flattened = {id(param) for rnn in rnns for param in rnn.parameters()}
        return [k for k in moved if id(self._snapshot.params[k]) not in flattened]


class _Discarding:
    """This sink takes every gradient, as the owners' sums will."""

    def add(self, *_: object) -> bool:
        return True

    add_rows = add


def _is_cast(now: Tensor, before: Tensor) -> bool:
    alike = now.device == before.device and now.layout == before.layout == torch.strided
    return alike and now.dtype != before.dtype and torch.equal(now, before.to(now.dtype))


def unless_zero(tensor: Tensor) -> Tensor:
    """The result is `tensor`, or in place of one that is all 0, values that differ."""
    ordinary = type(tensor) is Tensor and tensor.layout == torch.strided
    if not (ordinary and tensor.is_floating_point()) or tensor.any():
        return tensor
    steps = torch.arange(1, tensor.numel() + 1, device=tensor.device).view(tensor.shape)
    return (steps.sin() / 4).to(tensor.dtype)
