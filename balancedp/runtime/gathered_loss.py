"""This module runs loss_fn once, on the joined outputs of the whole batch."""

from typing import Any

from torch import nn

from balancedp.batch.tree import map_tensors
from balancedp.comm.copies import send
from balancedp.comm.flat_buffers import FlatBuffers
from balancedp.replica.buffers import BufferUpdates, save_buffers
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.request.request import Request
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
        transaction.on_rollback(save_buffers(snapshot))
        if snapshot.devices <= {device}:
            return loss_fn(output, *targets)
        params = [send(param, device) for param in snapshot.params]
        buffers = FlatBuffers.pack(snapshot.buffers).to(device, copy=True).unpack()
        replica = Replica(snapshot, params, buffers)
        loss = replica.module(output, *targets)
        transaction.on_commit(BufferUpdates(snapshot, replica, (), ()).prepare(device))
        return loss
    except Exception as error:
        blame(error, f"{device}, the output device")
        raise
