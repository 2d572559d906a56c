"""A replica's modules last from pass to pass, and still show the module as it is now."""

import weakref

import pytest
import torch
from reference import Around, both_routes, check_call, rand, same_gradients, train, twins
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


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


def test_a_checkpoint_keeps_its_own_replica_while_later_calls_run(sim):
    net, twin = twins(Around(lambda self, x: checkpoint(self.net, x, use_reentrant=False)))
    batches = [rand(16, 6) for _ in range(3)]
    for module in (sim.wrap(net), twin):
        sum(module(x).square().mean() for x in batches).backward()
    same_gradients(net, twin)
