"""This module ties the replicas' parameters to the originals, so backward ends in the reduction.

Each group's copies are the outputs of a node on their own device, which sends their gradients as
soon as it has them. One last node only collects.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import (
    backward_pass_id,
    give_highest_priority,
    profiler_label,
)
from balancedp.comm.bucket_sender import BucketSender
from balancedp.comm.buckets import Bucket
from balancedp.comm.copies import run_last, send
from balancedp.comm.grad_reducer import GradReducer
from balancedp.comm.gradients import Gradients, has_own_node
from balancedp.comm.streams import Streams
from balancedp.comm.tensor_list import TensorList
from balancedp.runtime.pool import WeightPool
from balancedp.runtime.shard import Shard
from balancedp.runtime.transaction import Transaction
from balancedp.scheduler.timing import StepTimer


@dataclass
class _Reductions:
    """These are the reductions under way in one graph, which backward may cross many times."""

    params: TensorList
    devices: dict[int, torch.device]  # by device index
    streams: Streams
    transaction: Transaction
    pool: WeightPool | None
    pooled: dict[int, int]  # for each of `params` that is fetched, its position in the pool
    timer: StepTimer | None = None
    buckets: Sequence[Bucket] = ()
    _open: dict[int, tuple[GradReducer, list[Gradients]]] = field(default_factory=dict)

    def current(self) -> tuple[GradReducer, list[Gradients]]:
        """This backward pass has a reducer, and each replica's gradients that have not left."""
        key = backward_pass_id()
        if key not in self._open:
            buckets = () if torch.is_grad_enabled() else self.buckets
            reducer = GradReducer(self.params, buckets, list(self.devices.values()))
            self._open.setdefault(key, (reducer, [[None] * len(self.params) for _ in self.devices]))
        return self._open[key]

    def sender(self, replica: int) -> BucketSender:
        return self.current()[0].senders[replica]

    def finish(self) -> Gradients:
        (reducer, replicas), timer = self.current(), self.timer
        del self._open[backward_pass_id()]
        if timer is not None:
            timer.end_backward()
        with profiler_label("balancedp::reduce"), self.streams.entered():
            for k, sender, own in zip(self.devices, reducer.senders, replicas, strict=True):
                sender.send_rest(own, None if timer is None else timer.tails[k])
            sums = None if timer is None else timer.sums
            totals = reducer.reduce(replicas, [1.0] * len(replicas), sums)
            if self.pool is not None:
                self._add_owners_sums(self.pool, totals)
        if timer is not None:
            timer.backward.whole.stop()
        self.transaction.gradients_leave()
        return totals

    def _add_owners_sums(self, pool: WeightPool, totals: Gradients) -> None:
        for k, total in zip(self.pooled, pool.take(self.pooled.values()), strict=True):
            if total is not None:
                total, other = send(total, self.params[k].device), totals[k]
                totals[k] = total if other is None else total + other


def attach_params(
    params: TensorList,
    shards: Sequence[Shard],
    streams: Streams,
    transaction: Transaction,
    timer: StepTimer | None,
    early_buckets: Callable[[Collection[int]], list[list[Bucket]]],
    pool: WeightPool | None,
) -> list[Shard]:
    """The new shards' gradients are summed into those of `params`.

    `early_buckets` gives those that may leave during backward, without the given positions.
    """
    apart = {k for k in params.trainable if has_own_node(params[k])}
    pooled = () if pool is None else pool.trained
    apart.update(() if pool is None else pool.hosted())  # so they come back one at a time
    together = [k for k in params.trainable if k not in apart]
    devices = {shard.device_index: shard.device for shard in shards}
    copies = [list(shard.params) for shard in shards]
    for k in sorted(apart):
        own = [[each[k]] for each in copies]
        alone = TensorList([params[k]]), devices, streams, transaction
        _tie(_Reductions(*alone, pool, {0: k} if k in pooled else {}), own, [0], [])
        for each, (tied,) in zip(copies, own, strict=True):
            each[k] = tied
    if together:
        early = early_buckets(apart)
        buckets = [bucket for own_buckets in early for bucket in own_buckets]
        rest = {k: k for k in pooled if k not in apart}
        reductions = _Reductions(params, devices, streams, transaction, pool, rest, timer, buckets)
        _tie(reductions, copies, together, early)
        for replica, shard in enumerate(shards):
            if len(shard.cuts) <= 1:  # no sum of passes is exact in half precision
                shard.incoming.send_gradients_to(partial(reductions.sender, replica))
    return [replace(shard, params=own) for shard, own in zip(shards, copies, strict=True)]


def _tie(
    reductions: _Reductions,
    copies: list[list[Tensor]],
    positions: Sequence[int],
    early: Sequence[Sequence[Bucket]],
) -> None:
    """This replaces each replica's copies at `positions` with outputs of nodes."""
    runs, start = [], 0
    for buckets in early:
        members = [k for bucket in buckets for k in bucket.members]
        runs.append((buckets[0].device, range(start, start + len(buckets)), members))
        start += len(buckets)
    leaving = [[run for run in runs if run[0] != d] for d in reductions.devices.values()]
    slots = []
    for replica, own in enumerate(leaving):
        gone = {k for _, _, members in own for k in members}
        slots += [(replica, k) for k in positions if k not in gone]
    sources, originals = (
        [copies[r][k] for r, k in slots],
        map(reductions.params.__getitem__, positions),
    )
    anchor, *outputs = _ReduceGradients.apply(sources, reductions, slots, positions, *originals)
    run_last([anchor])
    for (replica, k), output in zip(slots, outputs, strict=True):
        copies[replica][k] = output
    for replica, own in enumerate(leaving):
        for _, places, members in own:
            sources = [copies[replica][k] for k in members]
            outputs = _SendGradients.apply(sources, reductions, replica, places, members, anchor)
            for k, output in zip(members, outputs, strict=True):
                copies[replica][k] = output


class _SendGradients(torch.autograd.Function):
    """This node's outputs are one group's copies on one device. Its backward sends their gradients.

    It returns none, or the first device would wait for this one before it sums anything.
    """

    @staticmethod
    def forward(
        ctx: Any,
        copies: list[Tensor],
        reductions: _Reductions,
        replica: int,
        buckets: range,
        members: list[int],
        anchor: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.reductions, ctx.replica, ctx.buckets, ctx.members = (
            reductions,
            replica,
            buckets,
            members,
        )
        give_highest_priority(ctx)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        reducer, replicas = ctx.reductions.current()
        own = replicas[ctx.replica]
        for k, grad in zip(ctx.members, grads, strict=True):
            own[k] = grad
        reducer.senders[ctx.replica].send_full(ctx.buckets, own)
        return (None,) * 6


class _ReduceGradients(torch.autograd.Function):
    """This node's outputs are an anchor and the other copies. Its backward sums all gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        copies: list[Tensor],
        reductions: _Reductions,
        slots: list[tuple[int, int]],
        positions: Sequence[int],
        *originals: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.reductions, ctx.slots, ctx.positions = reductions, slots, positions
        return torch.empty(0, device=originals[0].device), *copies

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        replicas = ctx.reductions.current()[1]
        for (replica, k), grad in zip(ctx.slots, grads, strict=True):
            replicas[replica][k] = grad
        return None, None, None, None, *map(ctx.reductions.finish().__getitem__, ctx.positions)
