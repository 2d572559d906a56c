"""The ranks' last step, in words."""

from balancedp.distributed.engine import RankEngine
from balancedp.engine.report import hindrances, table
from balancedp.hardware.devices import device_name

_HEADER = ("rank", "samples", "share", "passes", "samples/s", "idle")


def describe_ranks(engine: RankEngine) -> str:
    team, splits = engine.team, engine.team.roster.splits
    here = f"This is rank {splits.rank} of {splits.ranks}, on {device_name(engine.settings.home)}."
    if team.plan is None:
        return f"No call yet, so nothing is measured. {here}"
    rows, total = [_HEADER], sum(team.plan.sizes)
    slowest = max((seconds for _, seconds, _ in team.lapses), default=0.0)
    for rank, passes in enumerate(team.plan.micro_batches):
        speed = idle = "-"
        if slowest:
            size, seconds, _ = team.lapses[rank]
            speed, idle = f"{size / max(seconds, 1e-12):,.0f}", f"{1 - seconds / slowest:.0%}"
        count = f"{len(passes)} of up to {max(passes)}" if len(passes) > 1 else str(len(passes))
        rows.append((str(rank), str(sum(passes)), f"{sum(passes) / total:.0%}", count, speed, idle))
    if not team.roster.in_use:
        reason = "it is what the loaders gave; model.batch_sampler would balance it"
    elif splits.fixed:
        reason = "shares fixes it"
    elif team.doubt is not None:
        reason = f"it stays equal, because {team.doubt.rstrip('.')}"
    elif team.lapses:
        reason = "it follows each rank's own compute time"
    else:
        reason = "it is a first guess, since no step has been timed yet"
    return "\n".join([*table(rows), f"Split: {reason}.", here, *hindrances(engine.settings)])
