"""This script times BalancedAccelerator against Accelerator, on two gloo ranks with a core each.

    python bench/accelerator.py [loaded] [equal]

loaded    One busy process shares the second rank's core.
equal     No load: what the changed line costs.

Both run the same loop on bench/distributed.py's model and batch. They take turns, a few steps at a
time, and each ratio is the median over the rounds of one run. Use a quiet machine. The exit status
is 1 if a target is missed.
"""

import itertools
import os
import statistics
import sys
import tempfile
from multiprocessing.sharedctypes import Synchronized

import torch
import torch.distributed as dist
from accelerate import Accelerator
from common.models import cross_entropy
from common.racing import Step, race_steps
from common.script import Findings, parse_parts, show
from distributed import BATCH, LENGTH, TURN, VOCABULARY, WARM_UP, network, speed_up
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from balancedp.cli.load import competing_load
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


def on_rank(
    rank: int, part: str, rounds: int, cores: list[int], store: str, missed: Synchronized
) -> None:
    os.sched_setaffinity(0, [cores[rank]])
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    findings = list(race(rounds, PARTS[part][1]))
    if rank == 0:
        missed.value |= show(findings)
    dist.destroy_process_group()


def main() -> int:
    parts, rounds = parse_parts(__doc__, PARTS, 40)
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit(f"The ranks need 2 cores, but this process has {len(cores)}.")

    missed = torch.multiprocessing.get_context("spawn").Value("b", 0)
    for part in parts:
        print(f"{part} (CPU, torch {torch.__version__})", flush=True)
        with tempfile.TemporaryDirectory() as folder, competing_load(cores[1:2], PARTS[part][0]):
            arguments = part, rounds, cores, f"{folder}/store", missed
            torch.multiprocessing.spawn(on_rank, arguments, nprocs=2)
    return missed.value


if __name__ == "__main__":
    sys.exit(main())
