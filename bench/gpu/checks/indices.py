"""This check gives the wrapper targets that are positions in the whole batch.

A probe of a few samples makes them too large. On CUDA a kernel that meets such an index asserts,
which ends the context, so the wrapper must notice before the kernel runs.
"""

import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from balancedp import BalancedDataParallel
from gpu.checks.backends import Backend
from gpu.checks.gradients import relative_error, take_gradients
from gpu.figures import Recorder

_SAMPLES, _TOLERANCE = 32, 1e-9

Permute = Callable[[Tensor, Tensor], Tensor]
_OPERATIONS: dict[str, Permute] = {
    "index": lambda scores, order: scores[order],
    "index_put": lambda scores, order: torch.zeros_like(scores).index_put((order,), scores),
    "gather": lambda scores, order: scores.gather(0, order),
    "scatter": lambda scores, order: torch.zeros_like(scores).scatter(0, order, scores),
    "scatter_add": lambda scores, order: torch.zeros_like(scores).scatter_add(0, order, scores),
    "index_select": lambda scores, order: scores.index_select(0, order),
    "index_add": lambda scores, order: torch.zeros_like(scores).index_add(0, order, scores),
    "take": lambda scores, order: scores.take(order),  # the simulator does not count its asserts
    "embedding": lambda scores, order: F.embedding(order, scores[:, None])[:, 0],
}


def _pair_loss(permute: Permute, output: Tensor, partners: Tensor) -> Tensor:
    return (output[:, 0] - permute(output[:, 1], partners)).square().mean()


def positions_as_targets(backend: Backend, record: Recorder) -> None:
    warnings.filterwarnings("ignore", "(?s).*gather")  # the wrapper says how it runs such a loss
    device = backend.device
    net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2)).to(device, torch.float64)
    x = torch.randn(_SAMPLES, 6, dtype=torch.float64).to(device)
    partners = torch.randperm(_SAMPLES).to(device)
    for name, permute in _OPERATIONS.items():
        loss_fn = partial(_pair_loss, permute)
        loss_fn(net(x), partners).backward()
        expected = take_gradients(net)
        record.expect(name, "the process ended during this operation", ok=False)  # if it does
        model = BalancedDataParallel(net, [device, device], shares=(3, 1), loss_fn=loss_fn)
        model.forward_backward(x, target=partners)
        asserts, error = backend.device_asserts(), relative_error(take_gradients(net), expected)
        seen = f"{asserts} kernels met an index out of range; gradient error {error:.1e}"
        record.expect(name, seen, ok=not asserts and error <= _TOLERANCE)
