"""This module makes all ranks treat their results alike, though each probes its own samples."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from balancedp.batch.counting import Basis
from balancedp.batch.rules import Count, Join, for_output, output_name
from balancedp.distributed.channel import Channel
from balancedp.distributed.rank_report import RankReport
from balancedp.probe.result import ProbeResult
from balancedp.request.request import Request
from balancedp.request.warn import Warn
from balancedp.runtime.dealt import SEVERAL, are_unlike


@dataclass(frozen=True)
class Agreement:
    """An agreement is what every rank runs the call again with."""

    now: ProbeResult
    lasting: ProbeResult
    unprobed: str | None = None


def agree(
    request: Request,
    channel: Channel,
    reports: Sequence[RankReport],
    own: ProbeResult,
    *,
    as_ddp: bool,
) -> Agreement | None:
    """The result is None if the ranks agree already. Every rank comes to the same answer."""
    working = [report for report in reports if report.size]
    if not working:
        raise ValueError("every rank's batch is empty. Skip such a batch, on all ranks.")
    if all(report.assumed for report in working):
        return None
    if unprobed := next((report.unprobed for report in working if report.unprobed), None):
        return Agreement(own, own, unprobed)
    if len({report.assumed for report in working}) > 1 or any(
        report.spec != working[0].spec for report in working
    ):
        everyone = zip(reports, channel.exchange("comparing its probes", own), strict=True)
        ranked = sorted((pair for pair in everyone if pair[0].size), key=lambda p: p[0].size)
        merged = functools.reduce(ProbeResult.with_those_of, (probed for _, probed in ranked))
        merged = replace(merged, calls=own.calls, probes=own.probes)
        return Agreement(merged, merged)
    if not as_ddp and _may_couple_unseen(request, working):
        return Agreement(replace(own, gather="no rank has had two samples to probe with"), own)
    return None


def with_terms(reports: dict[int, RankReport]) -> dict[int, RankReport]:
    """A window whose batches have no labels may return a constant 0, which counts for nothing."""
    kept = {rank: report for rank, report in reports.items() if report.tracked}
    bases = (each.piece.counted[path][0] for each in kept.values() for path in each.tracked)
    return reports if not kept or Basis.LENGTH in bases else kept


def check_windows(reports: Sequence[RankReport], warn: Warn) -> None:
    """Whole batches show their own rules, so there are no probes to compare."""
    counting = with_terms({rank: report for rank, report in enumerate(reports) if report.size})
    working = {rank: report.piece.counted for rank, report in counting.items()}
    if not working:
        raise ValueError(
            "batches is empty on every rank. Pass at least one batch on one of them, or skip "
            "this step on all."
        )
    first, expected = next(iter(working.items()))
    for rank, counted in working.items():
        for path in sorted(expected.keys() | counted.keys(), key=str):
            one, other = (
                c[path][0].value if path in c else "is absent" for c in (expected, counted)
            )
            if one != other:
                raise ValueError(
                    f"{output_name(path) if path else 'the loss'} {one} on rank {first}, but "
                    f"{other} on rank {rank}, so they cannot be weighted as one. Return the same "
                    "results on every rank, and pass loss_count or reduction."
                )
    pieces = [report.piece for report in counting.values()]
    for path in expected if len(pieces) > 1 else ():
        if any(piece.counted[path][1] for piece in pieces) or are_unlike(path, pieces):
            warn(("several", path), SEVERAL.format(name=output_name(path) if path else "the loss"))


def _may_couple_unseen(request: Request, working: Sequence[RankReport]) -> bool:
    """On copies of one sample, Dice looks like a mean."""
    spec, settings = working[0].spec, request.settings
    alone = all(each.probed < 2 and each.size < 2 * settings.multiple_of for each in working)
    return (
        alone
        and len(working) > 1
        and spec.loss_inside
        and any(
            rule.count is Count.SAMPLES
            and rule.join is not Join.CONSTANT
            and for_output(settings.reduction, path) not in ("mean", "sum")
            for path, rule in spec.rules.items()
        )
    )
