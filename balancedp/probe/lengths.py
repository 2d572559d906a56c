"""This module measures how the memory of a pass goes with the length of what it is given."""

from dataclasses import replace

import torch

from balancedp.batch.padding import Padding
from balancedp.comm.param_uses import ParamUses
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.footprint import Footprint
from balancedp.planning.length_fit import LengthFootprint
from balancedp.probe.memory import measure, measure_batches
from balancedp.probe.padding import TrimRules
from balancedp.probe.side_effects import SideEffects
from balancedp.request.request import Request


def measure_lengths(
    request: Request,
    device: torch.device,
    effects: SideEffects,
    *,
    padding: Padding,
    rules: TrimRules,
    counts: list[int],
    loss_inside: bool,
    uses: ParamUses,
) -> LengthFootprint:
    """Passes at the whole length and at half of it tell the linear part from the quadratic."""
    long = measure(request, device, effects, counts, loss_inside=loss_inside, uses=uses)
    axes = rules.covering(padding)
    kept = [-(-full // 2) if k in axes else full for k, full in enumerate(padding.full)]
    leaves = padding.trim(request.batch, request.batch.leaves, kept, rules.followers)
    halved, short = replace(request, batch=request.batch.with_leaves(leaves)), None
    try:
        short = measure(
            halved, device, SideEffects(), counts, loss_inside=loss_inside, uses=ParamUses()
        )
    except Exception as error:  # a module may look for a token that was cut off
        if is_out_of_memory(error):
            raise
    return LengthFootprint.fit(long, sum(padding.full), short, sum(kept) / sum(padding.full))


def measure_window(
    request: Request,
    device: torch.device,
    effects: SideEffects,
    *,
    batches: list[int],
    loss_inside: bool,
    uses: ParamUses,
) -> Footprint:
    """The footprint's samples are tokens."""
    sized = [(request.for_batch(j), round(request.window[j].tokens)) for j in batches]
    return measure_batches(sized, device, effects, loss_inside=loss_inside, uses=uses)
