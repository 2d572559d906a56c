"""This script checks memory planning and automatic accumulation, on simulated devices.

    python bench/memory.py [part ...]

Only `speed` depends on timing: it gives ratios from one interleaved run, and wants a quiet
machine. The exit status is 1 if a target is missed.
"""

import copy
import gc
import re
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common.models import Transformer, cross_entropy
from common.racing import Step, median_ratio, race_steps
from common.script import Findings, parse_parts, show
from common.simulator import simgpu
from torch import Tensor, nn
from torchvision.models import resnet18

from balancedp import BalancedDataParallel

MIB = 1 << 20
ROUTES = ("forward_backward", "plain call")
DEVICES = 3


class Tokens(nn.Module):
    """This network has large activations and little arithmetic. A sample is (length, 8)."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        hidden = (m for _ in range(4) for m in (nn.Tanh(), nn.Linear(width, width)))
        self.net = nn.Sequential(nn.Linear(8, width), *hidden)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x).mean(1)


class Encoder(nn.Module):
    """This is a small transformer that classifies a sequence."""

    def __init__(self) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(128, 10)
        self.layers = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.embed(tokens)).mean(1))


def batch(size: int, length: int = 256) -> tuple[Tensor, Tensor]:
    return torch.randn(size, length, 8), torch.randint(32, (size,))


def wrap(net: nn.Module, devices: int, **options: Any) -> BalancedDataParallel:
    net = copy.deepcopy(net).to("sim:0")
    return BalancedDataParallel(net, range(devices), loss_fn=F.cross_entropy, **options)


def step(model: BalancedDataParallel, route: str, x: Tensor, y: Tensor) -> None:
    model.zero_grad()
    if route == "forward_backward":
        model.forward_backward(x, target=y)
    else:
        model(x, target=y).backward()


def bare_step(net: nn.Module, x: Tensor, y: Tensor) -> None:
    net.zero_grad()
    F.cross_entropy(net(x.to("sim:0")), y.to("sim:0")).backward()


def peaks(action: Step) -> list[int]:
    """The most bytes in use on each device, as its allocator counts them."""
    gc.collect()
    for index in range(DEVICES):
        torch.sim.reset_peak_memory_stats(index)
    action()
    return [torch.sim.max_memory_allocated(index) for index in range(DEVICES)]


def memory_for(net: nn.Module, data: tuple[Tensor, Tensor]) -> int:
    """What the bare module needs for one step on `data`, its weights included."""
    return peaks(partial(bare_step, copy.deepcopy(net).to("sim:0"), *data))[0]


def set_memory(*capacities: float) -> None:
    gc.collect()
    for index, capacity in enumerate(capacities):
        simgpu.configure(index, memory=int(capacity))


def fits(action: Step) -> bool:
    try:
        action()
    except torch.OutOfMemoryError:
        return False
    finally:
        gc.collect()
    return True


def largest(works: Callable[[int], bool], most: int) -> int:
    """The largest size up to `most` that works, by bisection."""
    low, high = 0, most + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if works(middle) else (low, middle)
    return low


def gradient_error(model: nn.Module, net: nn.Module, x: Tensor, y: Tensor) -> float:
    """Relative to the largest gradient of the bare module, on the CPU with the whole batch."""
    net.zero_grad()
    F.cross_entropy(net(x), y).backward()
    ours, theirs = (torch.cat([p.grad.cpu().ravel() for p in m.parameters()]) for m in (model, net))
    return float((ours - theirs).abs().max() / theirs.abs().max())


def large_batch(_: int) -> Findings:
    """A batch of 2,048 on two devices that hold 8 samples each"""
    net, (x, y) = Tokens(), batch(2048, 1024)
    set_memory(*[memory_for(net, batch(9, 1024)) - 1] * 2)
    held = largest(lambda size: fits(partial(memory_for, net, (x[:size], y[:size]))), 16)
    yield f"the bare module fits {held} samples on one device (target 8)", held == 8
    for route in ROUTES:
        model = wrap(net, 2, shares=(1, 1))
        step(model, route, x, y)
        passes = " + ".join(f"{len(own)} of up to {max(own)}" for own in model.plan.micro_batches)
        error = gradient_error(model, net, x, y)
        yield f"{route}: passes {passes}, gradient error {error:.0e} (< 1e-4)", error < 1e-4


def flat_peak(_: int) -> Findings:
    """Peak memory when the batch grows tenfold, on two devices of 8 MiB"""
    net = Tokens()
    set_memory(8 * MIB, 8 * MIB)
    for route in ROUTES:
        model = wrap(net, 2, shares=(1, 1))
        small, large = (max(peaks(partial(step, model, route, *batch(n)))) for n in (512, 5120))
        yield (
            f"{route}: {small / MIB:.2f} MiB at 512, {large / MIB:.2f} MiB at 5,120, "
            f"{large / small:.2f}x (at most 1.10x)",
            large <= 1.1 * small,
        )


def accumulate(net: nn.Module, size: int, x: Tensor, y: Tensor) -> None:
    net.zero_grad()
    for part, labels in zip(x.split(size), y.split(size), strict=True):
        part, labels = (t.to("sim:0", non_blocking=True) for t in (part, labels))
        (F.cross_entropy(net(part), labels) * (len(part) / len(x))).backward()


def speed(rounds: int) -> Findings:
    """Automatic micro-batching against hand-written accumulation, on one device of 8 MiB"""
    net, (x, y) = Tokens(), (t.pin_memory() for t in batch(256))
    model = wrap(net, 1)
    set_memory(8 * MIB)
    most = largest(lambda size: fits(partial(accumulate, model.module, size, x, y)), len(x))
    loops = {size: partial(accumulate, model.module, size, x, y) for size in (most, most // 2)}
    runs = {**loops, **{route: partial(step, model, route, x, y) for route in ROUTES}}
    for run in [*runs.values()] * 2:
        run()
    simgpu.repeatable_time(True)
    simgpu.configure(0, slowdown=8)
    seconds = race_steps(runs, rounds, wait=partial(torch.accelerator.synchronize, 0))
    best = min(loops, key=lambda size: statistics.median(seconds[size]))
    fused, plain = (median_ratio(seconds[route], seconds[best]) for route in ROUTES)
    pieces = max(model.plan.micro_batches[0])
    yield f"by hand, pieces of up to {most} fit and {best} is fastest; ours have {pieces}", None
    yield f"forward_backward takes {fused:.3f}x the time (at most 1.05x)", fused <= 1.05
    yield f"a plain call, which computes each forward twice, takes {plain:.3f}x (no target)", None


def pass_needs(model: BalancedDataParallel) -> float:
    """From the report's row for the first device."""
    number, unit = re.search(r"([\d.]+) ([KMG])iB", model.report().splitlines()[1]).groups()
    return float(number) * 1024 ** (1 + "KMG".index(unit))


