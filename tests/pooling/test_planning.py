"""Owners and the order of reads, which need no device."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from balancedp.planning.placement import (
    HOST,
    NoPlacementError,
    Owner,
    Weight,
    largest_copied,
    place,
)
from balancedp.planning.reads import Read, ReadOrder

MIB = 1 << 20


def weight(mebibytes, trainable=False, stays=False):
    return Weight(int(mebibytes * MIB), int(mebibytes * MIB) // 4, trainable, stays)


def loads(weights, found, count):
    pairs = list(zip(weights, found, strict=True))
    return [sum(w.cost for w, k in pairs if k == owner) for owner in (*range(count), HOST)]


@given(
    weights=st.lists(
        st.builds(weight, st.sampled_from([0.001, 1, 4, 30]), st.booleans()), max_size=60
    ),
    owners=st.lists(
        st.builds(Owner, st.floats(0, 2000 * MIB), st.floats(0, 9), st.floats(1, 9)),
        min_size=1,
        max_size=4,
    ),
    host=st.sampled_from([0, 100 * MIB, math.inf]),
)
def test_no_owner_is_overfilled_and_a_refusal_is_true(weights, owners, host):
    try:
        found = place(weights, owners, host)
    except NoPlacementError as error:
        assert error.needed > error.free
        return
    *own, hosted = loads(weights, found, len(owners))
    assert all(load <= owner.free for load, owner in zip(own, owners, strict=True))
    assert hosted <= host
    if any(owner.free > 2 * sum(w.cost for w in weights) + 100 * MIB for owner in owners):
        assert not hosted


def test_room_is_left_where_passes_cost_most():
    weights = [weight(1)] * 100
    for fast, slow in (
        (Owner(100 * MIB, speed=4), Owner(100 * MIB)),
        (
            Owner(100 * MIB),
            Owner(100 * MIB, link=4),
        ),
    ):
        first, second, _ = loads(weights, place(weights, [fast, slow], 0), 2)
        assert (100 * MIB - first) / (100 * MIB - second) == pytest.approx(2, rel=0.05)


def test_owners_alternate_and_the_first_weight_is_on_the_first():
    found = place([weight(1)] * 40, [Owner(40 * MIB), Owner(40 * MIB)], 0)
    assert found[0] == 0
    assert all(len(set(found[k : k + 4])) == 2 for k in range(36))


def test_frozen_weights_go_to_the_host_before_trainable_ones():
    weights = [weight(1, trainable=k % 4 == 3) for k in range(40)]
    found = place(weights, [Owner(30 * MIB), Owner(30 * MIB)], math.inf)
    assert {w.trainable for w, k in zip(weights, found, strict=True) if k == HOST} == {False}


def test_small_tensors_and_those_that_must_stay_are_on_the_first():
    weights = [weight(1), weight(0.001)] * 20 + [weight(1, stays=True)] * 2
    found = place(weights, [Owner(8 * MIB), Owner(1000 * MIB)], 0)
    assert {*found[1:40:2], *found[40:]} == {0} and 1 in found


def test_equal_tensors_are_all_copied_or_all_fetched():
    assert largest_copied([MIB] * 100) < MIB
    assert largest_copied([100 * MIB] * 100 + [2 * MIB] * 50) == 2 * MIB


@given(
    positions=st.lists(st.integers(0, 4), min_size=1, max_size=12),
    passes=st.integers(1, 3),
    start=st.integers(0, 40),
    wanted=st.integers(0, 5),
)
def test_the_next_use_is_what_a_search_finds(positions, passes, start, wanted):
    order = ReadOrder([Read(k, None, 1) for k in positions], passes)
    places = [p for p, k in enumerate(positions * passes) if k == wanted and p >= start]
    assert order.next_use(Read(wanted, None, 1), start) == min(places, default=math.inf)
