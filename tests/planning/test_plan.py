"""The splits that need no measurement."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from balancedp.planning.plan import Granularity, Plan, equal_split, proportional_split

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

grains = st.builds(Granularity, step=st.integers(1, 8), smallest=st.integers(1, 12))
totals = st.integers(0, 40) | st.integers(0, 10**6)


def lists_of(share):
    return st.lists(st.just(0) | share, min_size=1, max_size=8).filter(any)


def assert_legal(sizes, total, grain):
    assert sum(sizes) == total
    assert all(type(size) is int for size in sizes)
    assert all(size == 0 or size >= min(grain.smallest, total) for size in sizes)
    assert sum(size % grain.step > 0 for size in sizes) <= 1


def test_a_plan_sums_each_devices_micro_batches():
    plan = Plan(((4, 4, 3), (), (5,)))
    assert plan.sizes == (11, 0, 5)
    assert repr(plan) == "Plan(sizes=(11, 0, 5), micro_batches=((4, 4, 3), (), (5,)))"


@given(grains)
@seeded
def test_the_least_piece_is_the_first_multiple_that_is_large_enough(grain):
    assert grain.least % grain.step == 0
    assert grain.least - grain.step < grain.smallest <= grain.least


@seeded
@given(st.integers(0, 300), st.integers(1, 9))
def test_equal_split_is_what_chunk_gives(total, devices):
    chunks = [len(chunk) for chunk in torch.empty(total).chunk(devices)]
    assert equal_split(total, devices) == (*chunks, *[0] * (devices - len(chunks)))


@seeded
@given(totals, st.integers(1, 9), st.integers(1, 8))
def test_equal_split_chunks_whole_steps(total, devices, step):
    sizes = equal_split(total, devices, step)
    assert_legal(sizes, total, Granularity(step))
    assert tuple(-(-size // step) for size in sizes) == equal_split(-(-total // step), devices)


@seeded
@given(lists_of(st.integers(1, 50) | st.integers(1, 10**9)))
def test_integers_that_sum_to_the_batch_are_exact_sizes(shares):
    assert proportional_split(shares, sum(shares), Granularity()) == tuple(shares)


@seeded
@given(lists_of(st.integers(0, 50)), grains, st.integers(0, 7), st.integers(0, 7))
@example([1, 1], Granularity(4), 0, 2)  # shares=[10, 8] with multiple_of=4
@example([3, 1], Granularity(4), 1, 3)  # the remainder is on the smaller piece
def test_legal_sizes_are_kept_under_any_grain(spares, grain, odd_one, extra):
    shares = [grain.least + spare * grain.step for spare in spares]
    shares[odd_one % len(shares)] += extra % grain.step
    assert proportional_split(shares, sum(shares), grain) == tuple(shares)


@seeded
@given(lists_of(st.floats(1e-3, 1e3)), totals)
def test_each_size_is_within_a_sample_of_its_share(shares, total):
    sizes = proportional_split(shares, total, Granularity())
    assert sizes == pytest.approx([total * share / sum(shares) for share in shares], abs=1)


@seeded
@given(lists_of(st.integers(1, 9) | st.floats(0, allow_infinity=False)), totals, grains)
@example([1.7e308, 1.7e308, 5e-324], 64, Granularity())
@example([0, 5e-324], 3, Granularity(4))
def test_any_shares_give_legal_sizes_and_a_zero_share_gets_nothing(shares, total, grain):
    sizes = proportional_split(shares, total, grain)
    assert_legal(sizes, total, grain)
    assert all(size == 0 for size, share in zip(sizes, shares, strict=True) if share == 0)


@pytest.mark.parametrize("magnitude", [1e-320, 1e-30, 1, 1e30, 5e307])
def test_only_the_ratio_of_shares_matters(magnitude):
    assert proportional_split([3 * magnitude, magnitude], 64, Granularity()) == (48, 16)


@pytest.mark.parametrize("grain", [Granularity(8), Granularity(1, 8), Granularity(2, 4)])
@pytest.mark.parametrize("total", range(8))
def test_a_batch_too_small_to_cut_goes_to_the_largest_share(total, grain):
    assert proportional_split([1, 0, 3, 2], total, grain) == (0, 0, total, 0)
