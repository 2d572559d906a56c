"""This module runs loss_fn once, on the joined outputs of the whole batch."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from balancedp.batch.tree import map_tensors
from balancedp.comm.copies import send
from balancedp.comm.flat_buffers import FlatBuffers
from balancedp.replica.buffers import BufferUpdates
from balancedp.replica.changes import ChangeTracker, was_rebuilt
from balancedp.replica.imprint import put
from balancedp.replica.replica import Replica
from balancedp.replica.saved_state import SavedState
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.request.request import Request
from balancedp.request.warn import WarnOnce
from balancedp.runtime.transaction import Transaction
from balancedp.runtime.workers import blame


def gathered_loss(
    request: Request, transaction: Transaction, output: Any, targets: list[Any]
) -> Any:
    device = request.settings.output_device
    targets = map_tensors(targets, lambda tensor: send(tensor, device))
    loss_fn: Any = request.settings.loss_fn
    try:
        if not isinstance(loss_fn, nn.Module):
            return loss_fn(output, *targets)
        snapshot = ModuleSnapshot(loss_fn, None, request.settings.first_device)
        if snapshot.devices <= {device}:
            saved = SavedState(snapshot, WarnOnce())
            transaction.on_rollback(saved.restore)
            with saved.watch:
                return loss_fn(output, *targets)
        params = [send(param, device) for param in snapshot.params]
        buffers = FlatBuffers.pack(snapshot.buffers).to(device, copy=True).unpack()
        replica = Replica(snapshot, params, buffers)
        tracker = ChangeTracker(snapshot, replica)
        loss = replica.module(output, *targets)
        transaction.on_commit(BufferUpdates(snapshot, replica, ()).prepare())
        for change in tracker.changes():  # this pass saw the whole batch, so they are right
            if change.table is not None and not (change.has_code or was_rebuilt(snapshot, replica)):
                new = (change.with_tensors(Tensor.detach) if change.is_buffer else change).new
                transaction.on_commit(partial(put, change.table, change.key, new))
        return loss
    except Exception as error:
        blame(error, f"{device}, the output device")
        raise
