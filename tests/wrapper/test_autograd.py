"""A plain call is ordinary autograd, and hooks fire as on one device."""

import functools
import time

import pytest
import torch
import torch.nn.functional as F
from reference import Around, Rig, both_routes, mlp, rand, same, same_gradients, train, twins
from torch import nn


def test_autograd_grad_leaves_no_gradients_behind(rig):
    net, twin = twins(mlp())
    x = rand(8, 6).requires_grad_()
    actual = torch.autograd.grad(rig.wrap(net)(x).sin().sum(), [x, *net.parameters()])
    expected = torch.autograd.grad(twin(x).sin().sum(), [x, *twin.parameters()])
    for a, b in zip(actual, expected, strict=True):
        same(a, b)
    assert all(p.grad is None for p in net.parameters())


@both_routes
@pytest.mark.parametrize("cap", [None, 2])
def test_workers_take_turns_at_forward_mode_ad(sim, route, cap):
    inside, most = [], []

    def slow(self, x):
        inside.append(None)
        time.sleep(0.005)  # so that another worker comes, if it can
        most.append(len(inside))
        inside.pop()
        return self.net(x)

    def body(self, x):
        return torch.func.jvp(functools.partial(slow, self), (x,), (x,))[1]

    (net, twin), x, y = twins(Around(body)), rand(8, 6), rand(8, 5)
    train(sim.wrap(net, loss_fn=F.mse_loss, max_micro_batch=cap), route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
    assert max(most) == 1


@pytest.mark.parametrize("cap", [None, 4])
def test_gradient_penalty(rig, cap):
    net, twin = twins(mlp())
    x = rand(8, 6).requires_grad_()
    for critic in (rig.wrap(net, max_micro_batch=cap), twin):
        score = critic(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        (score.mean().cpu() + (slope.norm(dim=1) - 1).square().mean()).backward()
    same_gradients(net, twin)


@pytest.mark.parametrize("labels", [False, True])
def test_a_second_derivative_by_the_weights(rig, labels):
    net, twin = twins(mlp())
    loss_fn, y = (F.cross_entropy, torch.arange(8) % 5) if labels else (F.mse_loss, rand(8, 5))
    x = rand(8, 6)
    losses = rig.wrap(net, loss_fn=loss_fn)(x, target=y), loss_fn(twin(x), y)
    for loss, module in zip(losses, (net, twin), strict=True):
        grads = torch.autograd.grad(loss, list(module.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
    same_gradients(net, twin)


def test_a_vectorised_jacobian():
    net, twin = twins(mlp())
    x, jacobian = rand(4, 6), torch.autograd.functional.jacobian
    same(jacobian(Rig("cpu").wrap(net), x, vectorize=True), jacobian(twin, x))


def test_retain_graph(rig):
    net, twin = twins(mlp())
    x = rand(8, 6)
    for output in (rig.wrap(net)(x), twin(x)):
        output.sum().backward(retain_graph=True)
        output.square().sum().backward()
    same_gradients(net, twin)


def test_two_forwards_before_one_backward(rig):
    net, twin = twins(nn.Sequential(mlp(), nn.utils.spectral_norm(nn.Linear(5, 1).double())))
    real, fake = rand(8, 6), rand(12, 6)
    for critic in (rig.wrap(net), twin):
        (critic(real).mean() * critic(fake).mean()).backward()
    same_gradients(net, twin)


def test_a_result_that_is_fed_back(rig):
    net, twin = twins(mlp(6, 6))
    x = rand(8, 6)
    for model in (rig.wrap(net), twin):
        model(model(model(x))).sum().backward()
    same_gradients(net, twin)


def test_two_towers_with_a_backward_each(rig):
    def build():
        return nn.ModuleList([mlp(6, 6), mlp(6, 6)])

    heads = Around(lambda self, a, b: (self.net[0](a), self.net[1](b)), build())
    (net, twin), (encoders, bare) = twins(heads), twins(build())
    x = rand(8, 6)
    for model, (first, second) in ((rig.wrap(net), encoders), (twin, bare)):
        for output in model(first(x), second(x)):
            output.sum().backward()
    same_gradients(net, twin)
    same_gradients(encoders, bare)


@both_routes
def test_an_input_that_is_not_used_gets_no_gradient(rig, route):
    x, unused, seen = rand(8, 6), rand(8, 6).requires_grad_(), []
    unused.register_hook(seen.append)
    model = rig.wrap(Around(lambda self, x, unused: self.net(x)), loss_fn=nn.MSELoss())
    train(model, route, x.requires_grad_(), unused, target=rand(8, 5))
    assert x.grad is not None and unused.grad is None
    assert seen == []


def test_the_wrapper_inside_a_checkpoint(rig):
    net, twin = twins(mlp())
    x = rand(8, 6).requires_grad_()
    for model in (rig.wrap(net), twin):
        torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sin().sum().backward()
    same_gradients(net, twin)


@both_routes
def test_a_parameter_hook_gets_the_whole_gradient_once(rig, route):
    net, twin = twins(Around(lambda self, x: self.net[0](x)[:, :5]))
    model, seen = rig.wrap(net, loss_fn=nn.MSELoss()), []
    for module in (net, twin):
        for p in module.parameters():  # the last layer's must not fire
            p.register_hook(lambda grad: seen.append(grad.shape) or grad.clamp(-0.05, 0.05))
    x, y = rand(8, 6), rand(8, 5)
    train(model, route, x, target=y)
    assert sorted(seen) == [(16,), (16, 6)]
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


@both_routes
def test_an_optimizer_that_steps_inside_backward(rig, route):
    def step(p):
        p.data.sub_(0.1 * p.grad)
        p.grad = None

    net, twin = twins(Around(lambda self, x: self.net[0](x), nn.ModuleList([mlp(), mlp()])))
    model = rig.wrap(net, loss_fn=nn.MSELoss())
    for p in (*net.parameters(), *twin.parameters()):
        p.register_post_accumulate_grad_hook(step)
    for _ in range(2):
        x, y = rand(8, 6), rand(8, 5)
        train(model, route, x, target=y)
        F.mse_loss(twin(x), y).backward()
    for p, q in zip(net.parameters(), twin.parameters(), strict=True):
        same(p, q)


@both_routes
def test_a_modules_backward_hook(rig, route):
    net, twin = twins(mlp())
    for module in (net, twin):
        module[2].register_full_backward_hook(lambda module, grads, _: (2 * grads[0],))
    x, y = rand(8, 6), rand(8, 5)
    train(rig.wrap(net, loss_fn=nn.MSELoss()), route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


@both_routes
def test_a_nonlinear_hook_on_an_activation_sees_true_gradients(rig, route):
    def body(self, x):
        hidden = self.net[:2](x)
        if hidden.requires_grad:
            hidden.register_hook(lambda grad: grad.clamp(-0.005, 0.005))
        return self.net[2](hidden)

    net, twin = twins(Around(body))
    x, y = rand(8, 6), rand(8, 5)
    train(rig.wrap(net, loss_fn=nn.MSELoss()), route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


@both_routes
def test_parameters_with_the_same_gradient_do_not_share_it(rig, route):
    net = Around(lambda self, x: x + (self.net[0] + self.net[1]), nn.ParameterList([*rand(2, 6)]))
    net, twin = twins(net)
    model = rig.wrap(net, shares=(1, 0), loss_fn=nn.MSELoss())
    for _ in range(2):
        x, y = rand(8, 6), rand(8, 6)
        train(model, route, x, target=y)
        F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
