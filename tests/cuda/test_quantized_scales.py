"""bitsandbytes does not check its scales' device, so a replica must never run with another's."""

from types import SimpleNamespace

import pytest
import torch
from reference import Around, check_call, rand, same, twins
from torch import nn

from balancedp import BalancedDataParallel


class Packed(nn.Parameter):
    pass


class Quantized(nn.Module):
    """This layer keeps its scales where bitsandbytes' layers do, and notes each device it meets."""

    def __init__(self, device, where):
        super().__init__()
        self.met = set()
        self.weight = Packed(torch.ones(6, dtype=torch.uint8, device=device), requires_grad=False)
        scales = torch.ones(1, device=device)
        if where == "weight.quant_state":
            self.weight.quant_state = SimpleNamespace(state2=SimpleNamespace(absmax=scales))
        elif where == "weight.SCB":
            self.weight.SCB = scales
        else:
            self.state = SimpleNamespace(SCB=scales)

    def forward(self, x):
        self.met.add(x.device)
        return x * self.weight


@pytest.mark.parametrize("where", ["weight.quant_state", "weight.SCB", "state"])
@pytest.mark.parametrize("kind", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scales_that_would_stay_behind_are_named_before_any_pass(kind, where):
    card, x = torch.device(kind, 0), rand(8, 6)
    net = nn.Sequential(nn.Identity(), Quantized(card, where))
    other = torch.device(kind, 1) if torch.accelerator.device_count() > 1 else "cpu"
    with pytest.raises(ValueError, match=rf"1\.{where} holds the scales.*device_ids"):
        BalancedDataParallel(net, [card, other])(x)
    assert not net[1].met
    same(BalancedDataParallel(net, [card, card], shares=(3, 1))(x), x)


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
