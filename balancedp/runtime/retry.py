"""Sees one call through: schedule it, run it, and go again if that is the way to be right."""

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.rules import OutputMismatchError, find_loss
from balancedp.batch.tree import map_tensors
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.pieces import cut_shard
from balancedp.probe.prober import ProbeCacheEntry, Prober
from balancedp.request.request import Goal, LossDeviceError, Request
from balancedp.runtime.direct import can_run_direct, input_versions, run_direct
from balancedp.runtime.fused import NO_GRADIENT, run_fused
from balancedp.runtime.graph import run_plain, save_loss_buffers
from balancedp.runtime.replicas import ReplanError, Step
from balancedp.runtime.workers import Workers
from balancedp.scheduler.memory import DeviceBudget, MemoryPlanner, nothing_fits_beside
from balancedp.scheduler.scheduler import Schedule, Scheduler
from balancedp.scheduler.timing import StepTimer, ThroughputTracker

Warn = Callable[[Hashable, str], None]  # once for each key
_THOROUGH = 64  # samples in a probe that looks for the cause of a surprise
_Shrinking = tuple[int, int, DeviceBudget]  # a place, and the size that is taken to have failed


@dataclass(frozen=True)
class StepRecord:
    """What is kept of a call, for `plan` and `report`. It holds no tensors."""

    schedule: Schedule
    timer: StepTimer | None


class _Setback(enum.Enum):
    REPLAN = enum.auto()  # a worker has asked for it
    SHARED_MEMORY = enum.auto()  # in a copy, the join, the reduction or one backward over all
    STRANDED_LOSS = enum.auto()  # loss_fn holds a tensor on one device


