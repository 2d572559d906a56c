"""The balancer in real steps, on simulated devices whose clocks repeat exactly."""

import re

import pytest
import simgpu
import torch
from reference import Around, both_routes, rand, train
from torch import nn

BATCH = 64


@pytest.fixture(autouse=True)
def repeatable_time():
    simgpu.repeatable_time(True)


def slow_down(*slowdowns):
    for index, slowdown in enumerate(slowdowns):
        simgpu.configure(index, slowdown=slowdown)


def balanced(sim, devices=2, shares=None):
    """Few operations on many elements, so that the devices set the pace and the host does not."""
    return sim.wrap(nn.Linear(8, 8).double(), range(devices), shares, loss_fn=nn.MSELoss())


def run(model, route, steps, lengths=(120,)):
    """The sizes of each step."""
    history = []
    for step in range(steps):
        x = rand(BATCH, lengths[step % len(lengths)], 8)
        if route == "evaluate":
            with torch.no_grad():
                model(x, target=x).item()
        else:
            train(model, route, x, target=x).item()
        history.append(model.plan.sizes)
    return history


def near(sizes, *ideal):
    return all(abs(size - want) <= BATCH / 12 for size, want in zip(sizes, ideal, strict=True))


@pytest.mark.parametrize("route", ["call", "forward_backward", "evaluate"])
def test_it_is_balanced_by_step_five_and_then_keeps_still(sim, route):
    slow_down(450, 150)  # steps long enough that a pause of a busy host is a small part of one
    history = run(balanced(sim), route, 14)
    assert near(history[4], 16, 48), history
    assert len(set(history[7:])) == 1, history


def test_the_first_devices_backward_is_timed_without_its_wait_for_the_others(sim):
    """Autograd favours the nodes of whichever thread has made the most."""
    slow_down(30, 150)
    model = balanced(sim, shares=(1, 1))
    for _ in range(2000):
        torch.ones(1, requires_grad=True).neg()
    ratios = []
    for _ in range(8):
        run(model, "call", 1)
        fast, slow = model._runtime.steps.last.timer.timing().busy
        ratios.append(fast / slow)
    assert sorted(ratios)[-2] < 0.5, ratios


def test_three_devices(sim):
    slow_down(60, 120, 240)
    history = run(balanced(sim, 3), "forward_backward", 5)
    assert near(history[4], 37, 18, 9), history


@both_routes
def test_it_follows_a_change_within_ten_steps(sim, route):
    slow_down(50, 50)
    model = balanced(sim)
    assert near(run(model, route, 6)[-1], 32, 32)
    slow_down(50, 150)
    history = run(model, route, 10)
    assert near(history[-1], 48, 16), history


def test_batches_of_varying_length_do_not_unsettle_it(sim):
    slow_down(150, 50)
    history = run(balanced(sim), "forward_backward", 16, lengths=(120, 60, 160, 90, 200))
    assert near(history[-1], 16, 48), history
    assert len(set(history[8:])) == 1, history


def test_a_device_that_costs_more_than_it_gives_is_dropped(sim):
    slow_down(20, 20)
    simgpu.configure(1, link_bytes_per_s=2e4)
    model = sim.wrap(nn.Linear(8, 8).double(), shares=None, loss_fn=nn.MSELoss())
    x, history = rand(4, 16, 8).to("sim:0"), []
    for _ in range(10):
        model.forward_backward(x, target=x).item()
        history.append(model.plan.sizes)
    assert history[5:].count((4, 0)) >= 4, history
    assert "faster without sim:1" in model.report()


def test_a_plain_calls_time_includes_sending_the_outputs_gradients(sim):
    simgpu.configure(1, link_bytes_per_s=1e6)
    model = sim.wrap(nn.Linear(1, 8).double(), shares=(1, 1))
    model(rand(2, 1000, 1).to("sim:0")).sum().backward()
    assert model._runtime.steps.last.timer.timing().whole > 2 * 64_000 / 1e6  # there and back


def test_shares_turn_it_off(sim):
    slow_down(30, 10)
    model = balanced(sim, shares=(3, 1))
    assert set(run(model, "forward_backward", 5)) == {(48, 16)}
    assert "shares" in model.report()


@both_routes
def test_the_report_shows_share_speed_idle_time_and_memory(sim, route):
    slow_down(200, 600)
    simgpu.configure(1, name="Old card")
    model = balanced(sim, shares=(1, 1))
    assert "No call yet" in model.report() and "Old card" in model.report()
    row, readings = r"sim:\d.*? 32 +50% +1 +([\d,]+) +(\d+)% .*[KMG]i?B", []
    for _ in range(8):
        run(model, route, 1)
        rows = re.findall(row, model.report())
        readings.append([(int(speed.replace(",", "")), int(idle)) for speed, idle in rows])
    # A stall of the host only ever adds time, so the quickest step is the undisturbed one.
    (fast, fast_idle), (slow, slow_idle) = min(readings, key=lambda r: 1 / r[0][0] + 1 / r[1][0])
    assert fast / slow == pytest.approx(3, rel=0.3)
    assert fast_idle > 50 > slow_idle


@both_routes
@pytest.mark.parametrize("shares", [None, (3, 1)])
def test_a_steady_step_does_not_wait_for_the_devices(sim, route, shares):
    model = sim.wrap(nn.Linear(6, 5).double(), shares=shares, loss_fn=nn.CrossEntropyLoss())
    x, y = rand(32, 6).to("sim:0"), torch.randint(5, (32,)).to("sim:0")
    waits = []
    for _ in range(50):
        simgpu.reset_stats()
        train(model, route, x, target=y)
        waits.append(simgpu.stats(0).host_syncs + simgpu.stats(1).host_syncs)
    assert waits[30:].count(0) >= 17, waits


@pytest.mark.parametrize("values", [1 << 16, 1 << 18], ids=["kept later", "kept at once"])
def test_the_first_copy_of_frozen_weights_is_no_reason_to_shun_a_device(sim, values):
    net = Around(lambda self, x: self.net(x.repeat(1, 2000, 1))[:, :1], nn.Linear(8, 8).double())
    net.base = nn.Parameter(rand(values), requires_grad=False)
    net.adapter = nn.Parameter(rand(values // 32))
    model = sim.wrap(net, shares=None, loss_fn=nn.MSELoss())
    slow_down(10, 10)
    simgpu.configure(1, link_bytes_per_s=values * 8 / 0.1)
    history = run(model, "forward_backward", 8, lengths=(1,))
    assert min(second for _, second in history) > BATCH / 3, history
