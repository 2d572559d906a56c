"""forward_backward does what `(loss * loss_scale).backward()` does."""

import types

import pytest
import torch
import torch.nn.functional as F
from reference import Around, both_routes, mlp, rand, same, same_gradients, train, twins
from torch import nn

from .checks import padded_labels


def tokens(output, y):
    return F.cross_entropy(output.transpose(1, 2), y)


LOSSES = {
    "mean": lambda o, y: o.square().mean(),
    "sum": lambda o, y: o.square().sum(),
    "padded": tokens,
    "coupled": lambda o, y: tokens(o, y).sqrt(),
}
each_loss = pytest.mark.parametrize("loss_fn", LOSSES.values(), ids=LOSSES)


@both_routes
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_gradients_add_up_over_calls(rig, route, reduction):
    net, twin = twins(mlp())
    criterion = nn.MSELoss(reduction=reduction)
    model = rig.wrap(net, loss_fn=criterion)
    for size in (16, 7):
        x, y = rand(size, 6), rand(size, 5)
        expected = criterion(twin(x), y)
        expected.backward()
        same(train(model, route, x, target=y), expected)
    same_gradients(net, twin)
    same(model(x), twin(x))


@each_loss
@pytest.mark.parametrize("scale", [0.25, -2, 0, torch.tensor(0.5)], ids=repr)
def test_the_scale_reaches_the_gradients_only(rig, loss_fn, scale):
    net, twin = twins(mlp())
    x, y = rand(16, 7, 6), padded_labels()
    expected = loss_fn(twin(x), y)
    (expected * scale).backward()
    loss = rig.wrap(net, loss_fn=loss_fn).forward_backward(x, target=y, loss_scale=scale)
    same(loss, expected)
    assert not loss.requires_grad
    same_gradients(net, twin)


@each_loss
@pytest.mark.parametrize("cap", [None, 5])
def test_gradients_reach_what_made_the_inputs(rig, loss_fn, cap):
    (net, twin), (encoder, bare) = twins(Around(lambda s, x, g: s.net(x) * g)), twins(mlp(6, 6))
    x, y = rand(16, 7, 6), padded_labels()
    model = rig.wrap(net, loss_fn=loss_fn, max_micro_batch=cap)
    hidden = encoder(x)
    model.forward_backward(hidden, hidden.mean(), target=y)
    hidden = bare(x)
    loss_fn(twin(hidden, hidden.mean()), y).backward()
    same_gradients(net, twin)
    same_gradients(encoder, bare)


@both_routes
def test_a_target_gets_its_gradient(rig, route):
    net, twin = twins(mlp())
    x, (y, bare_y) = rand(8, 6), twins(rand(8, 5).requires_grad_())
    train(rig.wrap(net.requires_grad_(False), loss_fn=nn.MSELoss()), route, x, target=y)
    F.mse_loss(twin(x), bare_y).backward()
    same(y.grad, bare_y.grad)


def test_a_parameter_that_is_also_an_argument(rig):
    net, twin = twins(Around(lambda self, x, gain: self.net(x) * gain))
    x, y = rand(8, 6), rand(8, 5)
    model = rig.wrap(net, loss_fn=nn.MSELoss(), batch_dims={1: None})
    model.forward_backward(x, net.net[2].bias, target=y)
    F.mse_loss(twin(x, twin.net[2].bias), y).backward()
    same_gradients(net, twin)


def test_a_loss_with_no_target(rig):
    net, twin = twins(mlp())
    x = rand(8, 6)
    expected = twin(x).square().mean()
    expected.backward()
    same(rig.wrap(net, loss_fn=lambda output: output.square().mean()).forward_backward(x), expected)
    same_gradients(net, twin)


