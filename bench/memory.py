"""Memory planning and automatic accumulation, on simulated devices.

    python bench/memory.py [scenario ...]

Only `speed` depends on timing: it gives ratios from one interleaved run, and wants a quiet
machine. The exit status is 1 if a target is missed.
"""

import argparse
import copy
import gc
import re
import statistics
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet18

from balancedp import BalancedDataParallel

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import simgpu
from suite.models import Transformer
from suite.workloads import cross_entropy

MIB = 1 << 20
ROUTES = ("forward_backward", "plain call")
DEVICES = 3


class Tokens(nn.Module):
    """Large activations, few weights and little arithmetic. A sample is (length, 8)."""

    def __init__(self, width=32):
        super().__init__()
        hidden = (m for _ in range(4) for m in (nn.Tanh(), nn.Linear(width, width)))
        self.net = nn.Sequential(nn.Linear(8, width), *hidden)

    def forward(self, x):
        return self.net(x).mean(1)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(128, 10)
        self.layers = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)).mean(1))


def batch(size, length=256):
    return torch.randn(size, length, 8), torch.randint(32, (size,))


def wrap(net, devices, **options):
    net = copy.deepcopy(net).to("sim:0")
    return BalancedDataParallel(net, range(devices), loss_fn=F.cross_entropy, **options)


def step(model, route, x, y):
    model.zero_grad()
    if route == "forward_backward":
        model.forward_backward(x, target=y)
    else:
        model(x, target=y).backward()


def bare_step(net, x, y):
    net.zero_grad()
    F.cross_entropy(net(x.to("sim:0")), y.to("sim:0")).backward()


def peaks(action):
    """The most bytes in use on each device, as its allocator counts them."""
    gc.collect()
    for index in range(DEVICES):
        torch.sim.reset_peak_memory_stats(index)
    action()
    return [torch.sim.max_memory_allocated(index) for index in range(DEVICES)]


def memory_for(net, data):
    """What the bare module needs for one step on `data`, its weights included."""
    return peaks(partial(bare_step, copy.deepcopy(net).to("sim:0"), *data))[0]


def set_memory(*capacities):
    gc.collect()
    for index, capacity in enumerate(capacities):
        simgpu.configure(index, memory=int(capacity))


def fits(action):
    try:
        action()
    except torch.OutOfMemoryError:
        return False
    finally:
        gc.collect()
    return True


def largest(works, most):
    """The largest size up to `most` that works, by bisection."""
    low, high = 0, most + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if works(middle) else (low, middle)
    return low


def gradient_error(model, net, x, y):
    """Relative to the largest gradient of the bare module, on the CPU with the whole batch."""
    net.zero_grad()
    F.cross_entropy(net(x), y).backward()
    ours, theirs = (torch.cat([p.grad.cpu().ravel() for p in m.parameters()]) for m in (model, net))
    return float((ours - theirs).abs().max() / theirs.abs().max())


def show(text, met):
    print(f"  {text}: {'met' if met else 'MISSED'}", flush=True)
    return met


def large_batch():
    """A batch of 2,048 on two devices that hold 8 samples each"""
    net, (x, y) = Tokens(), batch(2048, 1024)
    set_memory(*[memory_for(net, batch(9, 1024)) - 1] * 2)
    held = largest(lambda size: fits(partial(memory_for, net, (x[:size], y[:size]))), 16)
    yield show(f"the bare module fits {held} samples on one device (target 8)", held == 8)
    for route in ROUTES:
        model = wrap(net, 2, shares=(1, 1))
        step(model, route, x, y)
        passes = " + ".join(f"{len(own)} of up to {max(own)}" for own in model.plan.micro_batches)
        error = gradient_error(model, net, x, y)
        yield show(f"{route}: passes {passes}, gradient error {error:.0e} (< 1e-4)", error < 1e-4)


def flat_peak():
    """Peak memory when the batch grows tenfold, on two devices of 8 MiB"""
    net = Tokens()
    set_memory(8 * MIB, 8 * MIB)
    for route in ROUTES:
        model = wrap(net, 2, shares=(1, 1))
        small, large = (max(peaks(partial(step, model, route, *batch(n)))) for n in (512, 5120))
        yield show(
            f"{route}: {small / MIB:.2f} MiB at 512, {large / MIB:.2f} MiB at 5,120, "
            f"{large / small:.2f}x (at most 1.10x)",
            large <= 1.1 * small,
        )


def accumulate(net, size, x, y):
    net.zero_grad()
    for part, labels in zip(x.split(size), y.split(size), strict=True):
        part, labels = (t.to("sim:0", non_blocking=True) for t in (part, labels))
        (F.cross_entropy(net(part), labels) * (len(part) / len(x))).backward()


