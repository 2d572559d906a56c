"""The all-reduced gradient is that of the loss over the global batch."""

import copy

import pytest
import torch
from reference import Around, both_routes, mlp, rand, same, same_gradients, train
from torch import nn
from torch.nn import functional as F

from .checks import SIZES, check_loss, mine, padded_labels, token_loss, wrapped
from .ranks import on_ranks


def dice(output, target):
    p = output.sigmoid()
    return 1 - 2 * (p * target).sum() / (p.sum() + target.sum())


def masked(output, target):
    kept = target > 0.5
    return ((output - target).square() * kept).sum() / kept.sum()


def over_objects(output, target):
    return (output - target).square().sum() / ((target > 0.5).sum().clamp(min=1) + 0.25)


def two_means(output, target):
    return masked(output, target) + 0.3 * output.abs().mean()


def case(name):
    """A loss, the wrapper's options, inputs and targets."""
    x, y, classes = rand(13, 6), rand(13, 5), torch.randint(5, (13,))
    weight = torch.tensor([1.0, 5, 0.2, 3, 9]).double()
    count = {"loss_count": lambda x, target: (target > 0.5).sum()}
    unlabelled = torch.cat([y[:9], torch.zeros(4, 5)])
    return {
        "mean": (F.mse_loss, {}, x, y),
        "sum": (nn.MSELoss(reduction="sum"), {}, x, y),
        "class weights": (nn.CrossEntropyLoss(weight), {}, x, classes),
        "padding": (token_loss, {}, rand(13, 7, 6), padded_labels(13, 7)),
        "only padding": (F.cross_entropy, {}, x, classes.masked_fill(torch.arange(13) > 8, -100)),
        "loss_count": (masked, count, x, y),
        "a count of 0": (masked, count, x, unlabelled),
        "masked": (masked, {}, x, unlabelled),
        "a floor": (over_objects, {}, x, unlabelled),
        "two means": (two_means, {}, x, unlabelled),
        "coupled": (dice, {}, x, (y > 0).double()),
        "stated gather": (F.mse_loss, {"reduction": "gather"}, x, y),
    }[name]


@both_routes
@pytest.mark.parametrize("cap", [None, 2])
@pytest.mark.parametrize(
    "name",
    [
        *("mean", "sum", "class weights", "padding", "only padding"),
        *("loss_count", "a count of 0", "coupled", "stated gather"),
        *("masked", "a floor", "two means"),
    ],
)
@on_ranks(2, 3)
def test_losses(world, route, name, cap):
    loss_fn, options, x, y = case(name)
    model, twin = wrapped(mlp(), loss_fn=loss_fn, max_micro_batch=cap, **options)
    for _ in range(3):
        check_loss(model, twin, route, loss_fn, x, y)
    assert model.plan.sizes == SIZES[world]
    assert max(map(max, model.plan.micro_batches)) == (cap or max(SIZES[world]))


@both_routes
@pytest.mark.parametrize("sizes", [(13, 0, 0), (0, 1, 12), (0, 1, 0), (1, 1, 1)], ids=str)
@pytest.mark.parametrize("name", ["mean", "sum", "padding", "coupled"])
@on_ranks(3)
def test_empty_and_single_shards(route, name, sizes):
    loss_fn, options, x, y = case(name)
    model, twin = wrapped(mlp(), loss_fn=loss_fn, **options)
    for _ in range(2):
        check_loss(model, twin, route, loss_fn, x[: sum(sizes)], y[: sum(sizes)], sizes)
    assert model.plan.sizes == sizes
    check_loss(model, twin, route, loss_fn, x, y)