FORMS = {
    "scalar": lambda loss, rest: loss,
    "one_element": lambda loss, rest: loss.reshape(1),
    "key": lambda loss, rest: {"rest": rest, "loss": loss},
    "attribute": lambda loss, rest: types.SimpleNamespace(rest=rest, loss=loss),
    "first": lambda loss, rest: (loss, rest, object()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["mean", "sum", "padded"])
def test_the_modules_own_loss(rig, form, name):
    net = Around(lambda self, x, y: FORMS[form](LOSSES[name](self.net(x), y), x))
    twin, x, y = twins(net.net)[1], rand(16, 7, 6), padded_labels()
    expected = LOSSES[name](twin(x), y)
    expected.backward()
    same(rig.wrap(net).forward_backward(x, y), expected)
    same_gradients(net, twin)


def test_an_own_loss_that_does_not_decompose_is_averaged_as_with_stock(rig):
    net, twin = twins(Around(lambda self, x: self.net(x).var()))
    x = rand(16, 6)
    expected = torch.stack([twin(half) for half in x.chunk(2)]).mean()
    expected.backward()
    with pytest.warns(UserWarning, match="reduction"):
        same(rig.wrap(net).forward_backward(x), expected)
    same_gradients(net, twin)


@pytest.mark.parametrize("name", ["mean", "padded", "coupled"])
def test_a_grad_scaler(rig, name):
    net, twin = twins(mlp().float())
    model = rig.wrap(net, loss_fn=LOSSES[name])
    scaler = torch.amp.GradScaler(rig.kind, init_scale=256.0)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    x, y = torch.randn(16, 7, 6), padded_labels()
    with torch.autocast(rig.kind, dtype=torch.float16):
        loss = model.forward_backward(x, target=y, scaler=scaler)
    scaler.unscale_(optimizer)
    expected = LOSSES[name](twin(x), y)
    expected.backward()
    same(loss.float(), expected, 5e-3)
    same_gradients(net, twin, 2e-3)


def test_an_overflow_on_one_device_makes_the_scaler_skip_the_step(rig):
    net, twin = twins(mlp().float())
    model, scaler = rig.wrap(net, loss_fn=nn.MSELoss()), torch.amp.GradScaler(rig.kind, 256.0)
    x, y = torch.randn(16, 6), torch.randn(16, 5)
    y[13] = 1e6
    with torch.autocast(rig.kind, dtype=torch.float16):
        model.forward_backward(x, target=y, scaler=scaler)
    scaler.step(torch.optim.SGD(net.parameters(), 0.1))
    scaler.update()
    assert scaler.get_scale() == 128
    same(net[0].weight, twin[0].weight, 0)


@both_routes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_parameters(rig, route, dtype):
    net, twin = twins(mlp().to(dtype))
    x, y = rand(16, 7, 6).to(dtype), padded_labels()
    assert train(rig.wrap(net, loss_fn=tokens), route, x, target=y).dtype == dtype
    tokens(twin(x), y).backward()
    same_gradients(net, twin, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (None, r"scalar loss.*the module.*\(\d, 5\).*loss_fn="),
        (lambda output: output, r"scalar loss.*loss_fn.*\(\d, 5\)"),
        (lambda output: {"total": output.sum()}, r"total.*\[\"loss\"\]"),
    ],
)
def test_a_result_with_no_loss_in_it(rig, loss_fn, message):
    with pytest.raises(ValueError, match=message):
        rig.wrap(mlp(), loss_fn=loss_fn).forward_backward(rand(8, 6))


@pytest.mark.parametrize("reduction", ["auto", "gather"])
def test_nothing_to_differentiate(rig, reduction):
    model = rig.wrap(mlp().requires_grad_(False), loss_fn=nn.MSELoss(), reduction=reduction)
    with pytest.raises(RuntimeError, match="does not require a gradient"):
        model.forward_backward(rand(8, 6), target=rand(8, 5))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_needs_gradients_switched_on(rig, mode):
    model = rig.wrap(mlp(), loss_fn=nn.MSELoss())
    with mode(), pytest.raises(RuntimeError, match="no_grad"):
        model.forward_backward(rand(8, 6), target=rand(8, 5))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scaler", 2.0),
        ("loss_scale", "1"),
        ("loss_scale", torch.inf),
        ("loss_scale", torch.ones(2)),
    ],
)
def test_bad_scaling_is_named(sim, name, value):
    model = sim.wrap(mlp(), loss_fn=nn.MSELoss())
    with pytest.raises((TypeError, ValueError), match=f"{name} must"):
        model.forward_backward(rand(8, 6), target=rand(8, 5), **{name: value})


def test_the_wrappers_own_hooks_fire(rig):
    """They would in `model(...).backward()`."""
    net, twin = twins(mlp())
    model, x, y = rig.wrap(net, loss_fn=nn.MSELoss()), rand(8, 6), rand(8, 5)
    model.register_forward_pre_hook(lambda module, args: (2 * args[0],))
    same(model.forward_backward(x, target=y), F.mse_loss(twin(2 * x), y))


def test_a_hook_that_changes_the_loss_too_late_is_reported(sim):
    model = sim.wrap(mlp(), loss_fn=nn.MSELoss())
    model.register_forward_hook(lambda module, args, loss: 2 * loss)
    with pytest.warns(UserWarning, match="after the gradients were computed"):
        model.forward_backward(rand(8, 6), target=rand(8, 5))


def test_a_forward_that_bypasses_the_wrapper_is_refused(sim):
    model = sim.wrap(mlp(), loss_fn=nn.MSELoss())
    model.forward = lambda x, target: x.sum()
    with pytest.raises(TypeError, match="computed no gradients"):
        model.forward_backward(rand(8, 6), target=rand(8, 5))
