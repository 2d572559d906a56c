"""Ties the replicas' weights to the originals, so that backward ends in the reduction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import has_grad_hook, has_post_accumulate_hook
from balancedp.comm.copies import run_last
from balancedp.comm.grad_reducer import BucketSender, plan_convoy, unload
from balancedp.comm.gradients import Gradients, reduce_gradients
from balancedp.comm.streams import Streams
from balancedp.comm.tensor_list import TensorList
from balancedp.runtime.shard import Shard
from balancedp.scheduler.timing import StepTimer


def attach_params(
    originals: TensorList,
    shards: Sequence[Shard],
    streams: Streams,
    timer: StepTimer,
    room: float,
) -> list[Shard]:
    """One node serves most weights, which costs less and lets the reduction work in buckets.

    Up to `room` bytes of a device's gradients leave as soon as that device is done.
    """
    # If a pass does not use one of these, backward must not visit it: a hook would get None.
    apart = [k for k in originals.trainable if _notices_a_visit(originals[k])]
    together = tuple(sorted(set(originals.trainable) - set(apart)))
    params = [list(shard.params) for shard in shards]
    for group in filter(None, [together, *((k,) for k in apart)]):
        copies = [own[k] for own in params for k in group]
        timed = timer if group is together else None
        part = originals.part(group) if timed else TensorList([originals[group[0]]])
        outputs = _ReduceGradients.apply(
            copies, part, streams, timer, timed, room if timed else 0, *part
        )
        run_last(outputs)
        tied = iter(outputs)
        for own in params:
            for k in group:
                own[k] = next(tied)
    return [replace(shard, params=own) for shard, own in zip(shards, params, strict=True)]


def _notices_a_visit(param: Tensor) -> bool:
    hooks = has_grad_hook(param) or has_post_accumulate_hook(param)
    return hooks or not param.is_leaf


class _ReduceGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        copies: list[Tensor],
        originals: TensorList,
        streams: Streams,
        timer: StepTimer,
        timed: StepTimer | None,
        room: float,
        *_: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.originals, ctx.streams, ctx.timer, ctx.timed = originals, streams, timer, timed
        ctx.room = room
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(ctx.originals)
        replicas: list[Gradients] = [
            list(grads[k : k + count]) for k in range(0, len(grads), count)
        ]
        ctx.timer.delivering = True
        if ctx.timed is not None:
            ctx.timed.begin_delivery()
        room, ones = 0 if torch.is_grad_enabled() else ctx.room, [1.0] * len(replicas)
        buckets = plan_convoy(ctx.originals, ctx.originals[0].device, room)
        senders = [BucketSender(buckets) for _ in replicas]
        with ctx.streams.entered():
            for sender, own in zip(senders, replicas, strict=True):
                sender.load_rest(own)
            totals = reduce_gradients(ctx.originals, replicas, ones)
            unload(buckets, senders, ones, totals)
        if ctx.timed is not None:
            ctx.timed.backward.whole.stop()
        return None, None, None, None, None, None, *totals
