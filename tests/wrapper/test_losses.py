"""Losses for which the shard size is the wrong weight, or no weight is right."""

import pytest
import torch
import torch.nn.functional as F
from reference import Around, both_routes, mlp, rand, same, same_gradients, train, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

from .checks import check_loss, check_own_loss, padded_labels


def tokens(output, labels, **options):
    return F.cross_entropy(output.transpose(1, 2), labels, **options)


def masked_mean(output, y):
    return ((output - y).square() * (y > 0)).sum() / (y > 0).sum()


def soft_f1(output, labels):
    p, hit = output.softmax(1), F.one_hot(labels, 5)
    return 1 - (2 * (p * hit).sum(0) / (p.sum(0) + hit.sum(0))).mean()


PADDED = {
    "flattened": lambda o, y: F.cross_entropy(o.flatten(0, 1), y.flatten()),
    "keywords": lambda o, y: F.cross_entropy(input=o.transpose(1, 2), target=y),
    "module": lambda o, y: nn.CrossEntropyLoss()(o.transpose(1, 2), y),
    "nll": lambda o, y: F.nll_loss(o.log_softmax(2).transpose(1, 2), y),
    "other_index": lambda o, y: tokens(o, y.clamp(min=0), ignore_index=0),
    "shifted": lambda o, y: tokens(o[:, :-1], y[:, 1:]),
    "selected": lambda o, y: F.cross_entropy(o[y >= 0], y[y >= 0]),
    "smoothed": lambda o, y: tokens(o, y, label_smoothing=0.2),
    "scaled": lambda o, y: 0.5 * tokens(o, y) + 1,
    "twice": lambda o, y: tokens(o, y) + 0.4 * tokens(o * 2, y),
    "sum": lambda o, y: tokens(o, y, reduction="sum"),
    "sum_over_labels": lambda o, y: tokens(o, y, reduction="sum") / (y >= 0).sum(),
    "sum_over_rows": lambda o, y: tokens(o, y, reduction="sum") / len(y),
    "mean_of_all_positions": lambda o, y: tokens(o, y, reduction="none").mean(),
    "beside_a_plain_mean": lambda o, y: tokens(o, y) + o.square().mean(),
    "two_paddings": lambda o, y: tokens(o, y) + tokens(o, y.flip(1)[:, :1].expand(-1, 7) * 0),
    "perplexity": lambda o, y: tokens(o, y).exp(),
}


@both_routes
@pytest.mark.parametrize("name", PADDED)
def test_padding_in_any_spelling(rig, route, name):
    check_loss(rig, route, PADDED[name], (rand(16, 7, 6), padded_labels()))


@both_routes
@pytest.mark.parametrize("name", PADDED)
def test_padding_that_first_appears_on_a_later_batch(sim, route, name):
    full = [(rand(16, 7, 6), torch.randint(1, 5, (16, 7))) for _ in range(2)]
    check_loss(sim, route, PADDED[name], *full, (rand(16, 7, 6), padded_labels()))


@both_routes
def test_a_padded_mean_runs_inside_the_replicas(rig, route):
    sizes = set()

    def loss_fn(output, labels):
        sizes.add(len(output))
        return tokens(output, labels)

    model = rig.wrap(mlp(), loss_fn=loss_fn)
    for _ in range(3):  # the third call has no probe
        sizes.clear()
        train(model, route, rand(16, 7, 6), target=padded_labels())
    assert sizes == {12, 4}


@both_routes
def test_a_batch_of_nothing_but_padding_gives_what_one_device_gives(rig, route):
    net, twin = twins(mlp())
    x, y = rand(8, 7, 6), torch.full((8, 7), -100)
    tokens(twin(x), y).backward()
    assert train(rig.wrap(net, loss_fn=tokens), route, x, target=y).isnan()
    same_gradients(net, twin)


@both_routes
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("soft", [False, True])
def test_class_weights(rig, route, smoothing, soft):
    criterion = nn.CrossEntropyLoss(weight=rand(5).exp(), label_smoothing=smoothing)
    labels = rand(16, 5).softmax(1) if soft else torch.arange(16) // 4
    check_loss(rig, route, criterion, (rand(16, 6), labels))


