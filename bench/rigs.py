"""Times training steps on simulated rigs of unequal cards.

    python bench/rigs.py [core] [adapts] [harmful]

core     Against stock nn.DataParallel and the ideal: the cards' speeds added up, with free links.
adapts   How soon the split is balanced, at the start and after a card slows down.
harmful  A rig on which splitting costs more than it gives, against the first card alone.

The contenders take turns, step by step, and each ratio is between medians of that one run. The
simulator's clock repeats, but the host's own time counts too, so use a quiet machine. The exit
status is 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from balancedp.engine.report import table
from torch import Tensor, nn

from balancedp import BalancedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import simgpu

DEVICES, HOME = 4, "sim:0"
SLOWDOWN = 4  # of the first card; it keeps the host ahead of the devices
BATCH, LENGTH = 256, 40
ALONE, STOCK, SWAP, FUSED = "first card alone", "nn.DataParallel", "plain call", "forward_backward"

Step = Callable[[], float]


@dataclass(frozen=True)
class Rig:
    name: str
    speeds: tuple[float, ...]
    link: float  # the time for one copy of the weights, as a share of an ideal step

    def ideal(self, alone: float) -> float:
        """A perfect step's seconds, from those of the first card alone."""
        return alone * self.speeds[0] / sum(self.speeds)


# Each rig, the least speed-up over stock, and each route's least share of the ideal.
CORE = [
    (Rig("5090 + 3090", (2.44, 1), 0.02), 1.6, {SWAP: 0.92, FUSED: 0.95}),
    (
        Rig("3090 + 2 x 2080 Ti + 1080 Ti", (3.48, 2.29, 2.29, 1), 0.02),
        1.9,
        {SWAP: 0.83, FUSED: 0.88},
    ),
]
ADAPTS = Rig("a fast link", (3, 1), 0.001)
ADAPTS_STEPS, STEADY_FROM, NEAR = 20, 8, 0.07  # NEAR: how far off a balanced share may be
HARMFUL, LEAST_OF_ALONE = Rig("a slow link", (4, 1), 0.6), 0.95


def network() -> nn.Module:
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.LayerNorm(64))
        for _ in range(4)
    )
    return nn.Sequential(nn.Embedding(50, 64), *blocks, nn.Linear(64, 10)).to(HOME)


