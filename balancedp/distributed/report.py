"""The ranks' last step, in words."""

from balancedp.diagnostics.report import hindrances, table
from balancedp.distributed.runtime import RankRuntime
from balancedp.hardware.devices import device_name

_HEADER = ("rank", "samples", "share", "passes", "samples/s", "idle")


def describe_ranks(runtime: RankRuntime) -> str:
    group, rank_shares = runtime.group, runtime.group.coordinator.rank_shares
    here = f"This is rank {rank_shares.rank} of {rank_shares.ranks}, on {device_name(runtime.settings.first_device)}."
    if group.plan is None:
        return f"No call yet, so nothing is measured. {here}"
    rows, total = [_HEADER], sum(group.plan.sizes)
    slowest = max((seconds for _, seconds, _ in group.timings), default=0.0)
    for rank, passes in enumerate(group.plan.micro_batches):
        speed = idle = "-"
        if slowest:
            size, seconds, _ = group.timings[rank]
            speed, idle = f"{size / max(seconds, 1e-12):,.0f}", f"{1 - seconds / slowest:.0%}"
        count = f"{len(passes)} of up to {max(passes)}" if len(passes) > 1 else str(len(passes))
        rows.append((str(rank), str(sum(passes)), f"{sum(passes) / total:.0%}", count, speed, idle))
    if not group.coordinator.in_use:
        reason = "it is what the loaders gave; model.batch_sampler would balance it"
    elif rank_shares.fixed:
        reason = "shares fixes it"
    elif group.doubt is not None:
        reason = f"it stays equal, because {group.doubt.rstrip('.')}"
    elif group.timings:
        reason = "it follows each rank's own compute time"
    else:
        reason = "it is a first guess, since no step has been timed yet"
    return "\n".join([*table(rows), f"Split: {reason}.", here, *hindrances(runtime.settings)])
