"""BatchNorm survives being split."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from reference import Around, both_routes, mlp, rand, same, same_gradients, train, twins
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from .scarcity import Saboteur, limit


def normed():
    return nn.Sequential(nn.BatchNorm1d(6), mlp(), nn.BatchNorm1d(5)).double()


def sloped(*shape):
    """Each piece has another mean, so that no piece's statistics can pass for the batch's."""
    return rand(*shape) + torch.arange(shape[0]).view(-1, *[1] * (len(shape) - 1))


def same_buffers(module, twin):
    for ours, theirs in zip(module.buffers(), twin.buffers(), strict=True):
        same(ours, theirs)


@pytest.mark.parametrize("size", [2, 3, 5, 13])
@pytest.mark.parametrize(
    "options", [{}, {"shares": None}, {"max_micro_batch": 2}, {"multiple_of": 4}], ids=str
)
def test_no_piece_has_one_sample(rig, size, options):
    model = rig.wrap(normed(), (0, 1, 2), **{"shares": (3, 1, 1), **options})
    assert model(rand(size, 6)).shape == (size, 5)
    assert all(piece > 1 for pieces in model.plan.micro_batches for piece in pieces)


def test_a_cap_of_one_is_refused_in_training_only(rig):
    net, twin = twins(normed())
    model, x = rig.wrap(net, max_micro_batch=1), rand(4, 6)
    with pytest.raises(ValueError, match=r"max_micro_batch.*BatchNorm"):
        model(x)
    same(model.eval()(x), twin.eval()(x))


@both_routes
@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("device_ids", [(0, 1), (0, 0), (0,)])
def test_running_statistics_get_one_update_from_all_samples(rig, route, momentum, device_ids):
    net, twin = twins(nn.BatchNorm2d(3, momentum=momentum).double())
    shares = (3, 1)[: len(device_ids)]
    model = rig.wrap(net, device_ids, shares, loss_fn=nn.MSELoss(), max_micro_batch=7)
    for size in (40, 5, 23):
        x = sloped(size, 3, 2, 2)
        train(model, route, x, target=rand(size, 3, 2, 2))
        twin(x)
        same_buffers(net, twin)
    assert net.momentum == momentum


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_statistics_are_pooled_without_gradients_too(rig, mode):
    net, twin = twins(nn.BatchNorm1d(6).double())
    model, x = rig.wrap(net, max_micro_batch=4), sloped(20, 6)
    with mode():
        model(x)
        twin(x)
    same_buffers(net, twin)


@both_routes
@pytest.mark.parametrize("momentum", [0.3, None])
def test_a_shared_layer_gets_an_update_for_each_use(rig, route, momentum):
    layer = nn.BatchNorm1d(6, momentum=momentum).double()
    net, twin = twins(Around(lambda self, x: self.net(x) + self.net(input=x.square()), layer))
    x = sloped(20, 6)
    train(rig.wrap(net, loss_fn=nn.MSELoss(), max_micro_batch=4), route, x, target=x)
    twin(x)
    same_buffers(net, twin)


def test_a_layer_that_only_some_samples_reach(rig):
    def body(self, x):
        chosen = x[x[:, 0] > 100]
        return x + 0 * self.net(chosen).sum() if len(chosen) else x + 0 * self.net.weight

    net, twin = twins(Around(body, nn.BatchNorm1d(6).double()))
    x = rand(16, 6)
    x[10:] += 200
    rig.wrap(net, shares=(1, 1), max_micro_batch=4)(x)
    twin(x)
    same_buffers(net, twin)


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_recomputation_makes_no_second_update(rig, route, reentrant):
    layer, twin = twins(nn.BatchNorm1d(6).double())
    net = Around(lambda self, x: checkpoint(self.net, x, use_reentrant=reentrant), layer)
    x = sloped(20, 6).requires_grad_()
    train(rig.wrap(net, loss_fn=nn.MSELoss(), max_micro_batch=8), route, x, target=rand(20, 6))
    twin(x)
    same_buffers(layer, twin)


@pytest.mark.filterwarnings("ignore:Memory on")
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_failed_pass_leaves_no_statistics(rig, where):
    saboteur = Saboteur()
    net, twin = twins(saboteur.around(nn.Sequential(nn.BatchNorm1d(6), mlp()).double()))
    model, x = rig.wrap(net, shares=(1, 1), loss_fn=nn.MSELoss()), sloped(32, 6)
    saboteur.arm(lambda place, nth, size: place == 1 and size > 8 and where)
    model.forward_backward(x, target=rand(32, 5))
    twin(x)
    assert saboteur.failures
    same_buffers(net, twin)


@both_routes
def test_the_cap_sets_the_groups_that_are_normalised(rig, route):
    net, twin = twins(normed())
    x, y = sloped(32, 6), rand(32, 5)
    with warnings.catch_warnings(action="error"):
        train(rig.wrap(net, loss_fn=nn.MSELoss(), max_micro_batch=8), route, x, target=y)
    F.mse_loss(torch.cat([twin(group) for group in x.split(8)]), y).backward()
    same_gradients(net, twin)


@both_routes
def test_it_warns_once_when_memory_shrinks_the_batch(sim, route):
    net = nn.Sequential(nn.Conv1d(6, 64, 1), nn.BatchNorm1d(64), nn.AdaptiveAvgPool1d(1)).double()
    model = sim.wrap(net, shares=(1, 1), loss_fn=nn.MSELoss())
    limit(1, 3)
    with pytest.warns(UserWarning, match=r"sim:1.*BatchNorm.*\b16\b") as caught:
        for _ in range(2):
            train(model, route, rand(32, 6, 256), target=rand(32, 64, 1))
    assert len(caught) == 1 and f"over {min(model.plan.micro_batches[1])} " in str(
        caught[0].message
    )


@both_routes
def test_frozen_layers_are_exact_and_unchanged(rig, route):
    net, twin = twins(normed().eval())
    x, y = sloped(9, 6), rand(9, 5)
    train(rig.wrap(net, loss_fn=nn.MSELoss(), max_micro_batch=1), route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
    same_buffers(net, twin)


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4, momentum=None),
        nn.ReLU(inplace=True),
        nn.BatchNorm2d(4, affine=False),
        nn.Conv2d(4, 4, 1),
        nn.BatchNorm2d(4).eval(),
        nn.Flatten(),
        nn.BatchNorm1d(16, track_running_stats=False),
    ).double()


@both_routes
@pytest.mark.parametrize("device_ids", [(0, 1, 2), (0, 0, 1)])
@pytest.mark.parametrize("shares", [(9, 3, 1), (1, 0, 1), (0, 1, 0), None])
def test_synchronised_batchnorm_is_exact(rig, route, device_ids, shares):
    net, twin = twins(convolutional())
    model = rig.wrap(net, device_ids, shares, loss_fn=nn.MSELoss(), sync_batchnorm=True)
    for size in (13, 3):
        x, y = sloped(size, 3, 4, 4).requires_grad_(), rand(size, 16)
        leaf = x.detach().clone().requires_grad_()
        loss, expected = train(model, route, leaf, target=y), F.mse_loss(twin(x), y)
        expected.backward()
        same(loss, expected)
        same(leaf.grad, x.grad)
        same_gradients(net, twin)
        same_buffers(net, twin)


def test_synchronised_batchnorm_with_a_shared_layer_and_double_backward(rig):
    net, twin = twins(Around(lambda self, x: self.net(self.net(x).tanh()), normed()[0]))
    x = sloped(9, 6)
    for module in (rig.wrap(net, sync_batchnorm=True), twin):
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(module(leaf).sin().sum(), leaf, create_graph=True)
        slope.square().sum().backward()
    same_gradients(net, twin)
    same_buffers(net, twin)


def test_synchronised_batchnorm_keeps_a_large_mean_apart_from_a_small_variance(rig):
    net, twin = twins(nn.BatchNorm1d(6))
    x = 1000 + torch.randn(16, 6)
    same(rig.wrap(net, sync_batchnorm=True)(x).double(), twin.double()(x.double()), 1e-3)


def test_synchronised_batchnorm_refuses_a_cap_below_the_shard(rig):
    with pytest.raises(ValueError, match=r"max_micro_batch is 4.*sync_batchnorm"):
        rig.wrap(normed(), sync_batchnorm=True, max_micro_batch=4)(rand(16, 6))


def wide():
    return nn.Sequential(nn.Conv1d(6, 64, 1), nn.BatchNorm1d(64), nn.AdaptiveAvgPool1d(1)).double()


@both_routes
def test_synchronised_batchnorm_moves_samples_to_where_there_is_room(sim, route):
    net, twin = twins(wide())
    model = sim.wrap(net, shares=None, loss_fn=nn.MSELoss(), sync_batchnorm=True)
    x, y = rand(32, 6, 256), rand(32, 64, 1)
    limit(1, 5)
    train(model, route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
    assert 0 < model.plan.sizes[1] < 8


@both_routes
def test_synchronised_batchnorm_says_when_the_batch_does_not_fit(sim, route):
    net, twin = twins(wide())
    model = sim.wrap(net, shares=None, loss_fn=nn.MSELoss(), sync_batchnorm=True)
    limit(0, 5)
    limit(1, 5)
    with pytest.raises(torch.OutOfMemoryError, match="sync_batchnorm") as caught:
        train(model, route, rand(32, 6, 256), target=rand(32, 64, 1))
    assert "for a piece of 16" in str(caught.value)
    assert all(p.grad is None for p in net.parameters())
    same_buffers(net, twin)


@pytest.mark.parametrize("reentrant", [False, True])
def test_synchronised_batchnorm_refuses_a_checkpoint(rig, reentrant):
    net = Around(lambda self, x: checkpoint(self.net, x, use_reentrant=reentrant), normed())
    with pytest.raises(RuntimeError, match=r"sync_batchnorm.*checkpoint"):
        rig.wrap(net, sync_batchnorm=True)(rand(12, 6).requires_grad_())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_synchronised_batchnorm_is_not_ignored_in_a_scripted_module(rig):
    with pytest.raises((TypeError, ValueError), match="sync_batchnorm"):
        rig.wrap(torch.jit.script(normed()), sync_batchnorm=True)(rand(12, 6))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_layer_gets_no_piece_of_one_sample(rig):
    model = rig.wrap(torch.jit.script(normed()), (0, 1, 2), (3, 1, 1))
    assert model(rand(5, 6)).shape == (5, 5)
    assert 1 not in model.plan.sizes


def fail():
    raise KeyError("bad sample")


MISHAPS = {
    "fails first": (lambda net, x: fail(), KeyError),
    "fails between": (lambda net, x: (net[0](x), fail()), KeyError),
    "fails last": (lambda net, x: (net(x), fail()), KeyError),
    "skips the first": (lambda net, x: net[1:](x), RuntimeError),
    "skips the last": (lambda net, x: net[:2](x), RuntimeError),
    "runs one more": (lambda net, x: net[2](net(x)), RuntimeError),
}


@pytest.mark.timeout(60)
@both_routes
@pytest.mark.parametrize("mishap", MISHAPS)
def test_synchronised_batchnorm_never_hangs(rig, route, mishap):
    wrong, error = MISHAPS[mishap]

    def body(self, x):
        return wrong(self.net, x) if len(x) == self.unlucky else self.net(x)

    net, twin = twins(Around(body, normed()))
    net.unlucky, twin.unlucky = 7, 0
    model = rig.wrap(net, (0, 1, 2), (8, 7, 6), loss_fn=nn.MSELoss(), sync_batchnorm=True)
    x, y = rand(21, 6), rand(21, 5)
    with pytest.raises(error, match="bad sample" if error is KeyError else "sync_batchnorm"):
        train(model, route, x, target=y)
    net.unlucky = 0
    train(model, route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
    same_buffers(net, twin)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_beside_synchronised_batchnorm(rig, where):
    saboteur = Saboteur()
    net, twin = twins(saboteur.around(normed()))
    model = rig.wrap(net, shares=None, loss_fn=nn.MSELoss(), sync_batchnorm=True)
    x, y = rand(24, 6), rand(24, 5)
    saboteur.arm(lambda place, nth, size: place == 1 and size > 8 and where)
    model.forward_backward(x, target=y)
    F.mse_loss(twin(x), y).backward()
    assert saboteur.failures
    same_gradients(net, twin)
    same_buffers(net, twin)


def selectively(self, x):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    return checkpoint(self.net, x, use_reentrant=False, context_fn=contexts)


def ramped(self, x):
    return self.net(x) * self.net[0].num_batches_tracked


@both_routes
@pytest.mark.parametrize("body", [selectively, ramped])
def test_a_layer_runs_all_of_torchs_operations(rig, route, body):
    net, twin = twins(Around(body, normed()))
    model = rig.wrap(net, shares=(1, 1), loss_fn=nn.MSELoss())
    for _ in range(2):
        x, y = rand(6, 6).repeat(2, 1), rand(6, 5).repeat(2, 1)  # so each half has the statistics
        expected = F.mse_loss(twin(x), y)
        expected.backward()
        same(train(model, route, x, target=y), expected)
    same_gradients(net, twin)


def test_a_layer_that_gets_nothing_still_counts_the_batch(rig):
    net, twin = twins(Around(lambda self, x: x + self.net(x[:0]).sum(), nn.BatchNorm1d(6).double()))
    x = rand(8, 6)
    same(rig.wrap(net)(x), twin(x))
    same_buffers(net, twin)
