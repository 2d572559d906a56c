"""This script times the distributed wrapper against stock DDP, on two gloo ranks with a core each.

    python bench/distributed.py [loaded] [equal] [adapts] [planning] [sampler]

loaded    One busy process shares the second rank's core. A sweep finds the best fixed split,
          which is then timed afresh, since the winner of a noisy sweep has also been lucky.
equal     No load: what the wrapper costs.
adapts    Two busy processes make the first rank three times as fast as the second.
planning  One step of planning for 1,024 ranks, with noise and a change of speed.
sampler   An epoch's time and memory, as the dataset grows.

The contenders take turns, a few steps at a time, and each ratio is the median over the rounds of
one run. Use a quiet machine. The exit status is 1 if a target is missed.
"""

import copy
import itertools
import statistics
import sys
import time
import tracemalloc
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from common.models import cross_entropy
from common.racing import Step, median_ratio, race_steps
from common.script import Findings, parse_parts, show
from common.two_ranks import on_two_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from balancedp import BalancedDistributedDataParallel
from balancedp.distributed.order import EpochOrder
from balancedp.distributed.sampler import BalancedBatchSampler
from balancedp.distributed.shares import RankShares
from balancedp.planning.plan import Granularity

BATCH, LENGTH, WIDTH, VOCABULARY = 96, 48, 128, 256
WARM_UP, TURN = 25, 2  # steps
SWEEP = (56, 60, 64, 68, 72)  # the first rank's samples
STOCK, FUSED, PLAIN = "stock DDP", "forward_backward", "plain call"


def network() -> nn.Module:
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    body = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), body, nn.Linear(WIDTH, VOCABULARY))