@both_routes
def test_a_shard_whose_classes_all_weigh_nothing(rig, route):
    weight = torch.tensor([1.0, 2.0, 3.0, 0.0, 1.0]).double()
    criterion = nn.CrossEntropyLoss(weight=weight, label_smoothing=0.1)
    check_loss(rig, route, criterion, (rand(16, 6), torch.arange(16) // 4))


@both_routes
def test_class_weights_that_a_function_keeps_on_the_first_device(rig, route):
    net, twin = twins(mlp())
    weight, x, y = rand(5).exp(), rand(16, 6), torch.arange(16) // 4
    there = weight.to(rig.device(0))
    model = rig.wrap(net, loss_fn=lambda output, y: F.cross_entropy(output, y, there))
    expected = F.cross_entropy(twin(x), y, weight)
    expected.backward()
    same(train(model, route, x, target=y), expected)
    same_gradients(net, twin)


@both_routes
def test_padding_inside_the_module(rig, route):
    module = Around(lambda self, x, y: tokens(self.net(x), y))
    model = check_own_loss(rig, route, module, (rand(16, 7, 6), padded_labels()))
    assert model.plan.sizes == (12, 4)


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_cross_entropy_inside_a_checkpoint(rig, route, reentrant):
    def body(self, x, y):
        hidden = self.net[:2](x)
        return checkpoint(lambda h: tokens(self.net[2](h), y), hidden, use_reentrant=reentrant)

    check_own_loss(rig, route, Around(body), (rand(16, 7, 6), padded_labels()))


def test_a_plain_mean_beside_a_padded_one(rig):
    def body(self, x, y):
        output = self.net(x)
        return tokens(output, y), output.square().mean()

    net, twin = twins(Around(body))
    x, y = rand(16, 7, 6), padded_labels()
    for actual, expected in zip(rig.wrap(net)(x, y), twin(x, y), strict=True):
        same(actual, expected.expand(2))


def test_a_sum_over_a_shared_count(rig):
    net, twin = twins(Around(lambda s, x, y, count: tokens(s.net(x), y, reduction="sum") / count))
    x, y = rand(16, 7, 6), padded_labels()
    count = (y >= 0).sum()
    (rig.wrap(net)(x, y, count=count.expand(2, 1)) * 2).mean().backward()
    twin(x, y, count).backward()
    same_gradients(net, twin)


def sloping_targets():
    y = rand(16, 5) + torch.linspace(-1, 2, 16).unsqueeze(1)
    y[12:] = -1  # one whole shard counts for nothing, and gives NaN
    return y


@both_routes
@pytest.mark.parametrize("form", ["tensor", "int", "dict"])
def test_a_count_of_the_users_own(rig, route, form):
    count = {
        "tensor": lambda x, target: (target > 0).sum(),
        "int": lambda x, target: int((target > 0).sum()),
        "dict": {"loss": lambda x, target: (target > 0).sum()},
    }[form]
    check_loss(rig, route, masked_mean, (rand(16, 6), sloping_targets()), loss_count=count)


@both_routes
def test_a_count_for_the_modules_own_loss(rig, route):
    module = Around(lambda self, x, y: masked_mean(self.net(x), y))
    batch = rand(16, 6), sloping_targets()
    check_own_loss(rig, route, module, batch, loss_count=lambda x, y: (y > 0).sum())


@both_routes
def test_a_count_holds_even_where_most_samples_have_the_same(rig, route):
    y = rand(32, 5).abs()
    y[[1, 2, 3, 5, 6]] = -1
    check_loss(
        rig, route, masked_mean, (rand(32, 6), y), loss_count=lambda x, target: (target > 0).sum()
    )


def test_a_count_for_each_output(rig):
    def body(self, x, y):
        output = self.net(x)
        return {"above": masked_mean(output, y), "below": masked_mean(output, -y)}

    net, twin = twins(Around(body))
    counts = {"above": lambda x, y: (y > 0).sum(), "below": lambda x, y: (y < 0).sum()}
    x, y = rand(16, 6), sloping_targets()
    actual, expected = rig.wrap(net, loss_count=counts)(x, y), twin(x, y)
    for result in (actual, expected):
        (result["above"].mean() + 2 * result["below"].mean()).backward()
    same(actual["above"], expected["above"].expand(2))
    same_gradients(net, twin)


@pytest.mark.parametrize("count", [-1, float("nan"), None, "many", torch.ones(3)], ids=repr)
def test_a_bad_count_is_named(rig, count):
    model = rig.wrap(mlp(), loss_fn=nn.MSELoss(), loss_count=lambda x, target: count)
    with pytest.raises(ValueError, match="loss_count must return"):
        model(rand(8, 6), target=rand(8, 5))


def test_a_count_that_cannot_be_called_is_not_ignored(rig):
    model = rig.wrap(mlp(), loss_fn=masked_mean, loss_count=lambda labels: (labels > 0).sum())
    with pytest.raises((TypeError, ValueError), match=r"target|loss_count"):
        model(rand(16, 6), target=sloping_targets())


COUPLED = {
    "soft_f1": soft_f1,
    "dice": lambda o, y: 1 - 2 * (o.sigmoid() * F.one_hot(y, 5)).sum() / (o.sigmoid().sum() + 32),
    "contrastive": lambda o, y: F.cross_entropy(o @ o.T, torch.arange(len(o), device=o.device)),
    "two_views": lambda o, y: F.mse_loss(*o.view(2, -1, 5)),
    "root_mean_square": lambda o, y: o.square().mean().sqrt(),
    "variance": lambda o, y: o.var(0).mean(),
    "worst": lambda o, y: F.cross_entropy(o, y, reduction="none").max(),
    "hardest_eight": lambda o, y: F.cross_entropy(o, y, reduction="none").topk(8).values.mean(),
    "hardest_few": lambda o, y: o[:, 0].topk(min(8, len(o))).values.mean(),
    "sum_plus_constant": lambda o, y: o.square().sum() + 3,
    "mean_plus_sum": lambda o, y: F.cross_entropy(o, y) + 0.01 * o.abs().sum(),
}


@both_routes
@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_samples(rig, route, name):
    check_loss(rig, route, COUPLED[name], (rand(32, 6), torch.randint(5, (32,))))


@both_routes
def test_a_coupled_loss_with_micro_batches(rig, route):
    check_loss(rig, route, soft_f1, (rand(32, 6), torch.randint(5, (32,))), max_micro_batch=6)


@both_routes
@pytest.mark.parametrize(
    "criterion",
    [
        nn.L1Loss(),
        nn.HuberLoss(reduction="sum"),
        nn.BCEWithLogitsLoss(pos_weight=torch.arange(1.0, 6.0).double()),
        nn.KLDivLoss(reduction="batchmean"),
    ],
    ids=lambda criterion: type(criterion).__name__,
)
def test_torchs_other_losses(rig, route, criterion):
    check_loss(rig, route, twins(criterion)[1], (rand(13, 6), rand(13, 5).softmax(1)))


@both_routes
def test_a_mixup_target(rig, route):
    def mixed(output, target):
        first, second, part = target
        return part * F.cross_entropy(output, first) + (1 - part) * F.cross_entropy(output, second)

    target = torch.randint(5, (13,)), torch.randint(5, (13,)), 0.3
    check_loss(rig, route, mixed, (rand(13, 6), target))


@both_routes
@pytest.mark.parametrize(
    "extra",
    [lambda o: o.square().mean(), lambda o: o.square().sum(), lambda o: o.mean(0).square().sum()],
    ids=["mean", "sum", "coupled"],
)
@pytest.mark.filterwarnings("ignore:The first device takes")
def test_a_loss_that_adds_a_scalar_of_the_modules(rig, route, extra):
    net = Around(lambda self, x: (self.net(x), extra(self.net(x))))
    loss_fn = lambda output, y: F.mse_loss(output[0], y) + 0.1 * output[1]  # noqa: E731
    check_loss(rig, route, loss_fn, (rand(16, 6), rand(16, 5)), net=net)


@both_routes
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_stated_reduction_is_obeyed(rig, route, reduction):
    def worst(output, y):
        return (output - y).square().max()

    net, twin = twins(mlp())
    x, y = rand(16, 6), rand(16, 5)
    first, second = (0.75, 0.25) if reduction == "mean" else (1, 1)
    expected = first * worst(twin(x[:12]), y[:12]) + second * worst(twin(x[12:]), y[12:])
    expected.backward()
    same(train(rig.wrap(net, loss_fn=worst, reduction=reduction), route, x, target=y), expected)
    same_gradients(net, twin)


@both_routes
def test_gather_gives_the_loss_whole_batches_only(rig, route):
    sizes = set()

    def loss_fn(output, y):
        sizes.add(len(output))
        return F.mse_loss(output, y)

    check_loss(rig, route, loss_fn, (rand(16, 6), rand(16, 5)), reduction="gather")
    assert sizes == {16}


def test_a_reduction_for_each_output(rig):
    net, twin = twins(Around(lambda s, x: {"high": s.net(x).max(), "low": s.net(x).min()}))
    x = rand(16, 6)
    result = rig.wrap(net, reduction={"high": "sum", "low": "mean"})(x)
    first, second = twin(x[:12]), twin(x[12:])
    same(result["high"], torch.stack([first["high"], second["high"]]))
    same(result["low"], (0.75 * first["low"] + 0.25 * second["low"]).expand(2))


def test_a_scalar_that_does_not_decompose_is_split_as_stock_does(rig):
    net, twin = twins(Around(lambda s, x: s.net(x).square().sum() + s.net[0].weight.square().sum()))
    model, x = rig.wrap(net), rand(16, 6)
    with pytest.warns(UserWarning, match="reduction") as caught:
        losses = model(x)
    assert [warning.filename for warning in caught] == [__file__]
    same(losses, torch.stack([twin(half) for half in x.chunk(2)]))
    same(model(x), losses)  # and there is no second warning


def scores(output, y):
    hits = output.argmax(1) == y
    return {
        "loss": F.cross_entropy(output, y),
        "hits": hits.sum(),
        "rate": hits.double().mean(),
        "by_class": F.one_hot(y, 5).sum(0),
        "guesses": output.argmax(1),
    }


@both_routes
@pytest.mark.parametrize("right", ["none", "few", "most", "all"])
def test_metrics_come_back_with_the_loss(rig, route, right):
    net, twin = twins(mlp())
    x, rows = rand(40, 6), torch.arange(40)
    hit = {"none": rows < 0, "few": rows % 31 == 3, "most": rows % 3 > 0, "all": rows >= 0}[right]
    y = (twin(x).argmax(1) + ~hit) % 5
    model, expected = rig.wrap(net, loss_fn=scores), scores(twin(x), y)
    if route == "call":
        result = model(x, target=y)
        result["loss"].backward()
    else:
        result = model.forward_backward(x, target=y)
    assert list(result) == list(expected)
    for name, value in expected.items():
        same(result[name], value)
    expected["loss"].backward()
    same_gradients(net, twin)


def test_a_metric_that_is_a_python_number(rig):
    def loss_fn(output, y):
        return {"loss": F.mse_loss(output, y), "error": F.l1_loss(output, y).item()}

    net, twin = twins(mlp())
    x, y = rand(16, 6), rand(16, 5)
    result = rig.wrap(net, loss_fn=loss_fn).forward_backward(x, target=y)
    expected = loss_fn(twin(x), y)
    expected["loss"].backward()
    assert result["error"] == pytest.approx(expected["error"], abs=1e-9)
    same_gradients(net, twin)


def test_a_loss_for_each_sample(rig):
    net, twin = twins(mlp())
    criterion, x, y = nn.CrossEntropyLoss(reduction="none"), rand(13, 6), torch.randint(5, (13,))
    same(rig.wrap(net, loss_fn=criterion)(x, target=y), criterion(twin(x), y))
