"""forward_backward_many deals whole batches, and weights them as one."""

import itertools
import warnings
from unittest.mock import Mock

import pytest
import simgpu
import torch
import torch.nn.functional as F
from memory.scarcity import hungry, limit
from reference import Around, mlp, rand, same, same_gradients, twins
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.overrides import _get_current_function_mode_stack

from balancedp import BalancedDataParallel
from balancedp.batch.tracing import ScalarTracer

from .text import build, padded, tagger

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def check(model, twin, batches, losses, weights, **options):
    expected = sum(x * w for x, w in zip(losses, weights, strict=True) if w) / sum(weights)
    (expected * options.get("loss_scale", 1)).backward()
    same(model.forward_backward_many(batches, **options), expected)
    same_gradients(model.module, twin)


def test_a_buffer_that_follows_single_samples_is_named(sim):
    def body(self, x):
        self.total.add_(x.sum(0))
        return self.net(x).square().mean()

    net = Around(body)
    net.register_buffer("total", rand(6))
    with pytest.warns(UserWarning, match="forward updates 'total' from the batch"):
        sim.wrap(net).forward_backward_many([(rand(1, 6),) for _ in range(4)])


@pytest.mark.parametrize("late", [0, 3], ids=["first batch", "later batch"])
def test_a_count_that_moves_into_an_untraced_layer(sim, late):
    def layer(self, x, mask, inside):
        traced.append(any(isinstance(m, ScalarTracer) for m in _get_current_function_mode_stack()))
        terms = self.net(x)[:, 0].square() * mask
        return terms.sum() / mask.sum() if inside else terms

    def body(self, x, mask, inside):
        terms = self.net(x, mask, inside)
        return terms.sum() / mask.sum() if terms.dim() else terms

    traced, deep = [], nn.Sequential(mlp(6, 6), mlp(6, 6), mlp())
    net, twin = twins(Around(body, Around(layer, deep)))
    model = sim.wrap(net, [0], None)
    masks = [(torch.arange(5) <= k).double() for k in range(4)]
    for step in range(3):
        batches = [(rand(5, 6), mask, (step, k) == (2, late)) for k, mask in enumerate(masks)]
        losses = [twin(*batch) for batch in batches]
        traced.clear()
        check(model, twin, batches, losses, [1, 2, 3, 4])
        assert step != 1 or traced == [True, False, False, False]


def test_a_loss_from_a_compiled_function():
    warnings.filterwarnings("ignore", "The .grad attribute")  # the compiler's own
    loss_fn = torch.compile(lambda out, y: F.cross_entropy(out, y), fullgraph=True, backend="eager")
    deep = nn.Sequential(mlp(6, 6), mlp(6, 6), mlp())
    inner = Around(lambda self, x, y: loss_fn(self.net(x), y), deep)
    net, twin = twins(Around(lambda self, x, y: self.net(x, y), inner))
    model, labels = BalancedDataParallel(net, ["cpu"]), torch.randint(5, (4,))
    batches = [(rand(4, 6), labels.masked_fill(torch.arange(4) > k, -100)) for k in range(3)]
    for _ in range(3):
        check(model, twin, batches, [twin(*batch) for batch in batches], [1, 2, 3])


def packed_rows(lengths=(90, 12, 33, 64, 20, 41, 77, 50)):
    rows = [torch.randint(11, (1, length)) for length in lengths]
    batches = [{"input_ids": ids, "labels": ids.where(ids > 2, -100)} for ids in rows]
    batches[1]["labels"].fill_(-100)  # its own mean is NaN
    return batches, [int((batch["labels"] >= 0).sum()) for batch in batches]


@pytest.mark.parametrize("pooled", [False, True])
def test_packed_rows_are_dealt_whole_and_weighted_by_tokens(rig, pooled):
    net, twin, passes = build()
    model = rig.wrap(net, pool_memory=pooled)
    for _ in range(2):  # the gradients add up
        (batches, counts), _ = packed_rows(), passes.clear()
        check(model, twin, iter(batches), [twin(**b) for b in batches], counts, loss_scale=0.5)
    assert len(passes) == 8 and model.plan.sizes == (6, 2)


def per_token(self, input_ids, labels):
    losses = F.cross_entropy(tagger(self, input_ids).mT, labels, reduction="none")
    return losses, labels >= 0


