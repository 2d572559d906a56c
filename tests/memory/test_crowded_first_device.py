"""What trains on the first device alone also trains with more devices."""

import gc

import pytest
import simgpu
import torch
from reference import Around, both_routes, rand, same, same_gradients, twins
from torch import nn

from .scarcity import limit, peak_during

pytestmark = pytest.mark.filterwarnings("ignore:.*(is left out|takes the whole batch)")


def layers():
    net = nn.Sequential(*[nn.Linear(128, 128) for _ in range(8)]).double()
    return Around(lambda self, x: self.net(x).square().mean(), net)


def train(model, route, batches, accumulate):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for k, x in enumerate(batches):
        if k % accumulate == 0:
            optimizer.step(), optimizer.zero_grad()
        model(x).mean().backward() if route == "call" else model.forward_backward(x)


def leave_room_for_the_bare_module(batches, accumulate, factor):
    gc.collect()
    there = (x.to("sim:0") for x in batches)
    peak = peak_during(lambda: train(layers().to("sim:0"), "call", there, accumulate), 0)
    gc.collect()
    simgpu.configure(0, memory=torch.sim.memory_allocated(0) + int(factor * peak))


@both_routes
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("factor", [1.05, 1.3, 1.6])
@pytest.mark.parametrize("devices", [2, 4])
def test_more_devices_never_fit_less(sim, route, accumulate, factor, devices):
    batches = [rand(8, 128) for _ in range(6)]
    leave_room_for_the_bare_module(batches, accumulate, factor)
    net, twin = twins(layers())
    train(sim.wrap(net, range(devices), None), route, batches, accumulate)
    train(twin, "call", batches, accumulate)
    same_gradients(net, twin)


def test_it_says_so_and_a_scalar_keeps_its_entries(sim):
    net, twin = twins(layers())
    model, x = sim.wrap(net), rand(8, 128)
    limit(0, 1.3)
    with pytest.warns(UserWarning, match="most memory first in device_ids"):
        same(model(x), twin(x).expand(2))
    assert model.plan.sizes == (8, 0)


def test_a_failure_in_the_bare_backward_loses_nothing(sim):
    net, twin = twins(layers())
    model, x = sim.wrap(net), rand(8, 128)
    model.forward_backward(x), twin(x).backward()
    limit(0, 0.4)
    model.forward_backward(x), twin(x).backward()
    assert model.plan.sizes == (8, 0)
    net.net[0].weight.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.forward_backward(x)
    same_gradients(net, twin)
