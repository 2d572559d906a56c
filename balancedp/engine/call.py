"""Sees one call through: schedule it, run it, and go again if that is the way to be right."""

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.rules import SurpriseError, find_loss
from balancedp.batch.tree import map_tensors
from balancedp.engine.budget import Allowance, Budget, nothing_fits_beside
from balancedp.engine.direct import can_run_direct, input_versions, run_direct
from balancedp.engine.fused import NO_GRADIENT, run_fused
from balancedp.engine.pace import Pace, Stopwatch
from balancedp.engine.plain import loss_snapshot, run_plain
from balancedp.engine.schedule import Schedule, Scheduler
from balancedp.engine.step import ReplanError, Step
from balancedp.engine.study import Knowledge, Study
from balancedp.engine.task import Goal, StrandedLossError, Task
from balancedp.engine.workers import Workers
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.pieces import cut_shard

Warn = Callable[[Hashable, str], None]  # once for each key
_THOROUGH = 64  # samples in a probe that looks for the cause of a surprise
_Shrinking = tuple[int, int, Allowance]  # a place, and the size that is taken to have failed


@dataclass(frozen=True)
class Outcome:
    """What is kept of a call, for `plan` and `report`. It holds no tensors."""

    schedule: Schedule
    watch: Stopwatch | None


class _Setback(enum.Enum):
    REPLAN = enum.auto()  # a worker has asked for it
    SHARED_MEMORY = enum.auto()  # in a copy, the join, the reduction or one backward over all
    STRANDED_LOSS = enum.auto()  # loss_fn holds a tensor on one device


