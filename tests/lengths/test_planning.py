"""Plans by cost against brute force, and the costs that steps teach."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from balancedp.planning.contention import ContentionTrial
from balancedp.planning.footprint import Footprint
from balancedp.planning.length_fit import CostFit, LengthFootprint
from balancedp.planning.lengths import PassCost, deal_batches, deal_samples, rounded_up
from balancedp.planning.memory_fit import MemoryFit

costs = st.builds(
    PassCost, st.floats(0, 200), st.floats(0.5, 4), st.floats(0, 0.02), st.sampled_from([0, 0, 50])
)


def seconds(cost, pieces):
    """Each piece is a list of lengths."""
    passes = sum(cost.fixed + len(piece) * cost.per_row(max(piece)) for piece in pieces)
    return passes + cost.lead * bool(pieces)


def partitions(items):
    if not items:
        yield []
        return
    for rest in partitions(items[1:]):
        yield [[items[0]], *rest]
        yield from ([*rest[:k], [items[0], *rest[k]], *rest[k + 1 :]] for k in range(len(rest)))


def brute_force(lengths, devices, tokens):
    """This tries every device for each sample, and every way to group a device's samples."""

    def least(k, own):
        legal = (p for p in partitions(own) if all(len(q) * max(q) <= tokens[k] for q in p))
        return min((seconds(devices[k], pieces) for pieces in legal), default=math.inf)

    subsets = list(itertools.product([0, 1], repeat=len(lengths)))
    indices = range(len(devices))
    table = [{s: least(k, list(itertools.compress(lengths, s))) for s in subsets} for k in indices]
    return min(
        max(table[k][tuple(int(owner == k) for owner in owners)] for k in indices)
        for owners in itertools.product(indices, repeat=len(lengths))
    )


