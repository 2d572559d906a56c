"""One batch can mislead the probe, and the probe must leave no trace."""

import enum
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import Around, both_routes, mlp, rand, same, same_gradients, train, twins
from torch import nn

from .checks import check_loss, check_own_loss


def over_objects(output, y):
    """As detectors normalise: by the positives, or by 1 if there are none."""
    return ((output - y).square() * (y > 0)).sum() / (y > 0).sum().clamp(min=1)


def focal(output, y):
    terms = F.binary_cross_entropy_with_logits(output, (y > 0).double(), reduction="sum")
    return terms / (y > 0).sum().clamp(min=1)


def with_objects(rows, size=16):
    y = -rand(size, 5).abs()
    y[rows] = rand(size, 5)[rows] + 1
    return rand(size, 6), y


@both_routes
@pytest.mark.parametrize("loss_fn", [over_objects, focal])
@pytest.mark.parametrize("rows", [slice(6, None), slice(None, None, 3), [1, 13], [2, 15]], ids=str)
def test_a_mean_over_objects_that_many_samples_lack(rig, route, loss_fn, rows):
    check_loss(rig, route, loss_fn, with_objects(rows))


@pytest.mark.parametrize("loss_fn", [over_objects, focal])
def test_the_modules_own_mean_over_objects_is_not_taken_for_a_sum(rig, loss_fn):
    module = Around(lambda self, x, y: loss_fn(self.net(x), y))
    check_own_loss(rig, "call", module, with_objects(slice(6, None)))


@both_routes
@pytest.mark.parametrize("loss_fn", [over_objects, focal])
def test_a_first_batch_with_no_objects(rig, route, loss_fn):
    check_loss(rig, route, loss_fn, with_objects([]), with_objects(slice(None)))


def test_a_maximum_that_is_zero_on_some_samples_is_no_sum(rig):
    def loss_fn(output, y):
        return {"loss": F.cross_entropy(output, y), "highest": y.max()}

    y = torch.tensor([0] * 6 + [4] * 10)
    assert rig.wrap(mlp(), loss_fn=loss_fn)(rand(16, 6), target=y)["highest"].item() == y.max()


@both_routes
def test_a_function_of_a_cross_entropy_where_many_samples_have_no_label(rig, route):
    y = torch.randint(5, (16,)).masked_fill(torch.arange(16) < 6, -100)
    check_loss(rig, route, lambda o, y: F.cross_entropy(o, y).exp(), (rand(16, 6), y))


@both_routes
@pytest.mark.parametrize("first", [1, 2, 3])
def test_a_small_first_batch_does_not_settle_it(rig, route, first):
    batches = [(rand(size, 6), rand(size, 5)) for size in (first, first, 16)]
    check_loss(rig, route, lambda o, y: F.mse_loss(o, y).sqrt(), *batches)


@both_routes
def test_a_first_batch_of_identical_samples(rig, route):
    dummy = torch.zeros(16, 6).double(), torch.ones(16, 5).double()
    check_loss(rig, route, lambda o, y: F.mse_loss(o, y).sqrt(), dummy, (rand(16, 6), rand(16, 5)))


@pytest.mark.filterwarnings("ignore:This call is split equally")
def test_a_batch_with_nan_does_not_spoil_later_ones(rig):
    net, twin = twins(Around(lambda self, x: self.net(x).square().mean()))
    model, x = rig.wrap(net), rand(16, 6)
    assert model(torch.full_like(x, torch.nan)).isnan().all()
    same(model(x), twin(x).expand(2))
    assert model.plan.sizes == (12, 4)


def test_a_loss_that_changes_unseen_is_found_out(rig):
    state = {"root": False}

    def loss_fn(output, y):
        return F.mse_loss(output, y) ** (0.5 if state["root"] else 1)

    net, twin = twins(mlp())
    model, x, y = rig.wrap(net, loss_fn=loss_fn), rand(16, 6), rand(16, 5)
    for call in range(20):
        state["root"] = call >= 5
        loss = model(x, target=y)
    same(loss, loss_fn(twin(x), y))


def test_checks_grow_rare(rig):
    passes = []

    def body(self, x):
        passes.append(len(x))
        return self.net(x).mean()

    model, x, probed = rig.wrap(Around(body)), rand(40, 6), []
    for _ in range(40):
        passes.clear()
        model(x)
        probed.append(sorted(passes) != [10, 30])
    assert sum(probed[:10]) >= 2 and sum(probed[10:]) <= 2


def test_a_name_that_changes_with_each_batch_does_not_bring_a_probe_each_time(sim):
    passes = []
    model = sim.wrap(Around(lambda self, x, name: passes.append(len(x)) or self.net(x).mean()))
    for call in range(60):
        if call == 40:
            passes.clear()
        model(rand(40, 6), f"batch{call}.npz")
    assert len(passes) < 2 * (2 * 20)


class Mode(enum.Enum):
    MEAN = 0
    SUM = 1


SWITCHES = {
    "bool": (False, True),
    "str": ("mean", "sum"),
    "none": (None, 2.0),
    "int": (0, 1),
    "enum": (Mode.MEAN, Mode.SUM),
    "nested": ({"reduction": "mean"}, {"reduction": "sum"}),
}


