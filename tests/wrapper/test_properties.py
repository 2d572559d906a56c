"""Seeded searches over devices, splits, losses and nested arguments."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import Around, mlp, rand, same, same_gradients, train, twins
from torch import nn

from balancedp import BalancedDataParallel

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    content: object


@st.composite
def splits(draw):
    """The wrapper's arguments that decide the pieces."""
    names = st.sampled_from(["sim:0", "sim:1", "sim:2", "cpu"])
    devices = draw(st.lists(names, min_size=1, max_size=4))
    shares = st.lists(st.integers(0, 9), min_size=len(devices), max_size=len(devices))
    step = draw(st.sampled_from([1, 1, 2, 3]))
    return {
        "device_ids": devices,
        "shares": draw(shares.filter(any)),
        "multiple_of": step,
        "max_micro_batch": draw(st.none() | st.integers(2 * step, 12)),
    }


def tokens(output, y, **options):
    return F.cross_entropy(output.transpose(1, 2), y, **options)


LOSSES = {
    "mean": lambda o, y: (o.sum(2) - y.clamp(min=0)).square().mean(),
    "sum": lambda o, y: tokens(o, y, reduction="sum"),
    "padded": tokens,
    "weighted": lambda o, y: tokens(o, y, weight=torch.arange(1, 6).to(o)),
    "two_denominators": lambda o, y: tokens(o, y) + o.square().mean(),
    "masked": lambda o, y: (o.square().sum(2) * (y >= 0)).sum() / (y >= 0).sum().clamp(min=1),
    "coupled": lambda o, y: o.mean((0, 1)).square().sum(),
}


@settings(max_examples=100)
@given(
    split=splits(),
    loss=st.sampled_from(list(LOSSES)),
    route=st.sampled_from(["call", "forward_backward"]),
    lengths=st.lists(st.integers(0, 3), min_size=1, max_size=24).filter(any),
)
def test_any_split_gives_the_bare_modules_loss_and_gradients(split, loss, route, lengths):
    torch.manual_seed(0)
    net, twin = twins(mlp())
    x, bare_x = twins(rand(len(lengths), 3, 6).requires_grad_())
    padding = torch.arange(3) >= torch.tensor(lengths).unsqueeze(1)
    y = torch.randint(5, padding.shape).masked_fill(padding, -100)
    expected = LOSSES[loss](twin(bare_x), y)
    expected.backward()
    model = BalancedDataParallel(net.to(split["device_ids"][0]), loss_fn=LOSSES[loss], **split)
    same(train(model, route, x, target=y), expected)
    same_gradients(net, twin)
    same(x.grad, bare_x.grad)
    assert sum(model.plan.sizes) == len(lengths)


@pytest.mark.filterwarnings("ignore:Some devices sit idle")
@settings(max_examples=60)
@given(
    split=splits(),
    reduce=st.sampled_from([torch.mean, torch.sum]),
    sizes=st.lists(st.integers(1, 24), min_size=1, max_size=3),
)
def test_any_split_gives_the_bare_modules_outputs_and_scalars(split, reduce, sizes):
    torch.manual_seed(0)
    net, twin = twins(Around(lambda self, x: (self.net(x), reduce(self.net(x).square()))))
    model = BalancedDataParallel(net.to(split["device_ids"][0]), **split)
    for size in sizes:
        x = rand(size, 6)
        (rows, scalar), (bare_rows, bare_scalar) = model(x), twin(x)
        same(rows, bare_rows)
        same(reduce(scalar), bare_scalar)
        (rows.sin().sum() + reduce(scalar)).backward()
        (bare_rows.sin().sum() + bare_scalar).backward()
    same_gradients(net, twin)


def nested(size):
    """Tensors with one or more rows for each of `size` samples, and constants, in containers."""

    def tensor(rows, rest, dtype):
        return (9 * torch.randn(rows * size, *rest)).to(dtype)

    tensors = st.builds(
        tensor,
        st.sampled_from([1, 1, 2, 3]),
        st.lists(st.integers(1, 3), max_size=2),
        st.sampled_from([torch.float32, torch.float64, torch.int64, torch.bool]),
    )

    def containers(inner):
        mappings = st.dictionaries(st.sampled_from(["a", "b", "a.b", 0, "0"]), inner, max_size=3)
        return st.one_of(
            st.lists(inner, max_size=3),
            st.lists(inner, max_size=3).map(tuple),
            mappings,
            mappings.map(collections.OrderedDict),
            mappings.map(collections.UserDict),
            st.builds(Pair, inner, inner),
            st.builds(Box, inner),
        )

    constants = st.sampled_from([None, 7, 0.5, True, "text", torch.float16])
    return st.recursive(tensors | tensors | constants, containers, max_leaves=8)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        same(actual, expected, 0)
    elif isinstance(expected, Box):
        assert_identical(actual.content, expected.content)
    elif isinstance(expected, dict | collections.UserDict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for a, b in zip(actual, expected, strict=True):
            assert_identical(a, b)
    else:
        assert actual == expected


class Echo(nn.Module):
    def forward(self, rows, *args, **kwargs):
        return rows, args, kwargs


@settings(max_examples=100)
@given(split=splits(), size=st.integers(4, 20), data=st.data())
def test_splitting_and_then_joining_loses_nothing(split, size, data):
    """Batches with no more samples than devices are ambiguous, and have tests of their own."""
    torch.manual_seed(0)
    size += size == len(split["device_ids"])
    args = data.draw(st.lists(nested(size), max_size=2).map(tuple))
    kwargs = data.draw(st.dictionaries(st.sampled_from(["mask", "self_"]), nested(size)))
    rows = torch.arange(size)
    output = BalancedDataParallel(Echo(), **split)(rows, *args, **kwargs)
    assert_identical(output, (rows, args, kwargs))
