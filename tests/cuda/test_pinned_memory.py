"""Pinned memory is bounded, may be refused, and never makes a steady step wait."""

import functools

import pytest
import simgpu
import torch
from reference import both_routes, mlp, rand, same, same_gradients, train, twins
from torch import nn
from torch.nn import functional as F

from balancedp._torch_compat import DispatchMode
from balancedp.comm import pinned, side_streams
from balancedp.comm.copies import send

BLOCK = 16 << 10


class Host:
    """It records what is pinned, and refuses more than `most` blocks as CUDA does."""

    def __init__(self):
        self.sizes, self.most = [], 1000

    def allocate(self, function, *args, **options):
        if options.get("pin_memory") and len(self.sizes) >= self.most:
            raise RuntimeError("CUDA error: out of memory")
        tensor = function(*args, **options)
        self.sizes += [tensor.nbytes] if options.get("pin_memory") else []
        return tensor


@pytest.fixture
def host(monkeypatch):
    """No cards are peers, and each has a new ring of small blocks."""
    found = Host()
    for name in ("empty", "empty_like"):
        monkeypatch.setattr(torch, name, functools.partial(found.allocate, getattr(torch, name)))
    monkeypatch.setattr(side_streams, "_are_peers", lambda *_: False)
    monkeypatch.setattr(side_streams, "_ring", functools.cache(side_streams._ring.__wrapped__))
    monkeypatch.setattr(pinned, "_BLOCK_BYTES", BLOCK)
    return found


def host_syncs():
    return sum(simgpu.stats(k).host_syncs for k in range(4))


@pytest.mark.parametrize("route", ["weights", "gradients"])
def test_a_slow_link_pins_one_ring_and_never_blocks_the_host(sim, host, route):
    tensors = [rand(size).to(sim.device(0)) for size in (40_000, 7, 3001)]
    tensors += [tensors[1].half(), tensors[0].view(200, 200).T]
    simgpu.configure(1, link_bytes_per_s=1e7)
    before = host_syncs()
    if route == "weights":
        queue, devices = side_streams.BroadcastQueue(), list(map(sim.device, range(3)))
        broadcast = queue.add(side_streams.Broadcast(devices[0], tensors, devices[1:]))
        copies = broadcast.copies[devices[1]]
        queue.make_ready()
        queue.start()
        queue.finish()
    else:
        sent = [side_streams.AsyncCopy(tensor, sim.device(1)) for tensor in tensors]
        copies = [each.receive() for each in sent]
    assert host_syncs() == before
    assert set(host.sizes) == {BLOCK} and len(host.sizes) <= 8
    for copy, tensor in zip(copies, tensors, strict=True):
        same(copy, tensor, 0)


@both_routes
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("most", [0, 1, 3])
def test_a_refusal_to_pin_is_not_the_devices_memory(sim, host, route, most):
    host.most = most
    net, twin = twins(nn.Sequential(*(nn.Linear(96, 96) for _ in range(4))).double())
    model, x = sim.wrap(net, loss_fn=F.mse_loss), rand(16, 96)
    with torch.inference_mode():
        model(x)
    for _ in range(2):
        train(model, route, x.pin_memory(), target=x)
        F.mse_loss(twin(x), x).backward()
    assert model.plan.micro_batches == ((12,), (4,))
    same_gradients(net, twin)


@both_routes
def test_pinned_inputs_do_not_make_a_steady_step_wait(sim, route):
    net, twin = twins(mlp())
    model, x, y = sim.wrap(net, loss_fn=F.mse_loss), rand(16, 6).pin_memory(), rand(16, 5)
    for _ in range(6):  # probes come at powers of two
        before = host_syncs()
        train(model, route, x, target=y.pin_memory())
        F.mse_loss(twin(x), y).backward()
    assert host_syncs() == before
    same_gradients(net, twin)


class Uploads(DispatchMode):
    """This mode keeps what each upload that does not block will read."""

    def __init__(self):
        super().__init__()
        self.pending = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and kwargs.get("non_blocking"):
            self.pending.append(args[0])
        return func(*args, **kwargs or {})


def test_the_user_may_refill_a_pinned_input_at_once(sim):
    values = rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    x = values.pin_memory().requires_grad_()
    with Uploads() as uploads:
        copy = send(x, sim.device(0))
    x.detach().zero_()
    [read] = uploads.pending
    assert read.is_pinned() and copy.stride() == values.stride()
    same(read, values, 0)
    copy.square().sum().backward()
    same(x.grad, 2 * values)


def test_beyond_the_bound_an_upload_of_pinned_inputs_blocks(sim, host, monkeypatch):
    monkeypatch.setattr(pinned, "_MOST_STAGED", 2 * BLOCK)
    x = rand(BLOCK // 8 + 1).pin_memory()  # it rounds up to all that is allowed
    with monkeypatch.context() as patch:
        patch.setattr(pinned, "_uploads", [])
        send(x, sim.device(0))
        pinned._uploads[0] = pinned._uploads[0][0], type("Running", (), {"query": lambda: False})
        before = host_syncs()
        copy = send(x, sim.device(0))
    assert host_syncs() == before + 1 and len(host.sizes) == 1
    same(copy, x, 0)


@pytest.mark.gpu
def test_real_copies_behind_a_busy_stream(host):
    device, values = torch.device("cuda", 0), rand(100_000)
    x, tensor = values.pin_memory(), torch.zeros_like(values, device="cuda:0")
    torch.cuda._sleep(10**8)
    tensor.copy_(send(x, device))
    x.zero_()
    same(side_streams.AsyncCopy(tensor, device).receive(), values, 0)
    assert host.sizes[0] == x.nbytes and sum(host.sizes[1:]) <= 8 * BLOCK
