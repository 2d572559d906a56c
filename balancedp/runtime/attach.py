"""This module ties the replicas' parameters to the originals, so backward ends in the reduction."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import has_grad_hook, has_post_accumulate_hook, profiler_label
from balancedp.comm.copies import run_last
from balancedp.comm.grad_reducer import GradReducer
from balancedp.comm.streams import Streams
from balancedp.comm.tensor_list import TensorList
from balancedp.runtime.shard import Shard
from balancedp.runtime.transaction import Transaction
from balancedp.scheduler.timing import StepTimer


def attach_params(
    params: TensorList,
    shards: Sequence[Shard],
    streams: Streams,
    transaction: Transaction,
    timer: StepTimer | None,
    room: float,
) -> list[Shard]:
    """The new shards' gradients are summed into those of `params`.

    One node serves most parameters, which costs less and lets the reduction work in buckets. Up to
    `room` bytes of a device's gradients leave as soon as that device is done.
    """
    apart = [k for k in params.trainable if has_own_node(params[k])]
    together = tuple(sorted(set(params.trainable) - set(apart)))
    groups = [(together, params.part(together), timer, room)] if together else []
    groups += [((k,), TensorList([params[k]]), None, 0) for k in apart]
    copies = [list(shard.params) for shard in shards]
    for group, part, *options in groups:
        sources = [own[k] for own in copies for k in group]
        outputs = _ReduceGradients.apply(sources, streams, transaction, part, *options, *part)
        run_last(outputs)
        tied = iter(outputs)
        for own in copies:
            for k in group:
                own[k] = next(tied)
    return [replace(shard, params=own) for shard, own in zip(shards, copies, strict=True)]


def has_own_node(tensor: Tensor) -> bool:
    """Backward must not visit such a parameter if no pass used it: a hook would get None."""
    return has_grad_hook(tensor) or has_post_accumulate_hook(tensor) or not tensor.is_leaf


class _ReduceGradients(torch.autograd.Function):
    """This node's outputs are the replicas' copies, and its backward sums their gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        copies: list[Tensor],
        streams: Streams,
        transaction: Transaction,
        params: TensorList,
        timer: StepTimer | None,
        room: float,
        *_: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.params, ctx.streams, ctx.timer, ctx.room = params, streams, timer, room
        ctx.transaction = transaction
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        params, count = ctx.params, len(ctx.params)
        replicas = [list(grads[k : k + count]) for k in range(0, len(grads), count)]
        if ctx.timer is not None:
            ctx.timer.end_backward()
        reducer = GradReducer(params, params[0].device, 0 if torch.is_grad_enabled() else ctx.room)
        with profiler_label("balancedp::reduce"), ctx.streams.entered():
            for own in replicas:
                reducer.new_sender().send_rest(own)
            totals = reducer.reduce(replicas, [1.0] * len(replicas))
        if ctx.timer is not None:
            ctx.timer.backward.whole.stop()
        ctx.transaction.gradients_leave()
        return None, None, None, None, None, None, *totals
