"""Small computations whose right answer is known. Each returns what it saw, or raises."""

import copy
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from balancedp.hardware.devices import CPU
from balancedp.parallel import BalancedDataParallel
from balancedp.reduce import reduction_path, twin, weighted_sum

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_LENGTH = 10_007  # several blocks, and a tail
_STEPS = 4
_TOLERANCE = 5e-3  # of the weights' change: room for TF32, and far below a wrong weighting


class TrialError(Exception):
    """The answer was wrong."""


def try_reduction(device: torch.device) -> str:
    """The device's sum against the twin's on the host."""
    generator, weights = torch.Generator().manual_seed(0), [0.5, 0.3, -0.2]
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        for dtype in _DTYPES:
            rows = [torch.randn(_LENGTH, generator=generator).to(dtype) for _ in weights]
            found = weighted_sum([row.to(device) for row in rows], weights).to(CPU)
            expected, step = twin.weighted_sum(rows, weights), torch.finfo(dtype).eps
            if not torch.allclose(found, expected, rtol=2 * step, atol=2 * step):
                raise TrialError(f"its {dtype} sum differs from the twin's")
    path = reduction_path(device)
    # The twin stands in silently for a kernel that has failed, and would equal itself.
    if device != CPU and "kernel failed" in path:
        raise TrialError(str(notices[0].message) if notices else path)
    return path


def try_training(devices: Sequence[torch.device]) -> str:
    """A few steps on unequal shards, by both routes, against the bare module on the host."""
    generator = torch.Generator().manual_seed(0)
    whole = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
    for weight in whole.parameters():
        nn.init.normal_(weight, std=0.3, generator=generator)
    start, criterion = _weights(whole), nn.CrossEntropyLoss()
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
    error = float((_weights(split) - _weights(whole)).norm() / (_weights(whole) - start).norm())
    seen = f"{_STEPS} steps on shards of {'+'.join(map(str, sizes))}: relative error {error:.1e}"
    if not error <= _TOLERANCE:
        raise TrialError(f"{seen}, above {_TOLERANCE:g}")
    return seen


def _weights(module: nn.Module) -> Tensor:
    return torch.cat([weight.detach().to(CPU).flatten() for weight in module.parameters()])


@torch.no_grad()
def _descend(module: nn.Module) -> None:
    """By hand, since making an optimizer imports torch's compiler, which takes seconds."""
    for weight in module.parameters():
        if weight.grad is not None:
            weight.sub_(weight.grad, alpha=0.5)
        weight.grad = None
