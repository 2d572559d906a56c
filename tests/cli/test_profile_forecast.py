"""The prediction, on made-up curves."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from balancedp.cli.profile.measuring import ladder
from balancedp.cli.profile.predicting import Forecast
from balancedp.cli.profile.results import FirstDeviceCosts, Point
from balancedp.planning.plan import Granularity


def curve(seconds, total, before=0.0, after=0.0, host=0.0):
    return [Point(n, 1, seconds(n), before, after, host) for n in sorted(ladder(total))]


def test_a_step_is_copies_then_the_latest_device_then_the_reduction():
    curves = [
        curve(lambda n: 1 + n, 64, after=0.25, host=0.125),
        curve(lambda n: 2 * n, 64, before=3, after=4, host=0.125),
        curve(lambda n: 4 * n, 64, before=5, after=6, host=0.125),
    ]
    forecast = Forecast(curves, 64, Granularity())
    assert forecast.seconds((50, 10, 4)) == 3 + 5 + 51 + 0.25 + 4 + 6 + 0.125
    assert forecast.seconds((10, 50, 4)) == 3 + 100 + 0.25 + 4 + 6 + 0.125
    assert forecast.seconds((40, 0, 24)) == 5 + 96 + 0.25 + 6 + 0.125
    assert forecast.alone(0) == 65 + 0.25 + 0.125
    assert forecast.alone(1) == 128 + 0.125


def test_in_a_staggered_step_only_the_last_gradients_and_the_sum_are_waited_for():
    curves = [
        curve(lambda n: n, 64, after=1),
        curve(lambda n: 2 * n, 64, before=3, after=5),
        curve(lambda n: 2 * n, 64, before=3, after=5),
    ]
    forecast = Forecast(curves, 64, Granularity(), FirstDeviceCosts(packing=0.5, term=0.75))
    assert forecast.seconds((56, 4, 4)) == pytest.approx(0.5 + 56 + 2 * 0.75)
    assert forecast.seconds((20, 40, 4)) == pytest.approx(3 + 80 + 5)  # the sums are hidden
    assert forecast.seconds((64, 0, 0)) == pytest.approx(64 + 1)
    assert forecast.seconds((0, 64, 0)) == 3 + 128 + 5


def test_devices_wait_for_a_host_that_launches_for_all_of_them():
    curves = [curve(lambda n: 3 * n, 64)] * 2

    def seconds(launch, sizes):
        costs = FirstDeviceCosts(0, 0, launch)
        return Forecast(curves, 64, Granularity(), costs).seconds(sizes)

    assert seconds(2, (32, 32)) == pytest.approx(96 + 1)  # only at the start
    assert seconds(40, (32, 32)) == pytest.approx(80 + 64)  # throughout forward
    assert seconds(40, (64, 0)) == pytest.approx(192)


def test_a_shard_of_one_pass_is_not_charged_for_the_late_gradients_of_micro_batches():
    small = [Point(n, -(-n // 8), n, 1, 2 if n <= 8 else 10, 0) for n in sorted(ladder(64))]
    forecast = Forecast(
        [curve(lambda n: n / 64, 64), small], 64, Granularity(), FirstDeviceCosts(0, 0)
    )
    assert forecast.seconds((56, 8)) == 1 + 8 + 2
    assert forecast.seconds((32, 32)) == 1 + 32 + 10


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.floats(0, 10), st.floats(1, 5), st.floats(0, 3), st.integers(0, 8)),
        min_size=2,
        max_size=3,
    )
)
def test_the_best_split_is_close_to_brute_force(cards):
    """A card takes as long for fewer samples than `full`, so its curve is no line."""
    total = 32
    curves = [
        curve(lambda n, a=fixed, b=each, c=full: a + b * max(n, c), total, toll * (k > 0), toll)
        for k, (fixed, each, toll, full) in enumerate(cards)
    ]
    forecast = Forecast(curves, total, Granularity())
    heads = itertools.product(range(total + 1), repeat=len(cards) - 1)
    least = min(
        forecast.seconds((*head, total - sum(head))) for head in heads if sum(head) <= total
    )
    best = forecast.best()
    assert best is None or sum(best) == total
    chosen = forecast.alone(forecast.fastest()) if best is None else forecast.seconds(best)
    assert chosen <= 1.05 * least


def test_a_device_that_costs_more_than_it_gives_is_left_out():
    home, good = curve(lambda n: n, 64), curve(lambda n: n, 64, 1, 1)
    costly = curve(lambda n: 4 * n, 64, 10, 10)
    assert Forecast([home, costly, good], 64, Granularity()).best() == (32, 0, 32)
    assert Forecast([home, costly], 64, Granularity()).best() is None


@pytest.mark.parametrize(
    ("total", "smallest", "serving", "sizes"),
    [(10, 1, "111", (4, 4, 2)), (10, 1, "101", (5, 0, 5)), (7, 2, "111", (3, 2, 2))],
)
def test_equal_shards_are_stocks_where_those_can_run(total, smallest, serving, sizes):
    curves = [curve(lambda n: n, total) if flag == "1" else [] for flag in serving]
    assert Forecast(curves, total, Granularity(smallest=smallest)).equal() == sizes
