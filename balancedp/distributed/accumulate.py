"""This module runs a rank's micro-batches in forward_backward, each with its backward pass."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import is_reentrant_checkpoint
from balancedp.batch.denominators import nonzero
from balancedp.batch.graph import nodes_behind
from balancedp.batch.rules import Piece, find_loss
from balancedp.batch.tree import transform
from balancedp.comm.bucket_sender import BucketSender
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.replica import Replica
from balancedp.runtime.context import CallContext
from balancedp.runtime.delivery import with_gradients
from balancedp.runtime.fused import FusedPasses, corrections, loss_scale
from balancedp.runtime.record import StepRecord
from balancedp.runtime.replicas import ReplicaSet
from balancedp.runtime.retry import ReplanError
from balancedp.runtime.transaction import Transaction
from balancedp.scheduler.schedule import Schedule, Strategy


class AccumulatingExecutor:
    """This executor adds up gradients on private copies. Its loss's backward hands them to DDP."""

    def __init__(
        self,
        call: CallContext,
        schedule: Schedule,
        transaction: Transaction,
        without: Collection[int] = (),
    ) -> None:
        """`without` has the ids of parameters that are to get no gradient."""
        self._request, self._transaction, self._without = call.request, transaction, without
        self._leaves_last = schedule.strategy is Strategy.FUSED_BUT_LAST
        self._replicas = ReplicaSet(call, schedule, transaction)
        self._last_loss: Tensor | None = None  # weighted, and with its graph
        self._last_replica: Replica | None = None

    def send(self) -> None:
        self._scale = loss_scale(self._request)
        [shard] = self._replicas.send()
        step, sender = self._replicas.device_step(shard), BucketSender((), shard.device)
        self._passes = FusedPasses(step, self._scale, sender)

    def compute(self) -> list[Piece]:
        job = partial(self._passes.step.each_piece, self._run_piece, elastic=True)
        [pieces] = self._replicas.compute({0: job})
        replica = self._last_replica
        if replica is not None and replica.cyclic:  # a checkpoint needs it until backward has run
            self._transaction.on_commit(replica.release)
            self._transaction.on_rollback(replica.release)
        return pieces

    def reduce(self, pieces: Sequence[Piece]) -> Any:
        request, passes, scale = self._request, self._passes, self._scale
        with torch.no_grad():
            result = self._replicas.join(pieces, list)
        if not passes.differentiable:
            return result
        targets = [*request.snapshot.params, *passes.inputs]
        pairs = zip(targets, passes.accumulator.sums, strict=True)
        grads = [None if id(target) in self._without else grad for target, grad in pairs]
        if self._last_loss is not None:
            # Its graph runs after this node, so each parameter is complete when DDP sees it.
            targets.append(self._last_loss)
            grads.append(scale.expand(self._last_loss.shape))
        correction = corrections([passes], request.settings.first_device, partial=True)[0]
        path, value = find_loss(result, "loss_fn")
        # The sums are scaled already, and so is the gradient that will arrive.
        loss = with_gradients(
            value, targets, grads, lambda grad: grad.reshape(()) * correction / nonzero(scale)
        )
        return transform(result, lambda at, leaf: loss if at == path else leaf)

    def finish(self) -> StepRecord:
        return self._replicas.finish()

    def _run_piece(self, start: int, size: int) -> Piece:
        passes, shard = self._passes, self._passes.step.shard
        if not self._leaves_last or start + size < shard.size:
            return passes.forward_backward(start, size)
        real = shard.with_sources([*self._request.snapshot.params, *passes.inputs])
        piece, self._last_replica, loss = passes.forward_only(real, start, size)
        if loss is not None and any(map(is_reentrant_checkpoint, nodes_behind([loss]))):
            # Its inner backward would show each parameter to DDP a second time.
            passes.step.report.effects = SideEffects(reentrant=True)
            raise ReplanError
        self._last_loss = loss
        return piece
