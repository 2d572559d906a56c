"""Runs a few samples on throwaway replicas, to learn how the results depend on the batch."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from balancedp.batch.infer import Inference, Reduction, confirm_sums, has_sums, merge
from balancedp.batch.tree import tensors_in
from balancedp.batchnorm.interception import HeldMoments
from balancedp.engine.findings import Evidence
from balancedp.engine.probe_loss import LossTest
from balancedp.engine.rehearsal import Rehearsal
from balancedp.engine.sandbox import Habits
from balancedp.engine.task import BadCountError, Goal, Task
from balancedp.hardware.memory import is_out_of_memory


def spread(samples: range, unit: int, count: int, offset: int = 0) -> list[int]:
    """The starts of `count` units from all over `samples`: sorted batches differ most that way."""
    units = max(1, len(samples) // unit)
    steps = (round(k * (units - 1) / max(1, count - 1)) for k in range(count))
    return [samples.start + (step + offset) % units * unit for step in steps]


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"


def _is_not_the_modules(error: Exception) -> bool:
    return is_out_of_memory(error) or isinstance(error, BadCountError)


class Probe:
    """One look at one batch, on one device. It runs on that device's worker."""

    def __init__(
        self, task: Task, device: torch.device, habits: Habits, *, with_loss: bool
    ) -> None:
        self._task, self._habits = task, habits
        self._with_loss = with_loss and task.goal is Goal.LOSS
        self._rehearsal = Rehearsal(task, device, habits)

    def look(self, samples: range, units: int, offset: int, smallest: int | None) -> Evidence:
        """Compares about `units` units of `samples`. With no `smallest` piece, it finds that too.

        Raises what the module raises, if no way of running it works.
        """
        with contextlib.closing(self._rehearsal):
            try:
                return self._look(samples, units, offset, smallest)
            except Exception as error:
                if _is_not_the_modules(error):
                    raise
            self._rehearsal.precise = False
            return self._look(samples, units, offset, smallest)

    def _look(self, samples: range, units: int, offset: int, smallest: int | None) -> Evidence:
        unit = self._rehearsal.unit
        if smallest is None:
            smallest = 2 if unit == 1 and self._needs_pairs() else 1
        least = -(-smallest // unit)
        starts = spread(samples, unit, max(units, 2 * least), offset)
        cut = max(least, len(starts) * 2 // 5)
        seen, test = self._compare(starts[:cut], starts[cut:])
        # A mean over the objects in one piece, beside a piece with none, adds up like a sum.
        for group in (starts[:cut], starts[cut:]):
            if has_sums(seen.outputs) or has_sums(seen.losses):
                half = group[: max(least, min(len(group), (len(starts) + 1) // 2))]
                twice, _ = self._compare(half, half)
                outputs = confirm_sums(seen.outputs, twice.outputs)
                seen = replace(
                    seen, outputs=outputs, losses=confirm_sums(seen.losses, twice.losses)
                )
        if test is not None and all(rule.settled for rule in seen.losses.values()):
            try:
                seen = replace(
                    seen, losses=merge(seen.losses, test.on_many_targets(samples, offset))
                )
            except BadCountError:
                raise
            except Exception:
                pass  # these outputs do not belong to these targets, which a loss may refuse
        return replace(seen, smallest=smallest)

    def _compare(
        self, first: Sequence[int], second: Sequence[int]
    ) -> tuple[Evidence, LossTest | None]:
        rehearsal, settings, moments = self._rehearsal, self._task.settings, HeldMoments()
        rehearsal.epsilon = 0.0
        union = rehearsal.forward([*first, *second], moments)  # it supplies BatchNorm's statistics
        runs = [rehearsal.forward(first, moments), rehearsal.forward(second, moments), union]
        trials = [run.trial for run in runs]
        reduction: Reduction = settings.reduction
        if settings.loss_fn is not None:  # then these options describe the loss
            reduction = reduction if isinstance(reduction, Mapping) else "auto"
            trials = [replace(trial, user_count=lambda _: None) for trial in trials]
        # CUDA may compute float32 as TF32.
        tolerance = rehearsal.tolerance(1e-3 if rehearsal.device.type == "cuda" else 1e-4)
        outputs = Inference(trials, reduction, settings.dim, tolerance).rules
        seen = Evidence(outputs, {}, 1, any(trial.tally.used for trial in trials))
        if not self._with_loss:
            return seen, None
        try:
            test = LossTest(rehearsal, runs, outputs, tolerance)
            losses = test.on_the_pieces()
        except Exception as error:
            needs_autocast = rehearsal.precise and self._task.caller.precision
            if _is_not_the_modules(error) or needs_autocast:
                raise
            return replace(seen, gather=f"it fails on a few samples ({describe(error)})"), None
        if self._habits.loss_writes_outside:
            return replace(seen, gather="it writes to tensors outside itself"), None
        return replace(seen, losses=losses), test

    def _needs_pairs(self) -> bool:
        """Whether one sample alone goes wrong, as it does after a bare `squeeze()`."""
        for with_loss in (True, False) if self._with_loss else (False,):
            pair = self._ranks(2, with_loss)
            if pair is not None:
                alone = self._ranks(1, with_loss)
                return alone is None or bool(alone and pair and alone != pair)
        return False

    def _ranks(self, count: int, with_loss: bool) -> set[int] | None:
        """The numbers of dimensions among the outputs; None if the pass fails."""
        rehearsal = self._rehearsal
        try:
            run = rehearsal.forward(spread(range(self._task.batch.size), 1, count), HeldMoments())
            ranks = {tensor.dim() for tensor in tensors_in(run.trial.value, result=True)}
            if with_loss:
                loss_fn = rehearsal.replica().loss_fn
                with rehearsal.modes(run.trial.tally, None, grad=not rehearsal.precise):
                    loss_fn(run.trial.value, *run.target)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None
        return ranks
