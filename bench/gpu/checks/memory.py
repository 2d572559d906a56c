"""This check trains on an oversized batch, and holds the wrapper's estimate against the peak."""

import gc
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from balancedp import BalancedDataParallel
from gpu.checks.backends import Backend
from gpu.checks.gradients import ROUTES, backward, relative_error, take_gradients
from gpu.figures import Recorder

_FRACTION, _OVERSIZE = 0.1, 3
_DEPTH, _WIDTH, _SIDE = 8, 16, 32
_SAVED_BYTES = _DEPTH * _WIDTH * _SIDE**2 * 4  # the least that a sample keeps for backward
_MISESTIMATE = 0.25  # of the allocated peak
_TOLERANCE = 1e-2  # room for TF32

# A layer from its widths, and the shape of a sample. Only cuDNN's layers take a workspace.
_NETWORKS: dict[str, tuple[Callable[[int, int], nn.Module], tuple[int, ...]]] = {
    "linear": (nn.Linear, (_SIDE, _SIDE, 1)),
    "convolutional": (lambda *widths: nn.Conv2d(*widths, 3, padding=1), (1, _SIDE, _SIDE)),
}


def oversized_batch(backend: Backend, record: Recorder) -> None:
    device, allowed = backend.device, backend.limit_memory(_FRACTION)
    samples = _OVERSIZE * allowed // _SAVED_BYTES
    record.note("allowed", _mebibytes(allowed))
    record.note("samples", samples)
    for name, (layer, shape) in _NETWORKS.items():
        widths = [1, *[_WIDTH] * (_DEPTH - 1)]
        hidden = [module for width in widths for module in (layer(width, _WIDTH), nn.Tanh())]
        head = layer(_WIDTH, 1), nn.Flatten(), nn.Linear(_SIDE**2, 1)
        net = nn.Sequential(*hidden, *head).to(device)
        x, y = torch.randn(samples, *shape, device=device), torch.ones(samples, 1, device=device)
        for part, target in zip(x.chunk(8 * _OVERSIZE), y.chunk(8 * _OVERSIZE), strict=True):
            (F.mse_loss(net(part), target, reduction="sum") / samples).backward()
        expected = take_gradients(net)
        for route in ROUTES:
            _train(f"{name}, {route}", net, route, x, y, record)
            error = relative_error(take_gradients(net), expected)
            record.expect(f"{name}, {route}: gradient error", f"{error:.1e}", error <= _TOLERANCE)


def _train(name: str, net: nn.Module, route: str, x: Tensor, y: Tensor, record: Recorder) -> None:
    gc.collect()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats(x.device)
    before = torch.accelerator.memory_stats(x.device)
    model = BalancedDataParallel(net, [x.device], loss_fn=nn.MSELoss())
    backward(model, route, x, y)
    after = torch.accelerator.memory_stats(x.device)

    (pieces,) = model.plan.micro_batches
    record.expect(f"{name}: pieces", f"{len(pieces)} of up to {max(pieces)}", len(pieces) > 1)
    refused = after["num_ooms"] - before["num_ooms"]
    # cuDNN tries workspaces that do not fit when it first meets a shape, as in the bare module.
    cudnn = x.is_cuda and isinstance(net[0], nn.Conv2d)
    record.expect(f"{name}: allocations refused in the first step", refused, cudnn or not refused)
    allocated, reserved = (
        after[f"{kind}_bytes.all.peak"] - before[f"{kind}_bytes.all.current"]
        for kind in ("allocated", "reserved")
    )
    estimate = model.report_dict()[f"{x.device}/pass_bytes"]
    seen = (
        f"{_mebibytes(estimate)}: {estimate / reserved:.2f} of the reserved peak "
        f"({_mebibytes(reserved)}), {estimate / allocated:.2f} of the allocated"
    )
    # The cache may reserve all that is allowed, so only the allocated peak can be judged.
    record.expect(f"{name}: estimate", seen, ok=abs(estimate / allocated - 1) <= _MISESTIMATE)

    net.zero_grad()
    backward(model, route, x, y)
    refused = torch.accelerator.memory_stats(x.device)["num_ooms"] - after["num_ooms"]
    record.expect(f"{name}: allocations refused in the next step", refused, ok=not refused)


def _mebibytes(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
