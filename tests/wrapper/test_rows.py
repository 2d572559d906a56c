"""Rows that are no samples, and samples that depend on each other, are noticed."""

import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import Around, both_routes, check_call, mlp, rand, same, twins
from torch import nn

from .checks import check_own_loss, snapshot, unchanged


@pytest.mark.parametrize("classes", [8, 16, 32])
def test_a_shared_tensor_that_was_cut(rig, classes):
    net, twin = twins(Around(lambda self, x, centres: (self.net(x) @ centres.T).logsumexp(1)))
    model, x, centres = rig.wrap(net), rand(16, 6), rand(classes, 5)
    with pytest.warns(UserWarning, match="share was cut, pass batch_dims"):
        model(x, centres)
    model.batch_dims = {"1": None}
    check_call(model, twin, x, centres)


def test_time_major_rows_that_were_flattened(rig):
    net = Around(lambda self, x: self.net(x).cumsum(0).flatten(0, 1))
    with pytest.warns(UserWarning, match=r"another order.*flatten the result"):
        rig.wrap(net, dim=1)(rand(5, 8, 6))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("mix", [lambda x: x - x.mean(0), lambda x: x + x.roll(1, 0)])
def test_a_forward_that_mixes_samples_gets_stocks_shards(rig, mix, dtype):
    net, twin = twins(Around(lambda self, x: self.net(mix(x))).to(dtype))
    model, x = rig.wrap(net), rand(16, 6).to(dtype)
    with pytest.warns(UserWarning, match="forward mixes samples"):
        output = model(x)
    same(
        output, torch.cat([twin(half) for half in x.chunk(2)]), 0.02 if dtype.itemsize < 4 else 1e-9
    )


def test_mixing_among_neighbours_only(sim):
    def body(self, x, query):
        peers = (query[:, None] == query).double()
        return self.net(x) - peers @ self.net(x) / peers.sum(1, keepdim=True) / 2

    with pytest.warns(UserWarning, match="mixes samples"):
        sim.wrap(Around(body))(rand(64, 6), torch.arange(64) // 2)


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: torch.from_numpy(np.random.rand(*x.shape)).to(x),
        lambda x: torch.poisson(x.abs()),
        lambda x: F.dropout(x),
    ],
    ids=["numpy", "poisson", "dropout"],
)
def test_noise_and_batchnorm_are_not_taken_for_mixing(sim, noise):
    layers = nn.Sequential(nn.BatchNorm1d(6), mlp()).double()
    model = sim.wrap(Around(lambda self, x: self.net(x + noise(x)), layers))
    model(rand(16, 6))
    assert model.plan.sizes == (12, 4)


def test_rounding_that_batchnorm_magnifies_is_not_taken_for_mixing(sim):
    blocks = [m for _ in range(40) for m in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU())]
    net = Around(lambda s, x: (out := s.net(x), out.square().mean()), nn.Sequential(*blocks))
    model = sim.wrap(net)
    model(torch.randn(16, 64))
    assert model.plan.sizes == (12, 4)


def packed(self, tokens, bounds):
    hidden, at = self.net(tokens).view(-1, 5), bounds.tolist()
    parts = [hidden[a:b].cumsum(0) for a, b in itertools.pairwise(at)]
    return torch.cat(parts).square().mean()


@both_routes
@pytest.mark.parametrize("shape", [(1, 40, 6), (40, 6)])
@pytest.mark.parametrize("bounds", [[0, 5, 13, 16, 22, 29, 33, 40], [0, 7, 40], [0, 40]], ids=len)
def test_a_packed_row_runs_whole(rig, route, shape, bounds):
    batch = rand(*shape), torch.tensor(bounds)
    with pytest.warns(UserWarning, match=r"holds offsets.*batch_dims") as caught:
        check_own_loss(rig, route, Around(packed), batch, batch, reduction="mean")
    assert len(caught) == 1 and "reduction" not in str(caught[0].message)


def test_an_embedding_bags_offsets(rig):
    net, twin = twins(nn.EmbeddingBag(9, 5).double())
    ids, offsets = torch.randint(9, (16,)), torch.tensor([0, 2, 2, 9])
    with pytest.warns(UserWarning, match="'offsets' holds offsets"):
        check_call(rig.wrap(net), twin, ids, offsets)


def test_sorted_labels_are_not_taken_for_offsets(sim):
    net, twin = twins(Around(lambda self, x, y: self.net(x) * y.repeat_interleave(2)[:, None]))
    model = sim.wrap(net)
    check_call(model, twin, rand(16, 6), torch.tensor([0, 0, 1, 2, 3, 4, 5, 6]))
    assert model.plan.sizes == (6, 2)


def test_patches_of_unequal_images(sim):
    def body(self, patches, counts):
        return torch.stack([part.mean(0) for part in self.net(patches).split(counts.tolist())])

    model = sim.wrap(Around(body))
    model(rand(16, 6), torch.tensor([4, 4, 4, 4]))
    with pytest.raises(RuntimeError, match=r"(?s)split_sizes.*batch_dims"):
        model(rand(16, 6), torch.tensor([1, 2, 6, 7]))


def in_groups(self, x):
    groups = self.net(x).view(-1, min(len(x), 8), 5)
    return groups.flatten(0, 1)


def asserting(self, x):
    assert len(x) < 8 or len(x) % 8 == 0
    return self.net(x)


@pytest.mark.parametrize("body", [in_groups, asserting])
def test_what_fails_on_unequal_shards_gets_equal_ones(rig, body):
    net, twin = twins(Around(body))
    model = rig.wrap(net)
    with pytest.warns(UserWarning, match=r"split equally.*multiple_of") as caught:
        for _ in range(3):
            check_call(model, twin, rand(48, 6))
    assert model.plan.sizes == (24, 24) and len(caught) == 1


@pytest.mark.parametrize(
    "options", [{}, {"device_ids": (0,), "shares": None, "max_micro_batch": 12}]
)
def test_an_error_on_equal_shards_too_keeps_the_explanation(sim, options):
    net = Around(in_groups)
    model, before = sim.wrap(net, **options), snapshot(net)
    with pytest.raises(RuntimeError, match=r"(?s)is invalid for input.*multiple_of"):
        model(rand(40, 6))
    unchanged(net, before)


def test_devices_that_small_batches_leave_idle_get_one_warning(sim):
    model = sim.wrap(mlp(), shares=None, multiple_of=8)
    with warnings.catch_warnings(action="error"):
        for size in (16, 8, 16, 8):  # the ends of two epochs
            model(rand(size, 6))
    with pytest.warns(UserWarning, match="at least 16 samples, or lower multiple_of") as caught:
        for _ in range(4):
            model(rand(8, 6))
    assert len(caught) == 1
