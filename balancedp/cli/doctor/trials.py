"""This module runs small computations whose right answer is known.

Each returns what it saw, or raises.
"""

import copy
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from balancedp.hardware.devices import CPU
from balancedp.hardware.precision import full_precision
from balancedp.parallel import BalancedDataParallel
from balancedp.reduce import reduction_path, twin, weighted_sum

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_LENGTH = 10_007  # several blocks, and a tail
_STEPS = 4
_TOLERANCE = 1e-4  # of the parameters' change


class TrialError(Exception):
    """This error says that a trial's answer was wrong."""


def try_reduction(device: torch.device) -> str:
    """This compares the device's sum with the twin's on the host."""
    generator, coefficients = torch.Generator().manual_seed(0), [0.5, 0.3, -0.2]
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        for dtype in _DTYPES:
            rows = [torch.randn(_LENGTH, generator=generator).to(dtype) for _ in coefficients]
            found = weighted_sum([row.to(device) for row in rows], coefficients).to(CPU)
            expected, step = twin.weighted_sum(rows, coefficients), torch.finfo(dtype).eps
            if not torch.allclose(found, expected, rtol=2 * step, atol=2 * step):
                raise TrialError(f"its {dtype} sum differs from the twin's")
    path = reduction_path(device)
    # The twin stands in silently for a kernel that has failed, and would equal itself.
    if device != CPU and "kernel failed" in path:
        raise TrialError(str(notices[0].message) if notices else path)
    return path


@full_precision()
def try_training(devices: Sequence[torch.device]) -> str:
    """This compares a few steps on unequal shards with the bare module's on the host.

    The steps take both routes: a plain call, and `forward_backward`.
    """
    generator = torch.Generator().manual_seed(0)
    whole = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
    for param in whole.parameters():
        nn.init.normal_(param, std=0.3, generator=generator)
    start, criterion = _flat_params(whole), nn.CrossEntropyLoss()
    shares = list(range(4 * len(devices) - 1, 0, -4))
    split = BalancedDataParallel(
        copy.deepcopy(whole).to(devices[0]), devices, loss_fn=criterion, shares=shares
    )
    for step in range(_STEPS):
        x = torch.randn(sum(shares), 16, generator=generator)
        y = torch.randint(8, (sum(shares),), generator=generator)
        criterion(whole(x), y).backward()
        x, y = x.to(devices[0]), y.to(devices[0])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Copies between|balancedp uses the torch twin")
            if step % 2:
                split.forward_backward(x, target=y)
            else:
                criterion(split(x), y).backward()
        for module in (whole, split):
            _descend(module)
    sizes = split.plan.sizes if split.plan else ()
    if not all(sizes):
        raise TrialError(f"a device was left out: the shards had {sizes} samples")
    error = float(
        (_flat_params(split) - _flat_params(whole)).norm() / (_flat_params(whole) - start).norm()
    )
    seen = f"{_STEPS} steps on shards of {'+'.join(map(str, sizes))}: relative error {error:.1e}"
    if not error <= _TOLERANCE:
        raise TrialError(f"{seen}, above {_TOLERANCE:g}")
    return seen


def _flat_params(module: nn.Module) -> Tensor:
    return torch.cat([param.detach().to(CPU).flatten() for param in module.parameters()])


@torch.no_grad()
def _descend(module: nn.Module) -> None:
    """This steps by hand: making an optimizer imports torch's compiler, which takes seconds."""
    for param in module.parameters():
        if param.grad is not None:
            param.sub_(param.grad, alpha=0.5)
        param.grad = None