def stepper(model: nn.Module, loader: DataLoader, fused: bool = False) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def step() -> None:
        x, y = next(batches)
        if fused:
            model.forward_backward(x, target=y)
        else:
            cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def contenders(sweep: tuple[int, ...]) -> tuple[dict[str, Step], BalancedDistributedDataParallel]:
    """A fixed split is stock DDP on unequal batches, with none of the wrapper's costs."""
    torch.manual_seed(0)
    net, steps = network(), {}
    data = TensorDataset(*torch.randint(VOCABULARY, (2, 200 * BATCH, LENGTH)))
    for first in (BATCH // 2, *sweep):
        size = (first, BATCH - first)[dist.get_rank()]
        loader = DataLoader(data, size, sampler=DistributedSampler(data), drop_last=True)
        name = STOCK if first == BATCH // 2 else f"fixed {first}/{BATCH - first}"
        steps[name] = stepper(DistributedDataParallel(copy.deepcopy(net)), loader)
    for name in (PLAIN, FUSED):
        model = BalancedDistributedDataParallel(copy.deepcopy(net), loss_fn=cross_entropy)
        loader = DataLoader(data, batch_sampler=model.batch_sampler(data, BATCH))
        steps[name] = stepper(model, loader, name == FUSED)
    return steps, model


def settled_race(steps: dict[str, Step], rounds: int) -> dict[str, list[float]]:
    for name, step in steps.items():
        for _ in range(WARM_UP if name in (PLAIN, FUSED) else 2):
            step()
    return race_steps(steps, rounds, TURN, dist.barrier)


def speed_up(seconds: dict[str, list[float]], name: str, over: str) -> float:
    return median_ratio(seconds[over], seconds[name])


def table(seconds: dict[str, list[float]]) -> Findings:
    for name, times in seconds.items():
        ratio = speed_up(seconds, name, STOCK)
        yield f"{name:18}{1e3 * statistics.median(times):6.0f} ms  {ratio:.2f}x", None


def loaded(rounds: int) -> Findings:
    steps, model = contenders(SWEEP)
    fixed = {name: step for name, step in steps.items() if name.startswith("fixed")}
    swept = settled_race(fixed, rounds)
    times = {name: 1 / speed_up(swept, name, next(iter(fixed))) for name in fixed}
    winner = [min(times, key=times.__getitem__)]
    dist.broadcast_object_list(winner)
    best = winner[0]
    yield "the sweep's times: " + ", ".join(f"{name} {times[name]:.2f}" for name in fixed), None
    seconds = settled_race({name: steps[name] for name in (STOCK, best, PLAIN, FUSED)}, 3 * rounds)
    yield from table(seconds)
    yield f"forward_backward's last split: {model.plan.sizes}", None
    for name in (PLAIN, FUSED):
        gain, near = speed_up(seconds, name, STOCK), speed_up(seconds, name, best)
        yield f"{name}: {gain:.2f}x stock DDP (target 1.25x)", gain >= 1.25
        yield f"{name}: {near:.3f}x {best} (target 0.95x)", near >= 0.95


def equal(rounds: int) -> Findings:
    seconds = settled_race(contenders(())[0], 4 * rounds)
    yield from table(seconds)
    for name in (PLAIN, FUSED):
        ratio = speed_up(seconds, name, STOCK)
        yield f"{name}: {ratio:.3f}x stock DDP (target 0.97x)", ratio >= 0.97


def adapts(_: int) -> Findings:
    steps, model = contenders(())
    shares = []
    for _ in range(25):
        steps[FUSED]()
        shares.append(model.plan.sizes[0] / BATCH)
    off = [step for step, share in enumerate(shares, 1) if abs(share - 0.75) > 0.08]
    since = max(off, default=0) + 1
    yield f"{shares[-1]:.0%} at step 25, and 75% ± 8% from step {since}", since <= 25


def planning() -> Findings:
    ranks, runs = 1024, []
    for _ in range(3):  # the same steps each time, so that the host's hiccups can be told apart
        chance = np.random.default_rng(0)
        speeds, splits = chance.uniform(1, 3, ranks), RankShares(0, ranks, None, Granularity())
        runs.append([])
        for step in range(160):
            speeds[:100] /= 2 if step == 80 else 1
            sizes = splits.sizes(splits.shares, 32 * ranks)
            times = np.add(sizes, 2) / speeds * chance.lognormal(0, 0.05, ranks)
            lapses = list(zip(sizes, times.tolist(), itertools.repeat(1.0)))
            start = time.perf_counter()
            splits.observe(lapses)
            splits.shares, splits.proposal = splits.proposal or splits.shares, None
            splits.sizes(splits.shares, 32 * ranks)
            runs[-1].append(1e3 * (time.perf_counter() - start))
    steps = np.median(runs, axis=0)
    text = f"median {np.median(steps):.1f} ms, slowest {steps.max():.1f} ms (target 10 ms)"
    yield text, bool(steps.max() < 10)


def sampler() -> Findings:
    def epoch(length: int) -> None:
        order = EpochOrder.check(range(length), 256, True, 0, False)
        for _ in BalancedBatchSampler(order, RankShares(0, 8, None, Granularity())):
            pass

    seconds = race_steps({n: partial(epoch, n) for n in (10**6, 2 * 10**7, 6 * 10**7)}, 2)
    for length, times in seconds.items():
        yield f"{length:>10,} samples: {1e9 * min(times) / length:.0f} ns for each", None
    peaks = []
    for length in (10**5, 10**6):
        tracemalloc.start()
        epoch(length)
        peaks.append(tracemalloc.get_traced_memory()[1] >> 10)
        tracemalloc.stop()
    text = f"beside 4 bytes a sample: {peaks[0]} KiB, and {peaks[1]} KiB for ten times the samples"
    yield text, peaks[1] <= 10 * peaks[0]


ON_RANKS = {"loaded": (loaded, 1), "equal": (equal, 0), "adapts": (adapts, 2)}  # busy processes
ALONE = {"planning": planning, "sampler": sampler}


def main() -> int:
    parts, rounds = parse_parts(__doc__, [*ON_RANKS, *ALONE], 30)
    missed = False
    for part in parts:
        print(f"{part} (CPU, torch {torch.__version__})", flush=True)
        if part in ALONE:
            missed |= show(ALONE[part]())
        else:
            missed |= on_two_ranks(partial(ON_RANKS[part][0], rounds), ON_RANKS[part][1])
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
