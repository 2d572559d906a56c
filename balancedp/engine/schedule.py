"""Decides how one call is divided."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from balancedp.batch.rules import Join, for_output, output_name
from balancedp.batch.tree import tensors_in
from balancedp.engine.budget import Allowance, Budget, nothing_fits
from balancedp.engine.findings import Findings
from balancedp.engine.pace import Pace
from balancedp.engine.sandbox import Habits
from balancedp.engine.study import Study
from balancedp.engine.task import Goal, Recipe, Task
from balancedp.hardware.fitness import why_unfit
from balancedp.hardware.memory import format_bytes
from balancedp.planning.footprint import Footprint
from balancedp.planning.pieces import fit_in_one_pass
from balancedp.planning.plan import Grain, Plan, Sizes, equal_split, proportional_split

_AS_STOCK = "This call is split equally, as nn.DataParallel splits it, because"


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    recipe: Recipe
    allowances: list[Allowance]
    reason: str  # for the report
    as_stock: bool = False
    # Why there can be no micro-batches; "" if there can, but only under a new schedule.
    whole_shards: str | None = None
    balanced: tuple[Hashable, Sizes] | None = None  # the balancer that waits for the timing
    warnings: tuple[tuple[Hashable, str], ...] = ()  # each with a key: it is given once


class Scheduler:
    """For one call. It may be asked again after a failure."""

    def __init__(
        self, task: Task, study: Study, habits: Habits, budget: Budget, pace: Pace
    ) -> None:
        self._task, self._study, self._habits = task, study, habits
        self._budget, self._pace = budget, pace
        self._settings, self._size = task.settings, task.batch.size
        self._whole = Recipe({}, task.goal is Goal.LOSS)

    def without_probe(self) -> Schedule | None:
        """For calls that the arguments alone settle, and for batches that need no splitting."""
        task, settings, batch = self._task, self._settings, self._task.batch
        count = len(settings.devices)
        if (
            not tensors_in(batch.leaves)
            and not batch.divisible
            and count > 1
            and batch.leaves
            and task.goal is Goal.OUTPUT
        ):
            why = "no argument is a tensor, so every device gets them all. Name the list of "
            return self._as_stock((1,) * count, f'{why}samples in batch_dims={{...: "items"}}.')
        if not self._size or task.blueprint.lazy:
            return self.alone("there is nothing to split")
        if batch.reading.doubt is not None:
            return self._as_stock(equal_split(self._size, count), batch.reading.doubt)
        if count > 1:
            return None
        grain = self._grain(1)
        if settings.in_place and settings.reserve_memory == (None,):
            allowance = self._budget.allowances(task, None, grain, measured=False)[0]
        else:
            allowance = self._allowances(self._whole, grain)[0]
        if self._size > allowance.one_pass or not allowance.serves:
            return None
        plan = Plan(((self._size,),))
        return Schedule(plan, self._whole, [allowance], "there is one device", whole_shards="")

    def with_findings(self, findings: Findings) -> Schedule:
        task, settings = self._task, self._settings
        recipe, doubt = findings.recipe(task.goal), findings.doubt(task.goal)
        count, grain = len(settings.devices), self._grain(findings.smallest or 1)
        if doubt is not None and task.goal is Goal.LOSS:
            warning = f"The first device takes the whole batch, because {doubt}"
            return replace(self.alone(doubt), warnings=(("doubt", warning),) * (self._size > 1))
        if doubt is not None:
            sizes = equal_split(self._size, count, settings.multiple_of)
            if any(0 < size < grain.smallest for size in sizes):
                sizes = proportional_split([1] * count, self._size, grain)
            return self._as_stock(sizes, doubt, recipe)
        self._check_caps(grain)
        allowances = self._allowances(recipe, grain)
        serving, warnings = self._serving(allowances)
        warnings += self._idle_keys(findings)
        sizes, reason, balanced = self._sizes(serving, grain, recipe)
        if task.goal is Goal.LOSS and not recipe.loss_inside:
            reason += f"; loss_fn runs on the gathered outputs, since {findings.why_gathered()}"

        whole_shards = None
        if task.synchronised:
            whole_shards = "sync_batchnorm=True needs all samples in flight at once."
        elif self._habits.written:
            whole_shards = "the module writes its own parameters in forward."
        if whole_shards is None:
            sizes = self._without_futile_replays(sizes, serving, allowances, grain)
            plan = Plan(tuple(a.pieces(n) for a, n in zip(allowances, sizes, strict=True)))
            only_loss = recipe.loss_inside or task.goal is Goal.OWN_LOSS
            if only_loss and balanced and plan.micro_batches[0] == (self._size,):
                recipe, whole_shards = self._whole, ""  # so there is nothing to count or to join
        else:
            if settings.shares is None:
                caps = [a.one_pass if k in serving else 0 for k, a in enumerate(allowances)]
                sizes = fit_in_one_pass(sizes, caps, grain)
            plan = self._in_one_pass(sizes, allowances, whole_shards)
        return Schedule(plan, recipe, allowances, reason, False, whole_shards, balanced, warnings)

    def _without_futile_replays(
        self, sizes: Sizes, serving: Sizes, allowances: list[Allowance], grain: Grain
    ) -> Sizes:
        """The user's own backward cannot be retried, so it must not be what finds the limit."""
        if not self._task.caller.grad or self._task.scale_loss is not None:
            return sizes
        caps = [
            (self._size if a.accumulates else a.one_pass) * (k in serving)
            for k, a in enumerate(allowances)
        ]
        fits = all(size <= cap for size, cap in zip(sizes, caps, strict=True))
        return sizes if fits or sum(caps) < self._size else fit_in_one_pass(sizes, caps, grain)

    def _idle_keys(self, findings: Findings) -> tuple[tuple[Hashable, str], ...]:
        """Keys that match nothing while some scalar goes without one: most likely misspelt."""
        settings, goal = self._settings, self._task.goal
        rules = findings.losses if settings.loss_fn is not None else findings.outputs
        scalars = [p for p, rule in rules.items() if rule.join not in (Join.ALONG, Join.ITEMS)]
        found = []
        option: Any
        for name, option in (
            ("reduction", settings.reduction),
            ("loss_count", settings.loss_count),
        ):
            if goal is Goal.OWN_LOSS or not isinstance(option, Mapping):
                continue
            bare = [output_name(path) for path in scalars if for_output(option, path) is None]
            paths = [*findings.outputs, *findings.losses]
            idle = [key for key in option if not any(for_output({key: 1}, p) for p in paths)]
            if idle and bare:
                text = (
                    f"{name} has the keys {idle}, which match no output of this call, and none "
                    f"for {', '.join(bare)}. Correct the keys, or remove them."
                )
                found.append(((name, "idle keys"), text))
        return tuple(found)

    def _grain(self, smallest: int) -> Grain:
        pairs = self._task.blueprint.batch_norm and not self._task.synchronised
        return Grain(self._settings.multiple_of, max(smallest, 2 if pairs else 1))

    def _check_caps(self, grain: Grain) -> None:
        caps = self._settings.max_micro_batch
        if self._size > 1 and any(cap is not None and cap < grain.smallest for cap in caps):
            raise ValueError(
                f"max_micro_batch is {list(caps)}, but this module needs pieces of at least "
                f"{grain.smallest} samples, as BatchNorm in training and a bare squeeze() do. "
                "Raise max_micro_batch."
            )

    def _allowances(self, recipe: Recipe, grain: Grain) -> list[Allowance]:
        task, budget = self._task, self._budget

        def enough(bound: Footprint) -> bool:
            return all(
                bound.most(a.room) >= self._size for a in budget.allowances(task, bound, grain)
            )

        smallest = 2 if task.blueprint.batch_norm else grain.smallest
        footprint = self._study.footprint(smallest, loss_inside=recipe.loss_inside, enough=enough)
        allowances = budget.allowances(task, footprint, grain)
        # The user's own backward cannot be retried, so a tight plan needs today's figure.
        if footprint and task.caller.grad and task.scale_loss is None:
            shard = -(-self._size // len(allowances))
            if any(footprint.need(shard) > a.room / 4 for a in allowances):
                budget.refresh()
                allowances = budget.allowances(task, footprint, grain)
        return allowances

    def _serving(
        self, allowances: list[Allowance]
    ) -> tuple[Sizes, tuple[tuple[Hashable, str], ...]]:
        settings = self._settings
        unfit = self._unfit()
        serving = tuple(k for k, a in enumerate(allowances) if a.serves and k not in unfit)
        if not serving:
            # An estimate is no proof, unless it is the user's reserve that leaves no room.
            hopeful = [k for k, a in enumerate(allowances) if a.ceiling]
            hopeful = [k for k in hopeful if not settings.reserve_memory[k] and k not in unfit]
            if not hopeful:
                raise nothing_fits(settings, allowances, "No device has room for one piece.")
            serving = (max(hopeful, key=lambda k: allowances[k].free - allowances[k].fixed),)
        shares = settings.shares or [1] * len(allowances)
        warnings = tuple(
            (
                ("left out", k),
                f"{settings.devices[k]} is left out while it has no room for one piece: "
                f"{format_bytes(allowance.free)} is free. Free some of its memory, or take it "
                "out of device_ids.",
            )
            for k, allowance in enumerate(allowances)
            if k not in serving and shares[k] and k not in unfit
        )
        return serving, (*warnings, *((("unfit", k), text) for k, text in unfit.items()))

    def _unfit(self) -> dict[int, str]:
        """A warning for each device that cannot run this call. The first has run the probe."""
        settings, precision, found = self._settings, dict(self._task.caller.precision), {}
        for place, device in enumerate(settings.devices):
            wanted = device != settings.home and (not settings.shares or settings.shares[place])
            if wanted and (why := why_unfit(device, precision.get(device.type))):
                found[place] = f"{device} is left out, because {why}. Take it out of device_ids."
        return found

    def _sizes(
        self, serving: Sizes, grain: Grain, recipe: Recipe
    ) -> tuple[Sizes, str, tuple[Hashable, Sizes] | None]:
        task, settings = self._task, self._settings
        count = len(settings.devices)
        if task.batch.reading.equal and len(serving) == count and grain.least == 1:
            return (1,) * count, "the batch has one sample for each device", None
        if count == 1:
            return (self._size,), "there is one device", None
        if settings.shares is not None or len(serving) == 1:
            given = settings.shares or [1.0] * count
            shares = [share * (k in serving) for k, share in enumerate(given)]
            shares = shares if any(shares) else [float(k in serving) for k in range(count)]
            reason = "shares fixes it" if settings.shares else "one device can serve"
            return proportional_split(shares, self._size, grain), reason, None
        caller = task.caller
        mode = caller.grad, caller.precision, task.blueprint.module.training
        kind = task.scale_loss is None, recipe.loss_inside, mode
        sizes = self._pace.sizes(kind, serving, self._size, grain, task.sample_size)
        balancer = self._pace.balancer(kind, serving)
        reason = f"it follows the speeds measured over {balancer.steps} steps"
        if not balancer.steps:
            reason = "it is a first guess, since no step has been timed yet"
        idle = [str(settings.devices[k]) for j, k in enumerate(serving) if j not in balancer.team]
        if idle:
            reason += f"; the step is faster without {', '.join(idle)}, which is retried at times"
        return sizes, reason, (kind, serving)

    def alone(self, reason: str) -> Schedule:
        sizes = (self._size, *[0] * (len(self._settings.devices) - 1))
        allowances = self._budget.allowances(self._task, None, Grain(), measured=False)
        self._in_one_pass(sizes, allowances, reason)
        plan = Plan(((self._size,), *[()] * (len(sizes) - 1)))
        return Schedule(plan, self._whole, allowances, reason, True, reason)

    def _as_stock(self, sizes: Sizes, why: str, recipe: Recipe | None = None) -> Schedule:
        allowances = self._budget.allowances(self._task, None, Grain(), measured=False)
        plan = self._in_one_pass(sizes, allowances, why)
        warnings = (("doubt", f"{_AS_STOCK} {why}"),) * (sizes.count(0) < len(sizes) - 1)
        recipe = recipe or Recipe({}, False)
        return Schedule(plan, recipe, allowances, f"as in stock, {why}", True, why, None, warnings)

    def _in_one_pass(self, sizes: Sizes, allowances: list[Allowance], why: str) -> Plan:
        for device, size, allowance in zip(self._settings.devices, sizes, allowances, strict=True):
            if size > allowance.limit:
                raise ValueError(
                    f"max_micro_batch is {allowance.limit} on {device}, which gets {size} samples, "
                    f"but they cannot run as micro-batches: {why} Otherwise raise "
                    "max_micro_batch, or pass a smaller batch."
                )
            if size > allowance.ceiling:
                problem = f"{size} samples do not fit on {device}, and cannot be cut: {why}"
                raise nothing_fits(self._settings, allowances, problem, sizes)
        return Plan(tuple((size,) if size else () for size in sizes))
