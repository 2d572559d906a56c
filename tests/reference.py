"""Small models, and comparison with a bare twin on the CPU."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from balancedp import BalancedDataParallel

both_routes = pytest.mark.parametrize("route", ["call", "forward_backward"])


@dataclass(frozen=True)
class Rig:
    kind: str

    def device(self, index):
        """With few real cards, devices repeat."""
        if self.kind == "cpu":
            return torch.device("cpu")
        return torch.device(self.kind, index % torch.accelerator.device_count())

    def wrap(self, module, device_ids=(0, 1), shares=(3, 1), **options):
        """Moves the module to its first device and wraps it."""
        devices = [self.device(index) for index in device_ids]
        return BalancedDataParallel(module.to(devices[0]), devices, shares=shares, **options)


def mlp(inputs=6, outputs=5):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs)).double()


def rand(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def twins(module):
    return module, copy.deepcopy(module)


class Around(nn.Module):
    """A module whose forward is `body(self, *args, **kwargs)`."""

    def __init__(self, body, net=None):
        super().__init__()
        self.body, self.net = body, mlp() if net is None else net

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def same(actual, expected, tolerance=1e-9):
    assert_close(actual.detach().cpu(), expected.detach().cpu(), rtol=tolerance, atol=tolerance)


def same_gradients(module, twin, tolerance=1e-9):
    assert any(p.grad is not None for p in twin.parameters())
    for (name, p), q in zip(module.named_parameters(), twin.parameters(), strict=True):
        assert (p.grad is None) == (q.grad is None), name
        if q.grad is not None:
            same(p.grad.cpu().to_dense(), q.grad.to_dense(), tolerance)


def check_call(model, twin, *args, **kwargs):
    """The wrapper's output and gradients equal the twin's."""
    output, expected = model(*args, **kwargs), twin(*args, **kwargs)
    same(output, expected)
    output.sin().sum().backward()
    expected.sin().sum().backward()
    same_gradients(model.module, twin)


def train(model, route, *args, **kwargs):
    """One backward pass, by either route; returns the loss."""
    if route == "forward_backward":
        return model.forward_backward(*args, **kwargs)
    loss = model(*args, **kwargs)
    loss.backward()
    return loss
