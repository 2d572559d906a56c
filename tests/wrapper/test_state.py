"""What forward leaves on the module is what one pass would leave, or the user hears of it."""

import copy
import pickle
import re
import types
import warnings

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import Around, both_routes, mlp, rand, same, same_gradients, train, twins
from torch import nn
from torch.ao.quantization import FakeQuantize, MinMaxObserver
from torch.nn.utils import parametrizations

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LAYOUTS = {
    "replicas": {},
    "equal": {"shares": (1, 1)},
    "micro-batches": {"device_ids": (0,), "shares": None, "max_micro_batch": 4},
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def inside(body, **state):
    """A model whose inner module runs `body`, and has `state`: tensors as buffers."""
    inner = Around(body)
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            inner.register_buffer(name, value.clone())
        else:
            setattr(inner, name, copy.deepcopy(value))
    return nn.Sequential(inner)


def step(model, route, twin=None):
    x, y = rand(16, 6), rand(16, 5)
    loss = train(model, route, x, target=y)
    if twin is not None:
        expected = F.mse_loss(twin(x), y)
        expected.backward()
        same(loss, expected)
        same_gradients(model.module, twin)


# Counters


def counting(self, x):
    self.step += 1
    self.samples += len(x)
    self.rate *= 0.9
    self.stats["calls"] += 1
    self.log.append(self.step)
    return self.net(x) * self.step * self.rate * self.stats["calls"] * len(self.log)


def counters():
    return inside(counting, step=0, samples=0, rate=1.0, stats={"calls": 0}, log=[])


def counts(net):
    return [getattr(net[0], name) for name in ("step", "samples", "rate", "stats", "log")]


@both_routes
@each_layout
def test_counters_advance_once_for_each_call(sim, route, layout):
    net, twin = twins(counters())
    model = sim.wrap(net, loss_fn=F.mse_loss, **layout)
    for _ in range(3):
        step(model, route, twin)
    assert model.verify(rand(16, 6)).ok
    assert counts(net) == counts(twin)


def test_two_calls_are_recomputed_with_their_own_counts(rig):
    (net, twin), x = twins(counters()), rand(16, 6)
    for each in (rig.wrap(net, max_micro_batch=3), twin):
        (each(x) * each(x)).sum().backward()
    same_gradients(net, twin)


@pytest.mark.parametrize("device_ids", [(0,), (0, 1)])
def test_a_failed_call_does_not_count(sim, device_ids):
    net = counters()
    model = sim.wrap(net, device_ids, None, loss_fn=lambda *_: 1 / 0, reduction="gather")
    with pytest.raises(ZeroDivisionError):
        step(model, "call")
    assert counts(net) == counts(counters())


@pytest.mark.parametrize("device_ids", [(0,), (0, 1)])
def test_a_counter_causes_no_probe(sim, device_ids):
    passes = []

    def body(self, x):
        passes.append(1)
        self.step += 1
        return self.net(x)

    net = inside(body, step=0)
    model = sim.wrap(net, device_ids, (3, 1)[: len(device_ids)])
    for call in range(8):
        if call == 2:
            passes.clear()
        model(rand(16, 6))
    assert len(passes) == 6 * len(device_ids)


def test_a_flag_is_not_kept_without_the_hook_that_it_stands_for(sim):
    def body(self, x):
        if not self.hooked:
            self.hooked = True
            self.net.register_forward_hook(lambda _, __, output: 2 * output)
        return self.net(x)

    net, twin = twins(inside(body, hooked=False))
    model = sim.wrap(net, loss_fn=F.mse_loss)
    for _ in range(2):
        step(model, "call", twin)
    assert model.verify(rand(16, 6)).ok


def test_a_number_that_depends_on_the_batch_is_named(sim):
    def body(self, x):
        self.baseline = 0.9 * self.baseline + 0.1 * x.mean().item()
        return self.net(x)

    with pytest.warns(UserWarning, match="'0.baseline'"):
        sim.wrap(inside(body, baseline=0.0))(rand(16, 6))


@pytest.mark.parametrize("name", ["config.step", "on_host"])
def test_a_write_to_what_all_pieces_share_is_named(sim, name):
    def body(self, x):
        if name == "on_host":
            self.on_host += 1
        else:
            self.config.step += 1
        return self.net(x)

    net = inside(body, config=types.SimpleNamespace(step=0))
    net[0].on_host = torch.tensor(0)
    with pytest.warns(UserWarning, match=f"'0.{name}'"):
        sim.wrap(net)(rand(16, 6))


def test_a_hook_that_stores_on_the_original_is_named(sim):
    net = mlp()
    net[0].register_forward_hook(eval("lambda _, __, y: setattr(net, 'seen', y)", {"net": net}))
    with pytest.warns(UserWarning, match="'seen', which all pieces"):
        sim.wrap(net)(rand(16, 6))


# Stored tensors

STORES = {
    "attribute": (0.0, lambda m, t: setattr(m, "aux", t), lambda m: m.aux),
    "tensor": (None, lambda m, t: setattr(m, "aux", t.detach()), lambda m: m.aux),
    "new": (None, lambda m, t: setattr(m, "aux_2", t), lambda m: m.aux_2),
    "appended": ([], lambda m, t: m.aux.append(t), lambda m: torch.stack(m.aux)),
    "entry": ({}, lambda m, t: m.aux.update(a=t), lambda m: m.aux["a"]),
    "nested": ({"a": []}, lambda m, t: m.aux["a"].append(t), lambda m: sum(m.aux["a"])),
    "tuple": (None, lambda m, t: setattr(m, "aux", (1, [t])), lambda m: m.aux[1][0]),
    "object": (
        None,
        lambda m, t: setattr(m, "aux", torch.distributions.Normal(t, 1.0, validate_args=False)),
        lambda m: m.aux.mean,
    ),
}


def storing(kind):
    def body(self, x):
        output = self.net(x)
        STORES[kind][1](self, output.square().mean())
        return output

    return inside(body, aux=STORES[kind][0])


@both_routes
@pytest.mark.parametrize("layout", ["replicas", "micro-batches"])
@pytest.mark.parametrize("kind", STORES)
def test_a_stored_tensor_is_named_when_it_is_read_and_only_then(sim, route, layout, kind):
    net, twin = twins(storing(kind))
    model = sim.wrap(net, loss_fn=F.mse_loss, **LAYOUTS[layout])
    for _ in range(2):
        step(model, route, twin)
    with pytest.warns(UserWarning, match="'0.aux.*Return it"):
        1 + STORES[kind][2](net[0])


def test_a_tensor_that_is_stored_late_or_for_rare_samples_is_named(rig):
    def body(self, x):
        if (x > 9).any():
            self.rare = x.mean()
        return self.net(x)

    net, x = inside(body, rare=0.0), rand(16, 6)
    model = rig.wrap(net)
    model(x)
    x[-1] = 10
    model(x)
    with pytest.warns(UserWarning, match="'0.rare'"):
        float(net[0].rare)


def test_a_module_with_a_stored_tensor_copies_and_pickles_as_usual(sim):
    net = nn.Sequential(nn.Linear(6, 5).double())
    hook = net[0].register_forward_hook(lambda module, _, y: setattr(module, "seen", y))
    sim.wrap(net)(rand(16, 6))
    hook.remove()
    assert type(copy.deepcopy(net)[0].seen) is torch.Tensor
    assert b"balancedp" not in pickle.dumps(net)


def test_a_tensor_that_one_piece_stored_is_exact(sim):
    (net, twin), x = twins(storing("attribute")), rand(16, 6)
    (sim.wrap(net, shares=(1, 0))(x).sum() + net[0].aux).backward()
    (twin(x).sum() + twin[0].aux).backward()
    same_gradients(net, twin)


@both_routes
def test_a_loss_reads_its_own_pieces_tensor_through_a_closure(sim, route):
    (net, twin), x, y = twins(storing("attribute")), rand(16, 6), rand(16, 5)
    model = sim.wrap(net, loss_fn=lambda output, y: F.mse_loss(output, y) + net[0].aux)
    train(model, route, x, target=y)
    (F.mse_loss(twin(x), y) + twin[0].aux).backward()
    same_gradients(net, twin)


@pytest.mark.parametrize("reduction", ["auto", "gather"])
def test_a_loss_that_reads_the_original_is_told_in_the_first_call(sim, reduction):
    net = storing("attribute")
    loss_fn = eval("lambda output, y: (output - y).square().mean() + net[0].aux", {"net": net})
    with pytest.warns(UserWarning, match="'0.aux'"):
        step(sim.wrap(net, loss_fn=loss_fn, reduction=reduction), "forward_backward")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norms_weight_is_exact_and_says_when_its_graph_is_gone(sim):
    net, twin = (nn.utils.weight_norm(each) for each in twins(nn.Linear(6, 5).double()))
    model, x = sim.wrap(net, loss_fn=F.mse_loss), rand(16, 6)
    for each, module in ((model, net), (twin, twin)):
        (each(x).sum() + module.weight.square().sum()).backward()
    same_gradients(net, twin)
    step(model, "forward_backward", twin)
    same(net.weight, twin.weight)
    with pytest.warns(UserWarning, match="gradient reached 'weight'"):
        net.weight.sum().backward()


def rotary(self, x):
    if self.cos is None:
        self.cos = torch.arange(6, device=x.device).cos()
    return self.net(x * self.cos)


def for_each_device(self, x):
    if x.device not in self.cache:
        self.cache[x.device] = torch.arange(6, device=x.device).cos()
    return self.net(x * self.cache[x.device])


def for_each_size(self, x):
    if self.rows != len(x):
        self.rows, self.cos = len(x), torch.ones_like(x)
    return self.net(x * self.cos)


def scratch(self, x):
    self.shape, self.rows, self.hidden = x.shape, len(x), self.net(x)
    self.ones = torch.ones_like(self.hidden)
    return self.hidden.view(self.rows, -1) * self.ones


@each_layout
@pytest.mark.parametrize("body", [rotary, for_each_device, for_each_size, scratch])
def test_what_forward_stores_for_itself_does_not_alarm(sim, layout, body):
    net, twin = twins(inside(body, cos=None, cache={}, rows=0))
    model = sim.wrap(net, loss_fn=F.mse_loss, **layout)
    for route in ("call", "forward_backward", "call"):
        step(model, route, twin)


def test_a_cache_with_a_graph_stays_with_its_piece(sim):
    def body(self, x):
        if self.gain is None:
            self.gain = self.net[2].bias.exp()
        return self.net(x) * self.gain

    net, twin = twins(inside(body, gain=None))
    model = sim.wrap(net, loss_fn=F.mse_loss)
    for _ in range(2):
        twin[0].gain = None
        step(model, "call", twin)


def test_a_cache_from_an_unsplit_call_does_not_reach_a_split_one(sim):
    def body(self, x):
        if self.ones is None:
            self.ones = torch.ones_like(x)
        return self.net(x * self.ones)

    net, twin = twins(inside(body, ones=None))
    for shares in ((1, 0), (3, 1)):
        step(sim.wrap(net, shares=shares, loss_fn=F.mse_loss), "call", twin)


def test_a_state_that_the_next_call_reads_is_named_in_the_first(sim):
    def body(self, x):
        output = self.net(x) + (0 if self.hidden is None else self.hidden)
        self.hidden = output.detach()
        return output

    with pytest.warns(UserWarning, match="'0.hidden' from the batch"):
        sim.wrap(inside(body, hidden=None))(rand(16, 6))


# Buffers

UPDATES = {
    "in place": lambda m, x: m.state.lerp_(x.mean(0), 0.001),
    "through data": lambda m, x: m.state.data.mul_(0.9).add_(x.sum(0)),
    "assigned": lambda m, x: setattr(m, "state", m.state + x.sum(0)),
    "data assigned": lambda m, x: setattr(m.state, "data", m.state + x.sum(0)),
    "queue": lambda m, x: setattr(m, "state", torch.cat([m.state, x[:, 0]])),
    "settled maximum": lambda m, x: m.state.copy_(torch.maximum(m.state, x.amax(0))),
    "samples": lambda m, x: m.state.add_(len(x)),
    "through Python": lambda m, x: m.state.fill_(x.mean().item()),
}


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize("layout", ["equal", "micro-batches"])
@pytest.mark.parametrize("name", UPDATES)
def test_a_buffer_that_depends_on_the_batch_is_named_before_it_changes(sim, late, layout, name):
    def body(self, x):
        if calls[0] >= late:
            UPDATES[name](self, x)
        return self.net(x)

    calls, net = [0], inside(body, state=torch.full((6,), 50.0).double())
    model = sim.wrap(net, loss_fn=F.mse_loss, **LAYOUTS[layout])
    for _ in range(late):
        step(model, "forward_backward")
        calls[0] += 1
    with pytest.raises(UserWarning, match=r"'0\.state' from the batch"):
        step(model, "forward_backward")
    assert net[0].state.tolist() == [50] * 6
    with warnings.catch_warnings(action="ignore"):
        verdict = model.verify(rand(16, 6))
    assert name == "settled maximum" or (not verdict.ok and "buffer '0.state'" in str(verdict))


class Normalised(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x)


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(5))
        self.register_buffer("variance", torch.ones(5))

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.variance, training=True)


