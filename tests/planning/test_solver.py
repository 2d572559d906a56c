"""The solver against brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from balancedp.planning.plan import Granularity
from balancedp.planning.solver import solve, solve_with_all

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=250)

# Whole numbers make ties, which is where rounding goes wrong.
fixed_costs = st.integers(0, 12).map(float) | st.floats(0, 100)
sample_costs = st.integers(1, 4).map(float) | st.floats(1e-3, 100)
device = st.tuples(fixed_costs, sample_costs)
grains = st.builds(Granularity, step=st.integers(1, 4), smallest=st.integers(1, 7))
time_units = st.sampled_from([1.0, 0.1, 1e-9, 1e6])


def arrays(devices, unit=1.0):
    return np.array(devices).T * unit


def latest_finish(fixed, per_sample, sizes):
    sizes = np.asarray(sizes)
    return np.where(sizes > 0, fixed + per_sample * sizes, 0).max(axis=-1)


def legal_splits(count, total, grain):
    """Every split into whole steps, with the remainder on any one of the pieces."""
    units, extra = divmod(total, grain.step)
    heads = [h for h in itertools.product(range(units + 1), repeat=count - 1) if sum(h) <= units]
    splits = np.array([(*head, units - sum(head)) for head in heads]) * grain.step
    splits = splits[((splits == 0) | (splits >= grain.smallest)).all(axis=1)]
    alone = np.eye(count, dtype=int)
    shared = [splits[splits[:, k] > 0] + extra * alone[k] for k in range(count)]
    return np.concatenate([*shared, total * alone])


def assert_legal(sizes, total, grain):
    assert sizes.sum() == total
    assert all(size == 0 or size >= min(grain.smallest, total) for size in sizes)
    assert np.count_nonzero(sizes % grain.step) <= 1


@seeded
@given(st.lists(device, min_size=1, max_size=4), st.integers(0, 14), grains, time_units)
@example([(0.0, 1.0)] * 3, 7, Granularity(1, 3), 1.0)  # room for two pieces only
@example([(0.0, 1.0), (0.0, 1.0), (0.0, 4.0)], 9, Granularity(1, 3), 1.0)
def test_solve_finishes_as_early_as_any_split(devices, units, grain, unit):
    costs, total = arrays(devices, unit), units * grain.step
    sizes = solve(*costs, total, grain)
    assert_legal(sizes, total, grain)
    best = latest_finish(*costs, legal_splits(len(devices), total, grain)).min()
    assert latest_finish(*costs, sizes) == pytest.approx(best, rel=1e-8, abs=0)


@seeded
@given(st.lists(device, min_size=1, max_size=3), st.integers(0, 30), grains)
def test_a_remainder_delays_by_no_more_than_its_own_time(devices, total, grain):
    fixed, per_sample = arrays(devices)
    sizes = solve(fixed, per_sample, total, grain)
    assert_legal(sizes, total, grain)
    best = latest_finish(fixed, per_sample, legal_splits(len(devices), total, grain)).min()
    slack = total % grain.step * per_sample[sizes > 0].min(initial=1e9)
    assert latest_finish(fixed, per_sample, sizes) <= best * (1 + 1e-8) + slack


@seeded
@given(st.lists(device, min_size=1, max_size=4), st.integers(0, 8), grains, time_units)
def test_solve_with_all_is_the_best_split_that_leaves_nobody_out(devices, spare, grain, unit):
    costs, total = arrays(devices, unit), len(devices) * grain.least + spare * grain.step
    sizes = solve_with_all(*costs, total, grain)
    assert_legal(sizes, total, grain)
    assert sizes.all()
    spares = legal_splits(len(devices), spare, Granularity())
    best = latest_finish(*costs, grain.least + spares * grain.step).min()
    assert latest_finish(*costs, sizes) == pytest.approx(best, rel=1e-8, abs=0)


@seeded
@given(st.lists(device, min_size=1, max_size=8), st.integers(0, 60) | st.integers(0, 10**7), grains)
def test_sizes_are_legal_for_any_batch(devices, total, grain):
    assert_legal(solve(*arrays(devices), total, grain), total, grain)
    sizes = solve_with_all(*arrays(devices), total, grain)
    assert_legal(sizes, total, grain)
    assert sizes.all() == (total >= len(devices) * grain.least) or len(devices) == 1


@seeded
@given(st.lists(device, min_size=2, max_size=8), st.integers(1, 10**6))
def test_moving_a_sample_never_helps_a_large_batch(devices, total):
    costs = arrays(devices)
    sizes = solve(*costs, total, Granularity())
    one = np.eye(len(devices), dtype=int)
    moves = np.concatenate([sizes - one[giver] + one for giver in np.flatnonzero(sizes)])
    assert latest_finish(*costs, sizes) <= latest_finish(*costs, moves).min() * (1 + 1e-8)


def test_a_device_that_starts_too_late_gets_nothing():
    assert solve(*arrays([(0, 1.0), (70, 0.01)]), 64, Granularity()).tolist() == [64, 0]


def test_a_tie_goes_to_the_earlier_device():
    assert solve(*arrays([(0, 1.0)] * 3), 7, Granularity()).tolist() == [3, 2, 2]


@pytest.mark.timeout(10)
def test_a_cost_that_is_nearly_all_fixed_is_solved():
    sizes = solve(*arrays([(1.0, 1e-18), (1.0, 3e-18)]), 64, Granularity())
    assert_legal(sizes, 64, Granularity())
