"""This script times BalancedAccelerator against Accelerator, on two gloo ranks with a core each.

    python bench/accelerator.py [loaded] [equal]

loaded    One busy process shares the second rank's core.
equal     No load: what the changed line costs.

Both run the same loop on bench/distributed.py's model and batch. They take turns, a few steps at a
time, and each ratio is the median over the rounds of one run. Use a quiet machine. The exit status
is 1 if a target is missed.
"""

import itertools
import statistics
import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator
from common.models import cross_entropy
from common.racing import Step, race_steps
from common.script import Findings
from common.two_ranks import run_parts
from distributed import BATCH, LENGTH, TURN, VOCABULARY, WARM_UP, network, speed_up
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from balancedp.integrations.accelerate import BalancedAccelerator

PARTS = {"loaded": (1, 1.25), "equal": (0, 0.97)}  # busy processes, and the target
STOCK, BALANCED = "Accelerator", "BalancedAccelerator"


def script(accelerator: Accelerator) -> tuple[Step, nn.Module]:
    torch.manual_seed(0)
    model, data = network(), TensorDataset(*torch.randint(VOCABULARY, (2, 200 * BATCH, LENGTH)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, DataLoader(data, BATCH // 2, shuffle=True), scheduler
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step() -> None:
        x, y = next(batches)
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(x), y))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    return step, model


def race(rounds: int, target: float) -> Findings:
    # accelerate's state is global, and the loader that began last is the one that it watches.
    stock, _ = script(Accelerator(cpu=True))
    balanced, model = script(BalancedAccelerator(cpu=True, reduction="mean"))
    for step in [stock] * 2 + [balanced] * WARM_UP:
        step()
    seconds = race_steps({STOCK: stock, BALANCED: balanced}, rounds, TURN, dist.barrier)
    for name, times in seconds.items():
        yield f"{name:20}{1e3 * statistics.median(times):6.0f} ms", None
    yield f"the last split: {model.plan.sizes}", None
    ratio = speed_up(seconds, BALANCED, STOCK)
    yield f"{ratio:.3f}x {STOCK} (target {target}x)", ratio >= target


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, PARTS, race, 40))
