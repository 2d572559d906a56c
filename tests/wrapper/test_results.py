"""How the pieces' results are joined."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from reference import Around, check_call, rand, same, same_gradients, twins
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from .test_arguments import CONTAINERS

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    note: str


GROWING = {
    "second": lambda h: torch.stack([h, 2 * h, 3 * h]),
    "last": lambda h: h.T,
    "flattened": lambda h: h.flatten(),
    "squeezed": lambda h: h[:, :1].squeeze(),
    "selected": lambda h: h[h > 0],
    "rarely_selected": lambda h: h[h > 0.6],
    "no_columns": lambda h: h[:, :0],
    "complex": lambda h: torch.view_as_real(torch.complex(h, -h)),
}


@pytest.mark.parametrize("name", GROWING)
@pytest.mark.parametrize("size", [2, 5, 24])
def test_a_tensor_is_joined_along_the_dimension_that_grows(rig, name, size):
    net, twin = twins(Around(lambda self, x: GROWING[name](self.net(x))))
    check_call(rig.wrap(net), twin, rand(size, 6))


def test_rows_that_only_later_batches_have(rig):
    net, twin = twins(Around(lambda self, x, keep: self.net(x)[keep]))
    model = rig.wrap(net)
    for keep in (torch.zeros(8, dtype=torch.bool), torch.arange(8) % 3 > 0):
        check_call(model, twin, rand(8, 6), keep)


def test_integers_and_booleans_keep_their_type(rig):
    net, twin = twins(Around(lambda self, x: (self.net(x).argmax(1), self.net(x) > 0)))
    x = rand(8, 6)
    for actual, expected in zip(rig.wrap(net)(x), twin(x), strict=True):
        same(actual, expected)


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_keep_their_type(rig, name):
    build, read = CONTAINERS[name]
    net, twin = twins(Around(lambda self, x: build(x=self.net(x), gain=x[:, 0])))
    x = rand(8, 6)
    actual, expected = rig.wrap(net)(x), twin(x)
    assert type(actual) is type(expected)
    for a, b in zip(read(actual), read(expected), strict=True):
        same(a, b)


def test_torchs_own_named_results(rig):
    net, twin = twins(Around(lambda self, x: self.net(x).max(1)))
    x = rand(8, 6)
    actual, expected = rig.wrap(net)(x), twin(x)
    same(actual.values, expected.values)
    same(actual.indices, expected.indices)


@pytest.mark.parametrize(
    "item", [lambda row: row, lambda row: row.argmax().item(), lambda row: None]
)
def test_a_list_that_grows_is_concatenated(rig, item):
    net, twin = twins(Around(lambda self, x: [item(row) for row in self.net(x)]))
    x = rand(9, 6)
    torch.testing.assert_close(
        [0 if each is None else each for each in rig.wrap(net)(x)],
        [0 if each is None else each for each in twin(x)],
        check_device=False,
    )


@pytest.mark.parametrize("length", [1, 2, 3, 5])
def test_a_list_of_layers_is_joined_item_by_item(rig, length):
    net, twin = twins(Around(lambda self, x: [self.net(x) * k for k in range(length)]))
    x = rand(5, 6)
    same(torch.stack(rig.wrap(net)(x)), torch.stack(twin(x)))


def test_the_same_value_from_every_piece_comes_back_once(rig):
    rest = None, "text", 3, 2.5, [], {}, (1, 2), torch.float32, len
    net, twin = twins(Around(lambda self, x: Pair(Result(self.net(x), "fine"), rest)))
    x = rand(8, 6)
    output = rig.wrap(net)(x)
    same(output.first.scores, twin(x).first.scores)
    assert (output.first.note, output.second) == ("fine", rest)


def test_no_result(rig):
    assert rig.wrap(Around(lambda self, x: None))(rand(8, 6)) is None


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("shares", [(3, 1, 2), (0, 1, 0)])
def test_each_entry_of_a_mean_is_the_whole_batchs(rig, shape, shares):
    net, twin = twins(Around(lambda self, x, y: F.mse_loss(self.net(x), y).reshape(shape)))
    x, y = rand(13, 6), rand(13, 5)
    losses = rig.wrap(net, (0, 1, 2), shares)(x, y)
    same(losses, twin(x, y).expand(3, *shape[1:]))
    losses.mean().backward()
    twin(x, y).mean().backward()
    same_gradients(net, twin)


@pytest.mark.parametrize("shares", [(9, 1, 3), (0, 13, 0)])
@pytest.mark.parametrize("cap", [None, 4])
def test_each_entry_of_a_sum_is_its_devices(rig, shares, cap):
    net, twin = twins(Around(lambda self, x: self.net(x).square().sum()))
    x = rand(13, 6)
    sums = rig.wrap(net, (0, 1, 2), shares, max_micro_batch=cap)(x)
    same(sums, torch.stack([twin(shard) for shard in x.split(shares)]))
    (sums.sum() / 13).backward()
    (twin(x) / 13).backward()
    same_gradients(net, twin)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_a_scalar_of_a_first_batch_smaller_than_the_devices(rig, size, reduce):
    net, twin = twins(Around(lambda self, x: reduce(self.net(x).square())))
    x = rand(size, 6)
    entries = rig.wrap(net, (0, 1, 2), shares=None)(x)
    assert entries.shape == (3,)
    same(reduce(entries), twin(x))


@pytest.mark.parametrize("cap", [None, 3])
def test_one_device_gives_the_bare_scalar(rig, cap):
    net, twin = twins(Around(lambda self, x: self.net(x).mean()))
    check_call(rig.wrap(net, (1,), shares=None, max_micro_batch=cap), twin, rand(8, 6))


def test_a_count_of_samples_adds_up(rig):
    model = rig.wrap(Around(lambda self, x: torch.tensor(len(x), device=x.device)))
    assert model(rand(16, 6)).tolist() == [12, 4]


def test_other_tensors_have_a_part_for_each_device(rig):
    net, twin = twins(Around(lambda self, x: (self.net(x).sum(0), self.net(x).mean(0))))
    x = rand(16, 6)
    sums, means = rig.wrap(net)(x)
    same(sums, torch.cat([twin(x[:12])[0], twin(x[12:])[0]]))
    same(means, twin(x)[1].repeat(2))


def test_a_parameter_among_the_results(rig):
    """As CLIP returns its temperature."""
    net, twin = twins(Around(lambda self, x: (self.net(x), self.net[2].bias[0].exp())))
    x = rand(8, 6)
    for output, scale in (rig.wrap(net)(x), twin(x)):
        (output * scale.mean()).sin().sum().backward()
    same_gradients(net, twin)


def test_a_scalar_that_is_zero_until_a_rare_sample_comes(rig):
    net, twin = twins(Around(lambda self, x, rare: (self.net(x).square().sum(1) * rare).mean()))
    model = rig.wrap(net)
    for rare in (torch.zeros(16), torch.zeros(16), torch.eye(16)[2], torch.eye(16)[13]):
        x = rand(16, 6)
        same(model(x, rare), twin(x, rare).expand(2))


def test_shapes_that_disagree_are_named(rig):
    def body(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True)
        return {"states": pad_packed_sequence(self.net(packed)[0], batch_first=True)[0]}

    model = rig.wrap(Around(body, nn.GRU(6, 4).double()))
    with pytest.raises(ValueError, match=r"states.*\(\d, 7, 4\), \(\d, [23], 4\)"):
        model(rand(8, 7, 6), torch.tensor([7, 6, 5, 4, 3, 3, 2, 1]))


@pytest.mark.filterwarnings("ignore:This call is split equally")
def test_values_that_cannot_be_joined_are_named(rig):
    model = rig.wrap(Around(lambda self, x: {"level": self.net(x).mean().item()}))
    with pytest.raises(ValueError, match=r"level.*Return tensors"):
        model(rand(8, 6))


def test_all_pairs_are_not_passed_off_as_the_whole_batchs(rig):
    net, twin = twins(Around(lambda self, x: self.net(x) @ self.net(x).T))
    x = rand(8, 6)
    with pytest.warns(UserWarning, match="split equally"):
        output = rig.wrap(net)(x)
    same(output, torch.cat([twin(half) for half in x.chunk(2)]))


@pytest.mark.parametrize("shares", [(3, 1), (1, 0), (0, 1)])
def test_a_result_can_be_changed_in_place(rig, shares):
    net, twin = twins(Around(lambda self, x: (self.net(x), self.net(x).mean())))
    x = rand(8, 6)
    for rows, mean in (rig.wrap(net, shares=shares)(x), twin(x)):
        mean /= 3
        (rows.relu_().sum() + mean.mean()).backward()
    same_gradients(net, twin)


def test_a_detached_result_stays_detached(rig):
    model = rig.wrap(Around(lambda self, x: (self.net(x), self.net(x).detach())))
    assert [output.requires_grad for output in model(rand(8, 6))] == [True, False]
