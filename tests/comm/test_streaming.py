"""A replica starts before its weights have arrived, and waits for each by whatever route."""

import copy
import functools

import pytest
import simgpu
import torch
from memory.scarcity import Saboteur
from reference import Around, both_routes, rand, same, same_gradients, train, twins
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from balancedp.comm import arrivals, side_streams
from balancedp.runtime.replicas import ReplicaSet

from .test_overlap import FOUR, check_steps, wide

pytestmark = pytest.mark.filterwarnings("ignore:Copies between")


@pytest.fixture(autouse=True)
def slow_links(monkeypatch, request):
    monkeypatch.setattr(side_streams, "_are_peers", lambda a, b: 2 not in (a.index, b.index))
    for index in () if request.node.get_closest_marker("gpu") else range(4):
        simgpu.configure(index, link_bytes_per_s=1e8)


def last_weight(self):
    return self.net[-2].weight


def scripted_product():
    return torch.jit.CompilationUnit("def f(x, w):\n  return x @ w\n").f


own_stream = functools.cache(torch.Stream)  # each new one slows the race checker for good


def on_own_stream(self, x):
    if x.is_cpu:
        return x @ last_weight(self)
    main, own = torch.accelerator.current_stream(x.device), own_stream(x.device)
    own.wait_stream(main)
    with own, torch.no_grad():
        early = last_weight(self).sum()
    main.wait_stream(own)
    early.record_stream(main)
    return x @ last_weight(self) + 0 * early