MEANS = {
    "a mask": lambda losses, mask: (losses * mask).sum() / mask.sum(),
    "a clamped mask": lambda losses, mask: (losses * mask).sum() / mask.sum().clamp(min=1),
    "a scaled mask": lambda losses, mask: 2 * (losses * mask).sum() / mask.sum() + 1,
    "a padded mask": lambda losses, mask: (losses * mask).sum() / (mask.sum() + 0.5),
    "a selection": lambda losses, mask: losses[mask].mean(),
    "every token": lambda losses, mask: losses.mean(),
    "a sum": lambda losses, mask: 3 * losses.sum(),
}


@pytest.mark.parametrize("kind", MEANS)
def test_each_way_to_write_a_loss_is_weighted_as_in_one_batch(sim, kind):
    net, twin, _ = build(lambda self, **batch: MEANS[kind](*per_token(self, **batch)))
    batches, _ = packed_rows()
    joined = [
        torch.cat(each, 1) for each in zip(*(per_token(twin, **b) for b in batches), strict=True)
    ]
    check(sim.wrap(net), twin, batches, [MEANS[kind](*joined)], [1])


@pytest.mark.parametrize(
    "zero", [lambda o: o.sum() * 0, lambda o: o.new_zeros(()).requires_grad_()]
)
@pytest.mark.parametrize("count", [2, 8])
def test_a_guard_against_a_batch_without_labels(sim, zero, count):
    def loss_fn(output, target):
        return F.cross_entropy(output.mT, target) if (target >= 0).any() else zero(output)

    (net, twin, _), (batches, counts) = build(), packed_rows()
    pairs = [tuple(batch.values()) for batch in batches[:count]]
    model = sim.wrap(net, shares=(1, 1), loss_fn=loss_fn)
    check(model, twin, pairs, [twin(**batch) for batch in batches[:count]], counts[:count])


@pytest.mark.parametrize("term", [torch.sum, torch.mean])
def test_terms_that_count_differently_are_warned_of(sim, term):
    def loss_fn(output, target):
        return F.cross_entropy(output.mT, target) + term(output.square())

    pairs = [tuple(batch.values()) for batch in packed_rows()[0][2:]]
    with pytest.warns(UserWarning, match="terms of the loss count the batches differently"):
        sim.wrap(build()[0], loss_fn=loss_fn).forward_backward_many(pairs)


def test_rows_of_vectors_count_by_their_tokens(sim):
    def loss_fn(output, target):
        return F.mse_loss(output, target) + output.abs().mean()

    (net, twin), batches = twins(mlp()), [(rand(1, n, 6), rand(1, n, 5)) for n in (2, 30, 5)]
    x, y = (torch.cat(each, 1) for each in zip(*batches, strict=True))
    check(sim.wrap(net, loss_fn=loss_fn), twin, batches, [loss_fn(twin(x), y)], [1])


def test_a_loss_that_is_divided_already_adds_up(sim):
    def body(self, input_ids, labels, num_items_in_batch):
        return per_token(self, input_ids, labels)[0].sum() / num_items_in_batch

    (net, twin, _), (batches, counts) = build(body), packed_rows()
    batches = [batch | {"num_items_in_batch": torch.tensor(sum(counts))} for batch in batches]
    check(sim.wrap(net), twin, batches, [sum(twin(**b) for b in batches)], [1])


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return torch.tensor(sum(x.flatten().tolist()) / x.numel(), dtype=x.dtype, device=x.device)

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape) / ctx.shape.numel()


def test_an_opaque_loss_takes_loss_count_or_is_warned_of(sim):
    net, twin, _ = build(lambda self, input_ids, labels: Opaque.apply(tagger(self, input_ids)))
    batches, _ = packed_rows()
    model = sim.wrap(net, loss_count=lambda input_ids, labels: labels.numel())
    check(
        model, twin, batches, [twin(**b) for b in batches], [b["labels"].numel() for b in batches]
    )
    with pytest.warns(UserWarning, match="cannot see how the loss is made.*loss_count"):
        sim.wrap(net).forward_backward_many(batches)


class Graph:
    """Like a batch of PyTorch Geometric, it is no container, and moves in place."""

    def __init__(self, count):
        self.x, self.edge_index = rand(count, 6), torch.randint(count, (2, 3 * count))

    def to(self, device):
        self.x, self.edge_index = self.x.to(device), self.edge_index.to(device)
        return self


def message_passing(self, graph):
    hidden = self.net(graph.x)
    return torch.zeros_like(hidden).index_add(0, graph.edge_index[1], hidden[graph.edge_index[0]])


