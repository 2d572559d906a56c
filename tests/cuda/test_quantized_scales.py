"""bitsandbytes does not check its scales' device, so a replica must never run with another's."""

from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
from reference import Around, check_call, rand, same, twins
from torch import nn

from balancedp import BalancedDataParallel

PATHS = {
    "weight.quant_state": "weight.quant_state.state2.absmax",
    "weight.SCB": "weight.SCB",
    "state": "state.SCB",
}


class Packed(nn.Parameter):
    pass


class Quantized(nn.Module):
    """This layer keeps its scales where bitsandbytes' layers do, and notes each device it meets."""

    def __init__(self, device, where):
        super().__init__()
        met = set()
        self.met, self.where = lambda: met, where
        self.weight = Packed(torch.ones(6, dtype=torch.uint8, device=device), requires_grad=False)
        scales = torch.full((1,), 2.0, device=device)
        if where == "weight.quant_state":
            self.weight.quant_state = SimpleNamespace(state2=SimpleNamespace(absmax=scales))
        elif where == "weight.SCB":
            self.weight.SCB = scales
        else:
            self.state = SimpleNamespace(SCB=scales)

    def forward(self, x):
        scales = attrgetter(PATHS[self.where])(self)
        self.met().add((x.device, scales.device))
        return x * self.weight * scales


@pytest.mark.parametrize("where", PATHS)
@pytest.mark.parametrize("kind", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scales_follow_their_weight(kind, where):
    card, x = torch.device(kind, 0), rand(8, 6)
    net = nn.Sequential(nn.Identity(), Quantized(card, where))
    other = torch.device(kind, 1) if torch.accelerator.device_count() > 1 else torch.device("cpu")
    same(BalancedDataParallel(net, [card, other], shares=(3, 1))(x), 2 * x)
    assert net[1].met() == {(card, card), (other, other)}


def test_scales_in_buffers_and_notes_on_other_weights_are_no_obstacle(sim):
    net = Around(lambda self, x: self.net(x * self.codes * self.scales))
    net.codes = nn.Parameter(torch.ones(6, dtype=torch.int8), requires_grad=False)
    net.register_buffer("scales", rand(6))
    net.net[0].bias.requires_grad_(False)
    net, twin = twins(net)
    model = sim.wrap(net)
    for param in net.net.parameters():
        param.average = param.detach().clone()
    check_call(model, twin, rand(8, 6))
