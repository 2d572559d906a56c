"""Frozen weights stay on their devices, and no edit is missed."""

import gc

import pytest
import simgpu
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import Around, both_routes, rand, same, same_gradients, train, twins
from torch import nn
from torch.nn import functional as F

from balancedp.comm.frozen_cache import digest

pytestmark = pytest.mark.filterwarnings("ignore:Copies between")


def adapted():
    """A large frozen tensor that travels alone, small frozen ones, and a head that trains."""
    base = nn.Sequential(nn.Linear(6, 520), nn.Tanh(), nn.Linear(520, 520)).requires_grad_(False)
    return nn.Sequential(base, nn.Linear(520, 5)).double()


def step(model, twin, route="forward_backward"):
    """The bytes that the last device received."""
    x, y = rand(8, 6), rand(8, 5)
    model.zero_grad(), twin.zero_grad()
    simgpu.reset_stats() if model.src_device_obj.type == "sim" else None
    same(train(model, route, x, target=y), expected := F.mse_loss(twin(x), y))
    expected.backward()
    same_gradients(model.module, twin)
    return simgpu.stats(model.device_ids[-1]).bytes_in if model.src_device_obj.type == "sim" else 0


def wrap(rig, net=None, ids=(0, 1, 2), shares=(2, 1, 1)):
    net, twin = twins(adapted() if net is None else net)
    return rig.wrap(net, ids, shares, loss_fn=F.mse_loss), twin


LARGE = 520 * 520 * 8
EDITS = {
    "one value": lambda w: w.data[17, 3].add_(1e-3),
    "the last value": lambda w: w.data[-1, -1].zero_(),
    "negated": lambda w: w.data.neg_(),
    "two rows swapped": lambda w: w.data[:2].copy_(w.data[:2].flip(0)),
    "transposed": lambda w: w.data.copy_(w.data.T.clone()),
    "rebound": lambda w: setattr(w, "data", w.data * 0.5),
    "another layout": lambda w: setattr(w, "data", w.data.T),
    "unfrozen": lambda w: w.requires_grad_(),
}


@both_routes
def test_they_are_sent_once(sim, links, route):
    model, twin = wrap(sim)
    assert step(model, twin, route) > LARGE
    assert [step(model, twin, route) < LARGE / 20 for _ in range(3)] == [True] * 3


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_every_device(rig, edit):
    model, twin = wrap(rig)
    for _ in range(2):
        step(model, twin)
        for net in (model.module, twin):
            EDITS[edit](net[0][2].weight)
        step(model, twin)


@pytest.mark.parametrize(("link", "kept"), [(1e7, True), (1e10, False)])
def test_small_ones_stay_only_behind_a_slow_link(sim, link, kept):
    simgpu.configure(1, link_bytes_per_s=link)
    net = nn.Sequential(nn.Linear(6, 2000).requires_grad_(False), nn.Linear(2000, 5)).double()
    model, twin = wrap(sim, net, (0, 1), (1, 1))
    received = [step(model, twin) for _ in range(5)]
    assert (received[-1] < received[0] / 2) == kept


def test_only_the_bucket_that_changed_is_sent_again(sim):
    model, twin = wrap(sim)
    step(model, twin)
    for net in (model.module, twin):
        net[0][2].bias.data[5] += 1
    assert step(model, twin) < LARGE / 20


def test_a_teacher_that_changes_in_every_step_is_not_checked_in_every_step(sim):
    model, twin = wrap(sim)
    kept = []
    for _ in range(8):
        for net in (model.module, twin):
            net[0][2].weight.data.mul_(0.99)
        step(model, twin)
        kept.append(model._runtime.memory.frozen_cache.bytes_on(sim.device(1)) > 0)
    assert kept == [True] * 3 + [False] * 5


def test_a_device_that_was_idle_during_an_edit(sim):
    model, twin = wrap(sim, shares=(1, 1, 1))
    step(model, twin)
    for net in (model.module, twin):
        net[0][2].weight.data.neg_()
    model.forward_backward(rand(2, 6), target=rand(2, 5))
    assert model.plan.sizes[2] == 0
    step(model, twin)


def test_a_replica_that_writes_its_copy_on_a_rare_branch_does_not_keep_that(sim):
    def body(self, x):
        if (x > 50).any():
            self.net[0][2].weight.zero_()
        return self.net(x)

    model, twin = wrap(sim, Around(body, adapted()))
    for _ in range(4):
        step(model, twin)
    x = rand(8, 6)
    x[-1] = 99
    model.forward_backward(x, target=rand(8, 5))
    step(model, twin)


def test_a_live_graph_keeps_the_weights_that_it_saw(sim):
    model, twin = wrap(sim, shares=(0, 1, 1))
    x, own = rand(8, 6), rand(8, 6)
    own.data.copy_(x)
    first, expected = model(x.requires_grad_()), twin(own.requires_grad_())
    expected.sum().backward()
    model.module[0][2].weight.data.neg_()
    model(x)
    first.sum().backward()
    same(x.grad, own.grad)


def test_copies_made_in_inference_mode_serve_training(sim):
    model, twin = wrap(sim)
    with torch.inference_mode():
        model(rand(8, 6))
    model(rand(8, 6).requires_grad_()).sum().backward()
    step(model, twin)


def test_they_go_with_the_wrapper(sim):
    gc.collect()
    before = torch.sim.memory_allocated(1)
    model, twin = wrap(sim)
    step(model, twin)
    assert torch.sim.memory_allocated(1) > before + LARGE
    del model
    gc.collect()
    assert torch.sim.memory_allocated(1) == before


@given(
    data=st.data(),
    length=st.integers(1, 20_000),
    offset=st.integers(0, 3),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.int8]),
)
def test_the_digest_sees_any_change_of_up_to_three_bits_and_any_swap(data, length, offset, dtype):
    tensor = (torch.randn(length + offset) * 50).to(dtype)[offset:]
    before, raw = digest(tensor), tensor.view(torch.uint8)
    assert torch.equal(digest(tensor.clone()), before)
    a, b = data.draw(st.tuples(*[st.integers(0, length - 1)] * 2))
    swapped = tensor.clone()
    swapped[a], swapped[b] = tensor[b], tensor[a]
    assert torch.equal(digest(swapped), before) == torch.equal(swapped.view(torch.uint8), raw)
    for bit in data.draw(st.sets(st.integers(0, 8 * len(raw) - 1), min_size=1, max_size=3)):
        raw[bit // 8] ^= 1 << bit % 8
    assert not torch.equal(digest(tensor), before)
