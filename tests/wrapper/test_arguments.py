"""Which arguments are cut, which are shared, and how they are rebuilt."""

import collections
import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from reference import Around, both_routes, check_call, mlp, rand, same, same_gradients, train, twins
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from .checks import check_loss

Pair = collections.namedtuple("Pair", "x gain")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    gain: torch.Tensor


class Bunch(dict):
    """The usual recipe for a dict with attribute access."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.__dict__ = self


class Dotted(dict):
    """The other usual recipe."""

    __getattr__ = dict.__getitem__


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError("it cannot be changed")


def by_key(batch):
    return batch["x"], batch["gain"]


def by_attribute(batch):
    return batch.x, batch.gain


CONTAINERS = {
    "tuple": (lambda **f: tuple(f.values()), tuple),
    "list": (lambda **f: list(f.values()), tuple),
    "dict": (dict, by_key),
    "ordered": (collections.OrderedDict, by_key),
    "default": (lambda **f: collections.defaultdict(list, f), by_key),
    "user": (collections.UserDict, by_key),
    "proxy": (lambda **f: types.MappingProxyType(f), by_key),
    "chain": (lambda **f: collections.ChainMap(f), by_key),
    "frozen": (Frozen, by_key),
    "bunch": (Bunch, by_attribute),
    "dotted": (Dotted, by_attribute),
    "namedtuple": (Pair, by_attribute),
    "dataclass": (Record, by_attribute),
    "nested": (lambda **f: [{"a": (f,)}], lambda batch: by_key(batch[0]["a"][0])),
}


class Recurrent(nn.Module):
    def __init__(self, layers=3):
        super().__init__()
        self.rnn = nn.LSTM(6, 4, num_layers=layers, batch_first=True).double()

    def forward(self, x, hidden):
        output, (h, c) = self.rnn(x, hidden)
        return output[:, -1] + h.sum(0) * c.sum(0)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, images, names):
        return [{"name": n, "score": self.net(i).sum()} for i, n in zip(images, names, strict=True)]


def scaled():
    return twins(Around(lambda self, x, gain: self.net(x) * gain))


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_are_searched_and_keep_their_type(rig, name):
    build, read = CONTAINERS[name]
    x, gain = rand(8, 6), rand(8, 1)
    batch = build(x=x, gain=gain)

    def body(self, given):
        assert type(given) is type(batch)
        x, gain = read(given)
        return self.net(x) * gain

    net, twin = twins(Around(body))
    check_call(rig.wrap(net), twin, batch)
    assert read(batch)[0] is x


def test_a_module_may_edit_its_dict(rig):
    def body(self, batch):
        batch["hidden"] = self.net(batch.pop("x"))
        return batch

    net, twin = twins(Around(body))
    x = rand(8, 6)
    same(rig.wrap(net)({"x": x})["hidden"], twin({"x": x})["hidden"])


def test_keywords_alone(rig):
    net, twin = scaled()
    check_call(rig.wrap(net), twin, gain=rand(8, 1), x=rand(8, 6))


def test_target_is_an_ordinary_keyword_without_a_loss(rig):
    net, twin = twins(Around(lambda self, x, target: self.net(x) - target))
    check_call(rig.wrap(net), twin, rand(8, 6), target=rand(8, 5))


@pytest.mark.parametrize("frames_first", [False, True])
def test_frames_flattened_into_the_batch(rig, frames_first):
    net, twin = twins(Around(lambda s, y, frames: s.net(frames).view(len(y), 3, 5).mean(1) * y))
    arguments = [("y", rand(8, 5)), ("frames", rand(24, 6))][:: -1 if frames_first else 1]
    model = rig.wrap(net, shares=(5, 3))
    check_call(model, twin, **dict(arguments))
    assert model.plan.sizes == (5, 3)


@both_routes
def test_a_flattened_target(rig, route):
    def loss_fn(output, y):
        return F.cross_entropy(output.flatten(0, 1), y)

    batches = [(rand(n, 3, 6), torch.randint(5, (3 * n,))) for n in (2, 7, 1, 2)]
    check_loss(rig, route, loss_fn, *batches)


@pytest.mark.parametrize("shape", [(), (1,), (1, 5)])
@pytest.mark.parametrize("first", [False, True])
def test_one_value_is_copied_to_every_piece_and_gets_its_gradient(rig, shape, first):
    net, twin = scaled()
    x, gain = rand(8, 6), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    given = dict([("x", x), ("gain", gain)][:: -1 if first else 1])
    actual, expected = rig.wrap(net)(**given), twin(**given)
    same(actual, expected)
    same(*(torch.autograd.grad(output.sin().sum(), gain)[0] for output in (actual, expected)))


def test_a_row_for_each_device(rig):
    model = rig.wrap(Around(lambda self, x, gain: x * gain))
    output = model(torch.ones(8, 1), torch.tensor([[1.0], [2.0]]))
    assert output.flatten().tolist() == [1] * 6 + [2] * 2


@pytest.mark.parametrize("size", [3, 6, 8, 24])
def test_a_table_repeated_for_each_device(rig, size):
    net, twin = twins(Around(lambda self, x, table: self.net(x) @ table.T))
    x, table = rand(size, 6), rand(6, 5)
    same(rig.wrap(net)(x, torch.cat([table, table])), twin(x, table))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_an_expanded_value_with_as_many_samples_as_devices(rig, size):
    net, twin = twins(Around(lambda self, x, table: self.net(x) @ table.squeeze(0)))
    x, table = rand(size, 6), rand(5, 3)
    same(rig.wrap(net)(x, table.expand(2, 5, 3)), twin(x, table.unsqueeze(0)))


def test_a_batch_of_two_like_halves_is_still_cut(rig):
    """As in guidance, which runs each sample twice."""
    net, twin = scaled()
    check_call(rig.wrap(net), twin, rand(4, 6).repeat(2, 1), rand(4, 1).repeat(2, 1))


@pytest.mark.filterwarnings("ignore:This call is split equally")  # two samples are ambiguous
def test_an_expanded_argument_as_long_as_the_batch_is_cut(rig):
    net, twin = twins(Around(lambda self, x, t: self.net(torch.cat([x, t], 1))))
    model = rig.wrap(net, shares=(9, 1))
    for size in (2, 8, 2):
        check_call(model, twin, rand(size, 5), rand(1, 1).expand(size, 1))


def test_two_batches_of_unrelated_sizes_are_split_as_stock_does(rig):
    net, twin = twins(Around(lambda self, a, b: torch.cat([self.net(a), self.net(b)])))
    model, a, b = rig.wrap(net), rand(12, 6), rand(18, 6)
    with pytest.warns(UserWarning, match="batch_dims"):
        output = model(a, b)
    same(output, torch.cat([twin(a[:6], b[:9]), twin(a[6:], b[9:])]))
    same(model(a, b), output)  # and there is no second warning


def test_an_argument_of_another_length_is_named(rig):
    with pytest.raises(ValueError, match=r"(?s)hidden.*\b3\b.*\b8\b.*batch_dims"):
        rig.wrap(Recurrent())(rand(8, 5, 6), (rand(3, 8, 4), rand(3, 8, 4)))


def test_a_target_of_another_length_is_an_error(rig):
    with pytest.raises(ValueError, match=r"target.*\b7\b.*\b8\b"):
        rig.wrap(mlp(), loss_fn=nn.MSELoss())(rand(8, 6), target=rand(7, 5))


def test_anything_else_is_shared(rig):
    seen, extras = [], (object(), "text", {1, 2}, len, None, torch.Size([8]), range(8))
    net, twin = twins(Around(lambda self, x, *rest: seen.append(rest) or self.net(x)))
    check_call(rig.wrap(net), twin, rand(8, 6), *extras)
    assert all(a is b for rest in seen for a, b in zip(rest, extras, strict=True))


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_that_looks_per_sample_warns_once(rig, kind):
    """A DataLoader collates strings into either."""
    model = rig.wrap(Around(lambda self, x, captions: self.net(x)))
    with pytest.warns(UserWarning, match="captions.*batch_dims"):
        model(rand(7, 6), captions=kind("abcdefg"))
    assert len(model(rand(7, 6), captions=kind("abcdefg"))) == 7


@pytest.mark.parametrize("key", ["hidden", 1])
@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("keyword", [False, True])
def test_batch_dims_gives_another_dimension(rig, key, layers, keyword):
    net, twin = twins(Recurrent(layers))
    model = rig.wrap(net, batch_dims={key: 1})
    for size in (8, 2, 1):
        x, hidden = rand(size, 5, 6), (rand(layers, size, 4), rand(layers, size, 4))
        if keyword:
            check_call(model, twin, x, hidden=hidden)
        else:
            check_call(model, twin, x, hidden)


def test_batch_dims_shares_a_tensor_as_long_as_the_batch(rig):
    net, twin = twins(Around(lambda self, x, table: self.net(x) @ table.T))
    check_call(rig.wrap(net, batch_dims={"table": None}), twin, rand(8, 6), table=rand(8, 5))


def test_batch_dims_by_dotted_path(rig):
    def body(self, batch):
        return self.net(batch["x"]) @ batch["meta"]["table"] + batch["meta"]["shift"].T

    net, twin = twins(Around(body))
    model = rig.wrap(net, batch_dims={"batch.meta": None, "batch.meta.shift": -1})
    check_call(
        model, twin, batch={"x": rand(8, 6), "meta": {"table": rand(5, 3), "shift": rand(3, 8)}}
    )


def test_an_argument_in_batch_dims_may_be_none(rig):
    net, twin = twins(Recurrent())
    check_call(rig.wrap(net, batch_dims={"hidden": 1}), twin, rand(8, 5, 6), None)


def test_lists_with_one_item_for_each_sample(rig):
    net, twin = twins(Listed())
    images, names = [rand(n, 6) for n in (3, 9, 4, 2, 7)], tuple("abcde")
    found = rig.wrap(net, batch_dims={"images": "items", "names": "items"})(images, names)
    assert tuple(item["name"] for item in found) == names
    for actual, expected in zip(found, twin(images, names), strict=True):
        same(actual["score"], expected["score"])


@both_routes
def test_a_target_of_items(rig, route):
    def loss_fn(output, targets):
        pairs = zip(output, targets, strict=True)
        return sum((row - t["boxes"]).square().sum() for row, t in pairs) / len(targets)

    targets = [{"boxes": rand(n, 5)} for n in (3, 0, 4, 2, 7, 1, 1)]
    check_loss(rig, route, loss_fn, (rand(7, 6), targets), batch_dims={"target": "items"})


def test_items_must_be_lists_of_one_length(rig):
    model = rig.wrap(Listed(), batch_dims={"images": "items", "names": "items"})
    with pytest.raises(ValueError, match=r"names.*\b2\b.*\b4\b"):
        model([rand(3, 6)] * 4, ["a", "b"])
    with pytest.raises(TypeError, match=r"images.*items"):
        model(rand(2, 3, 6), ["a", "b"])


@pytest.mark.parametrize("dim", [1, -2])
def test_time_first(rig, dim):
    net, twin = twins(Around(lambda self, x: self.net(x).cumsum(0)))
    check_call(rig.wrap(net, dim=dim), twin, rand(5, 8, 6))


@both_routes
def test_time_first_with_a_label_for_each_sample(rig, route):
    net, batch = Around(lambda s, x: s.net(x).mean(0)), (rand(5, 8, 6), torch.randint(5, (8,)))
    check_loss(rig, route, F.cross_entropy, batch, net=net, dim=1, batch_dims={"target": 0})


def test_a_dim_that_the_argument_lacks(rig):
    with pytest.raises(ValueError, match=r"\(8, 6\).*dim=2"):
        rig.wrap(mlp(), dim=2)(rand(8, 6))


@pytest.mark.parametrize("last", [1, 2, 3, 4, 6])
def test_a_short_last_batch_is_read_as_the_others_were(rig, last):
    def body(self, frames, y, gain, shift):
        return self.net(frames).view(len(y), 2, 5).mean(1) * y * gain.squeeze(0) + shift

    net, twin = twins(Around(body))
    model, gain, shift = rig.wrap(net), rand(1, 5), rand(1, 5)
    for size in (8, last):
        frames, y = rand(2 * size, 6), rand(size, 5)
        same(model(frames, y, gain.repeat(2, 1), shift), twin(frames, y, gain, shift))


def test_a_shared_value_that_later_comes_for_each_sample(rig):
    net, twin = scaled()
    model = rig.wrap(net)
    for rows in (1, 8, 1):
        check_call(model, twin, rand(8, 6), rand(rows, 1))


def test_an_empty_batch(rig):
    net, twin = twins(mlp())
    model = rig.wrap(net)
    for size in (0, 8, 0):
        check_call(model, twin, rand(size, 6))


@both_routes
def test_an_empty_batch_with_a_loss(rig, route):
    check_loss(rig, route, nn.MSELoss(reduction="sum"), (rand(0, 6), rand(0, 5)))


def test_an_empty_placeholder_beside_a_batch(rig):
    net, twin = twins(Around(lambda self, x, memory: self.net(x) + memory.sum()))
    model = rig.wrap(net)
    check_call(model, twin, rand(8, 6), rand(0))
    check_call(model, twin, memory=rand(0), x=rand(8, 6))
    assert model.plan.sizes == (6, 2)


def test_no_arguments(rig):
    net, twin = twins(Around(lambda self: self.net[0].weight * 2))
    check_call(rig.wrap(net), twin)


def test_a_packed_sequence_is_refused_with_the_way_out(rig):
    packed = pack_padded_sequence(rand(5, 4, 6), [5, 3, 2, 2])
    with pytest.raises(ValueError, match=r"PackedSequence.*pack in forward"):
        rig.wrap(nn.GRU(6, 4).double())(packed)


def test_a_packed_sequence_inside_a_container_is_refused_too(rig):
    model = rig.wrap(Around(lambda s, batch: s.net(batch["text"])[1], nn.GRU(6, 4).double()))
    with pytest.raises(ValueError, match="PackedSequence"):
        model({"text": pack_padded_sequence(rand(4, 4, 6), [4, 4, 2, 2])})


def test_a_packed_sequence_on_one_device_runs_as_in_stock(rig):
    net, twin = twins(nn.GRU(6, 4).double())
    packed = pack_padded_sequence(rand(5, 4, 6), [5, 3, 2, 2])
    same(rig.wrap(net, (0,), shares=None)(packed.to(rig.device(0)))[1], twin(packed)[1])


@both_routes
def test_inputs_of_any_layout_on_any_device(rig, route):
    net, twin = scaled()
    x, gain, y = rand(6, 16).T[::2], rand(8, 1), rand(8, 5)
    model = rig.wrap(net, loss_fn=nn.MSELoss())
    train(model, route, x.to(rig.device(2)), gain.to(rig.device(1)), target=y.to(rig.device(0)))
    F.mse_loss(twin(x, gain), y).backward()
    same_gradients(net, twin)