class Call:
    def __init__(
        self,
        request: Request,
        known: ProbeCacheEntry,
        workers: Workers,
        memory: MemoryPlanner,
        throughput: ThroughputTracker,
        warn: Warn,
    ) -> None:
        self._request, self._known, self._effects, self._warn = request, known, known.effects, warn
        self._workers, self._memory, self._throughput = workers, memory, throughput
        self._prober = Prober(request, known, workers)
        self._scheduler = Scheduler(request, self._prober, known.effects, memory, throughput)
        self._result = self._lasting = known.result  # for this call, and for later ones
        self._probed = False
        self._surprises: set[Hashable] = set()
        self._shortages = 0
        self._suspects: list[_Shrinking] | None = None
        self._final = False  # a failure from here on cannot be retried

    def run(self) -> tuple[Any, StepRecord]:
        while True:
            schedule = self._schedule()
            try:
                return self._attempt(schedule)
            except OutputMismatchError as surprise:
                setback: Any = surprise.path, surprise.samples
            except Exception as error:
                setback = self._classify(error)
                if setback is None:
                    raise
            # Past the handlers, the failed attempt's tensors are free.
            if setback is _Setback.SHARED_MEMORY:
                self._make_room(schedule)
            elif setback is _Setback.STRANDED_LOSS:
                why = "it uses a tensor that is on one device only"
                self._result = self._lasting = replace(self._result, gather=why)
            elif setback is not _Setback.REPLAN:
                self._reconsider(schedule, *setback)

    def _schedule(self) -> Schedule:
        schedule = self._scheduler.without_probe()
        if schedule is not None:
            return schedule
        if not self._probed and self._result.due(self._prober.units):
            self._result = self._lasting = self._prober.probe(self._result)
        self._probed = True
        return self._scheduler.with_probe(self._result)

    def _attempt(self, schedule: Schedule) -> tuple[Any, StepRecord]:
        request = self._request
        if schedule.plan.micro_batches == ((request.batch.size,),) and can_run_direct(request):
            return self._direct(), StepRecord(schedule, None)
        step = Step(request, schedule, self._known, self._workers, self._memory)
        gathered = request.goal is Goal.LOSS and not schedule.spec.loss_inside
        several = len(step.device_indices) > 1
        fused = not (gathered or self._effects.external or (request.synchronised and several))
        restore = save_loss_buffers(request) if gathered else None
        try:
            value, finish = (run_fused if request.scale_loss and fused else run_plain)(step)
            if request.goal is Goal.OWN_LOSS:
                value = value.mean()
            schedule = replace(schedule, plan=step.plan)
            self._give_warnings(schedule, step.compiled)
            if request.scale_loss is not None and not fused:
                # Gradients of tensors outside the replicas could not be taken back.
                self._final = self._effects.external or (gathered and _has_parameters(request))
                value = self._backward(value)
            finish()
        except BaseException:
            if restore is not None:
                restore()
            raise
        finally:
            step.supply.finish()  # if it failed before the workers ran
            self._final |= step.timer.delivering
        self._final = True
        step.commit()
        if self._probed:
            self._prober.keep(self._lasting)
        if schedule.balanced is not None:
            self._throughput.expect(*schedule.balanced, step.timer)
        return value, StepRecord(schedule, step.timer)

    def _direct(self) -> Any:
        versions = input_versions(self._request)
        try:
            return run_direct(self._request)
        finally:
            self._final = versions != input_versions(self._request)

    def _backward(self, value: Any) -> Any:
        assert self._request.scale_loss is not None
        loss = find_loss(value, "loss_fn")[1]
        if not loss.requires_grad:
            raise RuntimeError(NO_GRADIENT)
        with self._request.caller.autocast(enabled=False):
            self._request.scale_loss(loss).backward()
        return map_tensors(value, Tensor.detach, result=True)

    def _give_warnings(self, schedule: Schedule, compiled: bool) -> None:
        """After the run, whose own error would say more, but before anything changes."""
        request = self._request
        for key, text in schedule.warnings:
            self._warn(key, text)
        if request.snapshot.compiled and not compiled:
            self._warn(
                "compiled",
                "The module runs without torch.compile in calls that recompute micro-batches "
                "(use forward_backward), that count the labels of a loss inside the module (move "
                "it to loss_fn, or pass loss_count) or that synchronise BatchNorm.",
            )
        for device, pieces, budget in zip(
            request.settings.devices, schedule.plan.micro_batches, schedule.budgets, strict=True
        ):
            unforced = cut_shard(sum(pieces), budget.limit, budget.granularity)
            if request.snapshot.batch_norm and len(pieces) > max(1, len(unforced)):
                self._warn(
                    "batchnorm",
                    f"Memory on {device} makes BatchNorm normalise over {min(pieces)} samples, "
                    f"not its shard's {sum(pieces)}. If that is too few, freeze BatchNorm or use "
                    "GroupNorm; max_micro_batch fixes the size and silences this.",
                )

    def _classify(self, error: Exception) -> _Setback | None:
        if self._final:
            return None
        if isinstance(error, ReplanError):
            return _Setback.REPLAN
        if is_out_of_memory(error):
            return _Setback.SHARED_MEMORY
        return _Setback.STRANDED_LOSS if isinstance(error, LossDeviceError) else None

    def _make_room(self, schedule: Schedule) -> None:
        """Looks at the memory again, and from the second time halves the largest pieces too."""
        settings, plan = self._request.settings, schedule.plan
        self._shortages += 1
        self._memory.refresh()
        if self._shortages == 1 and len(settings.devices) > 1:
            return
        shrinking = [
            (device_index, max(pieces), budget)
            for device_index, (pieces, budget) in enumerate(
                zip(plan.micro_batches, schedule.budgets, strict=True)
            )
            if pieces and len(cut_shard(max(pieces), max(pieces) // 2, budget.granularity)) > 1
        ]
        if schedule.whole_shards is not None:
            shrinking = self._next_suspect(shrinking)
        if not shrinking and self._shortages > 1:
            raise nothing_fits_beside(self._request, schedule.budgets)
        for device_index, size, budget in shrinking:
            self._memory.failed(self._request, device_index, size, budget)

    def _next_suspect(self, shards: list[_Shrinking]) -> list[_Shrinking]:
        """Whole shards can only trade samples, so one device at a time gives some up."""
        if self._suspects is None:
            fullest = sorted(shards, key=lambda shard: shard[2].one_pass / shard[1])
            self._suspects = [(k, n // part or 1, a) for part in (1, 2, 4) for k, n, a in fullest]
        elif self._suspects:
            self._memory.forgive(self._request, self._suspects.pop(0)[0])
        return self._suspects[:1]

    def _reconsider(self, schedule: Schedule, path: Any, samples: range | None) -> None:
        """Real results broke a rule: first look closer, and then stop relying on it."""
        if path in self._surprises:
            self._result, self._lasting = self._result.contradicted(self._request.goal, path)
            return
        self._surprises.add(path)
        largest = max(max(pieces, default=0) for pieces in schedule.plan.micro_batches)
        size = len(samples) if samples else min(largest, _THOROUGH)
        self._result = self._lasting = self._prober.probe(self._result, samples, size)


def _has_parameters(request: Request) -> bool:
    """A plain function may hold some that nobody can see."""
    loss_fn = request.settings.loss_fn
    return isinstance(loss_fn, torch.nn.Module) and any(
        p.requires_grad for p in loss_fn.parameters()
    )
