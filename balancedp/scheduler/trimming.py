"""This module schedules a call whose samples are sorted by length, and lose their padding."""

from dataclasses import replace

import numpy as np

from balancedp.batch.padding import Padding
from balancedp.batch.rules import Join, output_name
from balancedp.planning.deal import DealtPiece
from balancedp.planning.footprint import UNLIMITED
from balancedp.planning.lengths import Ints, deal_samples, rounded_up
from balancedp.planning.plan import Granularity
from balancedp.probe.padding import TrimRules
from balancedp.request.request import OutputSpec, Request
from balancedp.scheduler.budget import has_room_to_reduce
from balancedp.scheduler.dealing import Dealer, Warnings
from balancedp.scheduler.schedule import Schedule

_NO_ROOM = (
    "no device has room to compare one sample with and without its padding. Pad batches only to "
    "their longest sample, or free some memory"
)


def untrimmed(why: str) -> Warnings:
    text = f"trim_padding trims nothing, because {why}. The results are as without it."
    return (("trim_padding", text),)


def unprobed(rules: TrimRules) -> Warnings:
    text = (
        "trim_padding has no memory to run one sample at the padded length, so it trims these "
        "lengths unchecked. The results differ if the module changes with the length, as with "
        "RoPE scaling. Pad batches only to their longest sample, or free some memory."
    )
    return (("unprobed lengths", text),) * rules.assumed


def padding_advice(request: Request) -> str:
    """This ends an out-of-memory error, if a batch is padded beyond its longest sample."""
    for padding in request.paddings:
        for full, longest in zip(padding.full, padding.lengths.max(1, initial=0), strict=True):
            if full > rounded_up(longest):
                return (
                    f" trim_padding must check one sample at the padded length of {full}, though "
                    f"the longest has {longest} tokens. Pad batches only to their longest sample."
                )
    return ""


def why_untrimmed(request: Request, rules: TrimRules, spec: OutputSpec) -> str | None:
    if request.snapshot.batch_norm:
        return "BatchNorm's statistics include the padding"
    if rules.lacks_memory:
        return _NO_ROOM
    if rules.refusal is not None:
        return f"the module depends on its padding: {rules.refusal}"
    for path in {*spec.rules, *(path for path, dims in rules.outputs.items() if dims)}:
        rule, dims = spec.rules.get(path), rules.outputs.get(path, {})
        along = rule is not None and rule.join is Join.ALONG
        if (rule and along and (rule.rows % 1 or not rule.rows or rule.dim in dims)) or (
            dims and not along
        ):
            return f"{output_name(path)} has no row for each sample to put back in its place"
    return None


def kept_lengths(padding: Padding, rules: TrimRules) -> Ints:
    """The result has, by axis and row, the columns that a piece with that row keeps at least."""
    full = np.array(padding.full)[:, None]
    axes = rules.min_lengths(padding)
    least = np.array([[axes.get(k, length)] for k, length in enumerate(padding.full)])
    kept: Ints = np.minimum(rounded_up(np.maximum(padding.lengths, least)), full)
    return kept


