"""Simulated cards, scaled to each workload by one rule.

Slowdown: the cards keep their published ratios, and an ideal step lasts IDEAL_SECONDS, so that the
host stays ahead. The launch-bound workload is not slowed: its fastest card takes 2 µs a kernel.

Links: one copy of the weights takes the same share of an ideal step as it would at full size. There
the copy crosses the card's PCIe link, and the step is its counted arithmetic at FLOPS_OF_3090 times
the cards' speeds.
"""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from suite.machines import Machine
from suite.rigs import Card
from suite.workloads import Job, Size, Workload

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
import simgpu

IDEAL_SECONDS, QUICK_SECONDS = 0.15, 0.01
FLOPS_OF_3090 = 25e12  # assumed: about 1,000 ResNet-50 images a second in mixed precision


class Simulation(Machine):
    steps_in_turn, lead_in = 1, False
    no_ddp = "the simulator's collectives block, so it is no fair baseline"

    def __init__(self, cards: Sequence[Card]) -> None:
        simgpu.install(len(cards))
        simgpu.repeatable_time(True)
        simgpu.enable_stock_data_parallel()
        self._cards = cards
        devices = [torch.device("sim", index) for index in range(len(cards))]
        super().__init__(devices, [card.name for card in cards])

    def size_of(self, workload: Workload, quick: bool) -> Size:
        return workload.simulated

    def prepare(self, job: Job, quick: bool) -> dict[str, float]:
        simgpu.reset()
        simgpu.configure(0, slowdown=1)
        module, (x, y) = job.build(self.devices[0])
        output = module(x)
        job.workload.loss(output, y).backward()
        unslowed, weights = simgpu.stats(0).busy_seconds, _bytes(module.parameters())

        speeds = [card.speed for card in self._cards]
        if job.workload.launch_bound:
            ideal = unslowed * max(speeds) / sum(speeds)
        else:
            ideal = QUICK_SECONDS if quick else IDEAL_SECONDS
        flops, full_weights, full_data = _full_size(job.workload, len(speeds))
        full_ideal = flops / (FLOPS_OF_3090 * sum(speeds))
        if job.workload.launch_bound:
            full_ideal = ideal  # it is at full size, and arithmetic is not what takes its time
        for index, card in enumerate(self._cards):
            simgpu.configure(
                index,
                slowdown=ideal * sum(speeds) / (card.speed * unslowed),
                link_bytes_per_s=card.link * (weights / full_weights) * (full_ideal / ideal),
                memory=card.gigabytes << 30,
                name=card.name,
            )
        slowest_link = min(card.link for card in self._cards)
        return {
            "fastest_slowdown": ideal * sum(speeds) / (max(speeds) * unslowed),
            "weight_copy_over_ideal_step": full_weights / slowest_link / full_ideal,
            "data_over_weights": _bytes([x, y, output]) / weights,
            "data_over_weights_at_full_size": full_data / full_weights,
        }

    def busy_seconds(self) -> list[float]:
        return [simgpu.stats(device.index).busy_seconds for device in self.devices]


def _full_size(workload: Workload, devices: int) -> tuple[int, int, int]:
    """A step's arithmetic, the weights' bytes, and those of the batch and its output."""
    with torch.device("meta"):
        module, (x, y) = (
            workload.full.network(),
            workload.full.draw(workload.full.samples * devices),
        )
    with FlopCounterMode(display=False) as counter:
        output = module(x)
        output.sum().backward()
    return counter.get_total_flops(), _bytes(module.parameters()), _bytes([x, y, output])


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
