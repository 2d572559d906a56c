"""Nothing of the user's changes before the commit, whatever fails and however late."""

import copy

import pytest
import torch
import torch.nn.functional as F
from memory.scarcity import worker
from reference import Around, mlp, rand, same, same_gradients, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

from balancedp.batchnorm import pooling
from balancedp.comm.grad_reducer import GradReducer
from balancedp.replica import buffers


def dice(output, target):
    return 1 - (output * target).sum() / (1 + output.square().sum())


WAYS = {
    "fused": {"loss_fn": F.mse_loss},
    "micro-batches": {"loss_fn": F.mse_loss, "max_micro_batch": 4},
    "gathered": {"loss_fn": dice, "reduction": "gather"},
    "recomputed": {"loss_fn": dice, "reduction": "gather", "max_micro_batch": 4},
    "synchronised": {"loss_fn": F.mse_loss, "sync_batchnorm": True},
}
LATE = {
    "summing gradients": (GradReducer, "reduce"),
    "fetching buffers": (buffers, "send_all"),
    "pooling statistics": (pooling.BatchNormStats, "absorb"),
}
each_way = pytest.mark.parametrize("way", WAYS)


def normalised():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 5)).double()


def holdings(net, x):
    grads = [tensor.grad for tensor in (*net.parameters(), x)]
    return [tensor.cpu().clone() for tensor in (*grads, *net.state_dict().values())]


def fail_on_the_caller(monkeypatch, where, errors):
    """The calls that workers make go through, since those can be retried piece by piece."""
    owner, name = LATE[where]
    real = getattr(owner, name)

    def failing(*args):
        if errors and worker() is None:
            raise errors.pop()
        return real(*args)

    monkeypatch.setattr(owner, name, failing)


def trained_once(rig, way, x):
    net, y = normalised(), rand(16, 5)
    net.register_buffer("counter", torch.zeros(3))
    model = rig.wrap(net, **WAYS[way])
    model.forward_backward(x, target=y)
    return model, y


@each_way
@pytest.mark.parametrize("where", LATE)
def test_a_failure_after_the_passes_changes_nothing(rig, way, where, monkeypatch):
    model, y = trained_once(rig, way, x := rand(16, 6).requires_grad_())
    before = holdings(model.module, x)
    fail_on_the_caller(monkeypatch, where, [ValueError("late")])
    with pytest.raises(ValueError, match="late"):
        model.forward_backward(x, target=y)
    torch.testing.assert_close(holdings(model.module, x), before, rtol=0, atol=0)


@each_way
@pytest.mark.parametrize("where", LATE)
def test_running_out_of_memory_after_the_passes_is_retried(rig, way, where, monkeypatch):
    model, y = trained_once(rig, way, x := rand(16, 6))
    once = [tensor.grad.clone() for tensor in model.parameters()]
    fail_on_the_caller(monkeypatch, where, errors := [torch.OutOfMemoryError("out of memory")])
    model.forward_backward(x, target=y)
    assert not errors and model.module[1].num_batches_tracked == 2
    for tensor, grad in zip(model.parameters(), once, strict=True):
        same(tensor.grad, 2 * grad)


def test_a_late_failure_on_one_device_leaves_a_hooked_parameter_alone(rig):
    def body(module, x):
        hidden = module.net[:-1](x)
        if len(x) == 12 and hidden.requires_grad:
            hidden.register_hook(lambda _: 1 / 0)
        return module.net[-1](hidden)

    net = Around(body)
    model = rig.wrap(net, shares=(1, 3), **WAYS["gathered"])
    net.net[-1].weight.register_post_accumulate_grad_hook(lambda _: None)
    with pytest.raises(ZeroDivisionError):
        model.forward_backward(rand(16, 6), target=rand(16, 5))
    assert all(p.grad is None for p in net.parameters())


