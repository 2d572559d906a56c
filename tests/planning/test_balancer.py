"""The balancer on made-up timings. A loss is the fraction by which a split trails the best one."""

import itertools

import numpy as np
import pytest

from balancedp.planning.balancer import Balancer
from balancedp.planning.history import Timing
from balancedp.planning.plan import Granularity

from .rig import BATCH, Rig, moves

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PAIR = [3, 1]
EIGHT = [4, 4, 3, 2, 2, 1.5, 1, 1]


@pytest.fixture(params=range(3))
def seed(request):
    return request.param


def cases(**named):
    return pytest.mark.parametrize("options", named.values(), ids=named)


def worst_loss(rig, splits):
    return max(map(rig.loss, set(splits)))


@cases(
    pair={},
    equal={"speeds": [1, 1]},
    far_apart={"speeds": [1, 20]},
    eight={"speeds": EIGHT},
    fixed_costs={"fixed": [10, 5]},
    mostly_fixed={"fixed": [5, 50]},
    wrong_guess={"speeds": [1, 1], "guess": [20, 1], "fixed": 3},
    coarse_grain={"grain": Granularity(8, 16)},
    slow_first_runs={"warm_up": [100, 900]},
    eight_slow_first_runs={"speeds": EIGHT, "warm_up": 300},
)
def test_it_is_balanced_by_step_five(options, seed):
    rig = Rig(**{"speeds": PAIR, "seed": seed} | options)
    assert worst_loss(rig, rig.run(12, 256)[4:]) < 0.05
    assert rig.balancer.settled


def test_it_reports_what_it_measured(seed):
    rig = Rig([1, 4, 2], seed)
    assert not rig.balancer.settled
    rig.run(10)
    assert rig.balancer.speeds == pytest.approx([0.25, 1, 0.5], rel=0.05)
    assert (rig.balancer.team, rig.balancer.steps) == ((0, 1, 2), 10)


def test_speeds_include_the_fixed_cost_so_that_they_seed_the_same_split(seed):
    rig = Rig([1, 1], seed, fixed=[0, 64])
    rig.run(10)
    assert Balancer(rig.balancer.speeds).sizes(BATCH, Granularity()) == pytest.approx(
        (96, 32), abs=2
    )


@pytest.mark.parametrize("factor", [1 / 3, 0.7, 2])
@cases(
    pair={},
    eight={"speeds": EIGHT},
    fixed_costs={"fixed": 5},
    slow_first_runs={"warm_up": 300},
    late_timings={"lag": 3},
)
def test_it_follows_a_change_of_speed_within_ten_steps(options, factor, seed):
    rig = Rig(**{"speeds": PAIR, "seed": seed} | options)
    rig.run(20 + seed, 512)
    rig.speeds[0] *= factor
    assert worst_loss(rig, rig.run(15, 512)[9:]) < 0.05


def test_it_follows_a_change_of_speed_through_noise_and_lengths(seed):
    rig = Rig(PAIR, seed, noise=0.2, power=2)
    for speed in (3, 1):
        rig.speeds[0] = speed
        splits = [rig.step(length=length) for length in rig.random.uniform(0.25, 2, 30)]
    assert worst_loss(rig, splits[9:]) < 0.2  # the old sizes lose 0.5


def test_noise_just_before_a_spike_does_not_make_it_a_change():
    rig = Rig(PAIR, noise=0)
    splits = rig.run(30)[4:]
    for slowdown in (1.4, 1.4, 3, 1, 1, 1):
        rig.speeds[1] = 1 / slowdown
        splits += rig.run(1)
    assert moves(splits) == 0


def test_it_returns_to_the_old_sizes_after_a_burst_of_load_in_noise():
    losses = []
    for seed in range(20):
        rig = Rig([1, 1], seed, noise=0.15, bell=True)
        rig.run(30)
        rig.speeds[1] = 0.55
        rig.run(5)
        rig.speeds[1] = 1
        losses.append(rig.loss(*rig.run(40)[15:]))
    assert sum(losses) / len(losses) < 0.025