def test_graphs_with_metrics(sim):
    def loss_fn(output, target):
        return {"loss": F.mse_loss(output, target), "above": (output > target).sum()}

    (net, twin), sizes = twins(Around(message_passing)), (7, 19, 4, 12, 9)
    batches = [(Graph(count), rand(count, 5)) for count in sizes]
    found = sim.wrap(net, loss_fn=loss_fn).forward_backward_many(batches)
    expected = loss_fn(torch.cat([twin(g) for g, _ in batches]), torch.cat([y for _, y in batches]))
    expected["loss"].backward()
    same(found["loss"], expected["loss"])
    same_gradients(net, twin)
    assert found["above"] == expected["above"].item() and batches[0][0].x.is_cpu


def test_packed_sequences(sim):
    net, twin = twins(Around(lambda self, x: self.net(x)[0].data.sum(), nn.GRU(6, 4).double()))
    batches = [(pack_sequence([rand(n, 6), rand(2, 6)]),) for n in (5, 3, 9)]
    check(sim.wrap(net), twin, batches, [sum(twin(*b) for b in batches)], [1])


def test_single_images_count_alike_and_inputs_get_their_gradients(sim):
    net, twin = twins(nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)).double())
    batches = [(rand(1, 3, n, n).requires_grad_(), rand(1, 2, n, n)) for n in (4, 9, 6)]
    copies = [x.detach().requires_grad_() for x, _ in batches]
    losses = [F.mse_loss(twin(x), y) for x, (_, y) in zip(copies, batches, strict=True)]
    check(sim.wrap(net, loss_fn=F.mse_loss), twin, batches, losses, [1, 1, 1])
    for (x, _), other in zip(batches, copies, strict=True):
        same(x.grad, other.grad)


def contrastive(out, other):
    return F.cross_entropy(out @ other.T, torch.arange(len(out), device=out.device))


def test_a_loss_that_couples_samples_is_taken_batch_by_batch(sim):
    (net, twin), batches = twins(mlp()), [(rand(n, 6), rand(n, 5)) for n in (8, 8, 4)]
    losses = [contrastive(twin(x), y) for x, y in batches]
    check(sim.wrap(net, loss_fn=contrastive), twin, batches, losses, [8, 8, 4])


def test_batches_with_different_arguments(sim):
    net, twin = twins(Around(lambda self, x, extra=0: self.net(x + extra).square().mean()))
    batches = [{"x": rand(3, 6)}, {"x": rand(2, 6), "extra": rand(6)}, (rand(5, 6),)]
    losses = [twin(*b) if isinstance(b, tuple) else twin(**b) for b in batches]
    check(sim.wrap(net), twin, batches, losses, [3, 2, 5])


def test_each_whole_batch_is_trimmed(sim):
    (net, twin, passes), batches = build(), [padded(6) for _ in range(4)]
    for batch in batches[1:]:
        batch["attention_mask"][2, 20:], batch["labels"][2, 20:] = 0, -100
    counts = [int(batch["attention_mask"].sum()) for batch in batches]
    check(
        sim.wrap(net, trim_padding=True, reduction="mean"),
        twin,
        batches,
        [twin(**b) for b in batches],
        counts,
    )
    assert sorted(length for *_, length in passes) == [24, 24, 24, 96]


def test_weights_and_gradients_travel_once(sim):
    net = nn.Linear(512, 512).double()
    model = sim.wrap(net, shares=(1, 1), loss_fn=F.mse_loss)
    for _ in range(2):
        simgpu.reset_stats()
        model.forward_backward_many([(rand(2, 512), rand(2, 512)) for _ in range(8)])
    traffic = simgpu.stats(1)
    assert 0 < max(traffic.bytes_in, traffic.bytes_out) < 1.1 * net.weight.nbytes


def test_a_large_batch_goes_where_it_fits_or_is_cut_where_that_is_right(sim):
    net, twin = twins(hungry())
    model = sim.wrap(net, shares=(1, 1), loss_fn=F.mse_loss)
    limit(0, 5)
    limit(1, 14)
    for sizes, plan in ((8, 2), ((2,), (8,))), ((24, 2), None):
        batches = [(rand(n, 256, 6), rand(n, 64)) for n in sizes]
        check(model, twin, batches, [F.mse_loss(twin(x), y) for x, y in batches], sizes)
        assert model.plan.micro_batches == plan or max(map(max, model.plan.micro_batches)) <= 12
    with pytest.raises(torch.OutOfMemoryError, match=r"batches\[1\] fits on no device and cannot"):
        sim.wrap(net, loss_fn=contrastive).forward_backward_many(batches[::-1])
    same_gradients(net, twin)


