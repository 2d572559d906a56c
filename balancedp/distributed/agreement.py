"""Each rank probes its own samples, but all must treat the results alike."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from balancedp.batch.rules import Count, Join, for_output
from balancedp.distributed.account import Account
from balancedp.distributed.channel import Channel
from balancedp.engine.findings import Findings
from balancedp.engine.task import Task


@dataclass(frozen=True)
class Verdict:
    """What every rank runs the call again with."""

    now: Findings
    lasting: Findings
    opaque: str | None = None


def agree(
    task: Task, channel: Channel, accounts: Sequence[Account], own: Findings
) -> Verdict | None:
    """None if they agree already. Every rank comes to the same answer."""
    working = [account for account in accounts if account.size]
    if not working:
        raise ValueError("every rank's batch is empty. Skip such a batch, on all ranks.")
    if all(account.assumed for account in working):
        return None
    if opaque := next((account.opaque for account in working if account.opaque), None):
        return Verdict(own, own, opaque)
    if len({account.assumed for account in working}) > 1 or any(
        account.recipe != working[0].recipe for account in working
    ):
        everyone = zip(accounts, channel.exchange("comparing its probes", own), strict=True)
        ranked = sorted((pair for pair in everyone if pair[0].size), key=lambda p: p[0].size)
        merged = functools.reduce(Findings.with_those_of, (findings for _, findings in ranked))
        merged = replace(merged, calls=own.calls, probes=own.probes)
        return Verdict(merged, merged)
    if _may_couple_unseen(task, working):
        return Verdict(replace(own, gather="no rank has had two samples to probe with"), own)
    return None


def _may_couple_unseen(task: Task, working: Sequence[Account]) -> bool:
    """On copies of one sample, Dice looks like a mean."""
    recipe, settings = working[0].recipe, task.settings
    alone = all(each.probed < 2 and each.size < 2 * settings.multiple_of for each in working)
    return (
        alone
        and len(working) > 1
        and recipe.loss_inside
        and any(
            rule.count is Count.SAMPLES
            and rule.join is not Join.CONSTANT
            and for_output(settings.reduction, path) not in ("mean", "sum")
            for path, rule in recipe.rules.items()
        )
    )