def trimmed_schedule(
    dealer: Dealer, rules: TrimRules, spec: OutputSpec, granularity: Granularity
) -> Schedule | None:
    """The result is None where the ordinary schedule is no worse, or has more to say."""
    request, (padding,) = dealer.request, dealer.request.paddings
    kept, full = kept_lengths(padding, rules), sum(padding.full)
    if kept.sum(0).min() == full and request.merge is None:
        return None
    units, unit_lengths = _units(kept, granularity)
    # This bounds the length of a piece that starts there, whichever axis is the longer in the rest.
    lengths = np.maximum.accumulate(unit_lengths[:, ::-1], 1)[:, ::-1].sum(0)
    measured = dealer.prober.length_footprint(padding, rules, granularity, spec.loss_inside)
    footprint = measured.at(full) if measured else None
    budgets = dealer.memory.budgets(request, footprint, granularity)
    if len(budgets) > 1 and not has_room_to_reduce(request, budgets[0]):
        return None
    both = np.append(lengths, full).astype(float)
    factors = measured.factors(both) if measured else both
    factors = dealer.row_sizes(both[:-1], factors[:-1] / factors[-1], footprint, spec)
    factors = np.maximum.accumulate(factors[:, ::-1], 1)[:, ::-1]
    capacities, ceilings = dealer.capacities(budgets, footprint), dealer.ceilings()
    rows = np.minimum(
        capacities[:, None] / factors,
        np.minimum(ceilings, [b.ceiling * full for b in budgets])[:, None] / lengths,
    )
    rows = np.minimum(rows, [[budget.limit] for budget in budgets])
    each, extra = granularity.least, max(map(len, units)) - granularity.least
    caps = np.maximum(np.minimum(rows, UNLIMITED) - max(extra, 0), 0) // each
    caps = (caps * np.array(dealer.willing())[:, None]).astype(np.int64)
    costs = [
        replace(c, linear=c.linear * each, quadratic=c.quadratic * each) for c in dealer.costs()
    ]
    if request.settings.shares is not None:  # each device gets its part, even if that does not pay
        costs = [replace(cost, lead=-cost.fixed) for cost in costs]
    spans = deal_samples(lengths, costs, caps)
    if spans is None:
        return None

    def piece(start: int, count: int) -> DealtPiece:
        samples = tuple(sorted(k for unit in units[start : start + count] for k in unit))
        own: list[int] = unit_lengths[:, start : start + count].max(1).tolist()
        return DealtPiece(len(samples), sum(own), samples, tuple(own))

    deal = tuple(tuple(piece(*span) for span in own) for own in spans)
    needs = [
        [piece.size * factors[k, start] for piece, (start, _) in zip(*own, strict=True)]
        for k, own in enumerate(zip(deal, spans, strict=True))
    ]
    largest = [max(own, default=0.0) for own in needs]
    # A plain call need not compute its pieces again if all their graphs fit.
    graphs = [
        k
        for k, (own, budget) in enumerate(zip(deal, budgets, strict=True))
        if footprint and sum(needs[k]) <= capacities[k] and np.isinf(ceilings[k])
        if sum(piece.size for piece in own) <= min(budget.limit, budget.ceiling)
    ]
    if request.scale_loss is None and request.caller.grad:
        largest = [sum(needs[k]) if k in graphs else most for k, most in enumerate(largest)]
    schedule = dealer.schedule(deal, spec, budgets, footprint, largest, unprobed(rules))
    computed = sum(piece.tokens for own in deal for piece in own) / (request.size * full)
    reason = f"{schedule.reason}; trimming leaves {computed:.0%} of the padded batch"
    return replace(schedule, reason=reason, trims={0: rules}, holds_graphs=tuple(graphs))


def _units(kept: Ints, granularity: Granularity) -> tuple[list[list[int]], Ints]:
    """A unit is a smallest piece. They come longest first, with their lengths by axis.

    Samples that `multiple_of` groups stay together.
    """
    size, step, least = kept.shape[1], granularity.step, granularity.units
    groups = np.maximum.reduceat(kept, np.arange(0, size, step), 1)
    order = np.argsort(-groups.sum(0), kind="stable")
    if step == least == 1:
        return order[:, None].tolist(), groups[:, order]
    short = 0 < size % step < granularity.smallest
    if short:  # it cannot run alone, so it joins the last unit
        order = np.append(order[order != size // step], size // step)
    starts = np.arange(max(1, (len(order) - short) // least)) * least
    units = [
        [k for group in own.tolist() for k in range(group * step, min(size, group * step + step))]
        for own in np.split(order, starts[1:])
    ]
    return units, np.maximum.reduceat(groups[:, order], starts, 1)