def test_max_micro_batch_cuts_or_refuses(sim):
    (net, twin), batches = twins(mlp()), [(rand(n, 6), rand(n, 5)) for n in (9, 3)]
    model = sim.wrap(net, loss_fn=F.mse_loss, max_micro_batch=4)
    check(model, twin, batches, [F.mse_loss(twin(x), y) for x, y in batches], [9, 3])
    assert max(map(max, model.plan.micro_batches)) <= 4
    with pytest.raises(
        ValueError, match=r"max_micro_batch is \[4, 4\], but batches\[0\] has 9 rows"
    ):
        sim.wrap(net, loss_fn=contrastive, max_micro_batch=4).forward_backward_many(batches)


@pytest.mark.parametrize(
    ("batches", "error", "text"),
    [
        ([], ValueError, "batches is empty"),
        ({"x": 1}, TypeError, "must be a list of batches, got a dict"),
        (torch.ones(2, 6), TypeError, "got a Tensor"),
        (None, TypeError, "got a NoneType"),
        ([torch.ones(2, 6)], TypeError, r"batches\[0\] is a Tensor"),
        ([(1, 2), (1,)], TypeError, r"batches\[1\] is a tuple of length 1"),
        ([{0: 1}], TypeError, r"batches\[0\] is a dict with the keys \[0\]"),
        (itertools.repeat((1, 2)), ValueError, "more than 65536 batches"),
    ],
)
def test_malformed_batches_are_refused(batches, error, text):
    with pytest.raises(error, match=text):
        BalancedDataParallel(mlp(), loss_fn=F.mse_loss, device_ids=["cpu"]).forward_backward_many(
            batches
        )


@pytest.mark.parametrize("bad", range(4))
def test_a_failure_in_any_batch_leaves_the_gradients_and_buffers(sim, bad):
    net, twin = twins(nn.Sequential(nn.BatchNorm1d(6), mlp()).double())
    model, batches = sim.wrap(net, loss_fn=F.mse_loss), [(rand(3, 6), rand(3, 5)) for _ in range(4)]
    check(model, twin, batches, [F.mse_loss(twin(x), y) for x, y in batches], [1] * 4)
    before = [buffer.clone() for buffer in net.buffers()]
    batches[bad] = rand(3, 7), rand(3, 5)
    with pytest.raises(RuntimeError, match=rf"in batches\[{bad}\]"):
        model.forward_backward_many(batches)
    same_gradients(net, twin)
    assert all(map(torch.equal, before, net.buffers()))


def test_what_cannot_be_weighted_is_refused(sim):
    outside = torch.ones((), dtype=torch.float64, requires_grad=True)
    net, batches = mlp(), [(rand(2, 6), rand(2, 5)), (rand(3, 6), rand(3, 5))]
    with pytest.raises(ValueError, match="trainable tensor that is in neither"):
        sim.wrap(net, loss_fn=lambda a, b: F.mse_loss(a, b) * outside).forward_backward_many(
            batches
        )
    with pytest.raises(ValueError, match=r"is a sum in batches\[\d\].*loss_count"):
        either = sim.wrap(net, loss_fn=lambda a, b: a.sum() if len(a) == 3 else a.mean())
        either.forward_backward_many(batches)
    assert outside.grad is None and all(p.grad is None for p in net.parameters())


def test_hooks_on_the_wrapper_are_warned_of(sim):
    model = sim.wrap(mlp(), loss_fn=F.mse_loss)
    model.register_forward_pre_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="does not run the wrapper's own hooks"):
        model.forward_backward_many([(rand(2, 6), rand(2, 5))])


@pytest.mark.parametrize("trimmed", [False, True])
def test_the_other_devices_rest_while_the_first_is_faster_alone(sim, trimmed):
    (net, twin, passes), batches = build(), [padded(1, n) for n in range(20, 60, 5)]
    model = sim.wrap(net, shares=None, trim_padding=trimmed)
    model._running().throughput.by_length._trials.default_factory = lambda: Mock(alone=True)
    check(model, twin, batches, [twin(**b) for b in batches], range(20, 60, 5))
    assert {index for index, *_ in passes} == {0} and "runs alone" in model.report()