def speed():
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
    seconds = {name: [] for name in runs}
    for _ in range(5):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            torch.accelerator.synchronize(0)
            seconds[name].append(time.perf_counter() - start)
    best = min(loops, key=lambda size: statistics.median(seconds[size]))
    fused, plain = (
        statistics.median(a / b for a, b in zip(seconds[route], seconds[best], strict=True))
        for route in ROUTES
    )
    pieces = max(model.plan.micro_batches[0])
    print(f"  by hand, pieces of up to {most} fit and {best} is fastest; ours have {pieces}")
    yield show(f"forward_backward takes {fused:.3f}x the time (at most 1.05x)", fused <= 1.05)
    print(f"  a plain call, which computes each forward twice, takes {plain:.3f}x (no target)")


def pass_needs(model):
    """From the report's row for the first device."""
    number, unit = re.search(r"([\d.]+) ([KMG])iB", model.report().splitlines()[1]).groups()
    return float(number) * 1024 ** (1 + "KMG".index(unit))


def estimate():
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
            yield show(
                f"{name}, batch {size}: {pass_needs(model) / MIB:.1f} MiB against "
                f"{real / MIB:.1f} MiB, {error:+.1%} (within 15%)",
                abs(error) <= 0.15,
            )


def unequal_memory():
    """The largest batch on devices with 24, 11 and 11 MiB"""
    simgpu.enable_stock_data_parallel()
    net, (x, y) = Tokens(), batch(4096)
    set_memory(24 * MIB, 11 * MIB, 11 * MIB)
    stock = nn.DataParallel(copy.deepcopy(net).to("sim:0"), [0, 1, 2])

    def stock_step(size):
        stock.zero_grad()
        F.cross_entropy(stock(x[:size]), y[:size].to("sim:0")).backward()

    def in_one_pass(size):
        model = wrap(net, 3, shares=(24, 11, 11))
        step(model, "plain call", x[:size], y[:size])
        return max(map(len, model.plan.micro_batches)) == 1

    theirs = largest(lambda size: fits(partial(stock_step, size)), 511)
    print(f"  nn.DataParallel: {theirs}")
    ours = largest(in_one_pass, 511)
    yield show(f"ours in one pass, shares=(24, 11, 11): {ours} (more than stock)", ours > theirs)
    for route in ROUTES:
        model = wrap(net, 3)
        step(model, route, x, y)
        error = gradient_error(model, net, x, y)
        yield show(
            f"ours with no options, {route}: {len(x):,}, the largest tried, "
            f"gradient error {error:.0e} (< 1e-4)",
            error < 1e-4,
        )


def vocabulary():
    """The first device's peak, for 12 layers and 65 words for each channel, as in GPT-2."""
    net = Transformer(32, 12, 2080, 64, 2080, 64).to("sim:0")
    x, y = (torch.randint(2080, (24, 64)).to("sim:0") for _ in range(2))

    def peak(run):
        run()
        net.zero_grad()
        gc.collect()
        torch.sim.reset_peak_memory_stats(0)
        run()
        net.zero_grad()
        return torch.sim.max_memory_allocated(0) / MIB

    simgpu.enable_stock_data_parallel()
    met = []
    for shares in ((1, 1), (2.44, 1), (3, 1.95, 1)):
        ids = list(range(len(shares)))
        stock = peak(lambda ids=ids: cross_entropy(nn.DataParallel(net, ids)(x), y).backward())
        model = BalancedDataParallel(net, ids, loss_fn=cross_entropy, shares=shares)
        ours = peak(partial(model.forward_backward, x, target=y))
        met.append(ours < stock)
        verdict = "met" if met[-1] else "MISSED"
        print(f"  shards {model.plan.sizes}: {ours:.1f} MiB, stock {stock:.1f} MiB: {verdict}")
    return met


SCENARIOS = {
    f.__name__: f for f in (large_batch, flat_peak, speed, estimate, unequal_memory, vocabulary)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenario", nargs="*", help=f"of {', '.join(SCENARIOS)} (default: all)")
    names = parser.parse_args().scenario or list(SCENARIOS)
    if unknown := [name for name in names if name not in SCENARIOS]:
        parser.error(f"unknown scenario {unknown[0]!r}; choose from {', '.join(SCENARIOS)}")
    warnings.filterwarnings("ignore", message=r"\s*There is an imbalance")
    simgpu.install(DEVICES)
    results = []
    for name in names:
        torch.manual_seed(0)
        print(f"{name} (simulated): {SCENARIOS[name].__doc__}", flush=True)
        results += SCENARIOS[name]()
        gc.collect()
        simgpu.repeatable_time(False)
        simgpu.reset()
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
