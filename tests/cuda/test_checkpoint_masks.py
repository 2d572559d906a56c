"""A checkpoint sets the CPU's generator to recompute, also on a card's thread."""

import threading

import pytest
import torch
from reference import Around, both_routes, rand, same
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from balancedp import BalancedDataParallel
from balancedp._torch_compat import in_backward


class Overlap:
    """It holds each recomputation open for a moment, so that another thread's could join it."""

    def __init__(self):
        self.threads, self.seen = set(), threading.Event()

    def __call__(self):
        if in_backward():
            self.threads.add(threading.get_ident())
            self.seen.set() if len(self.threads) > 1 else self.seen.wait(0.02)
            self.threads.discard(threading.get_ident())


def check(devices, route, body, **options):
    """The output is linear in the weight, so the loss shows what the gradient must be."""
    net = Around(body, nn.ParameterList([torch.ones((), dtype=torch.float64)])).to(devices[0])
    model = BalancedDataParallel(net, devices, shares=(1, 1), loss_fn=torch.mean, **options)
    x = rand(16, 32).to(devices[0])
    loss = model(x).mean() if route == "call" else model.forward_backward(x)
    if route == "call":
        loss.backward()
    assert model.plan.sizes == (8, 8)
    same(net.net[0].grad, loss)


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request):
    return torch.device(request.param, 0)


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("host_first", [False, True])
def test_a_cpu_worker_beside_a_card(card, route, reentrant, host_first):
    def block(x, weight):
        overlap()
        return F.dropout(x) * weight

    def body(self, x):
        return checkpoint(block, x, self.net[0], use_reentrant=reentrant)

    overlap = Overlap()
    check(["cpu", card] if host_first else [card, "cpu"], route, body)
    assert not overlap.seen.is_set()


@both_routes
def test_masks_that_are_drawn_outside_the_checkpoint(card, route):
    def block(x, weight):
        overlap()
        return x * weight

    def body(self, x):
        return checkpoint(block, F.dropout(x), self.net[0], use_reentrant=False)

    overlap = Overlap()
    check([card, "cpu"], route, body, max_micro_batch=(8, 4))
    assert not overlap.seen.is_set()


def test_two_cards_that_draw_on_the_host():
    def block(x, weight):
        overlap()
        return x * torch.rand(x.shape).to(x) * weight

    overlap = Overlap()
    body = lambda self, x: checkpoint(block, x, self.net[0], use_reentrant=False)  # noqa: E731
    check(["sim:0", "sim:1"], "call", body)
    assert not overlap.seen.is_set()


def test_where_the_devices_cannot_take_turns_there_is_a_warning():
    def body(self, x):
        return checkpoint(F.dropout, self.net(x), use_reentrant=False)

    net = Around(body, nn.BatchNorm1d(6).double()).to("sim:0")
    model = BalancedDataParallel(net, ["sim:0", "cpu"], shares=(1, 1), sync_batchnorm=True)
    with pytest.warns(UserWarning, match="other random masks.*device_ids"):
        model(rand(16, 6))


def test_cards_with_their_own_generators_recompute_nothing_more():
    def body(self, x):
        passes.append(in_backward())
        return checkpoint(lambda x, w: F.dropout(x) * w, x, self.net[0], use_reentrant=False)

    passes = []
    check(["sim:0", "sim:1"], "call", body)
    assert not any(passes)
