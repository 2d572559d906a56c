"""A short form of bench/soak.py."""

import gc
import random
import threading

import pytest
import torch
from reference import both_routes, mlp, rand, train
from torch import nn

from .scarcity import Saboteur, out_of_memory


def holdings():
    tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
    # Python lists autograd's own fixed threads only once they have run some of its code.
    threads = {t for t in threading.enumerate() if not isinstance(t, threading._DummyThread)}
    return [torch.sim.memory_allocated(k) for k in range(3)], tensors, threads


@both_routes
@pytest.mark.filterwarnings("ignore:.*(is left out|makes BatchNorm normalise)")
def test_failures_leave_memory_and_threads_flat(sim, route):
    saboteur, chance = Saboteur(), random.Random(0)
    net = saboteur.around(nn.Sequential(nn.BatchNorm1d(6), mlp()).double())
    model = sim.wrap(net, (0, 1, 2), (2, 1, 1), loss_fn=nn.MSELoss())
    optimizer = torch.optim.Adam(net.parameters())

    def step():
        victim, fatal = chance.randrange(12), chance.random() < 0.3
        where = "forward" if route == "call" else chance.choice(["forward", "backward"])
        saboteur.error = LookupError if fatal else out_of_memory
        saboteur.arm(lambda place, nth, size: (place, nth) == (victim, 0) and where)
        try:
            train(model, route, rand(17, 6), target=rand(17, 5))
        except LookupError:
            assert all(p.grad is None for p in net.parameters())
        optimizer.step()
        optimizer.zero_grad()
        return saboteur.failures

    train(model, route, rand(17, 6), target=rand(17, 5))
    for _ in range(10):
        step()
    gc.collect()
    gc.disable()
    try:
        before = holdings()
        failures = sum(step() for _ in range(100))
        assert holdings() == before
    finally:
        gc.enable()
    assert failures > 10
