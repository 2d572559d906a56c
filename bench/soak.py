"""This script trains for 5,000 steps with failures injected, and watches memory and threads.

    python bench/soak.py [--steps N] [--pool-memory]

It runs on three simulated devices. The garbage collector is off, so that a reference cycle that
holds device memory shows. With --pool-memory the weights are spread over the devices and the host,
and no devices are peers. The exit status is 1 if anything grows. It needs Linux.
"""

import gc
import operator
import os
import random
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common.script import parser_for, show
from common.simulator import simgpu
from torch import Tensor, nn

from balancedp import BalancedDataParallel

MIB = 1 << 20
DEVICES = 3
STAGES = 10
HOST_SLACK = 4 * MIB  # the host's allocator keeps some of what it gets back
EVENTS = {
    None: 76,
    "out of memory in forward": 6,
    "out of memory in backward": 6,
    "a neighbour takes memory": 4,
    "an error in forward": 3,
    "nothing fits": 1,
    "evaluation": 4,
}


class BadSampleError(Exception):
    """This stands for an error in the user's own forward."""


class Trouble:
    """This holds what goes wrong in the current step, and on which device."""

    def __init__(self) -> None:
        self.event, self.device, self.struck = None, None, Counter()

    def strike(self, event: str, device: torch.device, error: type[Exception]) -> None:
        if self.event == event and (event == "nothing fits" or self.device == device.index):
            self.struck[event] += 1
            self.event = event if event == "nothing fits" else None
            raise error("injected")


def build(trouble: Trouble, wide_layers: int) -> nn.Module:
    class Net(nn.Module):
        """This network fails when `trouble` says so."""

        def __init__(self) -> None:
            super().__init__()
            self.first, self.norm, self.last = (
                nn.Linear(8, 32),
                nn.BatchNorm1d(32),
                nn.Linear(32, 4),
            )
            pairs = (
                (nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 32)) for _ in range(wide_layers)
            )
            self.wide = nn.Sequential(*(layer for pair in pairs for layer in pair))

        def forward(self, x: Tensor) -> Tensor:
            hidden, device = F.dropout(self.first(x).tanh(), 0.1, self.training).mean(1), x.device
            trouble.strike("out of memory in forward", device, torch.OutOfMemoryError)
            trouble.strike("nothing fits", device, torch.OutOfMemoryError)
            trouble.strike("an error in forward", device, BadSampleError)
            if hidden.requires_grad:
                late = "out of memory in backward", device, torch.OutOfMemoryError
                hidden.register_hook(lambda _: trouble.strike(*late))
            return self.last(self.wide(self.norm(hidden)))

    return Net()


def train_step(
    model: BalancedDataParallel,
    optimizer: torch.optim.Optimizer,
    trouble: Trouble,
    chance: random.Random,
) -> None:
    (event,) = chance.choices(list(EVENTS), list(EVENTS.values()))
    trouble.event, trouble.device = event, chance.randrange(DEVICES)
    size = chance.choice([24, 24, 24, 17])
    x, y = torch.randn(size, chance.choice([16, 32, 48]), 8), torch.randint(4, (size,))
    if event == "a neighbour takes memory":
        trouble.struck[event] += 1
        simgpu.configure(2, memory=torch.sim.memory_allocated(2) + 100_000)
    try:
        if event == "evaluation":
            with torch.no_grad():
                model.eval()(x)
        elif event in ("out of memory in backward", "a neighbour takes memory"):
            model.forward_backward(x, target=y)  # a plain call's backward cannot be retried
        elif chance.random() < 0.5:
            model.forward_backward(x, target=y)
        else:
            model(x, target=y).backward()
    except (BadSampleError, torch.OutOfMemoryError):
        # An owner cannot do without room for its gradients.
        crowded_owner = model.pool_memory and event == "a neighbour takes memory"
        if event not in ("an error in forward", "nothing fits") and not crowded_owner:
            raise
    finally:
        simgpu.configure(2, memory=64 * MIB)
        model.train()
    optimizer.step()
    optimizer.zero_grad()


def watch_pinning() -> list[weakref.ref[torch.UntypedStorage]]:
    """The result gets each block that is pinned from now on."""
    blocks = []

    def allocate(function: Callable[..., Tensor], *args: object, **options: object) -> Tensor:
        tensor = function(*args, **options)
        if options.get("pin_memory"):
            blocks[:] = [*filter(operator.call, blocks), weakref.ref(tensor.untyped_storage())]
        return tensor

    torch.empty, torch.empty_like = (partial(allocate, f) for f in (torch.empty, torch.empty_like))
    return blocks


def reading(pinned: list[weakref.ref[torch.UntypedStorage]]) -> tuple[int, int, int, int]:
    """Device bytes before a collection, then the host's bytes, pinned bytes and threads."""
    device = sum(map(torch.sim.memory_allocated, range(DEVICES)))
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    threads = len(os.listdir("/proc/self/task"))
    locked = sum(block.nbytes() for block in map(operator.call, pinned) if block is not None)
    return device, pages * os.sysconf("SC_PAGE_SIZE"), locked, threads


def soak(steps: int, trouble: Trouble, pooled: bool) -> Iterator[tuple[int, ...]]:
    """Yields the step count and a reading after each stage."""
    net, chance, pinned = build(trouble, 4 * pooled).to("sim:0"), random.Random(0), watch_pinning()
    wrap = partial(BalancedDataParallel, loss_fn=F.cross_entropy, pool_memory=pooled)
    for index in range(DEVICES) if pooled else ():
        simgpu.configure(index, memory=0.7 * MIB, peer_access=False)
    # Balancing soon leaves so small a model on one device, so a second wrapper has fixed shares.
    models = [
        wrap(net, range(DEVICES), **options)
        for options in ({}, {"shares": (2, 1, 2), "max_micro_batch": (None, 3, None)})
    ]
    for index in range(DEVICES):
        simgpu.configure(index, memory=64 * MIB)
    print("parameters on", ", ".join(sorted({str(p.device) for p in net.parameters()})))
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(1, steps + 1):
        train_step(models[step % 2], optimizer, trouble, chance)
        if step * STAGES // steps > (step - 1) * STAGES // steps:
            yield step, *reading(pinned)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=5000, help="default 5000")
    parser.add_argument("--pool-memory", action="store_true", help="pool the devices' memory")
    args = parser.parse_args()
    steps = args.steps
    if steps < 10 * STAGES:
        parser.error(f"--steps must be at least {10 * STAGES}, but is {steps}")
    simgpu.install(DEVICES)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", message=".*(is left out|makes BatchNorm normalise)")
    gc.disable()
    trouble, rows = Trouble(), []
    print("simulated devices\n  step  device bytes  host MiB  pinned MiB  threads")
    for step, device, host, pinned, threads in soak(steps, trouble, args.pool_memory):
        sizes = f"{device:12,}  {host / MIB:8.1f}  {pinned / MIB:10.1f}"
        print(f"{step:6}  {sizes}  {threads:7}", flush=True)
        rows.append((device, host, pinned, threads))
    print("injected:", ", ".join(f"{n} x {event}" for event, n in sorted(trouble.struck.items())))
    missed = False
    slacks = {"device memory": 0, "host memory": HOST_SLACK, "pinned memory": 0, "threads": 0}
    for (name, slack), column in zip(slacks.items(), zip(*rows, strict=True), strict=True):
        growth = max(column[1:]) - column[1]  # the first fifth of the run fills the caches
        missed |= show([(f"{name} grew by {growth:,} (at most {slack:,})", growth <= slack)])
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