@pytest.mark.parametrize("route", ["call", "forward_backward", "plain"])
@on_ranks(2)
def test_a_module_that_fails_on_an_empty_batch(route):
    net = Around(lambda self, x: self.net(x.view(len(x), -1)))
    model, twin = wrapped(net, loss_fn=F.mse_loss)
    x, y, sizes = rand(4, 2, 3), rand(4, 5), (0, 4)
    if route != "plain":
        return check_loss(model, twin, route, F.mse_loss, x, y, sizes)
    F.mse_loss(model(mine(x, sizes)), mine(y, sizes)).backward()
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


@pytest.mark.parametrize("cap", [None, 2])
@pytest.mark.parametrize("sizes", [(9, 4), (13, 0)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@on_ranks(2)
def test_the_plain_form(reduction, sizes, cap):
    model, twin = wrapped(mlp(), reduction=reduction.replace("mean", "auto"), max_micro_batch=cap)
    x, y = rand(13, 6), rand(13, 5)
    output = model(mine(x, sizes))
    same(output, mine(twin(x), sizes))
    F.mse_loss(output.relu_(), mine(y, sizes), reduction=reduction).backward()
    F.mse_loss(twin(x).relu(), y, reduction=reduction).backward()
    same_gradients(model.module, twin)


@on_ranks(2)
def test_the_plain_form_counts_tokens_with_loss_count():
    x, y = rand(13, 7, 6), padded_labels(13, 7)
    x[y < 0] = 0
    model, twin = wrapped(mlp(), loss_count=lambda x: x.any(-1).sum())
    token_loss(model(mine(x)), mine(y)).backward()
    token_loss(twin(x), y).backward()
    same_gradients(model.module, twin)


@both_routes
@pytest.mark.parametrize("cap", [None, 2])
@on_ranks(3)
def test_a_loss_inside_the_module(route, cap):
    def body(self, x, labels):
        logits = self.net(x)
        return {"loss": token_loss(logits, labels), "logits": logits}

    model, twin = wrapped(Around(body), max_micro_batch=cap)
    x, y = rand(13, 7, 6), padded_labels(13, 7)
    expected = twin(x, y)["loss"]
    expected.backward()
    if route == "call":
        loss = model(mine(x), mine(y))["loss"]
        same(loss, twin(mine(x), mine(y))["loss"])  # the rank's own, as under DDP
        loss.backward()
    else:
        same(model.forward_backward(mine(x), mine(y)), expected)
    same_gradients(model.module, twin)


@both_routes
@pytest.mark.parametrize("cap", [None, 2])
@on_ranks(2)
def test_two_means_inside_the_module_with_a_mask_that_comes_late(route, cap):
    model, twin = wrapped(Around(lambda s, x, y: two_means(s.net(x), y)), max_micro_batch=cap)
    for step in range(4):
        x, y = rand(13, 6), rand(13, 5).abs() + 1 if step < 2 else rand(13, 5)
        twin(x, y).backward()
        assert train(model, route, mine(x), mine(y)).shape == ()
        same_gradients(model.module, twin)
        model.zero_grad(), twin.zero_grad()


@on_ranks(2)
def test_a_forward_that_mixes_samples_is_named():
    model, _ = wrapped(Around(lambda self, x: self.net(x - x.mean(0))))
    with pytest.warns(UserWarning, match=r"Each rank sees only its own samples.*mixes"):
        model(mine(rand(13, 6))).sum().backward()


@pytest.mark.parametrize("cap", [None, 2])
@on_ranks(2)
def test_metrics_are_global_and_rows_are_local(cap):
    def loss_fn(output, target):
        guess = output.argmax(1)
        loss = F.cross_entropy(output, target)
        return {"loss": loss, "correct": (guess == target).sum(), "guess": guess}

    model, twin = wrapped(mlp(), loss_fn=loss_fn, max_micro_batch=cap)
    x = rand(13, 6)
    y = twin(x).argmax(1).masked_fill(torch.arange(13) % 3 == 0, 0)
    expected = loss_fn(twin(x), y)
    with torch.inference_mode():
        evaluated = model(mine(x), target=mine(y))
    for result in (evaluated, model.forward_backward(mine(x), target=mine(y))):
        same(result["loss"], expected["loss"])
        same(result["correct"], expected["correct"])
        same(result["guess"], mine(expected["guess"]))


@both_routes
@on_ranks(2)
def test_a_loss_that_shows_its_kind_late_and_on_one_rank(route):
    """Without padding, both terms look like one mean."""

    def loss_fn(output, target):
        return F.cross_entropy(output, target) + output.square().mean()

    model, twin = wrapped(mlp(), loss_fn=loss_fn)
    x, y = rand(13, 6), torch.randint(5, (13,))
    for step in range(7):
        labels = y.masked_fill(torch.arange(13) > 10, -100) if step == 4 else y
        check_loss(model, twin, route, loss_fn, x, labels)


class Tempered(nn.Module):
    def __init__(self, coupled):
        super().__init__()
        self.scale, self.base = nn.Parameter(rand(5)), dice if coupled else F.mse_loss

    def forward(self, output, target):
        return self.base(output * self.scale, target)


@both_routes
@pytest.mark.parametrize("cap", [None, 2])
@pytest.mark.parametrize("coupled", [False, True])
@on_ranks(3)
def test_a_loss_with_parameters(rank, route, coupled, cap):
    loss_fn = Tempered(coupled)
    twin_loss = copy.deepcopy(loss_fn)
    loss_fn.scale.data += rank  # rank 0's values win, as the module's do
    model, twin = wrapped(mlp(), loss_fn=loss_fn, max_micro_batch=cap)
    check_loss(model, twin, route, twin_loss, rand(13, 6), rand(13, 5).abs(), (9, 0, 4))
    same_gradients(loss_fn, twin_loss)


@both_routes
@pytest.mark.parametrize("cap", [None, 2])
@on_ranks(2)
def test_one_wrapper_feeds_another(route, cap):
    first, first_twin = wrapped(mlp(6, 6))
    second, second_twin = wrapped(mlp(), loss_fn=token_loss, max_micro_batch=cap)
    x, y = rand(13, 7, 6), padded_labels(13, 7)
    train(second, route, first(mine(x)), target=mine(y))
    token_loss(second_twin(first_twin(x)), y).backward()
    same_gradients(first.module, first_twin)
    same_gradients(second.module, second_twin)


@on_ranks(2)
def test_a_penalty_on_the_inputs_gradient():
    def loss(net, x):
        scores = net(x.requires_grad_())
        [slope] = torch.autograd.grad(scores.sum(), x, create_graph=True)
        return scores.mean() + (slope.norm(dim=1) - 1).square().mean()

    model, twin = wrapped(mlp())
    x = rand(13, 6)
    own, whole = mine(x), x.clone()
    loss(model, own).backward()
    loss(twin, whole).backward()
    same_gradients(model.module, twin)
    same(own.grad * len(own), mine(whole.grad) * 13)  # that of the rank's own loss


@pytest.mark.parametrize("cap", [None, 2])
@on_ranks(2)
def test_loss_scale_and_a_scaler(cap):
    model, twin = wrapped(mlp(), loss_fn=token_loss, max_micro_batch=cap)
    x, y = rand(13, 7, 6), padded_labels(13, 7)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    loss = model.forward_backward(mine(x), target=mine(y), scaler=scaler, loss_scale=0.25)
    expected = token_loss(twin(x), y)
    (expected * 16).backward()
    same(loss, expected)
    same_gradients(model.module, twin)


@on_ranks(2)
def test_a_scalar_of_unknown_kind_warns_and_counts_by_samples():
    model, twin = wrapped(Around(lambda self, x: self.net(x).std()))
    x = rand(13, 6)
    with pytest.warns(UserWarning, match=r"Each rank counts by its samples.*reduction="):
        model(mine(x)).backward()
    ((9 * twin(x[:9]) + 4 * twin(x[9:])) / 13).backward()
    same_gradients(model.module, twin)
