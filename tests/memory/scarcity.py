"""Models that want memory, devices that lack it, and failures on demand."""

import contextlib
import gc
import threading
from collections import Counter

import simgpu
import torch
from reference import Around, mlp
from torch import nn

from balancedp.runtime import workers

MIB = 1 << 20


def hungry(width=64):
    """About 1 MiB of activations for each sample of shape (256, 6), and tiny weights."""
    hidden = (m for _ in range(6) for m in (nn.Tanh(), nn.Linear(width, width)))
    net = nn.Sequential(nn.Linear(6, width), *hidden).double()
    return Around(lambda self, x: self.net(x).mean(1), net)


def heavy():
    """4 MiB of weights in 8 tensors, and about 20 KiB for each sample of shape (256,)."""
    layers = (m for _ in range(8) for m in (nn.Linear(256, 256, bias=False), nn.Tanh()))
    return nn.Sequential(*layers).double()


def limit(index, mebibytes):
    """Leaves this much free on a simulated device."""
    gc.collect()
    simgpu.configure(index, memory=torch.sim.memory_allocated(index) + int(mebibytes * MIB))


@contextlib.contextmanager
def never_out_of_memory():
    """Fails if a device refused an allocation, even one that the wrapper got over."""

    def refusals():
        return [torch.sim.memory_stats(k)["num_ooms"] for k in range(torch.sim.device_count())]

    before = refusals()
    yield
    assert refusals() == before


def peak_during(action, index):
    """The most bytes that `action` added to a simulated device."""
    before = torch.sim.memory_allocated(index)
    torch.sim.reset_peak_memory_stats(index)
    action()
    return torch.sim.max_memory_allocated(index) - before


def worker():
    """The position in device_ids of the worker that runs this code; None elsewhere."""
    name = threading.current_thread().name
    if name.startswith("balancedp-"):
        return int(name.split("-")[1].split("_")[0])
    return 0 if getattr(workers._thread, "owners", ()) else None  # the caller, for one device


def out_of_memory():
    return torch.OutOfMemoryError("out of memory")


class Saboteur:
    """Fails the passes for which `rule(place, nth, size)` says "forward" or "backward".

    `nth` counts a worker's passes from 0, since `arm`. A failure in backward comes when the last
    layer has its gradient and the first has not.
    """

    # Its counts are meant to follow each pass. The wrapper would warn of that in a `__dict__`.
    __slots__ = "error", "failures", "passes", "rule"

    def __init__(self, error=out_of_memory):
        self.error = error
        self.arm(lambda place, nth, size: None)

    def arm(self, rule):
        self.rule, self.passes, self.failures = rule, Counter(), 0

    def around(self, net=None):
        def body(module, x):
            place = worker()
            verdict = None if place is None else self.rule(place, self.passes[place], len(x))
            self.passes[place] += 1
            hidden = module.net[:-1](x)
            if verdict == "forward":
                self._fail()
            if verdict == "backward" and hidden.requires_grad:
                hidden.register_hook(lambda grad: self._fail())
            return module.net[-1](hidden)

        return Around(body, mlp() if net is None else net)

    def _fail(self):
        self.failures += 1
        raise self.error()