@pytest.mark.parametrize("layer", [MinMaxObserver, FakeQuantize, ByHand])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_observers_are_named(sim, layer):
    with pytest.warns(UserWarning, match=r"'1\..*' from the batch|mixes samples") as seen:
        sim.wrap(nn.Sequential(nn.Linear(6, 5), layer()))(torch.randn(16, 6))
    assert any(re.search(r"'1\..*' from the batch", str(each.message)) for each in seen)


def ticking(self, x):
    self.calls += 1
    self.decayed.data.mul_(0.5)
    self.replaced = self.replaced + x.new_ones(())
    return self.net(x)


@each_layout
def test_buffers_that_do_not_depend_on_the_batch_cost_no_warning_and_no_wait(sim, layout):
    net = inside(ticking, calls=torch.tensor(0), decayed=rand(3), replaced=rand(3))
    net.extend([parametrizations.spectral_norm(nn.Linear(5, 5)), Normalised(5), nn.BatchNorm1d(5)])
    net, twin = twins(net.double())
    model, x = sim.wrap(net, **layout), rand(16, 6)
    on_device = x.to(sim.device(0))
    for _ in range(4):
        simgpu.reset_stats()
        model(on_device).sum().backward()
        twin(x)
    assert not any(simgpu.stats(k).host_syncs for k in range(2))
    for ours, theirs in zip(net[:2].buffers(), twin[:2].buffers(), strict=True):
        same(ours, theirs)
    assert net[2].momentum == 0.1 and model.verify(x).ok


