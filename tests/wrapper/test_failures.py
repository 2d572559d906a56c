"""A failed call loses nothing, and the wrapper leaves nothing behind."""

import contextlib
import gc
import signal
import threading
import time
import types
import warnings
import weakref

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import Around, both_routes, mlp, rand, same_gradients, train, twins
from torch import nn

from .checks import snapshot, unchanged

LAST_SHARD = 10  # of 40 samples at 3:1; no probe has as many


class Fragile(nn.Module):
    """It writes a buffer and a parameter, and then calls `trouble` at the given `stage`."""

    def __init__(self):
        super().__init__()
        self.net, self.stage, self.trouble = mlp(), None, None
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        self.net[2].bias.data.mul_(0.5)
        output = self.net(x)
        if len(x) == LAST_SHARD and self.stage == "forward":
            self.trouble()
        if len(x) == LAST_SHARD and self.stage == "backward":
            output.register_hook(lambda _: self.trouble())
        return output


class TwoPartError(Exception):
    def __init__(self, code, reason):
        super().__init__(code, reason)


def raiser(make):
    def trouble():
        raise make()

    return trouble


@contextlib.contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@both_routes
@pytest.mark.parametrize("stage", ["forward", "loss", "gathered loss", "backward"])
def test_an_error_on_one_device_loses_nothing(rig, route, stage):
    def loss_fn(output, y):
        if broken and len(y) == {"loss": LAST_SHARD, "gathered loss": 40}.get(stage):
            raise KeyError("bad sample")
        return F.mse_loss(output, y)

    (net, twin), broken = twins(Fragile()), False
    model = rig.wrap(net, loss_fn=loss_fn, reduction="gather" if "gather" in stage else "auto")
    x, y = rand(40, 6), rand(40, 5)
    train(model, route, x, target=y)
    before = snapshot(net)
    net.stage, net.trouble, broken = stage, raiser(lambda: KeyError("bad sample")), True
    with pytest.raises(KeyError, match="bad sample"):
        train(model, route, x, target=y)
    net.stage, broken = None, False
    if (route, stage) != ("call", "backward"):  # there the call itself succeeded
        unchanged(net, before)
        train(model, route, x, target=y)
        for _ in range(2):
            F.mse_loss(twin(x), y).backward()
        assert net.calls.item() == 2
    else:
        F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError("bad sample"),
        lambda: AssertionError(),
        lambda: FileNotFoundError(2, "No such file", "sample.png"),
        lambda: TwoPartError(7, "bad sample"),
        lambda: StopIteration("no parameters"),
        lambda: SystemExit(3),
    ],
    ids=lambda make: type(make()).__name__,
)
@both_routes
def test_an_error_keeps_its_type_and_traceback_and_names_its_device(rig, route, make):
    net = Fragile()
    net.stage, net.trouble = "forward", raiser(make)
    with pytest.raises(type(make()), match=rf"{rig.device(1)}, device_ids\[1\]") as caught:
        train(rig.wrap(net, loss_fn=nn.MSELoss()), route, rand(40, 6), target=rand(40, 5))
    assert caught.type is type(make())
    assert caught.traceback[-1].name == "trouble"


@both_routes
@pytest.mark.parametrize("device_ids", [(0,), (0, 1)])
def test_a_bad_first_batch_gives_the_modules_error_and_teaches_nothing(rig, route, device_ids):
    net, twin = twins(Around(lambda self, x: self.net(x + 0 * self.calls.add_(1))))
    for module in (net, twin):
        module.register_buffer("calls", torch.tensor(0))
    model = rig.wrap(net, device_ids, (3, 1)[: len(device_ids)], loss_fn=nn.MSELoss())
    x, y = rand(40, 6), rand(40, 5)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        train(model, route, rand(40, 7), target=y)
    train(model, route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
    assert net.calls.item() == 1 and 0 not in model.plan.sizes


@both_routes
def test_a_label_out_of_range(sim, route):
    model = sim.wrap(mlp(), loss_fn=nn.CrossEntropyLoss())
    with pytest.raises(IndexError, match="out of bounds"):
        train(model, route, rand(8, 6), target=torch.arange(8))
    assert simgpu.take_device_asserts() == 1  # in the real pass, as without the wrapper
    assert all(p.grad is None for p in model.parameters())


def test_a_warning_that_is_raised_as_an_error_loses_nothing(rig):
    net = Around(lambda self, x: self.net(x).var() + self.calls.add_(1))
    net.register_buffer("calls", torch.tensor(0))
    model, before = rig.wrap(net), snapshot(net)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="reduction"):
        model.forward_backward(rand(16, 6))
    unchanged(net, before)