def loss_fn(output: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(output.mean(1), target)


def timed_step(model: nn.Module, *, fused: bool = False) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    tokens = torch.randint(50, (BATCH, LENGTH), dtype=torch.int32).to(HOME)
    labels = torch.randint(10, (BATCH,)).to(HOME)

    def step() -> float:
        start = time.perf_counter()
        if fused:
            model.forward_backward(tokens, target=labels)
        else:
            loss_fn(model(tokens), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        for index in range(DEVICES):
            torch.accelerator.synchronize(index)
        return time.perf_counter() - start

    return step


def assemble(rig: Rig) -> None:
    simgpu.reset()
    for index, speed in enumerate(rig.speeds):
        simgpu.configure(index, slowdown=SLOWDOWN * rig.speeds[0] / speed)
    module = network()
    step = timed_step(module)
    copy_seconds = rig.link * rig.ideal(statistics.median(step() for _ in range(4)))
    weights = sum(p.nbytes for p in module.parameters())
    for index in range(len(rig.speeds)):
        simgpu.configure(index, link_bytes_per_s=weights / copy_seconds)


def race(rig: Rig, settling: int, rounds: int) -> dict[str, float]:
    """Each contender's median seconds for a step, once the balancers have had `settling` steps."""
    assemble(rig)
    ids = list(range(len(rig.speeds)))
    steps = {
        ALONE: timed_step(network()),
        STOCK: timed_step(nn.DataParallel(network(), ids)),
        SWAP: timed_step(BalancedDataParallel(network(), ids)),
        FUSED: timed_step(BalancedDataParallel(network(), ids, loss_fn=loss_fn), fused=True),
    }
    for name, step in steps.items():
        for _ in range(settling if name in (SWAP, FUSED) else 1):
            step()
    laps = [{name: step() for name, step in steps.items()} for _ in range(rounds)]
    return {name: statistics.median(lap[name] for lap in laps) for name in steps}


def show(scenario: str, rig: Rig, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{scenario} (simulated): {rig.name}, speeds {' : '.join(map(str, rig.speeds))}")
    rows = [("", *header, "target"), *rows]
    for line, row in zip(table([row[:-1] for row in rows]), rows, strict=True):
        print(f"{line}  {row[-1]}".rstrip(), flush=True)


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def show_race(scenario: str, rig: Rig, seconds: dict[str, float], verdicts: dict[str, str]) -> None:
    rows = [
        (
            name,
            f"{seconds[ALONE] / own:.2f}",
            f"{seconds[STOCK] / own:.2f}",
            f"{rig.ideal(seconds[ALONE]) / own:.1%}",
            verdicts.get(name, ""),
        )
        for name, own in seconds.items()
    ]
    show(scenario, rig, ("x alone", "x stock", "of ideal"), rows)


def core(rounds: int) -> bool:
    passed = True
    for rig, over_stock, of_ideal in CORE:
        seconds, verdicts = race(rig, 8, rounds), {}
        for route, share in of_ideal.items():
            most = min(seconds[STOCK] / over_stock, rig.ideal(seconds[ALONE]) / share)
            met = seconds[route] <= most
            verdicts[route] = verdict(f"{over_stock} x stock, {share:.0%} of ideal", met)
            passed &= met
        show_race("core", rig, seconds, verdicts)
    return passed


def harmful(rounds: int) -> bool:
    seconds = race(HARMFUL, 15, rounds)
    met = {route: seconds[ALONE] / seconds[route] >= LEAST_OF_ALONE for route in (SWAP, FUSED)}
    verdicts = {route: verdict(f"{LEAST_OF_ALONE} x alone", met[route]) for route in met}
    show_race("harmful", HARMFUL, seconds, verdicts)
    return all(met.values())


def adapts() -> bool:
    assemble(ADAPTS)
    model = BalancedDataParallel(network(), [0, 1], loss_fn=loss_fn)
    step = timed_step(model, fused=True)

    def first_cards_shares() -> list[float]:
        shares = []
        for _ in range(ADAPTS_STEPS):
            step()
            shares.append(model.plan.sizes[0] / BATCH)
        return shares

    def balanced_from(shares: list[float], best: float) -> int:
        off = [number for number, share in enumerate(shares, 1) if abs(share - best) > NEAR]
        return max(off, default=0) + 1

    fast, slow = ADAPTS.speeds
    before = first_cards_shares()
    simgpu.configure(0, slowdown=SLOWDOWN * fast / slow)
    after = first_cards_shares()
    findings = [
        ("balanced at step", balanced_from(before, fast / (fast + slow)), 5),
        ("again, once the cards are equal, at step", balanced_from(after, 0.5), 10),
        (f"different splits after step {STEADY_FROM}", len(set(before[STEADY_FROM:])), 3),
    ]
    rows = [(text, str(n), verdict(f"at most {most}", n <= most)) for text, n, most in findings]
    show("adapts", ADAPTS, ("found",), rows)
    return all(n <= most for _, n, most in findings)


def main() -> int:
    scenarios = {
        "core": lambda: core(arguments.rounds),
        "adapts": adapts,
        "harmful": lambda: harmful(arguments.rounds),
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenario", nargs="*", help="by default, all of them")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each (default 5)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {arguments.rounds}")
    for name in arguments.scenario:
        if name not in scenarios:
            parser.error(f"there is no scenario {name!r}; choose from {', '.join(scenarios)}")

    simgpu.install(DEVICES)
    simgpu.repeatable_time(True)
    simgpu.enable_stock_data_parallel()
    print(f"Simulated devices, not GPUs. torch {torch.__version__}, batches of {BATCH}.")
    passed = [scenarios[name]() for name in arguments.scenario or scenarios]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
