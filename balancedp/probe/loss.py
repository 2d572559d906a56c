"""This module tests whether loss_fn decomposes over pieces, on outputs that are held fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.dataflow import PARAMS, SAMPLES
from balancedp.batch.infer import RuleInference, confirm_sums, has_scalars, has_sums
from balancedp.batch.rules import Join, Rule, Rules
from balancedp.batch.scalars import Trial, error_of
from balancedp.batch.split import Span
from balancedp.batch.tree import Path, map_tensors, transform, walk
from balancedp.probe.dry_run import DryRun, DryRunOutput
from balancedp.probe.monitor import OpMonitor
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.replica import Replica

_FREE_BYTES = 1 << 20  # of outputs, on which the whole batch is tested whatever the shards are
_MOST_BYTES = 32 << 20
_MOST_UNITS = 1024


@dataclass(frozen=True)
class _Case:
    """A case is one call of loss_fn. `output` builds its first argument from the fixed tensors."""

    trial: Trial
    output: Callable[[], Any]
    target: list[Any]
    replica: Replica | None = None  # on which the module has run


class LossProbe:
    """A loss probe compares loss_fn on two pieces with loss_fn on their union.

    It sizes the pieces in units of `multiple_of` samples.
    """

    def __init__(
        self, dry_run: DryRun, runs: Sequence[DryRunOutput], outputs: Rules, loose: float
    ) -> None:
        """`runs` are the two pieces and their union. `loose` is the module's own tolerance."""
        self._dry_run, self._runs, self._outputs, self._loose = dry_run, runs, outputs, loose
        union = runs[2].trial
        self._fixed: dict[Path, Tensor] = {}
        self._all_fixed, self.module_is_traced = True, has_scalars(outputs)
        with torch.inference_mode(False):
            for path, leaf in walk(union.value, result=True):
                if not isinstance(leaf, Tensor):
                    continue
                grows = path in outputs and outputs[path].join is Join.ALONG
                if grows:
                    self._fixed[path] = dry_run.widened(leaf.detach())
                else:
                    self._all_fixed = False

    def on_the_pieces(self) -> Rules:
        """This uses parts of the union's outputs, so that only the loss's own rounding differs."""
        fixed = {path: _tracked(tensor) for path, tensor in self._fixed.items()}

        def part(which: int, path: Path, leaf: Any) -> Any:
            if path not in fixed:
                return leaf
            dim = self._outputs[path].dim
            start = fixed[path].shape[dim] - leaf.shape[dim] if which == 1 else 0
            return fixed[path].narrow(dim, start, leaf.shape[dim]).clone()

        cases = [
            _Case(
                run.trial,
                partial(transform, run.trial.value, partial(part, k), result=True),
                run.target,
                run.replica,
            )
            for k, run in enumerate(self._runs)
        ]
        return self._judge(cases, list(fixed.values()))

    def on_many_targets(self, samples: range, offset: int) -> Rules:
        """This repeats the few outputs, since a rare object or a top-k shows only in numbers.

        The result is empty where the outputs cannot be repeated, or no more samples can be
        afforded.
        """
        dry_run, union = self._dry_run, self._runs[2].trial
        even = {self._outputs[path].rows for path in self._fixed}
        if (
            not self._all_fixed
            or not all(rows and rows % 1 == 0 for rows in even)
            or not even
            or len(self._outputs) != len(self._fixed)
        ):
            return {}
        unit, settings = dry_run.unit, dry_run.request.settings
        each = sum(t.numel() * t.itemsize for t in self._fixed.values()) / union.size * unit
        units = len(samples) // unit
        if units * each > _FREE_BYTES:
            units = min(units // (2 * len(settings.devices)), int(_MOST_BYTES / each))
        cap = max(limit or len(samples) for limit in settings.max_micro_batch) // unit
        units = min(units, cap, _MOST_UNITS)
        if units * unit <= union.size:
            return {}
        cut = units * 2 // 5
        slack = len(samples) // unit - units
        shift = offset * cut % (slack + 1) * unit
        first = samples.start + shift, cut * unit
        second = samples.start + (slack + cut) * unit, (units - cut) * unit
        rules = self._repeated(first, second)
        for span in (first, second) if has_sums(rules) else ():
            half = span[0], min(span[1], cap // 2 * unit)
            rules = confirm_sums(rules, self._repeated(half, half))
        return rules

    def _repeated(self, first: Span, second: Span) -> Rules:
        dry_run, union = self._dry_run, self._runs[2].trial
        rows: dict[tuple[int, Path], Tensor] = {}
        for k, (start, size) in enumerate((first, second)):
            for path, tensor in self._fixed.items():
                dim = self._outputs[path].dim
                each = tensor.shape[dim] // union.size
                index = torch.arange(start * each, (start + size) * each, device=tensor.device)
                rows[k, path] = _tracked(tensor.index_select(dim, index % tensor.shape[dim]))

        def part(members: Sequence[int], path: Path, leaf: Any) -> Any:
            if path not in self._fixed:
                return leaf
            return torch.cat([rows[k, path] for k in members], self._outputs[path].dim)

        cases = []
        for members in ((0,), (1,), (0, 1)):
            spans = [(first, second)[k] for k in members]
            trial, target = dry_run.targets(spans)
            output = partial(transform, union.value, partial(part, members), result=True)
            cases.append(_Case(trial, output, target))
        return self._judge(cases, list(rows.values()))

    def _judge(self, cases: Sequence[_Case], fixed: list[Tensor]) -> Rules:
        dry_run, trials = self._dry_run, []
        dry_run.epsilon = 0.0
        for case in cases:
            replica, tracer = case.replica or dry_run.replica(), case.trial.tracer
            tracer.mark(fixed, SAMPLES, PARAMS)
            tracer.mark(replica.params, PARAMS)
            with (
                tracer.anew_unless_used(used=self.module_is_traced),
                dry_run.modes(tracer, None, grad=True, in_loss=True),
            ):
                target = map_tensors(case.target, lambda t: dry_run.widened(t).clone())
                value = replica.loss_fn(case.output(), *target)
            if tracer.reuses:
                self._all_fixed, self.module_is_traced = False, True
            gradient = partial(_gradient, value, fixed)
            trials.append(replace(case.trial, value=value, gradient=gradient, cheap_gradient=True))
        tolerance = max(dry_run.tolerance(2e-5), 0 if self._all_fixed else self._loose)
        settings = dry_run.request.settings
        inference = RuleInference(trials, settings.reduction, settings.dim, tolerance)
        mixed = [p for p, apart, whole in inference.rows() if error_of(apart, whole) > tolerance]
        return inference.rules | dict.fromkeys(mixed, Rule(Join.COUPLED))


def _tracked(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return tensor.detach().clone().requires_grad_(tensor.is_floating_point())


def _gradient(result: Any, outputs: Sequence[Tensor], path: Path) -> Tensor | None:
    """This is one scalar's gradient by the fixed outputs, which all three passes share."""
    scalar, tracked = dict(walk(result, result=True))[path], [t for t in outputs if t.requires_grad]
    if not (tracked and scalar.requires_grad):
        return None
    still = OpMonitor((), SideEffects(), still=True)  # as the forward pass was
    on_this_thread = torch.autograd.set_multithreading_enabled
    with torch.inference_mode(False), on_this_thread(False), torch.enable_grad(), still:
        grads = torch.autograd.grad(
            scalar.sum(), tracked, retain_graph=True, materialize_grads=True
        )
    return torch.cat([grad.cpu().flatten() for grad in grads])
