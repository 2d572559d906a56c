"""Micro-batches give the bare module's results, by accumulation and by recomputation."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import (
    Around,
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
from torch.utils.checkpoint import checkpoint

layouts = pytest.mark.parametrize("device_ids", [(0, 1), (0, 0), (0,)])


def wrap_evenly(rig, net, device_ids, **options):
    return rig.wrap(net, device_ids, shares=[1] * len(device_ids), **options)


@both_routes
def test_each_device_keeps_to_its_cap(rig, route):
    net, twin = twins(mlp())
    model = rig.wrap(net, loss_fn=nn.CrossEntropyLoss(), max_micro_batch=(8, 3))
    x, y = rand(50, 6), torch.randint(5, (50,))
    y[:11] = -100  # a whole piece has no label, and another has few
    train(model, route, x, target=y)
    F.cross_entropy(twin(x), y).backward()
    same_gradients(net, twin)
    assert model.plan.micro_batches == ((8, 8, 8, 7, 7), (3, 3, 3, 3))


def test_pieces_in_multiples(rig):
    net, twin = twins(Around(lambda self, x: self.net(x.view(-1, 4, 6)).flatten(0, 1)))
    check_call(rig.wrap(net, shares=(2, 1), multiple_of=4, max_micro_batch=10), twin, rand(40, 6))


@both_routes
def test_no_pass_exceeds_the_cap_not_even_a_probe(rig, route):
    seen = []
    net = Around(lambda self, x: seen.append(len(x)) or self.net(x))
    model = rig.wrap(net, loss_fn=nn.MSELoss(), max_micro_batch=2)
    train(model, route, rand(16, 6), target=rand(16, 5))
    assert max(seen) == 2


def test_calls_add_up_under_loss_scale(rig):
    net, twin = twins(mlp())
    model = rig.wrap(net, loss_fn=nn.MSELoss(), max_micro_batch=3)
    x, y = rand(30, 6), rand(30, 5)
    for part, target in zip(x.chunk(3), y.chunk(3), strict=True):
        model.forward_backward(part, target=target, loss_scale=1 / 3)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


_GENERATOR = torch.Generator()
NOISES = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "torch on the host": lambda x: x * torch.rand(x.shape).to(x),
    "own generator": lambda x: x * torch.rand(x.shape, generator=_GENERATOR).to(x),
    "python": lambda x: x * random.random(),
    "numpy": lambda x: x * torch.from_numpy(np.random.rand(*x.shape)).to(x),
}


def noisy(noise, run=lambda function, x: function(x)):
    """Its weight's gradient is `output.sum(0) / weight` only if the noise comes again."""

    def body(self, x):
        return run(lambda x: noise(noise(x) * self.net.weight[0]), x)

    return Around(body, nn.Linear(6, 1, bias=False).double())


def check_noise_is_replayed(model):
    weight = model.module.net.weight
    for _ in range(3):
        model.zero_grad()
        x = rand(24, 6).requires_grad_()
        output = model(x)
        output.sum().backward()
        same(weight.grad[0], output.sum(0) / weight[0])
        same(x.grad, output.cpu() / x)


@layouts
@pytest.mark.parametrize("noise", NOISES)
def test_recomputation_replays_randomness(rig, device_ids, noise):
    check_noise_is_replayed(wrap_evenly(rig, noisy(NOISES[noise]), device_ids, max_micro_batch=3))


@pytest.mark.parametrize("noise", ["dropout", "python"])
def test_one_device_recomputes_beside_one_that_does_not(rig, noise):
    check_noise_is_replayed(rig.wrap(noisy(NOISES[noise]), (0, 0), max_micro_batch=(4, None)))


def test_randomness_that_starts_in_a_later_epoch_is_replayed(rig):
    """Schedules raise a rate from 0, as for DropBlock and LayerDrop."""
    rate = [0.0]
    net = noisy(lambda x: x * random.random() if rate[0] else x)
    model = rig.wrap(net, max_micro_batch=3)
    check_noise_is_replayed(model)
    rate[0] = 0.5
    check_noise_is_replayed(model)