@pytest.mark.parametrize(("staggered", "sizes"), [(True, (74, 54)), (False, (64, 64))])
def test_a_device_that_waits_for_its_weights_while_the_first_computes_gets_less(staggered, sizes):
    balancer, link = Balancer([1, 1]), (0.0, 0.02)
    for _ in range(6):
        split = balancer.sizes(128, Granularity())
        busy = tuple(size / 1000 for size in split)
        whole = max(busy[0], busy[1] + link[1]) if staggered else max(busy) + link[1]
        balancer.observe(Timing(split, busy, link, whole, staggered=staggered))
    assert split == sizes


def test_with_keep_all_noise_in_the_first_steps_seldom_moves_equal_devices():
    moved = 0
    for seed in range(20):
        rig = Rig([1, 1], seed, noise=0.1, bell=True)
        rig.balancer = Balancer([1, 1], keep_all=True)
        moved += moves(rig.run(20)) > 0
    assert moved <= 2


def test_with_keep_all_bursts_are_not_chased_but_a_lasting_change_is_followed():
    moved = {True: 0, False: 0}
    for keep_all, seed in itertools.product(moved, range(5)):
        rig, chance, drift, splits = Rig([1, 1], seed), np.random.default_rng(seed), 0.0, []
        rig.balancer = Balancer([1, 1], keep_all=keep_all)
        for _ in range(150):
            drift = 0.7 * drift + chance.normal(0, 0.15)
            rig.speeds[0] = np.exp(drift)
            splits += rig.run(1)
        moved[keep_all] += moves(splits[30:])
        rig.speeds[0] = 3
        assert not keep_all or rig.loss(rig.run(10)[-1]) < 0.1
    assert moved[True] < moved[False] / 2


def test_with_keep_all_a_device_that_only_hurts_keeps_a_piece():
    rig = Rig([50, 0.1], tolls=[0, 20])
    rig.balancer = Balancer([1, 1], keep_all=True)
    assert set(rig.run(100)[5:]) == {(127, 1)}


def test_a_spike_asks_for_attention_but_moves_nothing(seed):
    rig = Rig(PAIR, seed)
    splits = rig.run(30)[4:]
    rig.speeds[1] /= 10
    splits += rig.run(2)
    assert not rig.balancer.settled
    rig.speeds[1] *= 10
    splits += rig.run(20)
    assert moves(splits) == 0
    assert rig.balancer.settled


@pytest.mark.parametrize("bell", [False, True])
@pytest.mark.parametrize("speeds", [PAIR, EIGHT], ids=len)
def test_noise_leaves_the_sizes_nearly_still(speeds, bell, seed):
    rig = Rig(speeds, seed, noise=0.2, bell=bell)
    splits = rig.run(200, 512)[20:]
    assert moves(splits) <= 3
    assert rig.loss(*splits) < 0.15


@cases(
    linear={},
    quadratic={"power": 2},
    untold={"power": 2, "tells_scale": False},
    toll_that_short_batches_do_not_repay={"power": 2, "tolls": [0, 2]},
)
def test_varying_lengths_leave_the_sizes_still(options, seed):
    rig = Rig(PAIR, seed, **options)
    splits = [rig.step(length=n / 64) for n in rig.random.integers(16, 128, 100)][20:]
    assert moves(splits) == 0
    assert rig.loss(*splits) < 0.04


def test_slow_first_runs_of_each_length_do_not_mislead_it(seed):
    rig = Rig(PAIR, seed, warm_up=100)
    splits = [rig.step(length=n) for n in rig.random.choice([0.5, 0.75, 1, 1.5, 2], 100)]
    assert moves(splits[50:]) == 0
    assert worst_loss(rig, splits[50:]) < 0.04


@cases(plain={}, fixed_costs={"fixed": [8, 3]}, slow_first_runs={"warm_up": 200})
def test_each_batch_size_keeps_its_own_sizes(options, seed):
    rig, totals = Rig(PAIR, seed, **options), [64, 96, 128, 160]
    splits = [rig.step(total) for total in rig.random.choice(totals, 100).tolist()][30:]
    assert all(moves([s for s in splits if sum(s) == total]) <= 1 for total in totals)
    assert worst_loss(rig, splits) < 0.05


@pytest.mark.parametrize("seed", range(12))
def test_noise_on_varying_batch_sizes_does_not_pass_for_a_fixed_cost(seed):
    rig = Rig(PAIR, seed, noise=0.2)
    splits = [rig.step(total) for total in rig.random.choice([64, 96, 128, 160], 40).tolist()]
    assert all(map(all, splits))


