"""Relative errors against a twin on one device. `pytest -s` prints each one."""

import torch
from reference import same
from torch import nn

LIMIT = 1e-4


def relative_error(actual, expected):
    """The norm of the difference over the norm of `expected`, across two lists of tensors."""
    difference = size = 0.0
    for a, b in zip(actual, expected, strict=True):
        a, b = a.detach().cpu(), b.detach().cpu()
        assert a.shape == b.shape
        difference += float((a - b).square().sum())
        size += float(b.square().sum())
    return (difference / size) ** 0.5


def check_gradients(module, twin):
    """The whole gradient, and then each parameter's, which a large one could otherwise hide."""
    names, actual, expected = [], [], []
    for (name, p), q in zip(module.named_parameters(), twin.parameters(), strict=True):
        assert (p.grad is None) == (q.grad is None), name
        if q.grad is not None:
            names.append(name)
            actual.append(p.grad.cpu())
            expected.append(q.grad.cpu())
    error = relative_error(actual, expected)
    print(f" gradient error {error:.1e}")
    assert error < LIMIT
    # Some gradients, such as a key bias's, are zero but for rounding.
    floor = 1e-3 * max(float(grad.abs().max()) for grad in expected)
    for name, a, b in zip(names, actual, expected, strict=True):
        scale = max(float(b.abs().max()), floor)
        torch.testing.assert_close(a, b, rtol=0, atol=10 * LIMIT * scale, msg=name)


def check_step(module, twin, loss, expected):
    """`loss` has been through backward, and the twin's loss, `expected`, has not."""
    expected.backward()
    same(loss, expected, LIMIT)
    check_gradients(module, twin)


def without_dropout(module):
    for each in module.modules():
        if isinstance(each, nn.Dropout):
            each.p = 0.0
    return module


def freeze_batchnorm(module):
    for each in module.modules():
        if isinstance(each, nn.BatchNorm2d):
            each.eval()
    return module
