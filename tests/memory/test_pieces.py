"""Cutting shards, and fitting them into one pass, against brute force."""

import functools
import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from balancedp.planning.pieces import cut_shard, fit_in_one_pass
from balancedp.planning.plan import Granularity, proportional_split

grains = st.builds(Granularity, st.integers(1, 5), st.integers(1, 2))


def legal(pieces, grain):
    return min(pieces) >= grain.smallest and sum(n % grain.step != 0 for n in pieces) <= 1


@functools.cache
def fewest_passes(size, cap, grain):
    """Infinite if no legal cut keeps to the cap."""
    if grain.smallest <= size <= cap:
        return 1
    firsts = range(grain.least, min(cap, size - 1) + 1, grain.step)
    return 1 + min((fewest_passes(size - n, cap, grain) for n in firsts), default=math.inf)


@settings(max_examples=800)
@given(st.integers(2, 70), st.integers(0, 14), grains)
def test_a_cut_is_legal_and_has_the_fewest_passes(size, slack, grain):
    cap = grain.least + slack
    pieces = cut_shard(size, cap, grain)
    assert sum(pieces) == size and legal(pieces, grain)
    assert len(set(pieces)) <= 2 + (size % grain.step != 0)
    if math.isinf(fewest_passes(size, cap, grain)):
        assert max(pieces) < grain.least + grain.smallest
    else:
        assert max(pieces) <= cap and len(pieces) == fewest_passes(size, cap, grain)


def test_a_remainder_of_one_does_not_push_a_piece_over_the_cap():
    assert cut_shard(9, 8, Granularity(4, 2)) == (4, 5)


def test_an_empty_shard_has_no_pieces():
    assert cut_shard(0, 4, Granularity()) == ()


@settings(max_examples=600)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 11)), min_size=1, max_size=3),
    st.integers(2, 26),
    grains,
)
def test_shards_fit_in_one_pass_whenever_any_split_does(devices, total, grain):
    shares, caps = zip(*devices, strict=True)
    sizes = proportional_split([shares[0] + 1, *shares[1:]], total, grain)
    possible = {
        split
        for split in itertools.product(*(range(cap + 1) for cap in caps))
        if sum(split) == total and legal([n for n in split if n], grain)
    }
    fitted = fit_in_one_pass(sizes, caps, grain)
    if possible and sizes not in possible:
        assert fitted in possible
    else:
        assert fitted == sizes


def test_an_idle_device_joins_only_if_it_is_needed():
    assert fit_in_one_pass((12, 4, 0), (8, 9, 100), Granularity()) == (8, 8, 0)
    assert fit_in_one_pass((12, 4, 0), (8, 4, 100), Granularity()) == (8, 4, 4)