def estimate(_: int) -> Findings:
    """report()'s "pass needs" against the allocator's peak in the bare module's step"""
    cases = {
        "ResNet-18, 96x96": (resnet18(num_classes=10), lambda n: torch.randn(n, 3, 96, 96)),
        "transformer, 128 tokens": (Encoder(), lambda n: torch.randint(1000, (n, 128))),
    }
    for name, (net, inputs) in cases.items():
        model = wrap(net, 1)
        for size in (8, 48):
            x, y = inputs(size), torch.randint(10, (size,))
            step(model, "forward_backward", x, y)
            model.zero_grad()
            gc.collect()
            before = torch.sim.memory_allocated(0)
            real = peaks(partial(bare_step, model.module, x, y))[0] - before
            error = pass_needs(model) / real - 1
            yield (
                f"{name}, batch {size}: {pass_needs(model) / MIB:.1f} MiB against "
                f"{real / MIB:.1f} MiB, {error:+.1%} (within 15%)",
                abs(error) <= 0.15,
            )


def unequal_memory(_: int) -> Findings:
    """The largest batch on devices with 24, 11 and 11 MiB"""
    simgpu.enable_stock_data_parallel()
    net, (x, y) = Tokens(), batch(4096)
    set_memory(24 * MIB, 11 * MIB, 11 * MIB)
    stock = nn.DataParallel(copy.deepcopy(net).to("sim:0"), [0, 1, 2])

    def stock_step(size: int) -> None:
        stock.zero_grad()
        F.cross_entropy(stock(x[:size]), y[:size].to("sim:0")).backward()

    def in_one_pass(size: int) -> bool:
        model = wrap(net, 3, shares=(24, 11, 11))
        step(model, "plain call", x[:size], y[:size])
        return max(map(len, model.plan.micro_batches)) == 1

    theirs = largest(lambda size: fits(partial(stock_step, size)), 511)
    yield f"nn.DataParallel: {theirs}", None
    ours = largest(in_one_pass, 511)
    yield f"ours in one pass, shares=(24, 11, 11): {ours} (more than stock)", ours > theirs
    for route in ROUTES:
        model = wrap(net, 3)
        step(model, route, x, y)
        error = gradient_error(model, net, x, y)
        yield (
            f"ours with no options, {route}: {len(x):,}, the largest tried, "
            f"gradient error {error:.0e} (< 1e-4)",
            error < 1e-4,
        )


def vocabulary(_: int) -> Findings:
    """The first device's peak, for 12 layers and 65 words for each channel, as in GPT-2."""
    net = Transformer(32, 12, 2080, 64, 2080, 64).to("sim:0")
    x, y = (torch.randint(2080, (24, 64)).to("sim:0") for _ in range(2))

    def peak(run: Step) -> float:
        run()
        net.zero_grad()
        gc.collect()
        torch.sim.reset_peak_memory_stats(0)
        run()
        net.zero_grad()
        return torch.sim.max_memory_allocated(0) / MIB

    simgpu.enable_stock_data_parallel()
    for shares in ((1, 1), (2.44, 1), (3, 1.95, 1)):
        ids = list(range(len(shares)))
        stock = peak(lambda ids=ids: cross_entropy(nn.DataParallel(net, ids)(x), y).backward())
        model = BalancedDataParallel(net, ids, loss_fn=cross_entropy, shares=shares)
        ours = peak(partial(model.forward_backward, x, target=y))
        yield f"shards {model.plan.sizes}: {ours:.1f} MiB, stock {stock:.1f} MiB", ours < stock


PARTS = {
    f.__name__: f for f in (large_batch, flat_peak, speed, estimate, unequal_memory, vocabulary)
}


def main() -> int:
    names, rounds = parse_parts(__doc__, PARTS, 5)
    warnings.filterwarnings("ignore", message=r"\s*There is an imbalance")
    simgpu.install(DEVICES)
    missed = False
    for name in names:
        torch.manual_seed(0)
        print(f"{name} (simulated): {PARTS[name].__doc__}", flush=True)
        missed |= show(PARTS[name](rounds))
        gc.collect()
        simgpu.repeatable_time(False)
        simgpu.reset()
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