class Call:
    def __init__(
        self,
        task: Task,
        known: Knowledge,
        workers: Workers,
        budget: Budget,
        pace: Pace,
        warn: Warn,
    ) -> None:
        self._task, self._known, self._habits, self._warn = task, known, known.habits, warn
        self._workers, self._budget, self._pace = workers, budget, pace
        self._study = Study(task, known, workers)
        self._scheduler = Scheduler(task, self._study, known.habits, budget, pace)
        self._findings = self._lasting = known.findings  # for this call, and for later ones
        self._probed = False
        self._surprises: set[Hashable] = set()
        self._shortages = 0
        self._suspects: list[_Shrinking] | None = None
        self._final = False  # a failure from here on cannot be retried

    def run(self) -> tuple[Any, Outcome]:
        while True:
            schedule = self._schedule()
            try:
                return self._attempt(schedule)
            except SurpriseError as surprise:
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
                self._findings = self._lasting = replace(self._findings, gather=why)
            elif setback is not _Setback.REPLAN:
                self._reconsider(schedule, *setback)

    def _schedule(self) -> Schedule:
        schedule = self._scheduler.without_probe()
        if schedule is not None:
            return schedule
        if not self._probed and self._findings.due(self._study.units):
            self._findings = self._lasting = self._study.probe(self._findings)
        self._probed = True
        return self._scheduler.with_findings(self._findings)

    def _attempt(self, schedule: Schedule) -> tuple[Any, Outcome]:
        task = self._task
        if schedule.plan.micro_batches == ((task.batch.size,),) and can_run_direct(task):
            return self._direct(), Outcome(schedule, None)
        step = Step(task, schedule, self._known, self._workers, self._budget)
        gathered = task.goal is Goal.LOSS and not schedule.recipe.loss_inside
        several = len(step.places) > 1
        fused = not (gathered or self._habits.foreign or (task.synchronised and several))
        restore = loss_snapshot(task) if gathered else None
        try:
            value, finish = (run_fused if task.scale_loss and fused else run_plain)(step)
            if task.goal is Goal.OWN_LOSS:
                value = value.mean()
            schedule = replace(schedule, plan=step.plan)
            self._give_warnings(schedule, step.compiled)
            if task.scale_loss is not None and not fused:
                # Gradients of tensors outside the replicas could not be taken back.
                self._final = self._habits.foreign or (gathered and _has_parameters(task))
                value = self._backward(value)
            finish()
        except BaseException:
            if restore is not None:
                restore()
            raise
        finally:
            step.supply.finish()  # if it failed before the workers ran
            self._final |= step.watch.delivering
        self._final = True
        step.commit()
        if self._probed:
            self._study.keep(self._lasting)
        if schedule.balanced is not None:
            self._pace.expect(*schedule.balanced, step.watch)
        return value, Outcome(schedule, step.watch)

    def _direct(self) -> Any:
        versions = input_versions(self._task)
        try:
            return run_direct(self._task)
        finally:
            self._final = versions != input_versions(self._task)

    def _backward(self, value: Any) -> Any:
        assert self._task.scale_loss is not None
        loss = find_loss(value, "loss_fn")[1]
        if not loss.requires_grad:
            raise RuntimeError(NO_GRADIENT)
        with self._task.caller.autocast(enabled=False):
            self._task.scale_loss(loss).backward()
        return map_tensors(value, Tensor.detach, result=True)

    def _give_warnings(self, schedule: Schedule, compiled: bool) -> None:
        """After the run, whose own error would say more, but before anything changes."""
        task = self._task
        for key, text in schedule.warnings:
            self._warn(key, text)
        if task.blueprint.compiled and not compiled:
            self._warn(
                "compiled",
                "The module runs without torch.compile in calls that recompute micro-batches "
                "(use forward_backward), that count the labels of a loss inside the module (move "
                "it to loss_fn, or pass loss_count) or that synchronise BatchNorm.",
            )
        for device, pieces, allowance in zip(
            task.settings.devices, schedule.plan.micro_batches, schedule.allowances, strict=True
        ):
            unforced = cut_shard(sum(pieces), allowance.limit, allowance.grain)
            if task.blueprint.batch_norm and len(pieces) > max(1, len(unforced)):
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
        return _Setback.STRANDED_LOSS if isinstance(error, StrandedLossError) else None

    def _make_room(self, schedule: Schedule) -> None:
        """Looks at the memory again, and from the second time halves the largest pieces too."""
        settings, plan = self._task.settings, schedule.plan
        self._shortages += 1
        self._budget.refresh()
        if self._shortages == 1 and len(settings.devices) > 1:
            return
        shrinking = [
            (place, max(pieces), allowance)
            for place, (pieces, allowance) in enumerate(
                zip(plan.micro_batches, schedule.allowances, strict=True)
            )
            if pieces and len(cut_shard(max(pieces), max(pieces) // 2, allowance.grain)) > 1
        ]
        if schedule.whole_shards is not None:
            shrinking = self._next_suspect(shrinking)
        if not shrinking and self._shortages > 1:
            raise nothing_fits_beside(self._task, schedule.allowances)
        for place, size, allowance in shrinking:
            self._budget.failed(self._task, place, size, allowance)

    def _next_suspect(self, shards: list[_Shrinking]) -> list[_Shrinking]:
        """Whole shards can only trade samples, so one device at a time gives some up."""
        if self._suspects is None:
            fullest = sorted(shards, key=lambda shard: shard[2].one_pass / shard[1])
            self._suspects = [(k, n // part or 1, a) for part in (1, 2, 4) for k, n, a in fullest]
        elif self._suspects:
            self._budget.forgive(self._task, self._suspects.pop(0)[0])
        return self._suspects[:1]

    def _reconsider(self, schedule: Schedule, path: Any, samples: range | None) -> None:
        """Real results broke a rule: first look closer, and then stop relying on it."""
        if path in self._surprises:
            self._findings, self._lasting = self._findings.contradicted(self._task.goal, path)
            return
        self._surprises.add(path)
        largest = max(max(pieces, default=0) for pieces in schedule.plan.micro_batches)
        size = len(samples) if samples else min(largest, _THOROUGH)
        self._findings = self._lasting = self._study.probe(self._findings, samples, size)


def _has_parameters(task: Task) -> bool:
    """A plain function may hold some that nobody can see."""
    loss_fn = task.settings.loss_fn
    return isinstance(loss_fn, torch.nn.Module) and any(
        p.requires_grad for p in loss_fn.parameters()
    )
