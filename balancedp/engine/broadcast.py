"""Ties the replicas' weights to the originals, so that backward ends in the reduction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from balancedp.engine.pace import Stopwatch
from balancedp.engine.shard import Shard
from balancedp.reduce.convoy import Convoy, plan_convoy, unload
from balancedp.reduce.gradients import Gradients, reduce_gradients
from balancedp.transport.copies import run_last
from balancedp.transport.manifest import Manifest
from balancedp.transport.streams import Streams


def attach_weights(
    originals: Manifest,
    shards: Sequence[Shard],
    streams: Streams,
    watch: Stopwatch,
    room: float,
) -> list[Shard]:
    """One node serves most weights, which costs less and lets the reduction work in buckets.

    Up to `room` bytes of a device's gradients leave as soon as that device is done.
    """
    # If a pass does not use one of these, backward must not visit it: a hook would get None.
    apart = [k for k in originals.trainable if _notices_a_visit(originals[k])]
    together = tuple(sorted(set(originals.trainable) - set(apart)))
    weights = [list(shard.weights) for shard in shards]
    for group in filter(None, [together, *((k,) for k in apart)]):
        copies = [own[k] for own in weights for k in group]
        timed = watch if group is together else None
        part = originals.part(group) if timed else Manifest([originals[group[0]]])
        outputs = _Broadcast.apply(copies, part, streams, watch, timed, room if timed else 0, *part)
        run_last(outputs)
        tied = iter(outputs)
        for own in weights:
            for k in group:
                own[k] = next(tied)
    return [replace(shard, weights=own) for shard, own in zip(shards, weights, strict=True)]


def _notices_a_visit(weight: Tensor) -> bool:
    hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return bool(hooks) or not weight.is_leaf


class _Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        copies: list[Tensor],
        originals: Manifest,
        streams: Streams,
        watch: Stopwatch,
        timed: Stopwatch | None,
        room: float,
        *_: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.originals, ctx.streams, ctx.watch, ctx.timed = originals, streams, watch, timed
        ctx.room = room
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.originals)
        replicas: list[Gradients] = [
            list(grads[k : k + count]) for k in range(0, len(grads), count)
        ]
        ctx.watch.delivering = True
        if ctx.timed is not None:
            ctx.timed.begin_delivery()
        room, ones = 0 if torch.is_grad_enabled() else ctx.room, [1.0] * len(replicas)
        buckets = plan_convoy(ctx.originals, ctx.originals[0].device, room)
        convoys = [Convoy(buckets) for _ in replicas]
        with ctx.streams.entered():
            for convoy, own in zip(convoys, replicas, strict=True):
                convoy.load_rest(own)
            totals = reduce_gradients(ctx.originals, replicas, ones)
            unload(buckets, convoys, ones, totals)
        if ctx.timed is not None:
            ctx.timed.backward.whole.stop()
        return None, None, None, None, None, None, *totals
