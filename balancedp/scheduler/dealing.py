"""This module has what schedules that deal pieces by cost have in common."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from balancedp.planning.deal import Deal
from balancedp.planning.footprint import UNLIMITED, Footprint
from balancedp.planning.lengths import PassCost
from balancedp.planning.plan import Plan
from balancedp.planning.solver import Floats
from balancedp.probe.by_length import LengthProber
from balancedp.request.request import OutputSpec, Request
from balancedp.scheduler.budget import DeviceBudget, check_owners
from balancedp.scheduler.memory import MemoryPlanner
from balancedp.scheduler.schedule import Schedule
from balancedp.scheduler.throughput import ThroughputTracker

Warnings = tuple[tuple[Hashable, str], ...]
_FINE = 4096  # parts of a measured sample


@dataclass(frozen=True)
class Dealer:
    """A dealer knows what each device costs and holds, in one attempt at one call."""

    request: Request
    prober: LengthProber
    memory: MemoryPlanner
    throughput: ThroughputTracker
    unfit: dict[int, str]  # why each of these devices cannot run the call

    @property
    def kind(self) -> Hashable:
        request, caller = self.request, self.request.caller
        mode = caller.grad, caller.precision, request.snapshot.module.training
        return request.scale_loss is None, bool(request.window), mode

    def costs(self) -> list[PassCost]:
        return self.throughput.by_length.costs(self.kind, self.request.settings.shares)

    def willing(self) -> list[bool]:
        settings = self.request.settings
        shares = settings.shares or [1] * len(settings.devices)
        return [share > 0 and k not in self.unfit for k, share in enumerate(shares)]

    def ceilings(self) -> Floats:
        """These are the most tokens in each device's pass, by its failures."""
        indices = range(len(self.request.settings.devices))
        return np.array([self.memory.token_ceiling(self.request, k) for k in indices])

    def capacities(self, budgets: Sequence[DeviceBudget], footprint: Footprint | None) -> Floats:
        """Each device has room for this many of the footprint's samples, beside earlier sums."""
        check_owners(self.request.settings, list(budgets))
        if footprint is None:
            return np.array([float(UNLIMITED) * (budget.room > 0) for budget in budgets])
        fine = footprint.scaled(1 / _FINE)
        return np.array([fine.most(budget.room - budget.sums) / _FINE for budget in budgets])

    def row_sizes(
        self, lengths: Floats, expected: Floats, footprint: Footprint | None, spec: OutputSpec
    ) -> Floats:
        """On each device, a row of each length needs as much as so many of the footprint's samples.

        Real passes only raise what is `expected`, since they do not show a checkpoint's peak.
        """
        fixed, per_sample = footprint.saved if footprint else (0.0, 0.0)
        indices = range(len(self.request.settings.devices))
        fits = (self.prober.memory_fit(k, loss_inside=spec.loss_inside) for k in indices)
        learnt = np.array([fit.per_row(lengths, fixed) for fit in fits]) / (per_sample or np.inf)
        return np.maximum(learnt, expected)

    def schedule(
        self,
        deal: Deal,
        spec: OutputSpec,
        budgets: Sequence[DeviceBudget],
        footprint: Footprint | None,
        largest: Sequence[float],
        warnings: Warnings,
    ) -> Schedule:
        """Each device's `largest` piece needs as much as that many of the footprint's samples."""
        plan = Plan(tuple(tuple(piece.size for piece in own) for own in deal))
        own_budgets = [
            replace(
                budget,
                footprint=footprint and footprint.scaled(samples / max(max(sizes, default=1), 1)),
                ceiling=UNLIMITED if np.isinf(ceiling) else max(sizes, default=1),
            )
            for budget, samples, sizes, ceiling in zip(
                budgets, largest, plan.micro_batches, self.ceilings(), strict=True
            )
        ]
        steps = self.throughput.by_length.steps(self.kind)
        reason = f"it follows the costs by rows and length, measured over {steps} steps"
        if self.request.settings.shares is not None:
            reason = "shares fixes each device's part of the tokens"
        elif self.throughput.by_length.runs_alone(self.kind):
            reason = "the threads queue for the interpreter, so the first device runs alone for now"
        elif not steps:
            reason = "it is a first guess by tokens, since no step has been timed yet"
        warnings += tuple((("unfit", k), text) for k, text in self.unfit.items())
        return Schedule(
            plan, spec, own_budgets, reason, warnings=warnings, deal=deal, dealt_as=self.kind
        )
