"""This module words a schedule's warnings about the options and what the probe has seen."""

from collections.abc import Mapping
from typing import Any

from balancedp.batch.rules import Join, for_output, output_name
from balancedp.probe.result import ProbeResult
from balancedp.request.request import Goal, Request
from balancedp.scheduler.dealing import Warnings


def unchecked(request: Request, probed: ProbeResult) -> Warnings:
    """These warnings are for a batch that runs in several pieces."""
    return tuple((("unchecked", path), text) for path, text in probed.cautions(request.goal))


def idle_keys(request: Request, probed: ProbeResult) -> Warnings:
    """A key that matches nothing, while some scalar goes without one, is likely misspelt."""
    settings, goal = request.settings, request.goal
    rules = probed.losses if settings.loss_fn is not None else probed.outputs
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
        paths = [*probed.outputs, *probed.losses]
        idle = [key for key in option if not any(for_output({key: 1}, p) for p in paths)]
        if idle and bare:
            text = (
                f"{name} has the keys {idle}, which match no output of this call, and none "
                f"for {', '.join(bare)}. Correct the keys, or remove them."
            )
            found.append(((name, "idle keys"), text))
    return tuple(found)