@layouts
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_with_dropout_inside_a_recomputed_piece(rig, device_ids, reentrant):
    net = noisy(NOISES["dropout"], lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    check_noise_is_replayed(wrap_evenly(rig, net, device_ids, max_micro_batch=3))


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_micro_batches(rig, route, reentrant):
    def body(self, x):
        return checkpoint(self.net[1:], self.net[0](x), use_reentrant=reentrant)

    net, twin = twins(Around(body))
    x, y = rand(20, 6), rand(20, 5)
    train(rig.wrap(net, loss_fn=nn.MSELoss(), max_micro_batch=4), route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


@layouts
@pytest.mark.parametrize("noise", NOISES)
def test_backward_does_not_rewind_the_generators(rig, device_ids, noise):
    model = wrap_evenly(rig, noisy(NOISES[noise]), device_ids, max_micro_batch=4)
    x, outputs = torch.ones(16, 12, 6, dtype=torch.float64), []
    torch.rand(1, device=rig.device(0))  # manual_seed has given every device the same state
    for _ in range(2):
        outputs.append(model(x))
        outputs[-1].sum().backward()
    pieces = torch.cat(outputs).detach().cpu().view(8, -1)
    assert len(pieces.unique(dim=0)) == 8


@both_routes
@pytest.mark.parametrize("device_ids", [(0, 1, 2), (0, 0, 0)])
@pytest.mark.parametrize("noise", ["dropout", "numpy"])
def test_fixed_shares_and_caps_repeat_bit_for_bit(rig, route, device_ids, noise):
    def run():
        torch.manual_seed(3)
        np.random.seed(3)
        layers = nn.Sequential(nn.BatchNorm1d(6), mlp()).float()
        net = Around(lambda self, x: self.net(NOISES[noise](x)), layers)
        model = rig.wrap(net, device_ids, (3, 2, 2), loss_fn=nn.MSELoss(), max_micro_batch=4)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            train(model, route, torch.randn(29, 6), target=torch.randn(29, 5))
            optimizer.step()
        return net.state_dict().values()

    assert all(map(torch.equal, run(), run()))


def test_a_gradient_penalty(rig):
    net, twin = twins(mlp())
    x = rand(20, 6)
    for module in (rig.wrap(net, max_micro_batch=4), twin):
        leaf = x.clone().requires_grad_()
        output = module(leaf)
        (slope,) = torch.autograd.grad(output.sin().sum(), leaf, create_graph=True)
        (slope.square().sum() + output.mean().cpu()).backward()
    same_gradients(net, twin)


def test_several_outputs_with_a_backward_each(rig):
    def body(self, x):
        hidden = self.net[0](x)
        out = self.net[1:](hidden)
        return {"hidden": hidden, "out": out, "again": out, "best": out.argmax(1), "unused": -out}

    net, twin = twins(Around(body))
    x, found = rand(20, 6), []
    for module in (rig.wrap(net, max_micro_batch=4), twin):
        found.append(module(x))
        found[-1]["hidden"].sin().sum().backward(retain_graph=True)
        (found[-1]["out"] * found[-1]["again"]).sum().backward()
    for key, expected in found[1].items():
        same(found[0][key], expected)
    same_gradients(net, twin)


@both_routes
def test_gradients_reach_the_layers_before_the_wrapper(rig, route):
    stem, twin_stem = twins(mlp(6, 6))
    net, twin = twins(mlp())
    model = rig.wrap(net, loss_fn=nn.MSELoss(), max_micro_batch=3)
    x, y = rand(20, 6), rand(20, 5).requires_grad_()
    target = y.detach().clone().requires_grad_()
    train(model, route, stem.to(rig.device(0))(x.to(rig.device(0))), target=target)
    F.mse_loss(twin(twin_stem(x)), y).backward()
    same_gradients(stem, twin_stem)
    same_gradients(net, twin)
    same(target.grad, y.grad)


@both_routes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gradients_are_added_in_float32(rig, route, dtype):
    """In bfloat16, 256 + 1 is 256; in float16, 2048 + 1 is 2048."""
    net = nn.Linear(1, 1, bias=False).to(dtype)
    model = rig.wrap(net, (0,), None, loss_fn=lambda out, _: out.sum(), max_micro_batch=1)
    model.reduction = "sum"
    x = torch.ones(33, 1, dtype=dtype)
    x[0] = 2 / torch.finfo(dtype).eps
    train(model, route, x, target=x)
    assert net.weight.grad.item() == x.double().sum().item()


def test_recomputation_keeps_the_autocast_of_the_forward(rig):
    seen = set()

    def body(self, x):
        output = self.net(x)
        seen.add(output.dtype)
        return output

    model = rig.wrap(Around(body, mlp().float()), loss_fn=nn.MSELoss(), max_micro_batch=3)
    x, y = torch.randn(16, 6), torch.randn(16, 5)
    with torch.autocast(rig.kind, torch.bfloat16):
        loss = model(x, target=y)
    seen.clear()
    loss.backward()
    assert seen == {torch.bfloat16}


@both_routes
def test_state_advances_once_however_many_micro_batches(rig, route):
    def build():
        torch.manual_seed(1)
        return nn.utils.spectral_norm(nn.Linear(6, 5).double())

    net, twin, x, y = build(), build(), rand(12, 6), rand(12, 5)
    train(rig.wrap(net, loss_fn=nn.MSELoss(), max_micro_batch=3), route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
    same(net.weight_u, twin.weight_u)


def test_a_module_that_changes_its_input_in_place(rig):
    net, twin = twins(Around(lambda self, x: self.net(x.mul_(2))))
    x = rand(12, 6)
    rig.wrap(net, max_micro_batch=3)(x.clone()).sin().sum().backward()
    twin(x).sin().sum().backward()
    same_gradients(net, twin)


def test_a_change_of_mode_before_backward_does_not_reach_the_recomputation(rig):
    net, twin = twins(Around(lambda self, x: self.net(x) * (2 if self.training else 1)))
    x = rand(12, 6)
    for module in (rig.wrap(net, max_micro_batch=3), twin):
        loss = module(x).sin().sum()
        module.eval()
        loss.backward()
    same_gradients(net, twin)


def test_a_step_between_forward_and_backward_is_caught_as_in_the_bare_module(rig):
    net = mlp()
    loss = rig.wrap(net, max_micro_batch=3)(rand(12, 6)).sum()
    with torch.no_grad():
        net[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@both_routes
def test_a_module_that_writes_its_parameters_is_refused_micro_batches(rig, route):
    net = nn.Embedding(10, 5, max_norm=0.5).double()
    before = net.weight.detach().clone()
    model = rig.wrap(net, loss_fn=nn.MSELoss(), max_micro_batch=3)
    with pytest.raises(ValueError, match="writes its own parameters"):
        train(model, route, torch.randint(10, (16,)), target=rand(16, 5))
    assert net.weight.grad is None and torch.equal(net.weight.cpu(), before)


@both_routes
@pytest.mark.parametrize("width", [3, 1 << 15], ids=["small", "sent early"])
@pytest.mark.parametrize("piece", [1, 2, None])
@pytest.mark.parametrize("pooled", [False, True])
def test_gradients_that_are_views_of_one_tensor(rig, route, width, piece, pooled):
    def body(self, x):
        first, second, third = self.net
        return (x * third + (first[None] + second[None])).sin().mean()

    (net, twin), x = (
        twins(Around(body, nn.ParameterList(rand(width) for _ in range(3)))),
        rand(8, width),
    )
    twin(x).backward()
    model = rig.wrap(net, shares=(1, 1), max_micro_batch=piece, pool_memory=pooled)
    model.forward_backward(x) if route == "forward_backward" else model(x).mean().backward()
    same_gradients(net, twin, 1e-12)