def test_a_module_that_calls_its_own_wrapper_is_refused(rig):
    holder = types.SimpleNamespace()
    holder.model = rig.wrap(Around(lambda self, x: holder.model(x)))
    with pytest.raises(RuntimeError, match="wait for itself"):
        holder.model(rand(8, 6))


@both_routes
def test_ctrl_c_stops_the_step_cleanly(rig, route):
    handled, finished = threading.Event(), []

    def on_interrupt(*_):
        if not handled.is_set():
            handled.set()
            raise KeyboardInterrupt

    def press():
        for _ in range(100):  # Python misses a signal that comes just before a wait
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            if handled.wait(0.2):
                break
        finished.append(handled.is_set())

    net, twin = twins(Fragile())
    model, x, y = rig.wrap(net, loss_fn=nn.MSELoss()), rand(40, 6), rand(40, 5)
    train(model, route, x, target=y)
    before, previous = snapshot(net), signal.signal(signal.SIGINT, on_interrupt)
    net.stage, net.trouble = "forward", press
    try:
        with pytest.raises(KeyboardInterrupt):
            train(model, route, x, target=y)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert finished == [True]  # no worker is still running
    unchanged(net, before)
    net.stage = None
    train(model, route, x, target=y)
    for _ in range(2):
        F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


@pytest.mark.parametrize("cap", [None, 4])
def test_threads_last_from_call_to_call_and_end_with_the_wrapper(rig, cap):
    threads = set()
    net = Around(lambda self, x: threads.add(threading.current_thread()) or self.net(x))
    with no_collector():
        model = rig.wrap(net, max_micro_batch=cap)
        for _ in range(3):
            model(rand(8, 6))
        assert len(threads) == 2 and all(thread.is_alive() for thread in threads)
        del model
        for thread in threads:
            thread.join(30)
        assert not any(thread.is_alive() for thread in threads)


@pytest.mark.parametrize("cap", [None, 4])
def test_a_graph_outlives_its_wrapper(rig, cap):
    net, twin = twins(mlp())
    x = rand(8, 6)
    output = rig.wrap(net, max_micro_batch=cap)(x)
    gc.collect()
    output.sum().backward()
    twin(x).sum().backward()
    same_gradients(net, twin)


def with_stored_method():
    net = Around(lambda self, x: self.stored(x))
    net.stored = types.MethodType(lambda self, x: self.net(x), net)
    return net


def with_hook():
    net = mlp()
    net[2].register_forward_hook(lambda module, args, output: output * net[0].bias[0])
    return net


@pytest.mark.parametrize("build", [mlp, with_stored_method, with_hook, Fragile])
@pytest.mark.parametrize("use", ["call", "forward_backward", "no_backward", "no_grad"])
@pytest.mark.parametrize("cap", [None, 4])
def test_a_step_frees_its_memory_without_the_collector(sim, build, use, cap):
    model = sim.wrap(build(), loss_fn=nn.CrossEntropyLoss())
    if build is not Fragile:
        model.max_micro_batch = cap
    x, y = rand(24, 6), torch.randint(5, (24,))
    with no_collector():
        before = [torch.sim.memory_allocated(k) for k in (0, 1)]
        for _ in range(3):
            with torch.set_grad_enabled(use != "no_grad"):
                model(x, target=y) if use.startswith("no_") else train(model, use, x, target=y)
        model.zero_grad()
        assert [torch.sim.memory_allocated(k) for k in (0, 1)] == before


def wait_for_autograd(done):
    """A failed `backward()` raises while torch's device threads still hold its graph."""
    for _ in range(3000):
        if done():
            return
        time.sleep(0.01)


@both_routes
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_a_failed_step_frees_its_memory_without_the_collector(sim, route, stage):
    net = Fragile()
    net.stage, net.trouble = stage, raiser(ValueError)
    model, x, y = sim.wrap(net, loss_fn=nn.MSELoss()), rand(40, 6), rand(40, 5)
    with no_collector():
        before = [torch.sim.memory_allocated(k) for k in (0, 1)]
        with contextlib.suppress(ValueError):
            train(model, route, x, target=y)
            pytest.fail("the step went through")
        if (route, stage) == ("call", "backward"):
            wait_for_autograd(lambda: [torch.sim.memory_allocated(k) for k in (0, 1)] == before)
        assert [torch.sim.memory_allocated(k) for k in (0, 1)] == before


@both_routes
def test_the_wrapper_keeps_no_argument_and_lets_go_of_the_module(rig, route):
    with no_collector():
        net, x = mlp(), rand(8, 6)
        model = rig.wrap(net, loss_fn=nn.MSELoss())
        train(model, route, x, target=rand(8, 5))
        argument, module = weakref.ref(x), weakref.ref(net)
        del x, net
        assert argument() is None
        del model
        assert module() is None
