"""This module runs one step of one process, from top to bottom.

split ──> send ──┬─> compute on device 0 ─┬─> reduce ──> commit
  ^              ├─> compute on device 1 ─┤      │
  │              └─> ...                 ─┘      │
  └──────── RetryLoop, if a failure before the commit has a remedy
"""

from collections.abc import Callable
from typing import Any

import torch

from balancedp.planning.pieces import cut_shard
from balancedp.request.request import Goal
from balancedp.runtime.alone import AloneExecutor
from balancedp.runtime.backward import shared_backward
from balancedp.runtime.context import CallContext
from balancedp.runtime.direct import DirectExecutor
from balancedp.runtime.executor import Executor
from balancedp.runtime.fused import FusedExecutor
from balancedp.runtime.graph import GraphExecutor
from balancedp.runtime.record import StepRecord
from balancedp.runtime.transaction import Phase, Transaction
from balancedp.scheduler.schedule import Schedule, Strategy

_EXECUTORS: dict[Strategy, Callable[[CallContext, Schedule, Transaction], Executor]] = {
    Strategy.DIRECT: DirectExecutor,
    Strategy.ALONE: AloneExecutor,
    Strategy.GRAPH: GraphExecutor,
    Strategy.GRAPH_THEN_BACKWARD: GraphExecutor,
    Strategy.FUSED: FusedExecutor,
}


def run_step(call: CallContext, transaction: Transaction) -> tuple[Any, StepRecord]:
    """This is one attempt at a call. If it fails before the commit, it has changed nothing."""
    with transaction:
        with transaction.enter(Phase.SPLIT):
            schedule = call.scheduler.for_process()
            executor = _EXECUTORS[schedule.strategy](call, schedule, transaction)
        with transaction.enter(Phase.SEND):
            executor.send()
        with transaction.enter(Phase.COMPUTE):
            pieces = executor.compute()
        with transaction.enter(Phase.REDUCE):
            result = executor.reduce(pieces)
            if call.request.goal is Goal.OWN_LOSS:
                result = result.mean()  # it may have an entry for each device, as under stock
            record = executor.finish()
            give_warnings(call, record)
        if schedule.strategy is Strategy.GRAPH_THEN_BACKWARD:
            with transaction.enter(Phase.BACKWARD):
                result = shared_backward(call, transaction, result)
        with transaction.enter(Phase.COMMIT):
            transaction.commit()
    call.prober.keep()
    if schedule.balanced is not None and record.timer is not None and record.typical:
        call.throughput.expect(*schedule.balanced, record.timer)
    if schedule.deal is not None and record.timer is not None and record.typical:
        call.throughput.by_length.expect(schedule.dealt_as, schedule.deal, record.timer)
    return result, record


def give_warnings(call: CallContext, record: StepRecord) -> None:
    """Warnings follow the passes, whose own error would say more, and precede any change."""
    request, schedule = call.request, record.schedule
    for key, text in schedule.warnings:
        call.warn(key, text)
    shared, call.effects.shared = call.effects.shared, set()
    for name in sorted(shared):
        call.warn(
            ("shared", name),
            f"forward changes {name!r}, which all pieces of the batch share, or a hook or loss_fn "
            "does. Each piece and each probe may change it, in no fixed order. Return the value "
            "from forward, or make it an attribute of the wrapped module or of a loss module, and "
            "reach it through self. If it is a cache of constants, fill it before the first call.",
        )
    if schedule.trims and call.effects.cudnn_attention and torch.backends.cuda.cudnn_sdp_enabled():
        call.warn(
            "cuDNN attention",
            "trim_padding makes many shapes, and on this card torch uses cuDNN's attention, which "
            "takes a tenth of a second or more to prepare each. For speed, call "
            "torch.backends.cuda.enable_cudnn_sdp(False) before training.",
        )
    if request.snapshot.compiled and not record.compiled:
        call.warn(
            "compiled",
            "The module runs without torch.compile in calls that recompute micro-batches "
            "(use forward_backward), that synchronise BatchNorm, that fetch weights under "
            "pool_memory, or in which the compiler hides how the loss is made (move it to "
            "loss_fn).",
        )
    if not request.snapshot.batch_norm or request.window:
        return
    for device, pieces, budget in zip(
        request.settings.devices, schedule.plan.micro_batches, schedule.budgets, strict=True
    ):
        unforced = cut_shard(sum(pieces), budget.limit, budget.granularity)
        if len(pieces) > max(1, len(unforced)):
            call.warn(
                "batchnorm",
                f"Memory on {device} makes BatchNorm normalise over {min(pieces)} samples, "
                f"not its shard's {sum(pieces)}. If that is too few, freeze BatchNorm or use "
                "GroupNorm; max_micro_batch fixes the size and silences this.",
            )