# Recomputation


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device_ids", [(0,), (0, 1)])
def test_a_recomputed_piece_that_differs_raises_before_any_gradient(rig, dtype, device_ids):
    config = types.SimpleNamespace(scale=1.0)
    net = Around(lambda self, x: self.net(x) * config.scale).to(dtype)
    model = rig.wrap(net, device_ids, None, max_micro_batch=3)
    x = rand(16, 6).to(dtype).requires_grad_()
    loss = model(x).square().mean()
    config.scale = 1.2
    with pytest.raises(RuntimeError, match=r"other values.*forward_backward"):
        loss.backward()
    assert all(tensor.grad is None for tensor in (x, *net.parameters()))


def test_a_recomputed_piece_may_round_differently_and_have_infinite_results(sim):
    def body(self, x):
        passes.append(1)
        noise = 1 + 1e-6 * (len(passes) % 7)
        return (self.net(x) * noise).masked_fill(x[:, :5] > 1, -torch.inf)

    passes, (net, twin), x = [], twins(Around(body, mlp()).float()), torch.randn(16, 6)
    for each in (sim.wrap(net, max_micro_batch=3), twin):
        each(x).exp().sum().backward()
    same_gradients(net, twin, 1e-3)


def test_the_check_of_a_recomputation_waits_at_most_once(sim):
    simgpu.configure(0, slowdown=50)
    model = sim.wrap(mlp(), (0,), None, max_micro_batch=2)
    loss = model(rand(16, 6).to(sim.device(0))).sum()
    simgpu.reset_stats()
    loss.backward()
    assert simgpu.stats(0).host_syncs <= 1
