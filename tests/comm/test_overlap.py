"""Weights and gradients that are large enough to travel on side streams."""

import gc

import pytest
import simgpu
import torch
from memory.scarcity import Saboteur, peak_during
from reference import Around, both_routes, rand, same, same_gradients, train, twins
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from balancedp.comm import side_streams

pytestmark = pytest.mark.filterwarnings("ignore:Copies between")
FOUR = {"device_ids": (0, 1, 2, 3), "shares": (3, 1, 2, 2)}


def wide(layers=5):
    """About 75 KiB of weights in each layer."""
    return nn.Sequential(
        *(m for _ in range(layers) for m in (nn.Linear(96, 96), nn.Tanh()))
    ).double()


def check_steps(model, twin, route="forward_backward", loss_fn=F.mse_loss, x=None, y=None):
    """With no wait between the steps, which would hide a race."""
    x = rand(64, 96) if x is None else x
    y = rand(64, 96) if y is None else y
    home = next(model.parameters()).device
    on_device = x.to(home), y.to(home)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    for _ in range(3):
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        loss = train(model, route, on_device[0], target=on_device[1])
        expected = loss_fn(twin(x), y)
        expected.backward()
    same(loss, expected)
    same_gradients(model.module, twin)


@both_routes
@pytest.mark.parametrize(
    ("ids", "shares"),
    [((0, 1), (3, 1)), ((0, 1, 2, 3), (3, 1, 2, 2)), ((2, 0, 1, 1), (0, 1, 2, 2))],
    ids=str,
)
def test_every_route_gives_the_bare_modules_gradients(sim, links, route, ids, shares):
    net, twin = twins(wide())
    check_steps(sim.wrap(net, ids, shares, loss_fn=F.mse_loss), twin, route)


@both_routes
@pytest.mark.parametrize("cap", [None, 5])
def test_weights_by_labels_and_tensors_of_every_size_and_layout(rig, route, cap):
    def body(self, x):
        image = self.conv(self.net(x).view(-1, 24, 2, 2))
        return self.head(image.flatten(1)) * self.gain

    net = Around(body, wide(2))
    net.conv = nn.Conv2d(24, 150, 3, padding=1).double().to(memory_format=torch.channels_last)
    net.head, net.gain = nn.Linear(600, 500).double(), nn.Parameter(rand(()))
    net.unused = nn.Parameter(rand(7))
    net, twin = twins(net)
    labels = torch.randint(500, (64,)).masked_fill(torch.arange(64) % 7 < 3, -100)
    model = rig.wrap(net, **FOUR, loss_fn=F.cross_entropy, max_micro_batch=cap)
    check_steps(model, twin, route, F.cross_entropy, y=labels)


def test_a_weight_that_backward_reaches_twice(sim):
    def body(self, x):
        hidden = self.net[0](x)
        for _ in range(2):
            hidden = checkpoint(self.net[1:], hidden, use_reentrant=True)
        return hidden

    net, twin = twins(Around(body, wide()))
    check_steps(sim.wrap(net, loss_fn=F.mse_loss), twin)


def test_half_precision_sums_of_micro_batches(sim):
    net, twin = twins(wide(12).bfloat16())
    model = sim.wrap(net, loss_fn=F.mse_loss, max_micro_batch=8)
    x, y = rand(64, 96).bfloat16(), rand(64, 96).bfloat16()
    model.forward_backward(x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin, 2e-2)


def test_a_retry_forgets_the_buckets_that_had_left(sim):
    saboteur = Saboteur()
    body = wide()
    net, twin = twins(nn.Sequential(nn.Linear(96, 96).double(), body))
    model = sim.wrap(saboteur.around(net), loss_fn=F.mse_loss)
    check_steps(model, twin)
    saboteur.arm(lambda place, nth, size: (place, size) == (1, 16) and "backward")
    check_steps(model, twin)
    assert saboteur.failures == 1 and model.plan.micro_batches[1] == (8, 8)


def test_gradients_leave_before_backward_has_ended(sim):
    sent = []

    def body(self, x):
        hidden = self.net[0](x)
        if hidden.requires_grad and x.device.index == 1:
            hidden.register_hook(lambda _: sent.append(simgpu.stats(1).bytes_out))
        return self.net[1:](hidden)

    net = Around(body, wide(8))
    model = sim.wrap(net, loss_fn=F.mse_loss)
    for _ in range(3):
        simgpu.reset_stats()
        model.forward_backward(rand(64, 96), target=rand(64, 96))
    assert sent[-1] > 0.6 * sum(p.nbytes for p in net.parameters())


def test_the_first_device_sends_the_weights_once_for_all_others(sim, links):
    net = wide()
    model, x = sim.wrap(net, **FOUR), rand(8, 96)
    with torch.no_grad():
        model(x)
        simgpu.reset_stats()
        model(x)
    weights = sum(p.nbytes for p in net.parameters())
    copies = 1 if links in ("peers", "no peers") else 2  # a chain of peers, and the host
    assert simgpu.stats(0).bytes_out == pytest.approx(copies * weights, rel=0.05)
    assert [simgpu.stats(k).bytes_in for k in (1, 2, 3)] == pytest.approx([weights] * 3, rel=0.05)


def test_the_race_checker_would_see_a_missing_wait(sim, monkeypatch):
    monkeypatch.setattr(side_streams.AsyncCopy, "receive", lambda self: self._copy)
    monkeypatch.setattr(
        "balancedp.runtime.replicas.ReplicaSet.join", lambda *_: None
    )  # it waits too
    model = sim.wrap(wide(), loss_fn=F.mse_loss)
    model.forward_backward(rand(64, 96), target=rand(64, 96))
    assert simgpu.races()
    simgpu.reset()


def test_waiting_gradients_take_little_of_the_first_devices_memory(sim):
    net = wide(40)
    model, x = sim.wrap(net, **FOUR, loss_fn=F.mse_loss), rand(8, 96)
    model.forward_backward(x, target=x)
    model.zero_grad()
    gc.collect()
    peak = peak_during(lambda: model.forward_backward(x, target=x), 0)
    assert peak < 4.5 * sum(p.nbytes for p in net.parameters())


def test_the_callers_streams_and_device_stay_current(sim):
    net, twin = twins(wide())
    model = sim.wrap(net, **FOUR, loss_fn=F.mse_loss)
    torch.accelerator.synchronize(0)
    with torch.Stream(sim.device(0)):
        before = [torch.accelerator.current_stream(k) for k in range(4)]
        check_steps(model, twin)
        assert [torch.accelerator.current_stream(k) for k in range(4)] == before
        assert torch.accelerator.current_device_index() == 0
        torch.accelerator.synchronize(0)
