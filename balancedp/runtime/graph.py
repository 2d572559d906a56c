"""This module runs a plain call, whose result is part of an ordinary autograd graph."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.rules import Piece
from balancedp.batch.tree import tensors_in
from balancedp.batchnorm.sync import SyncBatchNormBarrier
from balancedp.comm.copies import send_together
from balancedp.hardware.devices import CPU
from balancedp.hardware.randomness import RandomState
from balancedp.hardware.timer import Timer
from balancedp.replica.replica import Replica
from balancedp.runtime.attach import attach_params
from balancedp.runtime.backward import protect_loss_gradients
from balancedp.runtime.context import CallContext
from balancedp.runtime.device_step import DeviceStep
from balancedp.runtime.gathered_loss import gathered_loss
from balancedp.runtime.pool import WeightPool
from balancedp.runtime.recompute import forward_for_recompute
from balancedp.runtime.record import StepRecord
from balancedp.runtime.replicas import ReplicaSet
from balancedp.runtime.retry import ReplanError
from balancedp.runtime.shard import Shard
from balancedp.runtime.transaction import Transaction
from balancedp.scheduler.schedule import Schedule, gathers_loss
from balancedp.scheduler.timing import StepTimer


class GraphExecutor:
    """This executor runs only forward. Its result's backward pass ends in the reduction."""

    def __init__(
        self,
        call: CallContext,
        schedule: Schedule,
        transaction: Transaction,
        *,
        whole_batch: bool = True,
    ) -> None:
        """A rank lacks the `whole_batch`, so it times backward and takes a gathered loss itself."""
        request, devices = call.request, call.request.settings.devices
        self._call, self._request, self._schedule = call, request, schedule
        self._transaction = transaction
        self._takes_loss = whole_batch and gathers_loss(request, schedule)
        self._replicas = ReplicaSet(call, schedule, transaction)
        count = len(self._replicas.devices)
        self._barrier = SyncBatchNormBarrier(count) if request.synchronised and count > 1 else None
        # Backward can be timed only where each device has an autograd thread to itself.
        own_threads = self._barrier is None and len(set(devices)) == len(devices)
        timed = whole_batch and request.caller.grad and own_threads
        self._timer = self._replicas.timer if timed else None
        self._boundary = _OutputBoundary(self._timer, self._replicas.pool)
        self._shards: list[Shard] = []
        self._anchors: list[Tensor] = []

    def send(self) -> None:
        request, self._shards = self._request, self._replicas.send()
        if request.caller.grad:
            params, streams = request.snapshot.params, request.caller.streams
            early, pool = self._replicas.early_buckets, self._replicas.pool
            self._shards = attach_params(
                params, self._shards, streams, self._transaction, self._timer, early, pool
            )

    def compute(self) -> list[Piece]:
        effects, replicas = self._call.effects, self._replicas
        steps, self._shards = list(map(replicas.device_step, self._shards)), []
        watch_host = self._schedule.recomputed and not effects.draws_on_host
        before = RandomState(CPU, host=True) if watch_host else None
        results = replicas.compute({s.shard.device_index: partial(self._work, s) for s in steps})
        if before is not None and self._has_drawn_on_host(before):
            effects.draws_on_host = True  # on a branch that no probe took, so nothing recorded it
            raise ReplanError
        self._anchors = [anchor for _, anchor in results if anchor is not None]
        return [piece for pieces, _ in results for piece in pieces]

    def reduce(self, pieces: Sequence[Piece]) -> Any:
        self._call.effects.external |= any(piece.external for piece in pieces)
        joined = self._replicas.join(pieces, self._fetch)
        self._replicas.timer.forward.whole.stop()
        return self._take_loss(joined) if self._takes_loss else joined

    def finish(self) -> StepRecord:
        return self._replicas.finish()

    def _take_loss(self, joined: Any) -> Any:
        request, transaction = self._request, self._transaction
        nodes = [t.grad_fn for t in tensors_in(joined, result=True)]  # before the loss edits them
        _, kwargs = request.batch.arguments(request.batch.leaves)
        target = [kwargs["target"]] if "target" in kwargs else []
        result = gathered_loss(request, transaction, joined, target)
        if request.scale_loss is not None:
            protect_loss_gradients(self._call, transaction, result, nodes)
        return result

    def _work(self, step: DeviceStep) -> tuple[list[Piece], Tensor | None]:
        """This runs on the worker. The second result ends the timing of its backward pass."""
        k, anchor = step.shard.device_index, None
        if self._timer is not None:
            leaf = torch.empty(0, device=step.shard.device, requires_grad=True)
            anchor = _StopTimer.apply(leaf, self._timer.backward.busy[k])
        if k in self._schedule.recomputed:
            return forward_for_recompute(step), anchor
        try:
            elastic = not self._request.caller.grad  # a graph needs its device's pieces to be one
            return step.each_piece(partial(self._forward, step), elastic=elastic), anchor
        finally:
            if self._barrier is not None:
                self._barrier.leave()

    def _forward(self, step: DeviceStep, start: int, size: int) -> Piece:
        barrier, k = self._barrier, step.shard.device_index

        def synchronise(replica: Replica) -> Any:
            assert barrier is not None
            busy = self._replicas.timer.forward.busy[k]
            return barrier.attend(k, [*replica.params, *replica.buffers], busy)

        around = None if barrier is None else synchronise
        piece, replica, accept = step.forward(step.shard, start, size, around)
        if not self._request.caller.grad:
            replica.release()
            piece.value = step.detached(piece.value)
        elif replica.cyclic:
            weakref.finalize(self._boundary, replica.release)  # a checkpoint needs it in backward
        else:
            replica.release()
        accept()
        return piece

    def _fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return send_together(
            tensors,
            [self._request.settings.output_device] * len(tensors),
            anchors=self._anchors,
            before_backward=self._boundary.reached,
            after_backward=self._boundary.passed,
        )

    def _has_drawn_on_host(self, before: RandomState) -> bool:
        has_card = set(self._request.settings.devices) != {CPU}
        return before.host_has_drawn() or (has_card and before.device_has_drawn())


class _OutputBoundary:
    """The boundary is where results leave the replicas. It lives as long as their graph."""

    def __init__(self, timer: StepTimer | None, pool: WeightPool | None) -> None:
        self._timer, self._pool = timer, pool

    def reached(self) -> None:
        if self._timer is not None:
            self._timer.begin_scatter()

    def passed(self) -> None:
        if self._pool is not None:
            self._pool.open_for_backward()
        if self._timer is not None:
            self._timer.begin_backward()


class _StopTimer(torch.autograd.Function):
    """This node precedes a device's forward, so autograd runs it after that device's backward."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, timer: Timer) -> Tensor:
        ctx.timer = timer
        return anchor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.timer.stop()
        return None, None
