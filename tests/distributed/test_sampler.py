"""The sampler by itself, with several ranks' copies in one process."""

import json
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ChainDataset, DataLoader, DistributedSampler

from balancedp.distributed.coordinator import SamplerCoordinator
from balancedp.distributed.order import EpochOrder
from balancedp.distributed.shares import RankShares
from balancedp.planning.plan import Granularity

# As the first release wrote it. It must always load.
VERSION_1 = """{"version": 1, "epoch": 2, "position": 8, "dataset_length": 10,
"global_batch_size": 4, "shuffle": true, "seed": 7, "drop_last": false}"""


class Alone:
    def check_alike(self, *_):
        pass


def team(world, length, size, shares=None, step=1, shuffle=True, seed=7, drop_last=False):
    order = EpochOrder.check(range(length), size, shuffle, seed, drop_last)
    rosters = [
        SamplerCoordinator(RankShares(rank, world, shares, Granularity(step)))
        for rank in range(world)
    ]
    return rosters, [roster.new_sampler(order, Alone()) for roster in rosters]


def one(*args, **kwargs):
    return team(1, *args, **kwargs)[1][0]


def exchange(rosters, shares):
    rosters[0].rank_shares.propose(shares)
    everyone = [roster.status(1, True) for roster in rosters]
    for roster in rosters:
        roster.agree(everyone)


@given(
    data=st.data(),
    world=st.integers(1, 5),
    length=st.integers(0, 90),
    size=st.integers(1, 20),
    step=st.integers(1, 3),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
    epoch=st.integers(0, 3),
)
def test_the_global_batches_depend_on_no_split(
    data, world, length, size, step, shuffle, drop_last, epoch
):
    order = DistributedSampler(range(length), 1, 0, shuffle, 7)
    order.set_epoch(epoch)
    expected = list(torch.utils.data.BatchSampler(order, size, drop_last))
    rosters, samplers = team(world, length, size, None, step, shuffle, drop_last=drop_last)
    for sampler in samplers:
        sampler.set_epoch(epoch)
        assert len(sampler) == len(expected)
    cursors = list(map(iter, samplers))
    for batch in expected:
        shards = list(map(next, cursors))
        assert [index for shard in shards for index in shard] == batch
        assert sum(len(shard) % step > 0 for shard in shards) <= 1
        assert all(shards) or len(batch) < world * step
        exchange(rosters, data.draw(st.tuples(*[st.integers(1, 30)] * world)))
    assert [next(cursor, None) for cursor in cursors] == [None] * world


def test_a_change_starts_after_what_any_rank_has_prefetched():
    rosters, samplers = team(2, 80, 8)
    loaders = [
        iter(DataLoader(range(80), batch_sampler=sampler, num_workers=1, prefetch_factor=depth))
        for sampler, depth in zip(samplers, (1, 3), strict=True)
    ]
    sizes = []
    for _ in range(10):
        sizes.append(tuple(len(next(loader)) for loader in loaders))
        exchange(rosters, (3, 1))
    assert sizes == [(4, 4)] * 4 + [(6, 2)] * 6


def test_a_look_at_one_batch_on_one_rank_does_not_stop_balancing():
    rosters, samplers = team(2, 80, 8)
    next(iter(samplers[0]))
    exchange(rosters, (3, 1))
    assert [len(next(iter(sampler))) for sampler in samplers] == [6, 2]


def test_no_change_is_made_while_ranks_are_at_different_batches():
    rosters, samplers = team(2, 80, 8)
    cursor = iter(samplers[0])
    first = next(cursor)
    exchange(rosters, (3, 1))
    assert len(first) == len(next(iter(samplers[1]))) == 4


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_the_state_follows_the_loop_and_not_the_prefetching(options):
    sampler = one(22, 4)
    loader = DataLoader(range(22), batch_sampler=sampler, **options)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        steps = [(batch.tolist(), sampler.state_dict()) for batch in loader]
        for done, (_, state) in enumerate(steps, 1):
            resumed = one(22, 4)
            resumed.load_state_dict(json.loads(json.dumps(state)))
            resumed.set_epoch(epoch)
            assert resumed.state_dict() == state
            assert list(resumed) == [batch for batch, _ in steps[done:]]
            assert list(resumed) == [batch for batch, _ in steps]


def test_another_epoch_after_a_load_starts_from_its_beginning():
    sampler = one(10, 4)
    sampler.load_state_dict(json.loads(VERSION_1))
    sampler.set_epoch(3)
    assert sampler.state_dict()["position"] == 0
    assert sum(map(len, sampler)) == 10


def test_a_state_of_version_1_loads():
    sampler = one(10, 4)
    sampler.load_state_dict(json.loads(VERSION_1))
    assert sampler.epoch == 2
    assert list(sampler) == [[4, 3]]


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdatas_stateful_loader(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader():
        return StatefulDataLoader(range(30), batch_sampler=one(30, 4), num_workers=workers)

    first, resumed = loader(), loader()
    first.batch_sampler.set_epoch(5)
    steps = [(batch.tolist(), first.state_dict()) for batch in first]
    resumed.load_state_dict(steps[2][1])
    assert [batch.tolist() for batch in resumed] == [batch for batch, _ in steps[3:]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*Upgrade"),
        ({"seed": 8}, "seed=8.*seed=7"),
        ({"dataset_length": 11}, "dataset_length=11.*dataset_length=10"),
        ({"global_batch_size": 2}, "global_batch_size=2.*global_batch_size=4"),
        ({"position": 3}, "position is 3"),
        ({"position": 12}, "position is 12"),
        ({"epoch": -1}, "epoch must be at least 0"),
        (None, "must have the keys"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, message):
    sampler = one(10, 4)
    before = sampler.state_dict()
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict({**json.loads(VERSION_1), **change} if change else {})
    assert sampler.state_dict() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ChainDataset([]), 4, True, 0, False), "dataset must have a length"),
        ((range(9), 0, True, 0, False), "global_batch_size must be at least 1, got 0"),
        ((range(9), 2.5, True, 0, False), "global_batch_size must be an int, got 2.5"),
        ((range(9), 4, "no", 0, False), "shuffle must be True or False, got 'no'"),
        ((range(9), 4, True, None, False), "seed must be an int, got None"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EpochOrder.check(*arguments)


def test_it_leaves_the_global_random_state_alone():
    before = torch.get_rng_state()
    list(one(10, 4))
    assert torch.equal(torch.get_rng_state(), before)


def test_it_holds_no_python_object_for_each_sample_or_batch():
    def peak(length):
        tracemalloc.start()
        try:
            assert sum(map(len, one(length, 8))) == length
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40_000) < 1.5 * peak(4_000)
