"""Coupling that the first batch does not show is named before it reaches a gradient."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import Around, both_routes, rand, same_gradients, twins
from torch import nn

from .checks import check_loss, check_own_loss, step

LATE = {
    "centred": lambda h: h - h.mean(0),
    "scaled by the largest": lambda h: h / h.abs().amax(0),
    "normalised": lambda h: F.normalize(h, dim=0),
    "in pairs": lambda h: h @ h.T @ h,
}


@pytest.mark.parametrize("name", LATE)
def test_rows_that_start_to_mix(sim, name):
    on = [False]
    net = Around(lambda self, x: LATE[name](self.net(x)) if on[0] else self.net(x))
    model = sim.wrap(net)
    for _ in range(4):
        model(rand(16, 6))
    on[0] = True
    with pytest.warns(UserWarning, match="forward mixes samples"):
        model(rand(16, 6))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_harmless_op_that_starts_late_is_probed_once(sim):
    on, sizes = [False], []

    def body(self, x):
        sizes.append(len(x))
        return self.net(x.flip(1) if on[0] else x)

    model = sim.wrap(Around(body))
    for on[0] in (False, False, False, False, True):
        model(rand(16, 6))
    sizes.clear()
    model(rand(16, 6))
    assert sorted(sizes) == [4, 12]


def test_a_gate_that_is_still_zero(sim):
    def body(self, x):
        hidden = self.net(x)
        return hidden + self.gate * (hidden @ hidden.T).softmax(1) @ hidden

    net = Around(body)
    net.gate = nn.Parameter(torch.zeros((), dtype=torch.float64))
    with pytest.warns(UserWarning, match="forward mixes samples"):
        sim.wrap(net)(rand(16, 6))
    assert net.gate.item() == 0


def test_a_longest_length_that_starts_to_differ(sim):
    model = sim.wrap(Around(lambda self, x, n: self.net(x[:, : int(n.max())]).mean(1)))
    for _ in range(4):
        model(rand(16, 7, 6), torch.full((16,), 7))
    with pytest.warns(UserWarning, match="forward mixes samples"):
        model(rand(16, 7, 6), torch.arange(16) * 6 // 15 + 1)


@both_routes
@pytest.mark.parametrize("name", [*LATE, "hard examples"])
def test_a_loss_fn_that_starts_to_couple_is_exact(sim, route, name):
    def hard(errors):
        return errors * (errors > errors.mean().item())

    def loss_fn(out, target):
        errors = (out - target).square()
        return (LATE.get(name, hard)(errors) if target.mean() > 5 else errors).abs().mean()

    batches = [(rand(16, 6), rand(16, 5) + shift) for shift in (0, 0, 0, 0, 10)]
    check_loss(sim, route, loss_fn, *batches)


@both_routes
def test_a_share_that_python_reads_and_applies_to_each_element(sim, route):
    def loss_fn(out, target):
        known = (target > -50).double()
        return ((out - target).square() * known / known.mean().item()).mean()

    batches = [(rand(16, 6), rand(16, 5)) for _ in range(5)]
    batches[-1][1][:9] = -100
    check_loss(sim, route, loss_fn, *batches)


@both_routes
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("cap", [None, 5])
def test_pythons_max_with_nothing_to_count(sim, route, cap):
    net = Around(lambda self, x, y: (self.net(x) - y).square().sum() / max(y.sum(), 1))
    batches = [(rand(16, 6), (torch.rand(16, 5) < share).double()) for share in (0, 0.05, 0)]
    check_own_loss(sim, route, net, *batches, max_micro_batch=cap)


@pytest.mark.filterwarnings("ignore:forward changes 'masks'")  # the test's own record
@both_routes
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_mask_that_forward_draws(sim, route):
    masks = {}

    def body(self, x, ids):
        mask = torch.rand(len(x), 5, device=x.device) < 0.3
        masks.update(zip(ids.tolist(), mask.cpu(), strict=True))
        return (self.net(x).square() * mask).sum() / (mask.sum() + 1e-6)

    (net, twin), x = twins(Around(body)), rand(16, 6)
    step(sim.wrap(net), route, x, torch.arange(16))
    mask = torch.stack([masks[k] for k in range(16)])
    ((twin.net(x).square() * mask).sum() / (mask.sum() + 1e-6)).backward()
    same_gradients(net, twin, 1e-6)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_bare_squeeze_before_a_loss(sim):
    net = Around(lambda self, x, y: F.mse_loss(self.net(x)[:, :1].squeeze(), y.squeeze()))
    check_own_loss(sim, "forward_backward", net, (rand(16, 6), rand(16, 1)), max_micro_batch=4)


def test_a_weight_drawn_on_the_host_keeps_micro_batches(sim):
    def body(self, x):
        share, out = np.random.beta(1, 1), self.net(x)
        return share * out.square().mean() + (1 - share) * out.abs().mean()

    model = sim.wrap(Around(body), max_micro_batch=5)
    with pytest.warns(UserWarning, match="perhaps random"):
        model.forward_backward(rand(16, 6))
    assert model.plan.sizes == (12, 4)


def test_a_counter_in_a_numpy_array(sim):
    def body(self, x):
        self.calls[0] += 1
        return self.net(x)

    net = Around(body)
    net.calls = np.zeros(1)
    with pytest.warns(UserWarning, match="forward changes 'calls'"):
        sim.wrap(net)(rand(16, 6))


@both_routes
def test_a_term_that_starts_in_an_untraced_layer_of_a_later_piece(sim, route):
    def layer(self, x, flags):
        hidden = self.net(x)
        return hidden, hidden[flags].square().sum() if flags.any() else hidden.new_zeros(())

    def body(self, x, flags):
        hidden, extra = self.net(x, flags)
        return hidden.abs().mean() + extra / len(x)

    deep = nn.Sequential(nn.Linear(6, 6), *(nn.Tanh() for _ in range(8))).double()
    batches = [(rand(16, 6), torch.zeros(16, dtype=torch.bool))] * 4
    model = check_own_loss(sim, route, Around(body, Around(layer, deep)), *batches)
    with pytest.warns(UserWarning, match="a mean or a sum"):
        step(model, route, rand(16, 6), torch.arange(16) >= 14)