READS = {
    "another layer's": lambda self, x: x @ last_weight(self),
    "parameters()": lambda self, x: x + sum(p.mean() for p in self.parameters()),
    "state_dict()": lambda self, x: x @ self.net.state_dict()["8.weight"],
    "a list": lambda self, x: x @ self.held[0],
    "a buffer": lambda self, x: x @ self.trained,
    "a deep copy": lambda self, x: x @ copy.deepcopy(last_weight(self).detach()),
    "TorchScript": lambda self, x: scripted_product()(x, last_weight(self)),
    "its own stream": on_own_stream,
    "a checkpoint": lambda self, x: checkpoint(self.net[-2], x, use_reentrant=False),
    "a reentrant one": lambda self, x: checkpoint(self.net[-2], self.net[0](x), use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
@pytest.mark.parametrize("side", [0, 4, 8])
def test_gradients_that_are_made_on_the_modules_own_stream(sim, side):
    def body(self, x):
        main, own = torch.accelerator.current_stream(x.device), own_stream(x.device)
        hidden = self.net[:side](x)
        own.wait_stream(main)
        with own:
            result = self.net[side](hidden)
        hidden.record_stream(own)
        main.wait_stream(own)
        result.record_stream(main)
        return self.net[side + 1 :](result)

    model = sim.wrap(Around(body, wide().float()), loss_fn=lambda out: out.float().square().mean())
    for _ in range(4):
        with torch.autocast("sim", torch.bfloat16):
            model.forward_backward(torch.randn(64, 96))
    assert not simgpu.races()


@both_routes
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("late", [False, True], ids=["probed", "late"])
@pytest.mark.parametrize("read", READS)
def test_a_weight_that_is_read_out_of_order(sim, route, read, late):
    on = [not late]
    net = Around(lambda self, x: self.net(READS[read](self, x) if on[0] else x), wide())
    net.held = [last_weight(net)] if read == "a list" else []
    net.register_buffer("trained", None)
    net, twin = twins(net)
    model = sim.wrap(net, (0, 1, 2), (2, 1, 1), loss_fn=F.mse_loss)
    if read == "a buffer":
        net.trained, twin.trained = last_weight(net), last_weight(twin)
    check_steps(model, twin, route)
    check_steps(model, twin, route)
    on[0] = True
    train(model, route, x := rand(64, 96), target=x)
    F.mse_loss(twin(x), x).backward()
    same_gradients(net, twin)


@both_routes
@pytest.mark.parametrize("cap", [None, 5])
def test_tied_weights_and_branches_that_change(rig, route, cap):
    order = [0, 2, 4, 6]

    def body(self, x):
        return functools.reduce(lambda hidden, k: self.net[k](hidden).tanh(), order, x)

    net = Around(body, wide())
    net.net[6].weight = net.net[0].weight
    net, twin = twins(net)
    model = rig.wrap(net, **FOUR, loss_fn=F.mse_loss, max_micro_batch=cap)
    for order[:] in ([0, 2, 4, 6], [8, 6, 4], [2, 2, 0, 8]):
        check_steps(model, twin, route)


@both_routes
def test_an_edit_through_data_reaches_every_device(sim, route):
    net, twin = twins(wide())
    model = sim.wrap(net, **FOUR, loss_fn=F.mse_loss)
    for edit in (lambda p: p.data.mul_(0.5), lambda p: setattr(p, "data", p.data + 0.01)):
        check_steps(model, twin, route)
        for param in (*net.parameters(), *twin.parameters()):
            edit(param)
    check_steps(model, twin, route)


class CompiledInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.on = wide(), [True]

    @torch.compile(backend="eager")
    def compiled(self, x):
        return self.net[8](x)

    def forward(self, x):
        return self.net(self.compiled(x) if self.on[0] else x)


@both_routes
@pytest.mark.parametrize("kind", ["module", "method", "late method"])
def test_compiled_code_waits_for_its_weights(sim, route, kind):
    net, twin = twins(wide() if kind == "module" else CompiledInside())
    switches = [] if kind == "module" else [net.on, twin.on]
    for on in switches:
        on[0] = kind == "method"
    if kind == "module":
        net.compile(backend="eager")
    model = sim.wrap(net, loss_fn=F.mse_loss)
    check_steps(model, twin, route)
    check_steps(model, twin, route)
    for on in switches:
        on[0] = True
    check_steps(model, twin, route)


def test_a_replica_starts_before_the_last_weights_have_arrived(sim):
    marks = []

    def body(self, x):
        hidden = self.net[0](x)
        if x.device.index == 1:
            marks[:] = [torch.Event(x.device, enable_timing=True) for _ in range(2)]
            marks[0].record()
        hidden = self.net[1:](hidden)
        if x.device.index == 1:
            marks[1].record()
        return hidden

    model = sim.wrap(Around(body, wide(16)), loss_fn=F.mse_loss)
    simgpu.configure(1, link_bytes_per_s=2e6)
    with torch.no_grad():
        model(rand(8, 96))
    torch.accelerator.synchronize(1)
    copying = 1000 * sum(p.nbytes for p in model.parameters()) / 2e6  # on the simulator's clock
    assert marks[0].elapsed_time(marks[1]) > copying / 2


@pytest.mark.parametrize(("route", "cap"), [("call", None), ("forward_backward", 8)])
def test_gradients_leave_during_a_plain_backward_and_the_last_micro_batch(sim, route, cap):
    sent = []

    def body(self, x):
        hidden = self.net[0](x)
        if hidden.requires_grad and x.device.index == 1:
            hidden.register_hook(lambda _: sent.append(simgpu.stats(1).bytes_out))
        return self.net[1:](hidden)

    net = Around(body, wide(8))
    model = sim.wrap(net, loss_fn=F.mse_loss, max_micro_batch=cap)
    for _ in range(3):
        simgpu.reset_stats()
        train(model, route, rand(64, 96), target=rand(64, 96))
    weights = sum(p.nbytes for p in net.parameters())
    assert 0.6 * weights < sent[-1] and simgpu.stats(1).bytes_out < 1.1 * weights


def test_running_out_of_memory_after_the_last_micro_batchs_gradients_have_left(sim):
    saboteur = Saboteur()
    net, twin = twins(nn.Sequential(nn.Linear(96, 96).double(), wide()))
    model = sim.wrap(saboteur.around(net), loss_fn=F.mse_loss, max_micro_batch=8)
    check_steps(model, twin)
    check_steps(model, twin)
    net.zero_grad(), twin.zero_grad()
    saboteur.arm(lambda place, nth, size: (place, nth) == (1, 1) and "backward")
    model.forward_backward(x := rand(64, 96), target=x)
    F.mse_loss(twin(x), x).backward()
    assert saboteur.failures == 1 and model.plan.micro_batches[1] == (8, 4, 4)
    same_gradients(net, twin)


def test_two_graphs_and_a_second_backward_pass(sim):
    (net, twin), x = twins(wide()), rand(64, 96)
    for module in (sim.wrap(net, **FOUR), twin):
        loss = module(x).square().mean() + module(x * 2).mean()
        loss.backward(retain_graph=True)
        grads = torch.autograd.grad(loss, list(module.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
    same_gradients(net, twin)


@both_routes
def test_a_fixed_split_repeats_whichever_way_the_gradients_go(sim, route, monkeypatch):
    net, x, found = wide().float(), torch.randn(64, 96), []
    model = sim.wrap(net, **FOUR, loss_fn=F.mse_loss)
    for early in (True, True, False):
        if not early:
            monkeypatch.setattr(ReplicaSet, "early_buckets", lambda *_: [])
        net.zero_grad()
        train(model, route, x, target=x)
        found.append(torch.cat([p.grad.flatten() for p in net.parameters()]))
    same(found[0], found[1], 0)
    same(found[0], found[2], 0)


@both_routes
@pytest.mark.parametrize("home", ["cpu", "sim:0"])
def test_large_inputs_take_side_streams(sim, route, home):
    net, twin = twins(wide(1))
    model, x = sim.wrap(net, **FOUR, loss_fn=F.mse_loss), rand(2048, 96)
    given = x.to(home, copy=True)
    for _ in range(3):
        train(model, route, given, target=given)
        F.mse_loss(twin(x), x).backward()
        given.mul_(0.5), x.mul_(0.5)  # at once, as a loader that reuses its buffer does
    same_gradients(net, twin)


def test_a_copy_that_fails_while_the_workers_wait_loses_nothing(sim, monkeypatch):
    net, twin = twins(wide())
    model, start, calls = sim.wrap(net, loss_fn=F.mse_loss), side_streams.Broadcast.start, []

    def failing(self):
        calls.append(None)
        if len(calls) == 3:
            raise ValueError("the link is down")
        start(self)

    monkeypatch.setattr(side_streams.Broadcast, "start", failing)
    with pytest.raises(ValueError, match="link is down"):
        model.forward_backward(rand(64, 96), target=rand(64, 96))
    assert all(p.grad is None for p in net.parameters())
    check_steps(model, twin)


def test_the_race_checker_would_see_a_replica_that_did_not_wait(sim, monkeypatch):
    monkeypatch.setattr(arrivals.Arrivals, "wait", lambda *_: None)
    sim.wrap(wide(), loss_fn=F.mse_loss).forward_backward(rand(64, 96), target=rand(64, 96))
    assert simgpu.races()
    simgpu.reset()


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = wide()

    def forward(self, output, target):
        return F.mse_loss(self.net(output), target)


@both_routes
def test_groups_that_another_device_owns(sim, route):
    (net, twin), (critic, bare) = twins(wide()), twins(Critic())
    model = sim.wrap(net, (0, 1, 2), (2, 1, 1), loss_fn=critic)
    critic.to(sim.device(2))
    check_steps(model, twin, route, bare)
    assert all(p.grad.device == sim.device(2) for p in critic.parameters())
    critic.zero_grad(), bare.zero_grad()
    train(model, route, x := rand(64, 96), target=x)
    bare(twin(x), x).backward()
    same_gradients(critic, bare)