def test_two_steps_that_took_equally_long_do_not_prove_a_fixed_cost():
    balancer = Balancer([1, 1])
    for total, slow in [(96, 0.043), (96, 0.043), (64, 0.043)]:
        sizes = balancer.sizes(total, Granularity())
        balancer.observe(Timing(sizes, (sizes[0] / 3000, slow), (0, 0), slow))
    assert all(balancer.sizes(BATCH, Granularity()))


@cases(plain={}, fixed_costs={"fixed": [3, 6]}, toll={"tolls": [0, 3]}, cold={"warm_up": 200})
def test_a_short_last_batch_does_not_unsettle_it(options, seed):
    rig = Rig(PAIR, seed, **options)
    splits = rig.run(10)[-1:]
    for last in (1, 2, 5, 9, 40, 9, 5, 2):
        rig.step(last)
        splits += rig.run(6)
        assert rig.balancer.settled
    assert moves(splits) == 0


@pytest.mark.parametrize("lag", [1, 3, 6])
def test_late_timings_only_delay_it(lag, seed):
    rig = Rig(PAIR, seed, lag=lag, warm_up=[100, 500])
    splits = rig.run(40)[4 + lag :]
    assert worst_loss(rig, splits) < 0.05
    assert moves(splits) == 0


@cases(
    slow_link={"tolls": [0, 25]},
    slow_link_late_timings={"tolls": [0, 25], "lag": 2},
    slow_link_slow_first_runs={"tolls": [0, 25], "warm_up": 300},
    one_of_three={"speeds": [3, 2, 1], "tolls": [0, 1, 12]},
    fixed_cost={"fixed": [0, 60]},
    crawling={"speeds": [3, 1 / 60]},
    crowded={"crowding": 2},
)
def test_a_harmful_device_is_dropped_retried_and_taken_back(options, seed):
    rig = Rig(**{"speeds": PAIR, "seed": seed} | options)
    splits = rig.run(260)
    used = [sizes[-1] > 0 for sizes in splits]
    assert not all(used[:12])
    assert 0 < sum(used[130:]) < 20
    assert rig.loss(*splits[20:]) < 0.04
    rig.tolls, rig.fixed, rig.crowding, rig.speeds[-1] = 0, 0, 1, 1
    splits = rig.run(100)
    assert all(sizes[0] for sizes in splits)
    assert worst_loss(rig, splits[-10:]) < 0.05


def test_a_device_that_turns_harmful_is_dropped(seed):
    rig = Rig(PAIR, seed)
    rig.run(30)
    rig.tolls = [0, 25]
    assert (BATCH, 0) in rig.run(16)


def test_a_device_dropped_for_small_batches_helps_with_a_large_one(seed):
    rig = Rig(PAIR, seed, tolls=[0, 5])
    assert rig.run(10, 16)[-1] == (16, 0)
    splits = rig.run(10, 1024)
    assert all(map(all, splits))
    assert worst_loss(rig, splits[4:]) < 0.05


def test_fewer_samples_than_devices_go_to_the_fast_ones(seed):
    rig = Rig(EIGHT[::-1], seed)
    rig.run(10)
    assert rig.loss(*rig.run(8, 3)) < 0.05
    assert worst_loss(rig, rig.run(12, 512)[4:]) < 0.05


def test_one_device_gets_everything(seed):
    rig = Rig([1], seed, noise=0.2)
    assert set(rig.run(40)) == {(BATCH,)}


@pytest.mark.parametrize("devices", [1, 2, 8])
@pytest.mark.parametrize("times", [[0.0], [1e-12], [0.0, 1e-300, 1e-9, 1e-3, 1e4]], ids=str)
def test_zero_and_tiny_timings_give_legal_sizes(times, devices, seed):
    random, balancer = np.random.default_rng(seed), Balancer([1] * devices)
    for total in random.choice([0, 0, 1, 7, 64, 64, 64], 60).tolist():
        scale = random.choice([0, 1, 1, 1e6])
        sizes = balancer.sizes(total, Granularity(2), scale)
        assert sum(sizes) == total
        assert min(sizes) >= 0
        busy, link = map(tuple, random.choice(times, (2, devices)))
        balancer.observe(Timing(sizes, busy, link, random.choice(times), scale))
    assert all(0 < speed <= 1 for speed in balancer.speeds)
