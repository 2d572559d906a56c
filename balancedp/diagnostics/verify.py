"""This module runs `verify`: as much of a batch as fits, both split and whole."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from balancedp.diagnostics.comparison import Verdict, compare, held_still
from balancedp.hardware.memory import is_out_of_memory, release_cache
from balancedp.hardware.precision import full_precision
from balancedp.planning.plan import Granularity, Plan
from balancedp.probe.cache import ProbeCacheEntry
from balancedp.probe.prober import Prober
from balancedp.replica.compiling import stance
from balancedp.replica.replica import Replica
from balancedp.request.request import Goal, Request
from balancedp.runtime.context import CallContext
from balancedp.runtime.retry import RetryLoop
from balancedp.runtime.runtime import Runtime
from balancedp.runtime.step import run_step
from balancedp.scheduler.memory import MemoryPlanner
from balancedp.scheduler.throughput import ThroughputTracker


def verify(
    runtime: Runtime, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Verdict:
    with runtime.lock, torch.inference_mode(False), torch.enable_grad(), stance("force_eager"):
        request = runtime.requests.build(module, args, kwargs)
        run_split = partial(_run_split, runtime, runtime.probes.peek(request))
        step = runtime.settings.multiple_of
        most = _most_samples(runtime, request) // step * step
        size = min(request.batch.size, max(2 * step, most))
        while True:
            try:
                with full_precision():
                    return compare(request, size, run_split)
            except Exception as error:
                if not is_out_of_memory(error) or size <= 2 * step or request.batch.layout.doubt:
                    raise
            release_cache(runtime.settings.first_device)
            size = max(2 * step, size // 2 // step * step)


def _most_samples(runtime: Runtime, request: Request) -> int:
    """The answer is half of what fits, since the graphs outlive their backward passes."""
    if not request.batch.size or request.batch.layout.doubt:
        return request.batch.size
    prober = Prober(request, ProbeCacheEntry.start(request), runtime.workers)
    footprint = prober.footprint(2, loss_inside=request.goal is Goal.LOSS, enough=lambda _: False)
    room = MemoryPlanner(runtime.settings).budgets(request, footprint, Granularity())[0].room
    return request.batch.size if footprint is None else footprint.most(room) // 2


def _run_split(
    runtime: Runtime,
    cached: ProbeCacheEntry,
    stand_in: Replica,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, Plan, list[str]]:
    """The step has unequal shards, and relies on what the runtime has learnt, right or wrong."""
    count, notes = len(runtime.settings.devices), list[str]()
    shares = runtime.settings.shares or tuple(range(2 * count - 1, 0, -2))
    settings = replace(runtime.settings, shares=shares, loss_fn=stand_in.loss_fn)
    if "target" not in kwargs or settings.loss_fn is None:
        settings = replace(settings, padding_mask=None)  # outputs would be 0 on the padding
    request = runtime.requests.with_settings(settings).build(stand_in.module, args, kwargs)
    call = CallContext(
        replace(request, ambient=held_still),
        ProbeCacheEntry(cached.result, cached.effects.copy()),
        runtime.workers,
        MemoryPlanner(settings),
        ThroughputTracker(settings.devices),
        lambda _, text: notes.append(text),
    )
    result, record = RetryLoop(call).run(run_step)
    return result, record.schedule.plan, notes
