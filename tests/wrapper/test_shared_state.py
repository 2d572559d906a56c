"""A write to something outside the replicas is made by each piece and probe, and must be named."""

import functools
import gc
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import Around, both_routes, check_call, mlp, rand, same, same_gradients, train, twins
from torch import nn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
activations, steps, scales = {}, 0, {"usual": 0.5}


def counter():
    step = 0

    def hook(_, __, y):
        nonlocal step
        step += 1
        return y * min(1, step / 10)

    return hook


def memo():
    first = None

    def hook(layer, _, y):
        nonlocal first
        first = layer.bias + 1 if first is None else first
        return y + first.to(y.device)

    return hook


def into(store):
    return lambda _, __, y: store(y)


def in_a_list(convert):
    found = []
    return lambda _, __, y: found.append(convert(y))


def in_a_cell_of_a_list():
    count = [0]

    def hook(*_):
        count[0] += 1

    return hook


def in_a_nested_list():
    found = {"layer": []}
    return lambda _, x, __: found["layer"].append(x)


def in_place():
    total = torch.zeros((), dtype=torch.float64)
    return lambda _, __, y: total.add_(y.detach().sum().cpu()).new_ones(()).item() * y


def in_a_field():
    state = types.SimpleNamespace(last=None)
    return lambda _, __, y: setattr(state, "last", y)


def to_a_global_dict(_, __, y):
    activations["layer"] = y.detach()


def advance():
    global steps
    steps += 1


def to_a_new_global(_, __, y):
    global latest
    latest = y.detach()


def save(store, _, __, y):
    store["layer"] = y


class Recorder:
    def __init__(self):
        self.outputs, self.calls = [], 0

    def __call__(self, _, __, y):
        self.outputs.append(y)

    def count(self, *_):
        self._advance()

    def _advance(self):
        self.calls += 1


class Schedule:
    step = 0


class Extractor(nn.Module):
    def hook(self):
        self.features = {}
        return lambda _, __, y: self.features.update(layer=y)


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(_, y):
        advance()
        return y.clone()

    @staticmethod
    def backward(_, grad):
        return grad


def on_a_class(*_):
    Schedule.step += 1


def on_itself(_, __, y):
    on_itself.last = y.detach()


def on_a_python_module():
    store = types.ModuleType("store")
    store.outputs = []
    return lambda _, __, y: store.outputs.append(y)


def in_a_dict_of_meters():
    meters = {"norm": Recorder()}
    return lambda *_: meters["norm"].count()


def in_a_numpy_scalar():
    total = np.float32(0)

    def hook(*_):
        nonlocal total
        total += 1

    return hook


HOOKS = {
    "step": counter,
    "first": memo,
    "found, tensors": lambda: in_a_list(torch.Tensor.detach),
    "found, floats": lambda: in_a_list(lambda y: y.norm().item()),
    "found, arrays": lambda: in_a_list(lambda y: y.detach().cpu().numpy()),
    "found, nested": in_a_nested_list,
    "found, in another function": lambda: into(functools.partial(in_a_list(abs), None, None)),
    "count": in_a_cell_of_a_list,
    "total": in_place,
    "state.last": in_a_field,
    "activations": lambda: to_a_global_dict,
    "activations, under a decorator": lambda: torch.no_grad()(to_a_global_dict),
    "steps": lambda: lambda *_: advance(),
    "latest": lambda: to_a_new_global,
    "an argument of save": lambda: functools.partial(save, {}),
    "an argument of <lambda>": lambda: eval("lambda _, __, y, kept={}: kept.update(layer=y)"),
    "Schedule.step": lambda: on_a_class,
    "on_itself.last": lambda: on_itself,
    "store.outputs": on_a_python_module,
    "Extractor.features": lambda: Extractor().hook(),
    "meters.calls": in_a_dict_of_meters,
    "total, in NumPy": in_a_numpy_scalar,
    "steps, in a Function": lambda: lambda _, __, y: Counted.apply(y),
    "Recorder.outputs": Recorder,
    "Recorder.calls": lambda: Recorder().count,
}


def named(name):
    return pytest.warns(UserWarning, match=f"changes '{name.partition(',')[0]}', which all pieces")


def step(model, route="forward_backward"):
    return train(model, route, rand(16, 6), target=rand(16, 5))


@both_routes
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_that_keeps_state_is_named(sim, route, name):
    net = mlp()
    net[0].register_forward_hook(HOOKS[name]())
    with named(name):
        step(sim.wrap(net, loss_fn=F.mse_loss), route)


def test_the_warning_comes_before_the_gradients(sim):
    net = mlp()
    net[0].register_forward_hook(memo())
    with pytest.raises(UserWarning, match="'first'"):
        step(sim.wrap(net, loss_fn=F.mse_loss))
    assert all(p.grad is None for p in net.parameters())