@pytest.mark.parametrize("hook", [False, True], ids=["bare", "hooked"])
def test_a_gathered_loss_may_reach_the_modules_parameters_through_a_closure(rig, hook):
    def penalised(net):
        return lambda output, target: dice(output, target) + net[0].weight.square().sum()

    (net, twin), x, y, seen = twins(mlp()), rand(16, 6), rand(16, 5), []
    model = rig.wrap(net, loss_fn=penalised(net), reduction="gather")
    if hook:
        net[0].weight.register_hook(seen.append)
    for _ in range(2):
        model.forward_backward(x, target=y)
        penalised(twin)(twin(x), y).backward()
        same_gradients(net, twin)
    assert len(seen) == 2 * hook


def test_a_gathered_loss_and_the_input_may_come_from_one_graph(rig):
    net, twin = twins(mlp())
    encoder = mlp(6, 6)
    bare_encoder, x, y, seen = copy.deepcopy(encoder), rand(16, 6), rand(16, 5), []
    code = encoder.to(rig.device(0))(x.to(rig.device(0))).tanh()
    model = rig.wrap(net, loss_fn=lambda *pair: dice(*pair) + code.sum(), reduction="gather")
    code.register_hook(seen.append)
    model.forward_backward(code, target=y)
    assert len(seen) == 1
    bare_code = bare_encoder(x).tanh()
    (dice(twin(bare_code), y) + bare_code.sum()).backward()
    same_gradients(net, twin)
    same_gradients(encoder, bare_encoder)


def test_a_retry_gives_a_target_and_a_losss_own_tensor_their_gradients_once(rig):
    failures = [torch.OutOfMemoryError("out of memory")]

    def fail(_):
        if failures:
            raise failures.pop()

    def body(module, x):
        output = module.net(x)
        if len(x) == 12 and output.requires_grad:
            output.register_hook(fail)
        return output

    def tempered(output, target):
        return dice(output * temperature.to(output.device), target)

    (net, twin), x, y = twins(Around(body)), rand(16, 6), rand(16, 5).requires_grad_()
    temperature = rand(5).requires_grad_()
    temperature.grad = earlier = torch.ones_like(temperature)
    rig.wrap(net, loss_fn=tempered, reduction="gather").forward_backward(x, target=y)
    assert not failures and temperature.grad is earlier
    expected = torch.autograd.grad(tempered(twin(x), y), [y, temperature])
    same(y.grad, expected[0])
    same(temperature.grad, 1 + expected[1])


def test_a_tensor_that_joins_a_synchronised_loss_late_stops_retries(rig, monkeypatch):
    def loss_fn(output, target):
        return F.mse_loss(output * gains[-1].to(output.device), target)

    net, x, y, gains = normalised(), rand(16, 6), rand(16, 5), [rand(5)]
    model = rig.wrap(net, loss_fn=loss_fn, sync_batchnorm=True)
    for _ in range(4):  # the next call has no probe
        model.forward_backward(x, target=y)
    gains[-1].requires_grad_()
    fail_on_the_caller(monkeypatch, "summing gradients", [torch.OutOfMemoryError("out of memory")])
    with pytest.raises(torch.OutOfMemoryError):  # a retry would give it a second gradient
        model.forward_backward(x, target=y)


def test_a_reentrant_checkpoint_in_a_gathered_loss_is_not_run_twice(rig, monkeypatch):
    def loss_fn(output, target):
        return dice(checkpoint(head, output, use_reentrant=True), target)

    head = mlp(5, 5).to(rig.device(0))
    model = rig.wrap(mlp(), loss_fn=loss_fn, reduction="gather")
    fail_on_the_caller(monkeypatch, "summing gradients", [torch.OutOfMemoryError("out of memory")])
    with pytest.raises(torch.OutOfMemoryError):
        model.forward_backward(rand(16, 6), target=rand(16, 5))


def test_a_gathered_loss_may_differentiate_by_the_modules_parameters(rig):
    def adaptive(net):
        def loss_fn(output, target):
            error = F.mse_loss(output, target)
            [slope] = torch.autograd.grad(error, net[-1].weight, retain_graph=True)
            return error + slope.norm() * output.abs().mean()

        return loss_fn

    (net, twin), x, y = twins(mlp()), rand(16, 6), rand(16, 5)
    rig.wrap(net, loss_fn=adaptive(net), reduction="gather").forward_backward(x, target=y)
    adaptive(twin)(twin(x), y).backward()
    same_gradients(net, twin)
