"""Runs a few samples on throwaway replicas, to learn how the results depend on the batch."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.infer import Inference, Reduction, Trial, close
from balancedp.batch.rules import Join, Rule, Rules, find_loss
from balancedp.batch.tally import Tally
from balancedp.batch.tree import Path, map_tensors, tensors_in, transform, walk
from balancedp.batchnorm.interception import HeldMoments
from balancedp.engine.findings import Evidence
from balancedp.engine.replica import Replica
from balancedp.engine.sandbox import Habits, Sandbox
from balancedp.engine.task import BadCountError, Goal, Task
from balancedp.hardware.memory import is_out_of_memory

_HALF_TOLERANCE = 2e-2


def spread(samples: range, unit: int, count: int, offset: int = 0) -> list[int]:
    """The starts of `count` units from all over `samples`: sorted batches differ most that way."""
    units = max(1, len(samples) // unit)
    steps = (round(k * (units - 1) / max(1, count - 1)) for k in range(count))
    return [samples.start + (step + offset) % units * unit for step in steps]


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"


class Probe:
    """One look at one batch, on one device. It runs on that device's worker."""

    def __init__(
        self, task: Task, device: torch.device, habits: Habits, *, with_loss: bool
    ) -> None:
        self._task, self._with_loss = task, with_loss
        self._sandbox = Sandbox(task.blueprint, device, habits)
        self._unit = min(task.settings.multiple_of, task.batch.size)
        self._replicas: list[Replica] = []
        self._precise = True  # without autocast and without gradients
        self._epsilon = 0.0

    def look(self, samples: range, units: int, offset: int, smallest: int | None) -> Evidence:
        """Compares about `units` units of `samples`. With no `smallest` piece, it finds that too.

        Raises what the module raises, if no way of running it works.
        """
        try:
            try:
                return self._look(samples, units, offset, smallest)
            except Exception as error:
                if is_out_of_memory(error) or isinstance(error, BadCountError):
                    raise
            self._precise = False
            return self._look(samples, units, offset, smallest)
        finally:
            for replica in self._replicas:
                replica.dissolve()

    def _look(self, samples: range, units: int, offset: int, smallest: int | None) -> Evidence:
        if smallest is None:
            smallest = 2 if self._unit == 1 and self._needs_pairs() else 1
        least = -(-smallest // self._unit)
        starts = spread(samples, self._unit, max(units, 2 * least), offset)
        cut = max(least, len(starts) * 2 // 5)
        self._epsilon, moments = 0.0, HeldMoments()
        # The union goes first, since it supplies BatchNorm's statistics.
        runs = [self._forward(group, moments) for group in (starts, starts[:cut], starts[cut:])]
        runs.append(runs.pop(0))
        trials, settings = [run[0] for run in runs], self._task.settings
        reduction: Reduction = settings.reduction
        own = trials
        if settings.loss_fn is not None:  # then these options describe the loss
            reduction = reduction if isinstance(reduction, Mapping) else "auto"
            own = [replace(trial, user_count=lambda _: None) for trial in trials]
        tolerance = self._tolerance(1e-3 if self._sandbox.device.type == "cuda" else 1e-4)
        outputs = Inference(own, reduction, settings.dim, tolerance).rules
        evidence = Evidence(outputs, {}, smallest, any(trial.tally.used for trial in trials))
        if self._task.goal is not Goal.LOSS or not self._with_loss:
            return evidence
        try:
            return replace(evidence, losses=self._test_loss(runs, outputs, tolerance))
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, BadCountError):
                raise
            if self._precise and self._task.caller.precision:
                raise  # it may need autocast
            return replace(evidence, loss_error=describe(error))

    def _modes(self, tally: Tally, moments: HeldMoments, *, grad: bool) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            # In inference mode, composite operations would hide their parts from the watcher.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad and self._task.caller.grad))
            stack.enter_context(self._task.caller.autocast(enabled=not self._precise))
            watcher = stack.enter_context(self._sandbox.watched(still=True))
            stack.callback(lambda: setattr(self, "_epsilon", max(self._epsilon, watcher.epsilon)))
            stack.enter_context(moments.mode())
            stack.enter_context(tally)
            return stack.pop_all()

    def _forward(self, starts: list[int], moments: HeldMoments) -> tuple[Trial, Replica, list[Any]]:
        task, tally = self._task, Tally(careful=True)
        with torch.inference_mode(False), torch.no_grad():
            leaves = self._sandbox.inputs(task.batch.pick(starts, self._unit))
            replica = self._sandbox.replica()
        self._replicas.append(replica)
        with self._modes(tally, moments, grad=not self._precise):
            output, target = task.forward(replica.module, map_tensors(leaves, Tensor.clone))
        trial = Trial(len(starts) * self._unit, output, tally, partial(task.user_count, leaves))
        return trial, replica, target

    def _needs_pairs(self) -> bool:
        """Whether one sample alone goes wrong, as it does after a bare `squeeze()`."""

        def ranks(count: int, with_loss: bool) -> list[int] | None:
            try:
                starts = spread(range(self._task.batch.size), 1, count)
                trial, replica, target = self._forward(starts, HeldMoments())
                found = {t.dim() for t in tensors_in(trial.value, result=True)}
                if with_loss:
                    with self._modes(trial.tally, HeldMoments(), grad=not self._precise):
                        replica.loss_fn(trial.value, *target)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return None
            return sorted(found)

        for with_loss in (True, False) if self._task.goal is Goal.LOSS else (False,):
            pair = ranks(2, with_loss)
            if pair is not None:
                alone = ranks(1, with_loss)
                return alone is None or bool(alone and pair and alone != pair)
        return False

    def _test_loss(
        self, runs: Sequence[tuple[Trial, Replica, list[Any]]], outputs: Rules, loose: float
    ) -> Rules:
        """Gives loss_fn parts of the union's outputs, so that only its own rounding differs."""
        union = runs[2][0]
        fixed: dict[Path, Tensor] = {}
        noisy = False
        with torch.inference_mode(False):
            for path, leaf in walk(union.value, result=True):
                if isinstance(leaf, Tensor) and leaf.is_floating_point():
                    grows = path in outputs and outputs[path].join is Join.ALONG
                    if grows and not union.tally.origin(leaf).labels:
                        fixed[path] = self._widened(leaf.detach()).requires_grad_()
                    else:
                        noisy = True

        def part(place: int, path: Path, leaf: Any) -> Any:
            if path not in fixed:
                return leaf
            dim = outputs[path].dim
            start = fixed[path].shape[dim] - leaf.shape[dim] if place == 1 else 0
            return fixed[path].narrow(dim, start, leaf.shape[dim]).clone()

        self._epsilon = 0.0
        trials = []
        for place, (trial, replica, target) in enumerate(runs):
            # BatchNorm in a loss couples samples like anything else, so nothing is held for it.
            with self._modes(trial.tally, HeldMoments(), grad=True):
                output = transform(trial.value, partial(part, place), result=True)
                value = replica.loss_fn(output, *map_tensors(target, self._widened))
            trials.append(replace(trial, value=value))
        tolerance = max(self._tolerance(2e-5), loose if noisy else 0)
        settings = self._task.settings
        inference = Inference(trials, settings.reduction, settings.dim, tolerance)
        inference.check_rows()
        with contextlib.suppress(ValueError):  # it need not be a loss that can be differentiated
            found = [find_loss(trial.value, "loss_fn") for trial in trials]
            path, losses = found[0][0], [loss for _, loss in found]
            weights = inference.piece_weights(path, losses)
            if weights and not _gradients_agree(losses, weights, list(fixed.values()), tolerance):
                inference.rules[path] = Rule(Join.COUPLED)
        return inference.rules

    def _widened(self, tensor: Tensor) -> Tensor:
        narrow = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.float() if narrow and self._precise else tensor

    def _tolerance(self, single: float) -> float:
        """`single` is for float32, which CUDA may compute as TF32."""
        if self._epsilon > torch.finfo(torch.float32).eps:
            return _HALF_TOLERANCE
        return single if self._epsilon > torch.finfo(torch.float64).eps else 1e-9


def _gradients_agree(
    losses: Sequence[Tensor], weights: Sequence[float], outputs: Sequence[Tensor], tolerance: float
) -> bool:
    """Dice's value on pieces can be very near the whole's, while its gradient is not."""
    terms = [w * loss for loss, w in zip(losses, weights, strict=False) if w and loss.requires_grad]
    if not outputs or not terms or not losses[2].requires_grad:
        return True
    split, whole = (
        torch.autograd.grad(loss.sum(), outputs, materialize_grads=True)
        for loss in (torch.stack(terms), losses[2])
    )
    pairs = zip(split, whole, strict=True)
    return all(close(a, b, tolerance) or not b.isfinite().all() for a, b in pairs)
