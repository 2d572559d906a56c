"""On CUDA an index out of range ends the context, so no probe may hand one to a kernel."""

import pytest
import torch
from reference import Around, both_routes, mlp, rand, same, same_gradients, train, twins
from torch.nn import functional as F

from balancedp._torch_compat import DispatchMode
from balancedp.probe.monitor import OpMonitor
from balancedp.probe.side_effects import SideEffects

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*gather")


def bag(x, i, **options):
    return F.embedding_bag(i[None], x[:, None], **options)


def pixels(x, i):
    return F.cross_entropy(x.expand(1, 1, len(i), -1).permute(0, 3, 1, 2), i[None, None])


# Each takes a vector and positions in it. The flag says whether -1 is its last entry.
OPERATIONS = {
    "index": (lambda x, i: x[i], True),
    "index after a slice": (lambda x, i: x.expand(50, -1)[:, i], True),
    "index after a mask": (lambda x, i: x.expand(1, 1, -1)[x.new_ones(1, 1).bool(), i], True),
    "index_put": (lambda x, i: x.index_put((i,), x[0]), True),
    "setitem": (lambda x, i: (y := x.clone(), y.__setitem__(i, x[0]))[0], True),
    "gather": (lambda x, i: x.gather(-1, i), False),
    "scatter": (lambda x, i: x.scatter(0, i, 1.0), False),
    "scatter_add_": (lambda x, i: x.clone().scatter_add_(0, i, x), False),
    "scatter_reduce": (lambda x, i: x.scatter_reduce(0, i, x, "sum"), False),
    "index_select": (lambda x, i: x.index_select(0, i.int()), False),
    "index_add_": (lambda x, i: x.clone().index_add_(0, i, x[: len(i)]), False),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[: len(i)]), False),
    "index_fill_": (lambda x, i: x.clone().index_fill_(0, i, 1.0), True),
    "take": (lambda x, i: x.take(i), True),
    "put_": (lambda x, i: x.clone().put_(i, x[: len(i)]), True),
    "embedding": (lambda x, i: F.embedding(i, x[:, None]), False),
    "max_norm": (lambda x, i: F.embedding(i, x[:, None].detach().clone(), max_norm=1), False),
    "embedding_bag": (bag, False),
    "cross_entropy": (lambda x, i: F.cross_entropy(x.expand(len(i), -1), i), False),
    "nll_loss of one": (lambda x, i: F.nll_loss(x, i[0]), False),
    "pixels": (pixels, False),
    "multi_margin_loss": (lambda x, i: F.multi_margin_loss(x.expand(len(i), -1), i), False),
    "max_unpool": (lambda x, i: F.max_unpool1d(x[None, :2], i[None, :2], 2), False),
}


class Kernels(DispatchMode):
    """This mode counts the operations that fail under a monitor, as asserting kernels would."""

    failures = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **kwargs or {})
        except Exception:
            self.failures += 1
            raise


def watched(function, *args):
    with Kernels() as kernels:
        try:
            with OpMonitor((), SideEffects(), still=False):
                return function(*args)
        finally:
            assert not kernels.failures


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", OPERATIONS)
def test_exactly_the_indices_out_of_range_are_stopped(rig, name, inference):
    (operation, wraps), x = OPERATIONS[name], rand(4)
    lowest = -4 if wraps else 0
    with torch.inference_mode(inference):
        for first in (lowest - 1, lowest, 3, 4):
            index = torch.tensor([first, 1])
            arguments = x.to(rig.device(0)), index.to(rig.device(0))
            if lowest <= first < 4:
                same(watched(operation, *arguments), operation(x, index))
            else:
                with pytest.raises(IndexError, match=f"{first} is out of bounds"):
                    watched(operation, *arguments)


@pytest.mark.parametrize(
    ("operation", "good", "bad"),
    [
        (lambda x, i: F.cross_entropy(x.expand(2, -1), i), -100, -1),
        (lambda x, i: F.cross_entropy(x.expand(2, -1), i, ignore_index=255), 255, -100),
        (lambda x, i: F.cross_entropy(x.expand(2, -1), i, label_smoothing=0.1), 3, 4),
        (lambda x, i: F.multilabel_margin_loss(x, i.repeat(2)), -1, 4),
        (lambda x, i: F.embedding_bag(i * 0, x[:, None], i.flip(0)), 2, 3),
        (lambda x, i: x.masked_scatter(torch.arange(4).to(i) < i[0], x[:2]), 2, 3),
        (lambda x, i: F.binary_cross_entropy(i.to(x) / i[0], x[:2] * 0), 1, 0),
        (lambda x, i: torch.ops.aten.one_hot(i, 4), 3, 4),
    ],
)
def test_ignored_labels_offsets_masks_and_probabilities(rig, operation, good, bad):
    x, device = rand(4), rig.device(0)
    index = torch.tensor([good, 0])
    same(watched(operation, x.to(device), index.to(device)), operation(x, index))
    # Except on CUDA, one_hot raises by itself.
    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|Class values"):
        watched(operation, x.to(device), torch.tensor([bad, 0]).to(device))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="needs torch 2.13")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torchs_chunked_cross_entropy(reduction):
    def loss(labels):
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=1)
        return F.linear_cross_entropy(x, weight, labels, reduction=reduction, options=options)

    x, weight, labels = rand(2, 3), rand(4, 3), torch.tensor([3, -100])
    same(watched(loss, labels), loss(labels))
    with pytest.raises(IndexError, match="4 is out of bounds"):
        watched(loss, torch.tensor([4, 0]))


@both_routes
@pytest.mark.parametrize("name", ["index", "gather", "scatter_add_", "embedding", "cross_entropy"])
def test_targets_that_are_positions_in_the_batch(rig, route, name):
    """The fixture in conftest.py fails this if a kernel has met such an index."""

    def loss_fn(output, partners):
        return (OPERATIONS[name][0](output[:, 0], partners).flatten() - output[:, 1]).square().sum()

    net, twin = twins(mlp())
    x, partners = rand(32, 6), torch.randperm(32)
    train(rig.wrap(net, loss_fn=loss_fn), route, x, target=partners)
    loss_fn(twin(x), partners).backward()
    same_gradients(net, twin)


def test_verify_raises_before_the_kernel(rig):
    model = rig.wrap(Around(lambda self, x, partners: self.net(x)[partners]))
    with pytest.raises(IndexError, match="out of bounds"):
        model.verify(rand(16, 6), torch.arange(16).flip(0))