def planned(lengths, devices, tokens):
    lengths = np.array(lengths)
    spans = deal_samples(lengths, devices, np.array(tokens)[:, None] // lengths)
    if spans is None:
        return math.inf
    taken = sorted(k for own in spans for start, count in own for k in range(start, start + count))
    assert taken == list(range(len(lengths)))
    pieces = [[lengths[start : start + count].tolist() for start, count in own] for own in spans]
    assert all(
        len(p) * max(p) <= most for own, most in zip(pieces, tokens, strict=True) for p in own
    )
    return max(map(seconds, devices, pieces))


@settings(max_examples=150)
@given(
    lengths=st.lists(st.integers(1, 200), min_size=1, max_size=6),
    rig=st.lists(st.tuples(costs, st.sampled_from([60, 250, 10_000])), min_size=1, max_size=3),
)
def test_a_plan_is_within_one_sample_of_brute_force(lengths, rig):
    lengths, (devices, tokens) = sorted(lengths, reverse=True), zip(*rig, strict=True)
    found, best = planned(lengths, devices, tokens), brute_force(lengths, devices, tokens)
    assert math.isinf(found) == math.isinf(best)
    one = max(seconds(cost, [lengths[:1]]) for cost in devices)
    assert best * (1 - 1e-9) <= found <= best + one
    if len(devices) == 1 and tokens[0] == 10_000:
        assert found == pytest.approx(best)


def test_plans_are_near_brute_force_on_average():
    draw, ratios = np.random.default_rng(0), []
    for _ in range(40):
        lengths = sorted(draw.lognormal(4, 0.75, 7).astype(int).tolist(), reverse=True)
        devices = [PassCost(40 * slow, slow, slow / 1000) for slow in draw.uniform(1, 3, 2)]
        ratios.append(
            planned(lengths, devices, [9999] * 2) / brute_force(lengths, devices, [9999] * 2)
        )
    assert np.mean(ratios) < 1.04


def test_many_samples_level_many_devices():
    lengths = -np.sort(-rounded_up(np.random.default_rng(0).lognormal(4.8, 0.75, 512).astype(int)))
    devices = [PassCost(128 * slow, slow) for slow in (1, 1, 1.5, 2, 2, 3, 4, 6)]
    bound = lengths.sum() / sum(1 / cost.linear for cost in devices)
    assert planned(lengths.tolist(), devices, [8192] * 8) < 1.12 * bound


def test_a_dear_pass_makes_few_pieces():
    lengths, caps = np.arange(320, 0, -8), np.full((1, 40), 99)
    counts = [len(deal_samples(lengths, [PassCost(fixed, 1)], caps)[0]) for fixed in (1, 300, 1e5)]
    assert counts[0] == 40 and 2 < counts[1] < 8 and counts[2] == 1


@given(
    work=st.lists(st.floats(1, 100), min_size=1, max_size=7),
    rig=st.lists(st.tuples(st.floats(1, 5), st.sampled_from([30, 100])), max_size=2),
)
def test_whole_batches_are_within_one_batch_of_brute_force(work, rig):
    rig = [(2.0, 100), *rig]
    times = np.array([[w * slow if w <= most else math.inf for w in work] for slow, most in rig])
    dealt = deal_batches(times, [0.0] * len(rig))
    assert sorted(j for own in dealt for j in own) == list(range(len(work)))
    best = min(
        max(
            sum(row[j] for j, owner in enumerate(owners) if owner == k)
            for k, row in enumerate(times)
        )
        for owners in itertools.product(range(len(rig)), repeat=len(work))
    )
    found = max(times[k, own].sum() for k, own in enumerate(dealt))
    assert found <= min(best + times[np.isfinite(times)].max(), 1.34 * best)


def test_lengths_round_up_to_few_values():
    lengths = np.arange(1, 4097)
    rounded = rounded_up(lengths)
    assert (lengths <= rounded).all() and (
        rounded <= np.maximum(lengths + 7, 1.125 * lengths)
    ).all()
    assert len(set(rounded)) == 56


def timed(cost, pieces):
    return np.array([cost.fixed + rows * cost.per_row(length) for rows, length in pieces])


def random_step(draw):
    longest = draw.uniform(200, 3000)
    return [(draw.integers(1, 9), draw.uniform(20, longest)) for _ in range(draw.integers(1, 7))]


@pytest.mark.parametrize("terms", [(4e-3, 3e-5, 0), (0.08, 3e-5, 3e-9), (1e-3, 1e-5, 4e-8)])
def test_steps_in_which_no_shape_repeats_teach_all_three_terms(terms):
    draw, fit, true = np.random.default_rng(0), CostFit(), PassCost(*terms)

    def error(slowdown):
        steps = [random_step(draw) for _ in range(50)]
        ratios = [timed(fit.cost, step).sum() / timed(true, step).sum() for step in steps]
        return np.median(np.abs(np.divide(ratios, slowdown) - 1))

    for step in range(30):
        pieces, stall = random_step(draw), 5 if step in (0, 11) else 1
        fit.observe(pieces, timed(true, pieces).sum() * draw.normal(1, 0.02) * stall)
    assert error(1) < 0.04
    for _ in range(3):
        pieces = random_step(draw)
        fit.observe(pieces, 3 * timed(true, pieces).sum())
    assert error(3) < 0.06


@pytest.mark.parametrize("fixed", [40, 400])
@pytest.mark.parametrize("seed", range(4))
def test_timed_passes_show_the_fixed_cost_through_a_drifting_speed(fixed, seed):
    draw, fit, true = np.random.default_rng(seed), CostFit(), PassCost(fixed, 1, 1e-4)
    for _ in range(8):
        pieces = [(draw.integers(1, 3 * k + 3), draw.uniform(150, 250) / (k + 1)) for k in range(4)]
        each = timed(true, pieces) * draw.normal(1, 0.03, 4) * draw.normal(1, 0.08)
        fit.observe(pieces, each.sum(), each=each.tolist())
    assert fit.cost.fixed / fit.cost.linear == pytest.approx(fixed, rel=0.35)


@pytest.mark.parametrize("terms", [(0, 100, 0), (0, 100, 2), (5000, 100, 0)])
def test_two_lengths_tell_how_memory_grows(terms):
    def at(length):
        return Footprint(np.array([7.0]), np.array([np.polyval(terms[::-1], length)]), 0)

    fitted = LengthFootprint.fit(at(100), 100, at(50), 0.5)
    assert [fitted.at(n).need(3) for n in (10, 200)] == pytest.approx(
        [at(n).need(3) for n in (10, 200)]
    )


@given(st.floats(1e3, 1e5), st.floats(0, 300), st.integers(0, 99))
def test_passes_in_which_no_shape_repeats_teach_the_memory(linear, quadratic, seed):
    draw, fit, lengths = np.random.default_rng(seed), MemoryFit(), np.array([30.0, 500, 4000])
    assert not fit.per_row(lengths, 1e8).any()
    for k in range(24):
        rows, length, arrivals = draw.integers(1, 9), draw.uniform(20, 1000), 1e9 * (k % 8 == 0)
        fit.observe(rows, length, 1e8 + rows * length * (linear + quadratic * length) + arrivals)
    assert fit.per_row(lengths, 1e8) == pytest.approx(lengths * (linear + quadratic * lengths))


@pytest.mark.parametrize(
    ("seconds_alone", "contended", "share"),
    [(0.7, True, 0.95), (1.8, True, 0.005), (0.7, False, 0)],
)
def test_the_first_device_runs_alone_only_where_a_trial_has_shown_a_gain(
    seconds_alone, contended, share
):
    draw, trial, steps = np.random.default_rng(0), ContentionTrial(), []
    for _ in range(2000):
        steps.append(alone := trial.alone)
        seconds = (seconds_alone if alone else 1) * draw.normal(1, 0.05)
        trial.observe(seconds, alone=alone, contended=contended)
    assert np.mean(steps) > share if share > 0.5 else np.mean(steps) <= share
