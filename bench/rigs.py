"""This script checks how the balancer behaves on two simulated devices of unequal speed.

    python bench/rigs.py [adapts] [harmful]

adapts   How soon the split is balanced, at the start and after a device slows down.
harmful  A rig on which splitting costs more than it gives, against the first device alone.

The network is small, so these figures say nothing about real models: bench/suite has those. The
contenders take turns, step by step. The simulator's clock repeats, but the host's own time counts
too, so use a quiet machine. The exit status is 1 if a target is missed.
"""

import statistics
import sys

import torch
import torch.nn.functional as F
from common.racing import Step, race_steps, time_steps
from common.script import Findings, parse_parts, show
from common.simulator import simgpu
from torch import Tensor, nn

from balancedp import BalancedDataParallel

IDS, HOME = [0, 1], "sim:0"
SLOWDOWN = 4  # of the first device; it keeps the host ahead of both
BATCH, LENGTH = 256, 40
ALONE, STOCK, SWAP, FUSED = "first card alone", "nn.DataParallel", "plain call", "forward_backward"
ADAPTS_STEPS, STEADY_FROM, NEAR = 20, 8, 0.07  # NEAR: how far off a balanced share may be
SETTLING, LEAST_OF_ALONE = 15, 0.95


def network() -> nn.Module:
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.LayerNorm(64))
        for _ in range(4)
    )
    return nn.Sequential(nn.Embedding(50, 64), *blocks, nn.Linear(64, 10)).to(HOME)


def loss_fn(output: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(output.mean(1), target)


def stepper(model: nn.Module, *, fused: bool = False) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    tokens = torch.randint(50, (BATCH, LENGTH), dtype=torch.int32).to(HOME)
    labels = torch.randint(10, (BATCH,)).to(HOME)

    def step() -> None:
        if fused:
            model.forward_backward(tokens, target=labels)
        else:
            loss_fn(model(tokens), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        for index in IDS:
            torch.accelerator.synchronize(index)

    return step


def assemble(speed: float, link: float) -> None:
    """The first device has `speed` times the second's. The weights take `link` of an ideal step."""
    simgpu.reset()
    simgpu.configure(0, slowdown=SLOWDOWN)
    simgpu.configure(1, slowdown=SLOWDOWN * speed)
    module = network()
    step = stepper(module)
    ideal = statistics.median(time_steps(step) for _ in range(4)) * speed / (speed + 1)
    weights = sum(p.nbytes for p in module.parameters())
    for index in IDS:
        simgpu.configure(index, link_bytes_per_s=weights / (link * ideal))


def harmful(rounds: int) -> Findings:
    """Speeds of 4 : 1, and a slow link"""
    assemble(4, link=0.6)
    steps = {
        ALONE: stepper(network()),
        STOCK: stepper(nn.DataParallel(network(), IDS)),
        SWAP: stepper(BalancedDataParallel(network(), IDS)),
        FUSED: stepper(BalancedDataParallel(network(), IDS, loss_fn=loss_fn), fused=True),
    }
    for name, step in steps.items():
        for _ in range(SETTLING if name in (SWAP, FUSED) else 1):
            step()
    seconds = {name: statistics.median(own) for name, own in race_steps(steps, rounds).items()}
    yield f"{STOCK}: {seconds[ALONE] / seconds[STOCK]:.2f}x the {ALONE}", None
    for name in (SWAP, FUSED):
        ratio = seconds[ALONE] / seconds[name]
        yield (
            f"{name}: {ratio:.2f}x the {ALONE} (target {LEAST_OF_ALONE}x)",
            ratio >= LEAST_OF_ALONE,
        )


def adapts(_: int) -> Findings:
    """Speeds of 3 : 1, and a fast link"""
    speed = 3
    assemble(speed, link=0.001)
    model = BalancedDataParallel(network(), IDS, loss_fn=loss_fn)
    step = stepper(model, fused=True)

    def first_cards_shares() -> list[float]:
        shares = []
        for _ in range(ADAPTS_STEPS):
            step()
            shares.append(model.plan.sizes[0] / BATCH)
        return shares

    def balanced_from(shares: list[float], best: float) -> int:
        off = [number for number, share in enumerate(shares, 1) if abs(share - best) > NEAR]
        return max(off, default=0) + 1

    before = first_cards_shares()
    simgpu.configure(0, slowdown=SLOWDOWN * speed)
    after = first_cards_shares()
    findings = [
        ("balanced at step", balanced_from(before, speed / (speed + 1)), 5),
        ("again, once the cards are equal, at step", balanced_from(after, 0.5), 10),
        (f"different splits after step {STEADY_FROM}:", len(set(before[STEADY_FROM:])), 3),
    ]
    return [(f"{text} {n} (at most {most})", n <= most) for text, n, most in findings]


def main() -> int:
    parts = {"adapts": adapts, "harmful": harmful}
    names, rounds = parse_parts(__doc__, parts, 5)
    simgpu.install(len(IDS))
    simgpu.repeatable_time(True)
    simgpu.enable_stock_data_parallel()
    print(f"Simulated devices, not GPUs. torch {torch.__version__}, batches of {BATCH}.")
    missed = False
    for name in names:
        print(f"{name} (simulated): {parts[name].__doc__}", flush=True)
        missed |= show(parts[name](rounds))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
