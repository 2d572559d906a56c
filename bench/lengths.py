"""This script times planning by cost, and forward_backward_many on samples of uneven length.

    python bench/lengths.py [planner] [window]

planner  The CPU's time to deal 512 samples, or 512 whole batches, to 8 devices.
window   An 8B LoRA on a simulated 4090 + 3090 at full scale, with 16 single samples in a step,
         against the sum of the cards' speeds. Each card runs the bare loop for that, timed by its
         own clock. The window runs with trim_padding, which merges its batches, and without. It
         needs transformers and peft, and a quiet machine.

The exit status is 1 if a target is missed.
"""

import statistics
import sys
import timeit
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from common.cards import RIGS
from common.fullscale import WORKLOADS
from common.script import Findings, parse_parts, show
from common.workload import Batch, Device, Workload
from suite.contenders import Contender, Swap
from suite.results import Turn
from suite.simulation import Simulation
from torch import Tensor, nn

from balancedp import BalancedDataParallel
from balancedp.planning.length_fit import USUAL, at_speed
from balancedp.planning.lengths import deal_batches, deal_samples, rounded_up

MOST_SECONDS, LEAST_SHARE = 2e-3, 0.85
WINDOW, WARM_UP = 16, 16
SLOW_CARDS = 10  # a dilation that shows the plan apart from the host's speed


def planner(rounds: int) -> Findings:
    """512 samples on 8 devices (CPU)"""
    costs, seconds = [at_speed(USUAL, speed) for speed in (6, 4, 4, 3, 2, 2, 1.5, 1)], {}
    for seed in range(4 * rounds):
        lengths = np.random.default_rng(seed).lognormal(4.8, 0.75, 512).astype(int)
        lengths = -np.sort(-rounded_up(lengths.clip(16, 4096)))
        caps = np.full((len(costs), 1), 8192) // lengths
        times = np.array([cost.fixed + cost.per_row(lengths) for cost in costs])
        for name, deal in (
            ("samples", partial(deal_samples, lengths, costs, caps)),
            ("whole batches", partial(deal_batches, times, [0] * len(costs))),
        ):
            seconds.setdefault(name, []).append(min(timeit.repeat(deal, number=1, repeat=3)))
    for name, own in seconds.items():
        text = f"{name}: {statistics.median(own) * 1e3:.2f} ms, the slowest {max(own) * 1e3:.2f}"
        yield f"{text} (at most {MOST_SECONDS * 1e3:.0f})", max(own) <= MOST_SECONDS


def single_samples(_: Workload, step: int, device: Device, *, masked: bool = False) -> Batch:
    """The lengths are those of the suite's padded workload."""
    padded = replace(WORKLOADS["sft"], samples=WINDOW).batch(step, "cpu")
    rows = zip(padded["input_ids"], padded["attention_mask"].sum(1), strict=True)
    ids = [row[None, :length].to(device) for row, length in rows]
    batches = [{"input_ids": each, "labels": each, "use_cache": False} for each in ids]
    if masked:
        batches = [each | {"attention_mask": torch.ones_like(each["labels"])} for each in batches]
    return {"batches": batches}


class Loop(Contender):
    """This is the bare module in an accumulation loop."""

    def gradients(self, batch: Batch, weight: float | None = None) -> Tensor:
        for each in batch["batches"]:
            loss = super().gradients(each, 1 / WINDOW)
        return loss


class Many(Swap):
    """This is forward_backward_many."""

    def gradients(self, batch: Batch, weight: float | None = None) -> Tensor:
        with self.workload.autocast(self.device):
            return self.model.forward_backward_many(batch["batches"])


class Merged(Many):
    """This is forward_backward_many with trim_padding, which lets it merge the batches."""

    def wrap(self, module: nn.Module) -> nn.Module:
        return BalancedDataParallel(module, self.machine.devices, trim_padding=True)


def window(rounds: int) -> Findings:
    """16 single samples of an 8B LoRA, on a 4090 + 3090 (simulated)"""
    # Its kernels are short, so the cards are slowed as much as for the padded workload.
    workload = replace(WORKLOADS["lora8b"], draw=single_samples, dilation=WORKLOADS["sft"].dilation)
    machine, alone = Simulation(RIGS["4090+3090"]), []
    machine.prepare(workload)
    for index in range(len(machine.devices)):
        with machine.ideal():
            alone.append(Loop(machine, workload, index).turn(rounds).busy_seconds[index])
        machine.collect()
    ideal = 1 / sum(1 / seconds for seconds in alone)
    yield f"the ideal is {ideal * 1e3:.0f} ms; the best card alone, {ideal / min(alone):.0%}", None
    for name, kind, own, target in (
        (
            "trim_padding",
            Merged,
            replace(workload, draw=partial(single_samples, masked=True)),
            LEAST_SHARE,
        ),
        ("whole batches", Many, workload, LEAST_SHARE),
        ("whole batches", Many, replace(workload, dilation=SLOW_CARDS), None),
    ):
        turn = _windows(machine, kind, own, rounds)
        busy = " and ".join(f"{seconds / turn.seconds:.0%}" for seconds in turn.busy_seconds)
        text = f"{name}, cards slowed {own.dilation}x: {ideal / turn.seconds:.0%}, busy for {busy}"
        if target is None:
            yield text, None
        else:
            yield f"{text} (target {target:.0%})", ideal / turn.seconds >= target


def _windows(machine: Simulation, kind: type[Many], workload: Workload, rounds: int) -> Turn:
    machine.collect()
    machine.prepare(workload)
    many = kind(machine, workload)
    many.warm_up(WARM_UP)
    return many.turn(rounds)


def main() -> int:
    parts = {"planner": planner, "window": window}
    names, rounds = parse_parts(__doc__, parts, 12)
    missed = False
    for name in names:
        print(f"{name}: {parts[name].__doc__}", flush=True)
        missed |= show(parts[name](rounds))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