def test_a_removed_hook_takes_its_tensors_and_its_warning_along(sim):
    net, found = mlp(), [rand(1)]
    first, model = weakref.ref(found[0]), sim.wrap(net, loss_fn=F.mse_loss)
    handle = net[0].register_forward_hook(functools.partial(save, {"found": found}))
    with pytest.raises(UserWarning, match="an argument of save"):
        step(model)
    handle.remove()
    del found
    gc.collect()
    assert first() is None
    step(model)


def test_a_callback_that_is_added_later_is_read(sim):
    net, callbacks = mlp(), []
    net[0].register_forward_hook(lambda *given: callbacks[0](*given) if callbacks else None)
    model = sim.wrap(net, loss_fn=F.mse_loss)
    step(model)
    callbacks.append(counter())
    with named("step"):
        step(model)


def test_a_global_that_cannot_be_inspected_is_left_alone(sim):
    class Lazy:
        __slots__ = ()

        def __getattribute__(self, name):
            raise RuntimeError(name)

    given = {"lazy": Lazy(), "dead": weakref.proxy(Recorder())}
    net, twin = twins(Around(eval("lambda m, x: m.net(x) if len(x) else (lazy, dead)", given)))
    check_call(sim.wrap(net), twin, rand(16, 6))


def test_a_prior_that_caches_its_constants_needs_no_warning(sim):
    prior = torch.distributions.Categorical(probs=torch.tensor([0.25, 0.75]))
    net, twin = twins(Around(lambda self, x: self.net(x) * prior.logits[0].item()))
    check_call(sim.wrap(net), twin, rand(16, 6))


def test_a_hook_that_takes_the_place_of_another_is_read(sim):
    net = mlp()
    model, handle = sim.wrap(net, loss_fn=F.mse_loss), net[0].register_forward_hook(into(abs))
    step(model)
    handle.remove()
    net[0].register_forward_hook(counter())
    with named("step"):
        step(model)


def test_a_variable_that_the_loop_assigns_is_followed(sim):
    net, found = mlp(), None
    net[0].register_forward_hook(lambda _, __, y: None if found is None else found.append(y))
    model = sim.wrap(net, loss_fn=F.mse_loss)
    step(model)
    found = []
    with named("found"):
        step(model)


def test_a_class_attribute_that_a_parent_advances_is_named(sim):
    class Parent(Around):
        calls = 0

        def forward(self, x):
            Parent.calls += 1
            return self.net(x)

    class Child(Parent):
        def forward(self, x):
            return super().forward(x)

    with named("Parent.calls"):
        step(sim.wrap(Child(None), loss_fn=F.mse_loss))


def test_a_list_in_another_object_is_named(sim):
    net = Around(lambda self, x: self.log.inputs.append(x) or self.net(x))
    net.log = types.SimpleNamespace(inputs=[])
    with named("log.inputs"):
        step(sim.wrap(net, loss_fn=F.mse_loss))


def test_a_field_that_only_a_probe_sets_is_named(sim):
    def body(self, x):
        if self.cache.bias is None:
            self.cache.bias = self.net[2].bias * 2
        return self.net(x) + self.cache.bias.to(x.device)

    net = Around(body)
    net.cache = types.SimpleNamespace(bias=None)
    with named("cache.bias"):
        step(sim.wrap(net, loss_fn=F.mse_loss))


@both_routes
def test_a_loss_that_anneals_itself_is_named(sim, route):
    class Annealed:
        weight = 1.0

        def __call__(self, output, target):
            self.weight *= 0.99
            return self.weight * F.mse_loss(output, target)

    with named("Annealed.weight"):
        step(sim.wrap(mlp(), loss_fn=Annealed()), route)


@both_routes
def test_variables_that_only_the_loop_changes_need_no_warning(sim, route):
    (net, twin), sizes, weight, offsets = twins(mlp()), [], 1.0, torch.zeros(1)

    def hook(_, __, y):
        sizes.append(len(y))
        return y * weight * scales["usual"] + offsets.item()

    net[0].register_forward_hook(hook), twin[0].register_forward_hook(hook)
    model = sim.wrap(net, loss_fn=F.mse_loss)
    for _ in range(3):
        x, y = rand(16, 6), rand(16, 5)
        expected = F.mse_loss(twin(x), y)
        expected.backward()
        same(train(model, route, x, target=y), expected)
        same_gradients(net, twin)
        weight *= 0.5
        offsets += 1


def test_activations_in_a_list_that_the_module_holds_are_not_shared(sim):
    net = mlp()
    net.found = found = []
    net[0].register_forward_hook(lambda _, __, y: found.append(y))
    step(sim.wrap(net, loss_fn=F.mse_loss))
    assert len(net.found) == 1
