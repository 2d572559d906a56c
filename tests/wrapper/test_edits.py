"""What was read of a module is kept between calls, so every kind of edit must be noticed."""

import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import (
    Around,
    Rig,
    both_routes,
    check_call,
    mlp,
    rand,
    same,
    same_gradients,
    train,
    twins,
)
from torch import nn
from torch.nn.utils import parametrize, prune


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 5)
        self.extra = nn.ModuleDict({"a": nn.Sigmoid(), "b": nn.Softplus()})
        self.register_buffer("shift", torch.ones(6))
        self.gain = nn.Parameter(torch.ones(()))
        self.options, self.steps, self.factor = types.SimpleNamespace(twice=False), [], 1

    def forward(self, x):
        x = self.act(self.first(x) + self.shift)
        for name, layer in [*self.extra.items(), *((None, step) for step in self.steps)]:
            x = layer(x) * (2 if name == "b" else 1)
        return self.last(x) * self.gain * self.factor * (1 + self.options.twice)


class Steeper(nn.Tanh):
    def forward(self, x):
        return super().forward(3 * x)


def rename_last_child(net):
    name = list(net.extra)[-1]
    net.extra[f"{name}'"] = net.extra.pop(name)


def transpose_in_memory(net):
    net.first.weight.data = net.first.weight.data.t().contiguous().t()


def widen(net):
    net.first.bias.data = net.first.bias.data.reshape(1, 6)


EDITS = {
    "attribute": lambda net: setattr(net, "factor", 3),
    "equal parameter": lambda net: setattr(net, "gain", nn.Parameter(net.gain.detach().clone())),
    "buffer": lambda net: setattr(net, "shift", net.shift + 1),
    "child": lambda net: setattr(net, "act", nn.ELU()),
    "class": lambda net: setattr(net.act, "__class__", Steeper),
    "name": rename_last_child,
    "order": lambda net: net.extra.update({(k := next(iter(net.extra))): net.extra.pop(k)}),
    "list": lambda net: net.steps.append(net.first),
    "configuration": lambda net: setattr(net.options, "twice", True),
    "hook": lambda net: net.last.register_forward_hook(lambda _, __, y: -y),
    "freezing": lambda net: net.last.requires_grad_(not net.last.bias.requires_grad),
    "values": lambda net: net.first.weight.data.mul_(2),
    "strides": transpose_in_memory,
    "shape": widen,
    "parametrization": lambda net: parametrize.register_parametrization(net.last, "bias", nn.ELU()),
    "pruning": lambda net: prune.l1_unstructured(net.last, "weight", 3),
}


def check_edits(rig, route, device_ids, names):
    net, twin = twins(Net().double())
    model = rig.wrap(net, device_ids, (3, 1)[: len(device_ids)], loss_fn=F.mse_loss)
    for name in [None, None, *names]:
        for each in (net, twin):
            each.zero_grad()
            if name:
                EDITS[name](each)
        x, y = rand(8, 6), rand(8, 5)
        expected = F.mse_loss(twin(x), y)
        expected.backward()
        same(train(model, route, x, target=y), expected)
        same_gradients(net, twin)


@both_routes
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_calls_is_seen(rig, route, name):
    check_edits(rig, route, (0, 1), [name, None])


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([*EDITS, None]), max_size=5, unique=True),
    st.sampled_from(["call", "forward_backward"]),
    st.sampled_from([(0,), (0, 1)]),
)
def test_any_run_of_edits_is_seen(names, route, device_ids):
    check_edits(Rig("sim"), route, device_ids, names)


def test_a_weight_that_is_moved_between_calls_is_refused(sim):
    model = sim.wrap(nn.Linear(6, 5))
    model(torch.ones(8, 6))
    torch.utils.swap_tensors(model.module.bias, nn.Parameter(torch.ones(5)))
    with pytest.raises(RuntimeError, match="bias is on cpu"):
        model(torch.ones(8, 6))


def test_converting_the_wrapper_lets_go_of_the_old_buffers(rig):
    model = rig.wrap(Net().double())
    model(rand(8, 6))
    old = weakref.ref(model.module.shift)
    model.float()
    gc.collect()
    assert old() is None


def test_replacing_the_module_lets_go_of_the_old_one(rig):
    model = rig.wrap(Net().double())
    model(rand(8, 6))
    old = weakref.ref(model.module)
    model.module = nn.Identity()
    gc.collect()
    assert old() is None


def test_activations_that_the_module_has_replaced_are_not_kept(rig):
    def body(self, x):
        self.maps = [self.net(x)]
        return self.maps[0].sin()

    model = rig.wrap(Around(body), (0,), None)
    model(rand(8, 6))
    old = weakref.ref(model.module.maps[0])
    model(rand(8, 6))
    gc.collect()
    assert old() is None


def test_moving_the_wrapper_from_within_a_call_does_not_hang(rig):
    def loss_fn(output, target):
        model.double()
        return F.mse_loss(output, target)

    net, twin = twins(mlp())
    model, x, y = rig.wrap(net, loss_fn=loss_fn), rand(8, 6), rand(8, 5)
    same(model.forward_backward(x, target=y), F.mse_loss(twin(x), y))


def test_a_conversion_between_forward_and_backward_leaves_no_trace():
    net, twin = twins(mlp().float().double())
    model = Rig("cpu").wrap(net)
    output = model(rand(8, 6))
    net.float()
    output.sum().backward()
    net.double().zero_grad()
    check_call(model, twin, rand(8, 6))
