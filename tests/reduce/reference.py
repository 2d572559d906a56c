"""Inputs for a weighted sum, and the two things that every result is compared with."""

import math

import torch

from balancedp.reduce import twin

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
SPECIALS = [math.inf, -math.inf, math.nan, 0.0, -0.0]


def make_inputs(count, length, dtype, seed=0, specials=False):
    """Tensors on the CPU, with values of many magnitudes, and their weights."""
    generator = torch.Generator().manual_seed(seed)
    shape = (count, length)
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    values *= 2.0 ** torch.randint(-20, 8, shape, generator=generator)
    if specials:
        picks = torch.randint(20 * count, shape, generator=generator)
        for index, special in enumerate(SPECIALS):
            values[picks == index] = special
    weights = torch.randn(count, generator=generator, dtype=torch.float64).tolist()
    return [row.to(dtype, copy=True) for row in values], weights


def at_offset(tensor, elements, device):
    """A copy that starts `elements` past an aligned address."""
    room = torch.empty(elements + tensor.numel(), dtype=tensor.dtype, device=device)
    return room[elements:].copy_(tensor)


def assert_identical(found, expected):
    """Element by element, the sign of zero included. Only a NaN's payload may differ."""
    found = found.cpu()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    numbers = ~expected.isnan()
    assert torch.equal(found.signbit()[numbers], expected.signbit()[numbers])


def assert_is_the_sum(found, tensors, weights):
    """`found` equals the twin's sum, and is as near to the sum in float64 as rounding allows."""
    assert_identical(found, twin.weighted_sum(tensors, weights))

    terms = torch.stack([w * t.double() for t, w in zip(tensors, weights, strict=True)])
    exact, found = terms.sum(0), found.cpu()
    stored, accumulator = torch.finfo(found.dtype), twin.accumulator_dtype(found.dtype)
    # One rounding to the stored type, after one for each weight, product and partial sum.
    bound = stored.eps / 2 * exact.abs().clamp(min=stored.smallest_normal)
    bound += (len(tensors) + 2) * torch.finfo(accumulator).eps * terms.abs().sum(0)
    finite = exact.isfinite()
    assert ((found.double() - exact).abs() <= bound)[finite].all()
    assert_identical(found[~finite].double(), exact[~finite])
