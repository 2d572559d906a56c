"""A replica's modules last from pass to pass, and still show the module as it is now."""

import contextlib
import gc
import time
import weakref
from unittest import mock

import pytest
import torch
from memory.scarcity import Saboteur
from reference import Around, both_routes, check_call, rand, same_gradients, train, twins
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from balancedp.replica.replica import Replica


@both_routes
def test_a_worker_uses_the_same_modules_again(sim, route):
    seen = []

    def body(self, x):
        if x.device.index == 1:
            seen.append(weakref.ref(self))
        return self.net(x)

    model = sim.wrap(Around(body), loss_fn=F.mse_loss)
    for _ in range(3):
        train(model, route, rand(16, 6), target=rand(16, 5))
    assert seen[-1]() is not None and seen[-1]() is seen[-2]()
    assert not list(seen[-1]().parameters())


EDITS = {
    "a layer": lambda self: self.net.append(nn.Tanh()),
    "a hook": lambda self: self.net.register_forward_hook(lambda _, __, out: out * 2),
    "a method": lambda self: setattr(self.net[1], "forward", torch.sin),
    "a class": lambda self: setattr(self.net[1], "__class__", nn.Sigmoid),
    "a parameter": lambda self: setattr(self.net[0], "bias", None),
    "an attribute": lambda self: setattr(self, "gain", 2.0),
    "all attributes": lambda self: setattr(self, "__dict__", vars(self) | {"gain": 2.0}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("edit", EDITS)
def test_what_one_pass_does_to_its_replica_does_not_reach_the_next(sim, edit):
    on = [False]

    def body(self, x):
        output = self.net(x)
        if on[0]:
            EDITS[edit](self)
        return output

    net, twin = twins(Around(body))
    model = sim.wrap(net)
    for on[0] in (False, False, True):
        model(rand(16, 6))
    on[0] = False
    check_call(model, twin, rand(16, 6))


LATER_EDITS = EDITS | {
    "a second hook": lambda self: self.net[0].register_forward_hook(lambda _, __, out: out * 2),
    "an entry": lambda self: self.gains.append(2.0),
    "an empty table": lambda self: self.net[1]._buffers.update({"gain": torch.tensor(2.0)}),
    "a key": lambda self: self.keyed.update({self.keyed.popitem()[0] + 1: None}),
    "the keys' order": lambda self: self.keyed.update({1: self.keyed.pop(1)}),
    "a buffer's attribute": lambda self: setattr(self.offset, "gain", 2.0),
    "a buffer's gradient": lambda self: setattr(self.offset, "grad", self.offset.clone()),
    "a buffer": lambda self: self.offset.add_(1),
    "a buffer, with no trace": lambda self: self.offset.data.add_(1),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("edit", LATER_EDITS)
@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize("piece", [0, 2])
def test_what_one_piece_does_to_its_replica_does_not_reach_the_next(rig, edit, when, piece):
    def body(self, x, edits):
        gains = getattr(self, "gain", 1.0), getattr(self.net[1], "gain", 1.0), *self.gains
        gains += getattr(self.offset, "gain", 1), self.offset.grad is None, [*self.keyed][-1]
        loss = (self.net(x) + self.offset).square().mean() * sum(gains)
        if edits.any() and self is not twin and not torch._C._len_torch_dispatch_stack():
            if when == "forward":
                LATER_EDITS[edit](self)
            else:
                loss.register_hook(lambda grad: (LATER_EDITS[edit](self), grad)[1])
        return loss

    net = Around(body)
    net.gains, net.keyed = [1.0], {1: None, 2: None}
    net.register_buffer("offset", rand(5))
    net.net[0].register_forward_hook(lambda _, __, out: out + 1)
    (net, twin), x, edits = twins(net), rand(20, 6), torch.arange(20) == 4 * piece
    rig.wrap(net, (0,), None, max_micro_batch=4).forward_backward(x, edits)
    twin(x, edits).backward()
    same_gradients(net, twin)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_devices_pieces_share_a_replica(rig):
    net, twin = twins(nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5)).double().eval())
    model, x, y = rig.wrap(net, loss_fn=F.mse_loss, max_micro_batch=3), rand(24, 6), rand(24, 5)
    for _ in range(2):  # the third call has no probe
        model.forward_backward(x, target=y)
    model.zero_grad()
    with mock.patch.object(Replica, "__init__", autospec=True, side_effect=Replica.__init__) as new:
        model.forward_backward(x, target=y)
    assert new.call_count == 2 and sum(map(len, model.plan.micro_batches)) == 8
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


@pytest.mark.parametrize("fails", [None, "forward", "backward"])
def test_a_replica_that_refers_to_itself_keeps_no_weights_after_a_step(sim, fails):
    saboteur, copies = Saboteur(ValueError), []
    net = saboteur.around()
    net.method = net.forward
    net.net[0].register_forward_pre_hook(lambda layer, _: copies.append(weakref.ref(layer.weight)))
    model = sim.wrap(net, loss_fn=F.mse_loss, max_micro_batch=1)
    x, y = rand(64, 6), rand(64, 5)
    for _ in range(2):
        model.forward_backward(x, target=y)
    saboteur.arm(lambda place, nth, _: fails if (place, nth) == (1, 2) else None)
    copies.clear()
    gc.disable()
    try:
        with pytest.raises(ValueError) if fails else contextlib.nullcontext():
            model.forward_backward(x, target=y)
        assert copies and not any(copy() is not None for copy in copies)
    finally:
        gc.enable()


def test_a_key_that_forward_replaces_reaches_the_module(rig):
    def body(self, x):
        self.keyed[self.keyed.popitem()[0] + 1] = None
        return self.net(x)

    net = Around(body)
    net.keyed = {0: None}
    rig.wrap(net)(rand(8, 6))
    assert net.keyed == {1: None}


def test_workers_take_turns_at_the_cache_of_parametrizations(rig):
    def body(self, x):
        with parametrize.cached():
            time.sleep(0.002)  # so that the other worker would enter too
            return self.net(self.net(x))

    net, twin = (
        Around(body, parametrizations.weight_norm(each)) for each in twins(nn.Linear(6, 6))
    )
    model = rig.wrap(net.double(), shares=(1, 1), loss_fn=F.mse_loss, max_micro_batch=2)
    x, y = rand(32, 6), rand(32, 6)
    model.forward_backward(x, target=y)
    F.mse_loss(twin.double()(x), y).backward()
    same_gradients(net, twin)


def test_a_checkpoint_keeps_its_own_replica_while_later_calls_run(sim):
    net, twin = twins(Around(lambda self, x: checkpoint(self.net, x, use_reentrant=False)))
    batches = [rand(16, 6) for _ in range(3)]
    for module in (sim.wrap(net), twin):
        sum(module(x).square().mean() for x in batches).backward()
    same_gradients(net, twin)
