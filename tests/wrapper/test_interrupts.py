"""Ctrl-C at any moment leaves a call wholly applied, or not at all."""

import contextlib
import itertools
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from reference import Around, mlp, rand
from torch import nn

import balancedp
from balancedp.request import interrupts

from .checks import snapshot, unchanged

PACKAGE = str(Path(balancedp.__file__).parent)
ALONE = {"device_ids": (0,), "shares": None}


@pytest.fixture(autouse=True)
def pythons_own_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def stateful():
    layers = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5)).double()
    net = Around(lambda self, x: self.net(x) + self.calls.add_(1), layers)
    net.register_buffer("calls", torch.tensor(0))
    return net


def pressing(job, moments):
    """Ctrl-C comes at these of the package's lines on this thread. The result counts the lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) in moments:
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        job()
    finally:
        sys.settrace(None)
    return next(lines)


def reset(net, state):
    net.load_state_dict({name: state[name] for name in net.state_dict()})
    for name, parameter in net.named_parameters():
        parameter.grad = state[f"{name}.grad"].to(parameter.device, copy=True)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("forward_backward", {}),
        ("forward_backward", {"reduction": "gather"}),
        ("__call__", {}),
        ("__call__", ALONE),
    ],
)
@pytest.mark.parametrize("presses", [1, 10_000], ids=["once", "held down"])
def test_ctrl_c_at_any_line(sim, method, options, presses):
    net, x, y = stateful(), rand(16, 6), rand(16, 5)
    model = sim.wrap(net, loss_fn=F.mse_loss, **options)
    for _ in range(17):  # probes are rare by then
        model.forward_backward(x, target=y)
        getattr(model, method)(x, target=y)
    before = snapshot(net)

    def job():
        getattr(model, method)(x, target=y)

    lines = pressing(job, ())
    after, outcomes = snapshot(net), set()
    for moment in [*range(0, lines, lines // 12), *range(lines - 150, lines, 5)]:
        reset(net, before)
        try:
            assert pressing(job, range(moment, moment + presses)) <= moment  # a shorter call
        except KeyboardInterrupt:
            outcomes.add(applied := bool(net.calls.item() == after["calls"]))
            unchanged(net, after if applied else before)
    assert outcomes == {False, True}
    reset(net, before)
    job()
    unchanged(net, after)


def test_ctrl_c_during_a_rollback(sim):
    def body(self, x):
        output = self.net(x)
        if broken:
            raise ValueError
        return output

    def job():
        with pytest.raises(ValueError):
            model(x)

    net, x, broken = Around(body, stateful()), rand(16, 6), False
    model = sim.wrap(net, **ALONE)
    model(x)
    before, broken = snapshot(net), True
    lines = min(pressing(job, ()) for _ in range(3))
    for moment in range(lines - 120, lines):
        with contextlib.suppress(KeyboardInterrupt):
            assert pressing(job, [moment]) <= moment  # a shorter call
        unchanged(net, before)


@pytest.mark.parametrize("reduction", ["auto", "gather"])
def test_ctrl_c_between_two_gradients_lets_the_call_finish(rig, reduction):
    net, x, y = stateful(), rand(16, 6), rand(16, 5)
    model = rig.wrap(net, loss_fn=F.mse_loss, reduction=reduction)
    model.forward_backward(x, target=y)
    before = snapshot(net)
    model.forward_backward(x, target=y)
    after = snapshot(net)
    reset(net, before)
    net.net[1].bias.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        model.forward_backward(x, target=y)
    torch.testing.assert_close(snapshot(net), after)


def test_a_second_ctrl_c_ends_a_hook_that_hangs(monkeypatch):
    monkeypatch.setattr(interrupts, "_PATIENCE", 0.0)
    net, presses = mlp(), []

    def hang(_):
        for _ in range(1000):
            presses.append(signal.raise_signal(signal.SIGINT))

    model = balancedp.BalancedDataParallel(net, ["cpu", "cpu"], loss_fn=F.mse_loss)
    net[0].bias.register_hook(hang)
    with pytest.raises(KeyboardInterrupt):
        model.forward_backward(rand(8, 6), target=rand(8, 5))
    assert 0 < len(presses) < 1000


def test_a_handler_that_only_takes_note_runs_once_and_stops_nothing(sim):
    notes, net = [], mlp()
    model = sim.wrap(net, loss_fn=F.mse_loss)
    net[0].bias.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, lambda number, frame: notes.append(number))
    try:
        model.forward_backward(rand(8, 6), target=rand(8, 5))
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    assert notes == [signal.SIGINT] and all(p.grad is not None for p in net.parameters())


def test_the_module_itself_is_interrupted_at_once(sim):
    def body(self, x):
        if threading.current_thread() is threading.main_thread():
            self.net(x)
            signal.raise_signal(signal.SIGINT)
            pytest.fail("it went on")
        return self.net(x)

    net = Around(body, stateful())
    model, before = sim.wrap(net, **ALONE), snapshot(net)
    with pytest.raises(KeyboardInterrupt):
        model(rand(8, 6))
    unchanged(net, before)
