"""Models whose weights are most of their memory, and devices that are too small for them."""

import gc

import simgpu
import torch
from reference import Around
from torch import nn

from balancedp import BalancedDataParallel

WIDTH, LAYERS = 128, 12
WEIGHTS = LAYERS * WIDTH * (WIDTH + 1) * 8  # bytes


def residual(self, x):
    for layer in self.net:
        x = x + layer(x).tanh() / 4
    return x


def tower(body=residual, *, frozen=(), layers=LAYERS):
    net = Around(body, nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers)).double())
    for k in frozen:
        net.net[k].weight.requires_grad_(False)
    return net


def limit(*multiples, of=WEIGHTS):
    """Each simulated device gets this many times the weights' bytes free."""
    gc.collect()
    for index, multiple in enumerate(multiples):
        simgpu.configure(index, memory=torch.sim.memory_allocated(index) + int(multiple * of))


def pooled(net, ids=(0, 1), shares=(3, 1), **options):
    return BalancedDataParallel(net, list(ids), shares=shares, pool_memory=True, **options)


def owners(net):
    return {str(p.device) for p in net.parameters()}


def slow_links(*, peers=False):
    for index in range(4):
        simgpu.configure(index, slowdown=1, link_bytes_per_s=3e8 / (1 + index), peer_access=peers)
