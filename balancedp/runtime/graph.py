"""A plain call: the result is part of an ordinary autograd graph."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.batch.rules import Piece
from balancedp.batch.tree import map_tensors
from balancedp.batchnorm.sync import SyncBatchNormBarrier
from balancedp.comm.copies import send, send_together
from balancedp.comm.flat_buffers import FlatBuffers
from balancedp.hardware.devices import CPU
from balancedp.hardware.randomness import RandomState
from balancedp.hardware.timer import Timer
from balancedp.replica.buffers import BufferUpdates, save_buffers
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.request.request import Goal, Request
from balancedp.runtime.attach import attach_params
from balancedp.runtime.recompute import run_for_replay
from balancedp.runtime.replicas import ReplanError, Step
from balancedp.runtime.shard import Shard
from balancedp.runtime.workers import blame
from balancedp.scheduler.timing import StepTimer


def run_plain(step: Step) -> tuple[Any, Callable[[], None]]:
    """The call's result, and what commits the loss module's buffers."""
    request, value = step.request, run_pieces(step)[0]
    if request.goal is not Goal.LOSS or step.spec.loss_inside:
        return value, lambda: None
    _, kwargs = request.batch.arguments(request.batch.leaves)
    return loss_of_gathered(request, value, [kwargs["target"]] if "target" in kwargs else [])


def run_pieces(step: Step) -> tuple[Any, list[Piece]]:
    """The joined result, and its parts."""
    request, timer = step.request, step.timer
    grad, plan = request.caller.grad, step.schedule.plan
    replayed = [k for k in step.device_indices if grad and len(plan.micro_batches[k]) > 1]
    barrier = (
        SyncBatchNormBarrier(len(step.device_indices))
        if request.synchronised and len(step.device_indices) > 1
        else None
    )
    # Backward can be timed only where each device has an autograd thread to itself.
    timed = grad and barrier is None and len(set(step.devices)) == len(step.devices)
    exit_ = _Exit(timer if timed else None)
    anchors: list[Tensor] = []

    def work(shard: Shard) -> list[Piece]:
        if timed:
            anchor = torch.empty(0, device=shard.device, requires_grad=True)
            anchors.append(_Finish.apply(anchor, timer.backward.busy[shard.device_index]))
        if shard.device_index in replayed:
            return run_for_replay(step, shard)
        try:
            run = partial(_run_piece, step, shard, barrier, exit_)
            return step.each_piece(shard, run, elastic=not grad)
        finally:
            if barrier is not None:
                barrier.leave()

    def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
        devices = [request.settings.output_device] * len(tensors)
        return send_together(
            tensors,
            devices,
            anchors=anchors,
            before_backward=exit_.reached,
            after_backward=exit_.passed,
        )

    timer.forward.whole.start()
    shards = step.distribute(replayed=replayed)
    if grad:
        shards = attach_params(
            request.snapshot.params, shards, request.caller.streams, timer, step.room_for_convoys()
        )
    host = RandomState(CPU, host=True) if replayed and not step.effects.draws_on_host else None
    results = step.run({s.device_index: partial(work, s) for s in shards}, replaying=bool(replayed))
    if host and (host.host_has_drawn() or (host.device_has_drawn() and {*step.devices} != {CPU})):
        step.effects.draws_on_host = True  # on a branch that no probe took, so nothing recorded it
        raise ReplanError
    pieces = [piece for own in results for piece in own]
    value = step.join(pieces, fetch)
    timer.forward.whole.stop()
    return value, pieces


def _run_piece(
    step: Step,
    shard: Shard,
    barrier: SyncBatchNormBarrier | None,
    exit_: "_Exit",
    start: int,
    size: int,
) -> Piece:
    def attend(replica: Replica) -> Any:
        assert barrier is not None
        busy = step.timer.forward.busy[shard.device_index]
        return barrier.attend(shard.device_index, [*replica.params, *replica.buffers], busy)

    piece, replica, accept = step.forward(shard, start, size, attend if barrier else None)
    if not step.request.caller.grad:
        replica.release()
        piece.value = step.set_down(shard, piece.value)
    elif replica.cyclic:
        weakref.finalize(exit_, replica.release)  # a checkpoint may still need it in backward
    accept()
    return piece


class _Exit:
    """Where the results leave the replicas. It lives as long as their graph."""

    def __init__(self, timer: StepTimer | None) -> None:
        self._watch = timer

    def reached(self) -> None:
        if self._watch is not None:
            self._watch.begin_scatter()

    def passed(self) -> None:
        if self._watch is not None:
            self._watch.begin_backward()


class _Finish(torch.autograd.Function):
    """Made before a device's forward, so autograd runs it after all of that device's backward."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, timer: Timer) -> Tensor:
        ctx.timer = timer
        return anchor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.timer.stop()
        return None, None


def save_loss_buffers(request: Request) -> Callable[[], None]:
    """A gathered loss runs as itself, and so changes its own buffers at once. This undoes that."""
    loss_fn = request.settings.loss_fn
    if not isinstance(loss_fn, nn.Module):
        return lambda: None
    return save_buffers(ModuleSnapshot(loss_fn, None, request.settings.first_device))


def loss_of_gathered(
    request: Request, output: Any, target: list[Any]
) -> tuple[Any, Callable[[], None]]:
    device = request.settings.output_device
    target = map_tensors(target, lambda tensor: send(tensor, device))
    loss_fn: Any = request.settings.loss_fn
    commit: Callable[[], None] = lambda: None  # noqa: E731
    try:
        if not isinstance(loss_fn, nn.Module):
            return loss_fn(output, *target), commit
        snapshot = ModuleSnapshot(loss_fn, None, request.settings.first_device)
        if snapshot.devices <= {device}:
            return loss_fn(output, *target), commit
        params = [send(param, device) for param in snapshot.params]
        replica = Replica(
            snapshot, params, FlatBuffers.pack(snapshot.buffers).to(device, copy=True).unpack()
        )
        value = replica.module(output, *target)
        return value, partial(BufferUpdates(snapshot, replica, (), ()).apply, device)
    except Exception as error:
        blame(error, f"{device}, the output device")
        raise
