"""This module runs a few samples on throwaway replicas, to see how results depend on the batch.

It takes samples in units. A unit is `multiple_of` samples, the fewest that may be cut from a batch.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from balancedp.batch.dataflow import DataflowTracer
from balancedp.batch.infer import (
    ReductionOption,
    RuleInference,
    confirm_sums,
    has_scalars,
    has_sums,
    merge,
)
from balancedp.batch.mixing import ANY_READ
from balancedp.batch.rules import Join
from balancedp.batch.tree import tensors_in
from balancedp.batchnorm.interception import HeldMoments
from balancedp.hardware.memory import is_out_of_memory
from balancedp.probe.dry_run import DryRun
from balancedp.probe.loss import LossProbe
from balancedp.probe.result import Observation
from balancedp.probe.rows import MARGIN, difference, why_rows_differ
from balancedp.probe.side_effects import SideEffects
from balancedp.request.request import BadCountError, Goal, Request


def spread(samples: range, unit: int, count: int, offset: int = 0) -> list[int]:
    """The `count` units start all over `samples`, since sorted batches differ most that way."""
    units = max(1, len(samples) // unit)
    steps = (round(k * (units - 1) / max(1, count - 1)) for k in range(count))
    return [samples.start + (step + offset) % units * unit for step in steps]


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"


def _is_not_the_modules(error: Exception) -> bool:
    return is_out_of_memory(error) or isinstance(error, BadCountError)


def _mixing(tracers: Sequence[DataflowTracer]) -> frozenset[str]:
    """Numbers that differed between these passes have shown what they do, whatever their values."""
    alike = all(tracer.reads == tracers[0].reads for tracer in tracers)
    return frozenset(tracers[0].reads if alike else [ANY_READ]).union(*(t.mixing for t in tracers))


class OutputProbe:
    """An output probe takes one look at one batch, on one device's worker."""

    def __init__(
        self, request: Request, device: torch.device, effects: SideEffects, *, with_loss: bool
    ) -> None:
        self._request, self._effects = request, effects
        self._with_loss = with_loss and request.goal is Goal.LOSS
        self._dry_run = DryRun(request, device, effects)

    def look(self, samples: range, units: int, offset: int, smallest: int | None) -> Observation:
        """This compares about `units` units of `samples`.

        With no `smallest` piece, it finds that too. It raises what the module raises, if no way of
        running it works.
        """
        with contextlib.closing(self._dry_run):
            try:
                return self._look(samples, units, offset, smallest)
            except Exception as error:
                if _is_not_the_modules(error):
                    raise
            self._dry_run.precise = False
            return self._look(samples, units, offset, smallest)

    def _look(self, samples: range, units: int, offset: int, smallest: int | None) -> Observation:
        unit = self._dry_run.unit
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
        if not offset and len(samples) // unit > len(starts):
            seen = self._with_neighbours(seen, samples.start, least)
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

    def _with_neighbours(self, seen: Observation, start: int, least: int) -> Observation:
        """Samples that belong together, such as the answers to one query, lie side by side."""
        starts = [start + k * self._dry_run.unit for k in range(2 * least)]
        near, _ = self._compare(starts[:least], starts[least:])
        outputs, losses = (
            rules | {path: new for path, new in news.items() if new.join is Join.COUPLED}
            for rules, news in ((seen.outputs, near.outputs), (seen.losses, near.losses))
        )
        return replace(seen, outputs=outputs, losses=losses, equal=seen.equal or near.equal)

    def _compare(
        self, first: Sequence[int], second: Sequence[int]
    ) -> tuple[Observation, LossProbe | None]:
        dry_run, settings, moments = self._dry_run, self._request.settings, HeldMoments()
        dry_run.epsilon = 0.0
        union = dry_run.forward([*first, *second], moments)  # it supplies BatchNorm's statistics
        runs = [dry_run.forward(first, moments), dry_run.forward(second, moments), union]
        trials = [run.trial for run in runs]
        reduction: ReductionOption = settings.reduction
        if settings.loss_fn is not None:  # then these options describe the loss
            reduction = reduction if isinstance(reduction, Mapping) else "auto"
            trials = [replace(trial, user_count=lambda _: None) for trial in trials]
        tolerance = dry_run.tolerance(1e-4)
        inference = RuleInference(trials, reduction, settings.dim, tolerance)
        equal = why_rows_differ(inference, tolerance)
        if equal or any(rule.unchecked or not rule.settled for rule in inference.rules.values()):
            # Draws that cannot be held still, and rounding that BatchNorm magnifies, prove nothing.
            again = dry_run.forward([*first, *second], moments, disturbed=True)
            noise = difference(again.trial.value, union.trial.value)
            equal = why_rows_differ(inference, max(tolerance, noise))
            if MARGIN * noise > tolerance:
                inference = RuleInference(
                    trials, reduction, settings.dim, tolerance, MARGIN * noise
                )
        elif inference.rows_may_mix and not has_scalars(inference.rules):
            equal = self._why_gated_rows_differ(first, second, tolerance)
        outputs, mixing = inference.rules, _mixing([trial.tracer for trial in trials])
        suspect = inference.rows_may_mix or union.trial.tracer.rearranges
        seen = Observation(outputs, {}, 1, has_scalars(outputs), None, equal, mixing, suspect)
        layers = ((run.trial.tracer, enumerate(run.replica.modules)) for run in runs)
        eventful = {k for tracer, own in layers for k, each in own if id(each) in tracer.eventful}
        seen = replace(seen, eventful=frozenset(eventful))
        if not self._with_loss:
            return seen, None
        try:
            test = LossProbe(dry_run, runs, outputs, tolerance)
            losses = test.on_the_pieces()
        except Exception as error:
            needs_autocast = dry_run.precise and self._request.caller.precision
            if _is_not_the_modules(error) or needs_autocast:
                raise
            return replace(seen, gather=f"it fails on a few samples ({describe(error)})"), None
        if self._effects.loss_writes_outside:
            return replace(seen, gather="it writes to tensors outside itself"), None
        return replace(seen, losses=losses, scalars_in_module=test.module_is_traced), test

    def _why_gated_rows_differ(
        self, first: Sequence[int], second: Sequence[int], tolerance: float
    ) -> str | None:
        """A gate of 0 leaves the rows alone, but its own gradient already depends on the piece."""
        dry_run, moments = self._dry_run.with_zeros_filled(), HeldMoments()
        union, *pieces = (
            dry_run.forward(s, moments).trial for s in ([*first, *second], first, second)
        )
        again = dry_run.forward([*first, *second], moments, disturbed=True).trial
        inference = RuleInference([*pieces, union], "auto", self._request.settings.dim, tolerance)
        return why_rows_differ(inference, max(tolerance, difference(again.value, union.value)))

    def _needs_pairs(self) -> bool:
        """This is true if one sample alone goes wrong, as it does after a bare `squeeze()`."""
        for with_loss in (True, False) if self._with_loss else (False,):
            pair = self._ranks(2, with_loss)
            if pair is not None:
                alone = self._ranks(1, with_loss)
                return alone is None or bool(alone and pair and alone != pair)
        return False

    def _ranks(self, count: int, with_loss: bool) -> set[int] | None:
        """The result has the outputs' numbers of dimensions. It is None if the pass fails."""
        dry_run = self._dry_run
        try:
            run = dry_run.forward(spread(range(self._request.batch.size), 1, count), HeldMoments())
            ranks = {tensor.dim() for tensor in tensors_in(run.trial.value, result=True)}
            if with_loss:
                loss_fn = dry_run.replica().loss_fn
                with dry_run.modes(run.trial.tracer, None, grad=not dry_run.precise):
                    loss_fn(run.trial.value, *run.target)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None
        return ranks
