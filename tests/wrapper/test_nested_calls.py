"""A backward pass may call the wrapper, as cached losses and checkpoints do."""

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import Around, both_routes, mlp, rand, same, same_gradients, train, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.timeout(120, method="thread")  # no signal reaches a deadlock in autograd
each_cap = pytest.mark.parametrize("cap", [None, 4])


def from_hook(job, device):
    loss = torch.ones((), device=device, requires_grad=True) * 1
    loss.register_hook(torch.enable_grad()(lambda _: job() and None))
    loss.backward()


def from_function(job, device):
    class Again(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(torch.enable_grad()(lambda ctx, grad: job() and grad))

    Again.apply(torch.ones((), device=device, requires_grad=True)).backward()


def counting():
    net = Around(lambda self, x: self.net(x) * self.calls.add_(1).clone())
    net.register_buffer("calls", torch.tensor(0))
    return net


def with_dropout():
    return nn.Sequential(mlp(), nn.Dropout(0.5))


@both_routes
@each_cap
@pytest.mark.parametrize(("inside", "thread"), [(from_hook, 0), (from_function, 1)])
def test_a_first_call_from_backward(rig, route, cap, inside, thread):
    (net, twin), x, y = twins(mlp()), rand(16, 6), rand(16, 5)
    model = rig.wrap(net, loss_fn=F.mse_loss, max_micro_batch=cap)
    inside(lambda: [train(model, route, x, target=y)], rig.device(thread))
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


@both_routes
@pytest.mark.parametrize("reduction", ["auto", "gather"])
@pytest.mark.parametrize("wrappers", [1, 2])
def test_a_call_from_the_backward_of_forward_backward(rig, route, reduction, wrappers):
    (net, twin), y, other = twins(counting()), rand(16, 5), rand(16, 6)
    (second, second_twin) = (net, twin) if wrappers == 1 else twins(counting())
    outer = rig.wrap(net, loss_fn=F.mse_loss, reduction=reduction)
    inner = outer if wrappers == 1 else rig.wrap(second, loss_fn=F.mse_loss)
    x = rand(16, 6)
    leaf = x.to(rig.device(0), copy=True).requires_grad_()
    leaf.register_hook(torch.enable_grad()(lambda g: [train(inner, route, other, target=y)] and g))
    for _ in range(2):
        outer.forward_backward(leaf, target=y)
        F.mse_loss(twin(x), y).backward()
        F.mse_loss(second_twin(other), y).backward()
    same_gradients(net, twin)
    same_gradients(second, second_twin)
    assert net.calls.item() == twin.calls.item()


@both_routes
@each_cap
@pytest.mark.parametrize("start", [0, 4], ids=["at once", "late"])
def test_a_call_from_a_hook_that_loss_fn_registers(rig, route, cap, start):
    def hooked(get_model):
        def loss_fn(output, target):
            @torch.enable_grad()
            def again(scale):
                extra = get_model()(other).sum()
                (extra * scale.to(extra.device)).backward()

            loss = F.mse_loss(output, target)
            if loss.requires_grad and len(steps) > start:
                loss.register_hook(again)
            return loss

        return loss_fn

    (net, twin), x, y, other, steps = twins(mlp()), rand(16, 6), rand(16, 5), rand(8, 6), []
    model = rig.wrap(net, loss_fn=hooked(lambda: model), max_micro_batch=cap)
    for step in range(start + 2):
        steps.append(step)
        train(model, route, x, target=y)
        hooked(lambda: twin)(twin(x), y).backward()
        same_gradients(net, twin)


def test_two_wrappers_that_call_each_other_are_refused(rig):
    models = {}
    models[0] = rig.wrap(Around(lambda self, x: models[1](x)))
    models[1] = rig.wrap(Around(lambda self, x: models[0](x)))
    with pytest.raises(RuntimeError, match="wait for itself"):
        models[0](rand(8, 6))


def contrastive(rows):
    return F.cross_entropy(rows @ rows.T, torch.arange(len(rows), device=rows.device))


def cached_loss(model, x, size=8):
    """As in sentence-transformers. The second result has both passes' embeddings."""
    module = torch.get_device_module(x.device)
    cards = [] if x.device.type == "cpu" else [x.device]
    states, first, second = [], [], []
    for part in x.split(size):
        states.append((torch.get_rng_state(), [module.get_rng_state(card) for card in cards]))
        with torch.no_grad():
            first.append(model(part).requires_grad_())
    value = contrastive(torch.cat(first))
    grads = torch.autograd.grad(value, first)

    @torch.enable_grad()
    def again(scale):
        for part, grad, (host, own) in zip(x.split(size), grads, states, strict=True):
            torch.set_rng_state(host)
            for card, state in zip(cards, own, strict=True):
                module.set_rng_state(state, card)
            second.append(model(part))
            ((second[-1] * grad).sum() * scale).backward()

    loss = value.detach().requires_grad_()
    loss.register_hook(again)
    return loss, (first, second)


@each_cap
def test_a_cached_loss_is_exact(rig, cap):
    (net, twin), x = twins(mlp()), rand(24, 6)
    cached_loss(rig.wrap(net, max_micro_batch=cap), x.to(rig.device(0)))[0].backward()
    contrastive(twin(x)).backward()
    same_gradients(net, twin)


@pytest.mark.filterwarnings("error:A checkpoint or a cached loss")
@pytest.mark.parametrize(
    "options", [{}, {"max_micro_batch": 2}, {"shares": None}, {"shares": (0, 1)}]
)
def test_a_cached_loss_gets_its_dropout_masks_again(sim, options):
    simgpu.configure(0, slowdown=2)
    simgpu.configure(1, slowdown=8)
    (net, twin), x = twins(with_dropout()), rand(24, 6)
    model = sim.wrap(net, **options)
    for _ in range(4):
        loss, (first, second) = cached_loss(model, x.to(sim.device(0)))
        loss.backward()
        same(torch.cat(second), torch.cat(first))
        masks = [part.cpu() != 0 for part in first]
        assert not torch.equal(masks[0], masks[1])
        contrastive(twin[0](x) * torch.cat(masks) * 2).backward()
        same_gradients(net, twin)


def test_masks_that_cannot_recur_get_a_warning(sim):
    model = sim.wrap(with_dropout(), (0, 0))
    loss, _ = cached_loss(model, rand(16, 6).to(sim.device(0)))
    with pytest.warns(UserWarning, match="share a generator.*Switch dropout off"):
        loss.backward()


@each_cap
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_wrapper(sim, cap, reentrant):
    (net, twin), x = twins(with_dropout()), rand(16, 6).requires_grad_()
    model = sim.wrap(net, max_micro_batch=cap)
    leaf = x.detach().to(sim.device(0)).requires_grad_()
    output = checkpoint(lambda rows: model(rows).sin(), leaf, use_reentrant=reentrant)
    output.sum().backward()
    (twin[0](x) * (output.cpu() != 0) * 2).sin().sum().backward()
    same_gradients(net, twin)
    same(leaf.grad, x.grad)


def test_a_checkpointed_loss_keeps_the_coefficients_of_its_own_split(rig):
    (net, twin), x, y = twins(mlp()), rand(16, 6), torch.randint(5, (16,))
    y[:5] = -100
    model = rig.wrap(net, loss_fn=F.cross_entropy)
    loss = checkpoint(lambda rows: model(rows, target=y).square(), x, use_reentrant=False)
    model.shares = (1, 3)
    loss.backward()
    F.cross_entropy(twin(x), y).square().backward()
    same_gradients(net, twin)
