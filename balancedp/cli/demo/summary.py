"""This module writes what the demo prints."""

import textwrap

import torch
from torch import Tensor

from balancedp.cli.demo.devices import Rig
from balancedp.cli.demo.model import Size
from balancedp.cli.demo.training import TrainingRun
from balancedp.diagnostics.report import table
from balancedp.reduce import reduction_path

_MARGIN = 13


def introduction(text: Tensor, size: Size, rig: Rig, run: TrainingRun) -> str:
    parameters = sum(p.numel() for p in run.model.parameters())
    return _facts(
        Model=f"a byte-level transformer, {size.layers} layers, {parameters:,} parameters",
        Text=f"pydoc_data.topics, {len(text):,} bytes, in batches of {run.batch_size} x "
        f"{size.context}",
        Devices=rig.description,
    )


def results(rig: Rig, equal: TrainingRun, balanced: TrainingRun, wanted_steps: int) -> str:
    rows = [("", f"samples/s ({rig.label})", "last split", "first loss", "last loss")]
    for run in (equal, balanced):
        assert run.model.plan is not None
        split = " + ".join(map(str, run.model.plan.sizes))
        losses = f"{run.losses[0]:.4f}", f"{run.losses[-1]:.4f}"
        rows.append((run.name, f"{run.samples_per_second:,.1f}", split, *losses))
    ratio = balanced.samples_per_second / equal.samples_per_second
    # torch's max, unlike Python's, does not hide a NaN.
    gap = (torch.tensor(equal.losses) - torch.tensor(balanced.losses)).abs().max().item()
    steps = f"{len(equal.losses)} in each run, of which the last {len(equal.seconds)} are timed"
    if len(equal.losses) < wanted_steps:
        steps += f"\nTime ran out before step {wanted_steps}; --steps lifts the limit."
    facts = _facts(
        Speed=f"balanced runs at {ratio:.2f}x the speed of equal shards ({rig.label})",
        Loss=f"the two curves differ by at most {gap:.1e}",
        Reduction=reduction_path(rig.devices[0]),
        Steps=steps,
    )
    return "\n".join(["", *table(rows), "", facts])


def _facts(**facts: str) -> str:
    return "\n".join(
        f"{name}:".ljust(_MARGIN) + textwrap.indent(text, " " * _MARGIN).lstrip()
        for name, text in facts.items()
    )
