"""No context starts on a card that the user left out, and no event leaves its stream's context."""

import functools
import subprocess
import sys

import pytest
import torch
from reference import both_routes, rand, same_gradients, train, twins
from torch import nn
from torch.nn import functional as F

from balancedp import BalancedDataParallel
from balancedp.comm import side_streams

GenericEvent, GenericStream = torch.Event, torch.Stream


class OwnEvent:
    """This stands for the device module's event. It belongs to the stream that records it."""

    def __init__(self, enable_timing=False):
        self.event, self.stream = GenericEvent(enable_timing=enable_timing), None
        self.query, self.synchronize = self.event.query, self.event.synchronize

    def record(self, stream):
        assert self.stream is None, "the stream may be another context's"
        self.stream = stream
        self.event.record(stream)

    def elapsed_time(self, end):
        assert end.stream == self.stream, "the stream may be another context's"
        return self.event.elapsed_time(end.event)


def refuse(*_, **__):
    raise AssertionError("on CUDA this starts a context on the thread's current device")


@pytest.fixture
def like_cuda(monkeypatch):
    """Whatever starts a context on device 0 fails. The result has the device module's streams."""

    def selecting(select, argument):
        index = getattr(argument, "device_index", argument)
        return refuse() if index == 0 else select(argument)

    def kept(make, *args):
        own.append(make(*args))
        return own[-1]

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in ("wait_stream", "wait_event", "record_event"):
            assert any(function.__self__ is stream for stream in own), refuse()

    own = []
    for name in ("set_device_index", "set_stream"):
        select = getattr(torch.accelerator, name)
        monkeypatch.setattr(torch.accelerator, name, functools.partial(selecting, select))
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.sim, name, functools.partial(kept, getattr(torch.sim, name)))
    monkeypatch.setattr(torch.sim, "Event", OwnEvent)
    monkeypatch.setattr(torch, "Event", refuse)
    for name in ("side_stream", "_ring"):
        cached = getattr(side_streams, name, None)
        monkeypatch.setattr(side_streams, name, functools.cache(cached.__wrapped__))
    sys.setprofile(watch)
    yield
    sys.setprofile(None)


def check_steps(model, twin, route):
    for _ in range(3):
        x = rand(16, 96)
        train(model, route, x.to(next(model.parameters()).device), target=x)
        F.mse_loss(twin(x), x).backward()
    same_gradients(model.module, twin)


def wide():
    return nn.Sequential(*(nn.Linear(96, 96) for _ in range(4))).double()


@both_routes
@pytest.mark.parametrize("peers", [True, False])
def test_a_card_that_is_left_out_is_never_selected(sim, like_cuda, route, peers, monkeypatch):
    monkeypatch.setattr(side_streams, "_are_peers", lambda *_: peers)
    net, twin = twins(wide())
    check_steps(sim.wrap(net, (1, 2), None, loss_fn=F.mse_loss), twin, route)
    assert torch.accelerator.current_device_index() == 0


@both_routes
def test_nor_when_the_caller_has_streams_of_its_own(sim, like_cuda, route):
    net, twin = twins(wide())
    model = sim.wrap(net, (1, 2), loss_fn=F.mse_loss, max_micro_batch=6)
    torch.accelerator.synchronize(1)
    with GenericStream(sim.device(1)), torch.accelerator.device_index(0):
        check_steps(model, twin, route)
        assert torch.accelerator.current_device_index() == 0
        torch.accelerator.synchronize(1)


@pytest.mark.gpu
def test_a_real_card_that_is_left_out_gets_no_context():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    program = """if True:
        import torch
        from balancedp import BalancedDataParallel
        ids = [1, min(2, torch.cuda.device_count() - 1)]
        net, x = torch.nn.Linear(256, 256).to("cuda:1"), torch.ones(8, 256)
        model = BalancedDataParallel(net, ids, loss_fn=torch.mean)
        for _ in range(4):
            model.forward_backward(x)
            with torch.no_grad():
                model(x)
        del model
        assert not torch._C._cuda_hasPrimaryContext(0)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.gpu
@both_routes
def test_a_step_on_a_green_contexts_stream(route):
    net, twin = twins(wide())
    model = BalancedDataParallel(net.cuda(), [0, 0], loss_fn=F.mse_loss)
    torch.cuda.synchronize()
    try:
        context = torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)
        stream = context.Stream()
    except (AttributeError, RuntimeError) as error:
        pytest.skip(f"no green contexts here: {error}")
    with torch.cuda.stream(stream):
        check_steps(model, twin, route)
        model.report()
    stream.synchronize()
