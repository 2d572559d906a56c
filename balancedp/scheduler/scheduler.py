"""This module decides how one call is divided."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from balancedp.batch.tree import tensors_in
from balancedp.hardware.fitness import why_unfit
from balancedp.hardware.memory import format_bytes
from balancedp.planning.footprint import Footprint
from balancedp.planning.pieces import fit_in_one_pass
from balancedp.planning.plan import Granularity, Plan, Sizes, equal_split, proportional_split
from balancedp.probe.by_length import LengthProber
from balancedp.probe.result import ProbeResult
from balancedp.probe.side_effects import SideEffects
from balancedp.request.request import Goal, OutputSpec, Request
from balancedp.scheduler.budget import (
    DeviceBudget,
    check_owners,
    fits_bare,
    has_room_to_reduce,
    nothing_fits,
    pooling_advice,
)
from balancedp.scheduler.cautions import idle_keys, unchecked
from balancedp.scheduler.dealing import Dealer, Warnings
from balancedp.scheduler.memory import MemoryPlanner
from balancedp.scheduler.merging import merged_schedule
from balancedp.scheduler.schedule import Schedule, Strategy, with_rank_strategy, with_strategy
from balancedp.scheduler.throughput import ThroughputTracker
from balancedp.scheduler.trimming import trimmed_schedule, untrimmed, why_untrimmed
from balancedp.scheduler.window import window_schedule

_AS_STOCK = "This call is split equally, as nn.DataParallel splits it, because"
_CROWDED = (
    "has no room for the other devices' gradients beside its own. Put the device with the most "
    "memory first in device_ids, free some of its memory, or pass pool_memory=True."
)


class Scheduler:
    """A scheduler divides one call, and names its strategy. It is asked again after a failure."""

    latest: Schedule

    def __init__(
        self,
        request: Request,
        prober: LengthProber,
        effects: SideEffects,
        memory: MemoryPlanner,
        throughput: ThroughputTracker,
    ) -> None:
        self._request, self._prober, self._effects = request, prober, effects
        self._memory, self._throughput = memory, throughput
        self._settings, self._size = request.settings, request.batch.size
        self.bare_failed = False  # in this call, for want of memory
        self.trimming_failed = False  # in this call, with a result that contradicts the rules
        self._short_calls: int | None = None
        self._whole = OutputSpec({}, request.goal is Goal.LOSS)

    def for_process(self) -> Schedule:
        """This schedules a step of `BalancedDataParallel`."""
        if self._request.window:
            self.latest = window_schedule(self._dealer(), self._effects)
            return self.latest
        if self._request.merge is not None:
            self.latest = merged_schedule(self._dealer(), self._effects)
            return self.latest
        schedule = (
            self._bare() if self._prober.result.calls < self._prober.result.alone_until else None
        )
        schedule = schedule or self._without_probe() or self._with_probe(self._prober.current())
        self.latest = with_strategy(self._request, schedule, self._effects)
        return self.latest

    def for_rank(self, why_one_pass: Callable[[], str | None], *, overlap: bool) -> Schedule:
        """A rank always needs its results' rules, so it probes unless there is a reason not to."""
        if self._request.window:
            schedule = window_schedule(self._dealer(), self._effects)
            self.latest = replace(schedule, spec=replace(schedule.spec, partial=True))
            return self.latest
        if not why_one_pass():
            self._prober.current()
        if why := why_one_pass():  # the probe may have found one
            schedule = self._alone(f"the module runs in one pass, since {why}.")
        else:
            schedule = self._with_probe(self._prober.result)
        self.latest = with_rank_strategy(self._request, schedule, self._effects, overlap=overlap)
        return self.latest

    def can_run_bare(self) -> bool:
        """This is true if the options let the first device take the whole batch in one pass."""
        settings, snapshot = self._settings, self._request.snapshot
        limited = (settings.max_micro_batch[0] or self._size) < self._size
        excluded = settings.reserve_memory[0] or (settings.shares and not settings.shares[0])
        limited |= bool(self._request.window)
        return not (limited or excluded or self.bare_failed) and snapshot.devices <= {
            settings.first_device
        }

    def can_split_equally(self) -> bool:
        """This is true if stock's shards would differ from the latest ones."""
        sizes = equal_split(self._size, len(self._settings.devices), self._settings.multiple_of)
        settled = self.latest.as_stock or self._prober.result.equal or self.latest.deal
        return self.latest.plan.sizes != sizes and not settled

    def _bare(self) -> Schedule | None:
        if not self.can_run_bare():
            return None
        self._prober.current()
        first, count = self._settings.first_device, len(self._settings.devices)
        reason = f"{first} {_CROWDED}"
        text = f"The first device takes the whole batch, because {reason}"
        plan = Plan(((self._size,), *[()] * (count - 1)))
        budgets = self._memory.budgets(self._request, None, Granularity(), measured=False)
        warnings = (("crowded", text),) * (count > 1)
        return Schedule(
            plan, self._whole, budgets, reason, True, reason, None, warnings, Strategy.ALONE
        )

    def _without_probe(self) -> Schedule | None:
        """This serves calls that the arguments alone settle, and batches that need no splitting."""
        request, settings, batch = self._request, self._settings, self._request.batch
        count = len(settings.devices)
        if (
            not tensors_in(batch.leaves)
            and not batch.divisible
            and count > 1
            and batch.leaves
            and request.goal is Goal.OUTPUT
        ):
            why = "no argument is a tensor, so every device gets them all. Name the list of "
            return self._as_stock((1,) * count, f'{why}samples in batch_dims={{...: "items"}}.')
        if not self._size or request.snapshot.lazy:
            return self._alone("there is nothing to split")
        if batch.layout.packed is not None:
            warning = (
                "packed",
                f"The first device takes the whole batch, because {batch.layout.packed}",
            )
            return replace(self._alone(batch.layout.packed), warnings=(warning,) * (count > 1))
        if batch.layout.doubt is not None:
            return self._as_stock(equal_split(self._size, count), batch.layout.doubt)
        if count > 1 or request.paddings:
            return None
        granularity = self._granularity(1)
        if settings.in_place and settings.reserve_memory == (None,):
            budget = self._memory.budgets(request, None, granularity, measured=False)[0]
        else:
            budget = self._budgets(self._whole, granularity)[0]
        if self._size > budget.one_pass or not budget.serves:
            return None
        plan = Plan(((self._size,),))
        return Schedule(plan, self._whole, [budget], "there is one device", whole_shards="")

    def _with_probe(self, probed: ProbeResult) -> Schedule:
        request, settings = self._request, self._settings
        spec, doubt = probed.spec(request.goal), probed.doubt(request.goal)
        count, granularity = len(settings.devices), self._granularity(probed.smallest or 1)
        if doubt is not None and request.goal is Goal.LOSS:
            warning = f"The first device takes the whole batch, because {doubt}"
            return replace(self._alone(doubt), warnings=(("doubt", warning),) * (self._size > 1))
        if doubt is not None:
            return self._as_stock(self._equal_sizes(granularity), doubt, spec)
        self._check_caps(granularity)
        trimmed, notes = self._trimmed(probed, spec, granularity)
        if trimmed is not None:
            return trimmed
        budgets = self._budgets(spec, granularity)
        serving, warnings = self._serving(budgets)
        warnings += notes
        if count > 1 and not has_room_to_reduce(request, budgets[0]):
            if fits_bare(request, budgets[0]) and (bare := self._bare()):
                return bare
            if serving[0] == 0 and len(serving) > 1:  # then it holds only the gradients' sums
                text = f"{settings.first_device} gets no samples, because it {_CROWDED}"
                serving, warnings = serving[1:], (*warnings, ("crowded", text))
        warnings += idle_keys(request, probed)
        sizes, reason, balanced = self._sizes(serving, granularity, spec)
        if probed.equal is not None and len(serving) == count > 1:
            sizes, reason, balanced = self._equal_sizes(granularity), probed.equal, None
        warnings += self._too_few_samples(serving, granularity)
        if request.goal is Goal.LOSS and not spec.loss_inside:
            reason += f"; loss_fn runs on the gathered outputs, since {probed.why_gathered()}"

        whole_shards = None
        if request.synchronised:
            whole_shards = "sync_batchnorm=True needs all samples in flight at once."
        elif self._effects.written:
            whole_shards = "the module writes its own parameters in forward."
        if whole_shards is None:
            sizes = self._without_futile_recomputes(sizes, serving, budgets, granularity)
            plan = Plan(tuple(budget.pieces(n) for budget, n in zip(budgets, sizes, strict=True)))
            only_loss = spec.loss_inside or request.goal is Goal.OWN_LOSS
            if only_loss and balanced and plan.micro_batches[0] == (self._size,):
                spec, whole_shards = self._whole, ""  # so there is nothing to count or to join
        else:
            if settings.shares is None:
                caps = [budget.one_pass if k in serving else 0 for k, budget in enumerate(budgets)]
                sizes = fit_in_one_pass(sizes, caps, granularity)
            plan = self._in_one_pass(sizes, budgets, whole_shards)
        if sum(map(len, plan.micro_batches)) > 1:
            warnings += unchecked(request, probed)
            if probed.equal is not None:
                lead = _AS_STOCK if count > 1 else "Micro-batches change this call, because"
                warnings += (("doubt", f"{lead} {probed.equal}"),)
        return Schedule(plan, spec, budgets, reason, False, whole_shards, balanced, warnings)

    def _dealer(self) -> Dealer:
        return Dealer(self._request, self._prober, self._memory, self._throughput, self._unfit())

    def _trimmed(
        self, probed: ProbeResult, spec: OutputSpec, granularity: Granularity
    ) -> tuple[Schedule | None, Warnings]:
        """Without a schedule, the warnings say why the padding stays."""
        request = self._request
        if not request.paddings or self.trimming_failed:
            return None, ()
        if probed.equal is not None or self._effects.written:
            why = "mixes samples" if probed.equal else "writes its own parameters"
            return None, untrimmed(f"the module {why}, so the samples must keep their places")
        rules = self._prober.trim_rules(request.paddings[0], spec.loss_inside)
        if refusal := why_untrimmed(request, rules, spec):
            return None, untrimmed(refusal)
        schedule = trimmed_schedule(self._dealer(), rules, spec, granularity)
        if schedule is None:
            return None, ()
        warnings = schedule.warnings + idle_keys(request, probed) + unchecked(request, probed)
        return replace(schedule, warnings=warnings), ()

    def _equal_sizes(self, granularity: Granularity) -> Sizes:
        count = len(self._settings.devices)
        sizes = equal_split(self._size, count, self._settings.multiple_of)
        if any(0 < size < granularity.smallest for size in sizes):
            return proportional_split([1] * count, self._size, granularity)
        return sizes

    def _too_few_samples(
        self, serving: Sizes, granularity: Granularity
    ) -> tuple[tuple[Hashable, str], ...]:
        """One short batch, as at the end of an epoch, is nothing to speak of."""
        shares = self._settings.shares
        wanted = sum(shares is None or shares[k] > 0 for k in serving)
        needed = wanted * granularity.least
        short = wanted > 1 and self._size < needed and self._request.caller.grad
        if self._short_calls is None:  # a retry asks again
            self._short_calls = self._throughput.count_short_calls(short=short)
        if self._short_calls < 2 or not short:
            return ()
        fix = ", or lower multiple_of" if granularity.step > 1 else ""
        text = (
            f"Some devices sit idle, because a batch of {self._size} is too small for {wanted} "
            f"devices. Pass at least {needed} samples{fix}."
        )
        return (("too few samples", text),)

    def _without_futile_recomputes(
        self, sizes: Sizes, serving: Sizes, budgets: list[DeviceBudget], granularity: Granularity
    ) -> Sizes:
        """The user's own backward cannot be retried, so it must not be what finds the limit."""
        if not self._request.caller.grad or self._request.scale_loss is not None:
            return sizes
        caps = [
            (self._size if budget.accumulates else budget.one_pass) * (k in serving)
            for k, budget in enumerate(budgets)
        ]
        fits = all(size <= cap for size, cap in zip(sizes, caps, strict=True))
        return (
            sizes if fits or sum(caps) < self._size else fit_in_one_pass(sizes, caps, granularity)
        )

    def _granularity(self, smallest: int) -> Granularity:
        pairs = self._request.snapshot.batch_norm and not self._request.synchronised
        return Granularity(self._settings.multiple_of, max(smallest, 2 if pairs else 1))

    def _check_caps(self, granularity: Granularity) -> None:
        caps = self._settings.max_micro_batch
        if self._size > 1 and any(cap is not None and cap < granularity.smallest for cap in caps):
            raise ValueError(
                f"max_micro_batch is {list(caps)}, but this module needs pieces of at least "
                f"{granularity.smallest} samples, as BatchNorm in training and a bare squeeze() "
                "do. Raise max_micro_batch."
            )

    def _budgets(self, spec: OutputSpec, granularity: Granularity) -> list[DeviceBudget]:
        request, memory = self._request, self._memory

        def enough(bound: Footprint) -> bool:
            return all(
                bound.most(budget.room) >= self._size
                for budget in memory.budgets(request, bound, granularity)
            )

        smallest = 2 if request.snapshot.batch_norm else granularity.smallest
        footprint = self._prober.footprint(smallest, loss_inside=spec.loss_inside, enough=enough)
        budgets = memory.budgets(request, footprint, granularity)
        # The user's own backward cannot be retried, so a tight plan needs today's figure.
        if footprint and request.caller.grad and request.scale_loss is None:
            shard = -(-self._size // len(budgets))
            if any(footprint.need(shard) > budget.room / 4 for budget in budgets):
                memory.refresh()
                budgets = memory.budgets(request, footprint, granularity)
        return budgets

    def _serving(
        self, budgets: list[DeviceBudget]
    ) -> tuple[Sizes, tuple[tuple[Hashable, str], ...]]:
        settings = self._settings
        check_owners(settings, budgets)
        unfit = self._unfit()
        serving = tuple(k for k, budget in enumerate(budgets) if budget.serves and k not in unfit)
        if not serving:
            # An estimate is no proof, unless it is the user's reserve that leaves no room.
            hopeful = [k for k, budget in enumerate(budgets) if budget.ceiling]
            hopeful = [k for k in hopeful if not settings.reserve_memory[k] and k not in unfit]
            if not hopeful:
                raise nothing_fits(settings, budgets, "No device has room for one piece.")
            serving = (max(hopeful, key=lambda k: budgets[k].free - budgets[k].fixed),)
        shares = settings.shares or [1] * len(budgets)
        first_free = budgets[0].free * settings.devices.count(settings.first_device)
        warnings = tuple(
            (
                ("left out", k),
                f"{settings.devices[k]} is left out while it has no room for one piece: "
                f"{format_bytes(budget.free)} is free. Free some of its memory, or take it "
                f"out of device_ids.{pooling_advice(self._request, first_free)}",
            )
            for k, budget in enumerate(budgets)
            if k not in serving and shares[k] and k not in unfit
        )
        return serving, (*warnings, *((("unfit", k), text) for k, text in unfit.items()))

    def _unfit(self) -> dict[int, str]:
        """Each device that cannot run this call gets a warning. The first has run the probe."""
        settings, precision, found = self._settings, dict(self._request.caller.precision), {}
        for k, device in enumerate(settings.devices):
            wanted = device != settings.first_device and (not settings.shares or settings.shares[k])
            if wanted and (why := why_unfit(device, precision.get(device.type))):
                found[k] = f"{device} is left out, because {why}. Take it out of device_ids."
        return found

    def _sizes(
        self, serving: Sizes, granularity: Granularity, spec: OutputSpec
    ) -> tuple[Sizes, str, tuple[Hashable, Sizes] | None]:
        request, settings = self._request, self._settings
        count = len(settings.devices)
        if request.batch.layout.equal and len(serving) == count and granularity.least == 1:
            return (1,) * count, "the batch has one sample for each device", None
        if count == 1:
            return (self._size,), "there is one device", None
        if settings.shares is not None or len(serving) == 1:
            given = settings.shares or [1.0] * count
            shares = [share * (k in serving) for k, share in enumerate(given)]
            shares = shares if any(shares) else [float(k in serving) for k in range(count)]
            reason = "shares fixes it" if settings.shares else "one device can serve"
            return proportional_split(shares, self._size, granularity), reason, None
        caller = request.caller
        mode = caller.grad, caller.precision, request.snapshot.module.training
        kind = request.scale_loss is None, spec.loss_inside, mode
        sizes = self._throughput.sizes(kind, serving, self._size, granularity, request.sample_size)
        balancer = self._throughput.balancer(kind, serving)
        reason = f"it follows the speeds measured over {balancer.steps} steps"
        if not balancer.steps:
            reason = "it is a first guess, since no step has been timed yet"
        idle = [str(settings.devices[k]) for j, k in enumerate(serving) if j not in balancer.team]
        if idle:
            reason += f"; the step is faster without {', '.join(idle)}, which is retried at times"
        return sizes, reason, (kind, serving)

    def _alone(self, reason: str) -> Schedule:
        sizes = (self._size, *[0] * (len(self._settings.devices) - 1))
        budgets = self._memory.budgets(self._request, None, Granularity(), measured=False)
        self._in_one_pass(sizes, budgets, reason)
        plan = Plan(((self._size,), *[()] * (len(sizes) - 1)))
        return Schedule(plan, self._whole, budgets, reason, True, reason)

    def _as_stock(self, sizes: Sizes, why: str, spec: OutputSpec | None = None) -> Schedule:
        budgets = self._memory.budgets(self._request, None, Granularity(), measured=False)
        plan = self._in_one_pass(sizes, budgets, why)
        warnings = (("doubt", f"{_AS_STOCK} {why}"),) * (sizes.count(0) < len(sizes) - 1)
        spec = spec or OutputSpec({}, False)
        return Schedule(plan, spec, budgets, f"as in stock, {why}", True, why, None, warnings)

    def _in_one_pass(self, sizes: Sizes, budgets: list[DeviceBudget], why: str) -> Plan:
        for device, size, budget in zip(self._settings.devices, sizes, budgets, strict=True):
            if size > budget.limit:
                raise ValueError(
                    f"max_micro_batch is {budget.limit} on {device}, which gets {size} samples, "
                    f"but they cannot run as micro-batches: {why} Otherwise raise "
                    "max_micro_batch, or pass a smaller batch."
                )
            if size > budget.ceiling:
                problem = f"{size} samples do not fit on {device}, and cannot be cut: {why}"
                raise nothing_fits(self._settings, budgets, problem, sizes)
        return Plan(tuple((size,) if size else () for size in sizes))
