"""This module describes the ranks' last step, in words and in numbers."""

from balancedp.diagnostics.report import (
    COLUMNS,
    Figures,
    cells,
    flattened,
    hindrances,
    split_figures,
    table,
)
from balancedp.distributed.group_state import RankGroupState
from balancedp.hardware.devices import device_name
from balancedp.request.settings import Settings


def describe_ranks(group: RankGroupState, settings: Settings) -> str:
    channel, device = group.channel, device_name(settings.first_device)
    here = f"This is rank {channel.rank} of {channel.size}, on {device}."
    if group.plan is None:
        return f"No call yet, so nothing is measured. {here}"
    ranks = enumerate(zip(_figures(group), group.plan.micro_batches, strict=True))
    rows = [("rank", *COLUMNS), *((str(rank), *cells(*each)) for rank, each in ranks)]
    if not group.coordinator.in_use:
        reason = "it is what the loaders gave; model.batch_sampler would balance it"
    elif group.coordinator.rank_shares.fixed:
        reason = "shares fixes it"
    elif group.doubt is not None:
        reason = f"it stays equal, because {group.doubt.rstrip('.')}"
    elif group.timings:
        reason = "it follows each rank's own compute time"
    else:
        reason = "it is a first guess, since no step has been timed yet"
    return "\n".join([*table(rows), f"Split: {reason}.", here, *hindrances(settings)])


def rank_figures(group: RankGroupState) -> Figures:
    return flattened({f"rank{rank}": own for rank, own in enumerate(_figures(group))})


def _figures(group: RankGroupState) -> list[Figures]:
    figures = [] if group.plan is None else split_figures(group.plan)
    slowest = max((seconds for _, seconds, _ in group.timings), default=0.0)
    for own, (size, seconds, _) in zip(figures, group.timings if slowest else (), strict=False):
        own.update(samples_per_second=size / max(seconds, 1e-12), idle=1 - seconds / slowest)
    return figures
