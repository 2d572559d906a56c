"""This module lets a probe run the user's code, notes its side effects, and leaves no trace."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from balancedp._torch_compat import storage_id
from balancedp.batch.split import Leaves
from balancedp.batch.tree import map_tensors
from balancedp.comm.copies import send
from balancedp.comm.flat_buffers import send_all
from balancedp.hardware.devices import CPU
from balancedp.hardware.randomness import RandomState
from balancedp.probe.monitor import OpMonitor
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.buffers import constant_positions, mark_written
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import ModuleSnapshot


class Sandbox:
    """A sandbox makes throwaway replicas on one device."""

    def __init__(
        self, snapshot: ModuleSnapshot, device: torch.device, effects: SideEffects
    ) -> None:
        self.device, self._snapshot, self._effects = device, snapshot, effects
        self._params = send_all(snapshot.params, device)
        self._state = [send(buffer, device) for buffer in snapshot.buffers]
        self._own: set[int] = set()  # storages that nobody else has
        self._handed: list[Tensor] = []  # the latest replica's parameters
        self._handed_buffers: list[Tensor] = []  # and its buffers

    def replica(self, *, private: bool = False) -> Replica:
        """Unless it is `private`, it shares the constant buffers and must run inside `watched`."""
        pairs = zip(self._params, self._snapshot.params, strict=True)
        params = [copy.data.requires_grad_(original.requires_grad) for copy, original in pairs]
        shared = () if private else constant_positions(self._snapshot)
        buffers = [t.data if k in shared else t.clone() for k, t in enumerate(self._state)]
        self._own.update(storage_id(t) for k, t in enumerate(buffers) if k not in shared)
        self._handed, self._handed_buffers = params, buffers
        return Replica(self._snapshot, params, buffers)

    def fill_zeros(self) -> None:
        """From now on, trainable parameters that are all 0, such as a new gate, are not."""
        for k in self._snapshot.params.trainable:
            self._params[k] = unless_zero(self._params[k])

    def inputs(self, leaves: Leaves) -> Leaves:
        """The results are copies that are cut off from the user's graph."""

        def copy(tensor: Tensor) -> Tensor:
            moved = send(tensor.detach(), self.device).clone()
            self._own.add(storage_id(moved))
            return moved.requires_grad_(tensor.requires_grad)

        copies: Leaves = map_tensors(leaves, copy)
        return copies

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
            self._effects.written.update(self._rebound())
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
        pairs = enumerate(zip(self._handed, self._params, strict=False))
        moved = [k for k, (now, before) in pairs if storage_id(now) != storage_id(before)]
        # cuDNN moves an RNN's parameters into one block, with their values unchanged.
        rnns = [m for m in self._snapshot.modules if moved and isinstance(m, torch.nn.RNNBase)]
        flattened = {id(param) for rnn in rnns for param in rnn.parameters()}
        return [k for k in moved if id(self._snapshot.params[k]) not in flattened]


def unless_zero(tensor: Tensor) -> Tensor:
    """The result is `tensor`, or in place of one that is all 0, values that differ."""
    ordinary = type(tensor) is Tensor and tensor.layout == torch.strided
    if not (ordinary and tensor.is_floating_point()) or tensor.any():
        return tensor
    steps = torch.arange(1, tensor.numel() + 1, device=tensor.device).view(tensor.shape)
    return (steps.sin() / 4).to(tensor.dtype)
