"""What torch keeps for the calling thread holds in each pass."""

import copy

import torch
import torch.nn.functional as F
from reference import Around, both_routes, rand, same_gradients

IN_PIECES = {"device_ids": (0,), "shares": None, "max_micro_batch": 2, "loss_fn": F.mse_loss}


@both_routes
def test_the_default_device_also_holds_in_probes_and_on_its_worker(sim, route):
    net = Around(lambda self, x: self.net(x) + torch.ones(5, dtype=x.dtype))
    twin, model = copy.deepcopy(net), sim.wrap(net, **IN_PIECES)
    x, y = rand(6, 6), rand(6, 5)
    with torch.device("sim:0"):
        if route == "call":
            model(x, target=y).backward()
        else:
            model.forward_backward(x, target=y)
    F.mse_loss(twin(x), y).backward()
    assert model.plan.micro_batches == ((2, 2, 2),)
    same_gradients(net, twin)
