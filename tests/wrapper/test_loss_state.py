"""Losses that have parameters or buffers, or that reach for other modules."""

import pytest
import torch
import torch.nn.functional as F
from reference import both_routes, mlp, rand, same, same_gradients, train, twins
from torch import nn

from .checks import padded_labels


class Tempered(nn.Module):
    def __init__(self, coupled=False):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.5).double())
        self.register_buffer("calls", torch.tensor(0))
        self.coupled = coupled

    def forward(self, output, y):
        self.calls += 1
        loss = F.cross_entropy(output * self.temperature, y)
        return loss.sqrt() if self.coupled else loss


def penalty(module):
    return sum(p.square().sum() for p in module.parameters())


def tokens(output, y):
    return F.cross_entropy(output.transpose(1, 2), y)


@both_routes
@pytest.mark.parametrize("coupled", [False, True])
@pytest.mark.parametrize("moved", [False, True])
def test_a_loss_with_parameters_and_buffers(rig, route, coupled, moved):
    (net, twin), (criterion, bare) = twins(mlp()), twins(Tempered(coupled))
    model = rig.wrap(net, loss_fn=criterion.to(rig.device(0)) if moved else criterion)
    x, y = rand(16, 6), torch.randint(5, (16,))
    expected = bare(twin(x), y)
    expected.backward()
    same(train(model, route, x, target=y), expected)
    same_gradients(net, twin)
    same_gradients(criterion, bare)
    assert criterion.calls.item() == 1


def test_a_loss_module_is_no_child(rig):
    model = rig.wrap(mlp(), loss_fn=Tempered())
    assert list(model.children()) == [model.module]
    assert list(model.state_dict()) == [f"module.{key}" for key in mlp().state_dict()]


@both_routes
@pytest.mark.parametrize("held", ["module", "wrapper", "parameters"])
def test_a_weight_penalty_through_a_closure(rig, route, held):
    net, twin = twins(mlp())
    parameters = list(net.to(rig.device(0)).parameters())
    loss_fn = {
        "module": lambda o, y: tokens(o, y) + 0.1 * penalty(net),
        "wrapper": lambda o, y: tokens(o, y) + 0.1 * penalty(model),
        "parameters": lambda o, y: tokens(o, y) + 0.1 * sum(p.square().sum() for p in parameters),
    }[held]
    model = rig.wrap(net, loss_fn=loss_fn)
    x, y = rand(16, 7, 6), padded_labels()
    expected = tokens(twin(x), y) + 0.1 * penalty(twin)
    expected.backward()
    same(train(model, route, x, target=y), expected)
    same_gradients(net, twin)


@both_routes
def test_a_loss_module_that_holds_the_module(rig, route):
    class Decayed(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, output, y):
            return F.mse_loss(output, y) + 0.1 * penalty(self.net)

    net, twin = twins(mlp())
    x, y = rand(16, 6), rand(16, 5)
    Decayed(twin)(twin(x), y).backward()
    train(rig.wrap(net, loss_fn=Decayed(net)), route, x, target=y)
    same_gradients(net, twin)


@both_routes
@pytest.mark.parametrize("from_call", [0, 2])
def test_a_parameter_that_only_a_closure_holds(rig, route, from_call):
    net, twin = twins(mlp())
    gain, bare_gain = twins(torch.tensor(1.5).double().requires_grad_())
    used = False

    def loss_with(gain):
        return lambda output, y: tokens(output * gain.to(output.device) if used else output, y)

    model = rig.wrap(net, loss_fn=loss_with(gain))
    for call in range(3):
        used, x, y = call >= from_call, rand(16, 7, 6), padded_labels()
        loss_with(bare_gain)(twin(x), y).backward()
        train(model, route, x, target=y)
    same(gain.grad, bare_gain.grad)
    same_gradients(net, twin)


@both_routes
@pytest.mark.parametrize("held", ["closure", "child"])
def test_a_wrapped_critic_inside_the_loss(rig, route, held):
    class Judged(nn.Module):
        def __init__(self, critic):
            super().__init__()
            self.critic = critic

        def forward(self, output, y):
            return F.mse_loss(output, y) + self.critic(output).mean()

    (net, twin), (critic, bare) = twins(mlp()), twins(mlp(5, 1))
    judged = Judged(rig.wrap(critic, shares=(1, 2)))
    model = rig.wrap(net, loss_fn=judged if held == "child" else lambda o, y: judged(o, y))
    for _ in range(2):
        x, y = rand(16, 6), rand(16, 5)
        expected = Judged(bare)(twin(x), y)
        expected.backward()
        same(train(model, route, x, target=y), expected)
    same_gradients(net, twin)
    same_gradients(critic, bare)


@both_routes
def test_a_loss_that_calls_its_own_wrapper(rig, route):
    net, twin = twins(mlp(6, 6))
    model = rig.wrap(net, loss_fn=lambda output, y: F.mse_loss(model(output), y))
    x = rand(16, 6)
    expected = F.mse_loss(twin(twin(x)), x)
    expected.backward()
    same(train(model, route, x, target=x), expected)
    same_gradients(net, twin)


@both_routes
def test_a_critic_in_a_closure_updates_its_buffers_once(rig, route):
    net, twin = twins(mlp())
    critic, bare = twins(nn.utils.spectral_norm(nn.Linear(5, 4).double()))
    critic.to(rig.device(0))
    x, y = rand(16, 6), rand(16, 4)
    expected = F.mse_loss(bare(twin(x)), y)
    model = rig.wrap(net, loss_fn=lambda output, y: F.mse_loss(critic(output), y))
    same(train(model, route, x, target=y), expected)
    same(critic.weight_u, bare.weight_u)


@both_routes
def test_a_loss_that_is_replaced_or_edited(rig, route):
    net, twin = twins(mlp())
    model, x, y = rig.wrap(net, loss_fn=nn.MSELoss()), rand(16, 6), rand(16, 5)
    for _ in range(2):
        train(model, route, x, target=y)
    model.loss_fn.reduction = "sum"
    same(train(model, route, x, target=y), F.mse_loss(twin(x), y, reduction="sum"))
    model.loss_fn = nn.L1Loss()
    same(train(model, route, x, target=y), F.l1_loss(twin(x), y))
    assert list(model.children()) == [net]
