"""A plain call: the result is part of an ordinary autograd graph."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.batch.rules import Piece
from balancedp.batch.tree import map_tensors
from balancedp.batchnorm.sync import Meeting
from balancedp.engine.blueprint import Blueprint
from balancedp.engine.broadcast import attach_weights
from balancedp.engine.pace import Stopwatch
from balancedp.engine.replay import run_for_replay
from balancedp.engine.replica import Replica
from balancedp.engine.shard import Shard
from balancedp.engine.step import ReplanError, Step
from balancedp.engine.task import Goal, Task
from balancedp.engine.updates import Updates, snapshot
from balancedp.engine.workers import blame
from balancedp.hardware.devices import CPU
from balancedp.hardware.randomness import RandomState
from balancedp.hardware.timer import Timer
from balancedp.transport.copies import send, send_together
from balancedp.transport.parcel import Parcel


def run_plain(step: Step) -> tuple[Any, Callable[[], None]]:
    """The call's result, and what commits the loss module's buffers."""
    task, value = step.task, run_pieces(step)[0]
    if task.goal is not Goal.LOSS or step.recipe.loss_inside:
        return value, lambda: None
    _, kwargs = task.batch.arguments(task.batch.leaves)
    return loss_of_gathered(task, value, [kwargs["target"]] if "target" in kwargs else [])


def run_pieces(step: Step) -> tuple[Any, list[Piece]]:
    """The joined result, and its parts."""
    task, watch = step.task, step.watch
    grad, plan = task.caller.grad, step.schedule.plan
    replayed = [k for k in step.places if grad and len(plan.micro_batches[k]) > 1]
    meeting = Meeting(len(step.places)) if task.synchronised and len(step.places) > 1 else None
    # Backward can be timed only where each device has an autograd thread to itself.
    timed = grad and meeting is None and len(set(step.devices)) == len(step.devices)
    exit_ = _Exit(watch if timed else None)
    riders: list[Tensor] = []

    def work(shard: Shard) -> list[Piece]:
        if timed:
            anchor = torch.empty(0, device=shard.device, requires_grad=True)
            riders.append(_Finish.apply(anchor, watch.backward.busy[shard.place]))
        if shard.place in replayed:
            return run_for_replay(step, shard)
        try:
            run = partial(_run_piece, step, shard, meeting, exit_)
            return step.each_piece(shard, run, elastic=not grad)
        finally:
            if meeting is not None:
                meeting.leave()

    def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
        devices = [task.settings.output_device] * len(tensors)
        return send_together(
            tensors,
            devices,
            riders=riders,
            before_backward=exit_.reached,
            after_backward=exit_.passed,
        )

    watch.forward.whole.start()
    shards = step.distribute(replayed=replayed)
    if grad:
        shards = attach_weights(
            task.blueprint.weights, shards, task.caller.streams, watch, step.room_for_convoys()
        )
    host = RandomState(CPU, host=True) if replayed and not step.habits.draws_on_host else None
    results = step.run({s.place: partial(work, s) for s in shards}, replaying=bool(replayed))
    if host and (host.host_has_drawn() or (host.device_has_drawn() and {*step.devices} != {CPU})):
        step.habits.draws_on_host = True  # on a branch that no probe took, so nothing recorded it
        raise ReplanError
    pieces = [piece for own in results for piece in own]
    value = step.join(pieces, fetch)
    watch.forward.whole.stop()
    return value, pieces


def _run_piece(
    step: Step, shard: Shard, meeting: Meeting | None, exit_: "_Exit", start: int, size: int
) -> Piece:
    def attend(replica: Replica) -> Any:
        assert meeting is not None
        busy = step.watch.forward.busy[shard.place]
        return meeting.attend(shard.place, [*replica.weights, *replica.state], busy)

    piece, replica, accept = step.forward(shard, start, size, attend if meeting else None)
    if not step.task.caller.grad:
        replica.dissolve()
        piece.value = step.set_down(shard, piece.value)
    elif replica.cyclic:
        weakref.finalize(exit_, replica.dissolve)  # a checkpoint may still need it in backward
    accept()
    return piece


class _Exit:
    """Where the results leave the replicas. It lives as long as their graph."""

    def __init__(self, watch: Stopwatch | None) -> None:
        self._watch = watch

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


def loss_snapshot(task: Task) -> Callable[[], None]:
    """A gathered loss runs as itself, and so changes its own buffers at once. This undoes that."""
    loss_fn = task.settings.loss_fn
    if not isinstance(loss_fn, nn.Module):
        return lambda: None
    return snapshot(Blueprint(loss_fn, None, task.settings.home))


def loss_of_gathered(task: Task, output: Any, target: list[Any]) -> tuple[Any, Callable[[], None]]:
    device = task.settings.output_device
    target = map_tensors(target, lambda tensor: send(tensor, device))
    loss_fn: Any = task.settings.loss_fn
    commit: Callable[[], None] = lambda: None  # noqa: E731
    try:
        if not isinstance(loss_fn, nn.Module):
            return loss_fn(output, *target), commit
        blueprint = Blueprint(loss_fn, None, task.settings.home)
        if blueprint.devices <= {device}:
            return loss_fn(output, *target), commit
        weights = [send(weight, device) for weight in blueprint.weights]
        replica = Replica(
            blueprint, weights, Parcel.pack(blueprint.state).to(device, copy=True).unpack()
        )
        value = replica.module(output, *target)
        return value, partial(Updates(blueprint, replica, (), ()).apply, device)
    except Exception as error:
        blame(error, f"{device}, the output device")
        raise