@pytest.mark.parametrize("kind", SWITCHES)
@pytest.mark.parametrize("where", ["argument", "attribute"])
def test_a_switch_between_a_mean_and_a_sum(sim, kind, where):
    mean, total = SWITCHES[kind]

    def body(self, x, *given):
        terms = self.net(x).square()
        return terms.mean() if (given[0] if given else self.mode) == mean else terms.sum()

    net, twin = twins(Around(body))
    model, x = sim.wrap(net), rand(16, 6)
    for mode in (mean, mean, total, mean, total):
        net.mode = twin.mode = mode if where == "attribute" else None
        args = (x,) if where == "attribute" else (x, mode)
        result = model(*args)
        same(result.mean() if mode == mean else result.sum(), twin(*args))


@both_routes
def test_a_coupled_term_whose_weight_starts_at_zero(rig, route):
    class Warming(nn.Module):
        def forward(self, output, y):
            return F.mse_loss(output, y) + self.gain * output.mean(0).square().sum()

    net, twin = twins(mlp())
    criterion, x, y = Warming(), rand(16, 6), rand(16, 5)
    model = rig.wrap(net, loss_fn=criterion)
    for criterion.gain in (0.0, 0.0, 0.5):
        same(train(model, route, x, target=y), criterion(twin(x), y))


def test_training_and_evaluation_may_return_different_things(rig):
    net, twin = twins(Around(lambda s, x: s.net(x).mean() if s.training else s.net(x)))
    model, x = rig.wrap(net), rand(16, 6)
    for _ in range(2):
        same(model.train()(x), twin.train()(x).expand(2))
        same(model.eval()(x), twin.eval()(x))


def test_an_output_whose_batch_dimension_moves(rig):
    net, twin = twins(Around(lambda s, x, axis: s.net(x).movedim(0, axis)))
    model, x = rig.wrap(net, shares=(1, 1)), rand(16, 3, 6)
    for axis in (1, 1, 2):
        same(model(x, axis), twin(x, axis))


@pytest.mark.parametrize("source", ["torch", "host", "python", "numpy", "generator"])
def test_the_probe_draws_no_random_numbers(rig, source):
    generator = torch.Generator()
    draw = {
        "torch": lambda x: torch.randn_like(x),
        "host": lambda x: torch.randn(x.shape).to(x),
        "python": lambda x: random.random(),
        "numpy": lambda x: np.random.rand(),
        "generator": lambda x: torch.randn(x.shape, generator=generator).to(x),
    }[source]
    model = rig.wrap(Around(lambda self, x: self.net(x + draw(x)).mean()), shares=(0, 1))
    x, results = rand(8, 6), []
    for _ in range(3):  # the third call has no probe
        for seed in (torch.manual_seed, random.seed, np.random.seed, generator.manual_seed):
            seed(1)
        results.append(model(x))
    same(results[0], results[2])
    same(results[1], results[2])


def test_a_mean_is_recognised_through_dropout_and_noise(rig):
    def body(self, x):
        return F.dropout(self.net(x + torch.randn_like(x)), 0.5).square().mean()

    model = rig.wrap(Around(body))
    first, second = model(rand(16, 6))
    assert first == second and model.plan.sizes == (12, 4)


@both_routes
def test_the_probe_changes_no_buffer_input_or_gradient(rig, route):
    def body(self, x):
        self.calls += 1
        self.plain.add_(1)
        return self.net(x.mul_(2))

    net = Around(body)
    net.register_buffer("calls", torch.tensor(0))
    net.plain = torch.tensor(0)
    net, twin = twins(net)
    net.plain = net.plain.to(rig.device(0))
    x, y = rand(16, 6), rand(16, 5)
    given = x.to(rig.device(0), copy=True)
    train(rig.wrap(net, loss_fn=nn.MSELoss()), route, given, target=y)
    F.mse_loss(twin(x.clone()), y).backward()
    assert (net.calls.item(), net.plain.item()) == (1, 1)
    same(given, x)
    same_gradients(net, twin)


def test_a_layer_that_initialises_itself_sees_real_samples(rig):
    def body(self, x):
        if not self.first_size:
            self.first_size.fill_(len(x))
        return self.net(x)

    net = Around(body)
    net.register_buffer("first_size", torch.tensor(0))
    rig.wrap(net)(rand(80, 6))
    assert net.first_size.item() == 60


def test_a_module_that_fails_on_a_few_samples_is_split_as_stock_does(rig):
    net, twin = twins(Around(lambda s, x: s.net(x).view(-1, 4, 5).softmax(1).flatten(0, 1)))
    model, x = rig.wrap(net, shares=(5, 3)), rand(16, 6)
    with pytest.warns(UserWarning, match="multiple_of"):
        same(model(x), twin(x))
    assert model.plan.sizes == (8, 8)


@pytest.mark.parametrize("masked", range(16))
def test_one_masked_sample_counts_in_the_modules_own_denominator(sim, masked):
    def masked_mean(self, x, mask):
        return (self.net(x).square() * mask).sum() / mask.sum()

    mask = torch.ones(16, 5, dtype=torch.float64)
    mask[masked, 1:] = 0
    check_own_loss(sim, "call", Around(masked_mean), (rand(16, 6), mask))
