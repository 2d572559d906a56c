"""This check races the fused kernel against torch's in-place chain of `mul_` and `add_`."""

import itertools
import statistics
from collections.abc import Sequence
from functools import partial

import torch
from common.racing import median_ratio, race_steps
from torch import Tensor

from balancedp.reduce import reduction_path, weighted_sum
from gpu.checks.backends import Backend
from gpu.figures import Recorder

_LENGTH = 25_000_000  # so that the sources do not fit in a card's cache
_ROUNDS, _SUMS_IN_TURN = 10, 20


def _chain(tensors: Sequence[Tensor], weights: Sequence[float]) -> None:
    tensors[0].mul_(weights[0])
    for tensor, weight in zip(tensors[1:], weights[1:], strict=True):
        tensors[0].add_(tensor, alpha=weight)


def _kernel(tensors: Sequence[Tensor], weights: Sequence[float]) -> None:
    weighted_sum(tensors, weights, out=tensors[0])


def against_chain(backend: Backend, record: Recorder) -> None:
    for dtype, sources in itertools.product((torch.float32, torch.bfloat16), (2, 4)):
        name = f"{sources} sources of {_LENGTH:,} in {dtype}"
        tensors = [torch.rand(_LENGTH, dtype=dtype, device=backend.device) for _ in range(sources)]
        # They add up to 1, so repeated sums in place stay between 0 and 1.
        weights = [2 * (k + 1) / (sources * (sources + 1)) for k in range(sources)]

        ours, theirs = tensors[0].clone(), tensors[0].clone()
        _kernel([ours, *tensors[1:]], weights)
        _chain([theirs, *tensors[1:]], weights)
        gap = float((ours - theirs).abs().max())
        allowed = sources * torch.finfo(dtype).eps  # the chain rounds after each term
        record.expect(f"{name}: largest difference", f"{gap:.1e}", ok=gap <= allowed)

        steps = {method: partial(method, tensors, weights) for method in (_chain, _kernel)}
        seconds = race_steps(steps, _ROUNDS, _SUMS_IN_TURN, torch.accelerator.synchronize)
        ratio = median_ratio(seconds[_chain], seconds[_kernel])
        chain, kernel = (1e6 * statistics.median(seconds[method]) for method in steps)
        seen = f"{ratio:.2f}x: {kernel:.0f} µs against {chain:.0f} µs"
        record.expect(f"{name}: speed-up", seen, ok=ratio > 1)
    # Asked last, since the twin takes over from a kernel that fails.
    path = reduction_path(backend.device)
    record.expect("path", path, ok=path.startswith("compiled CUDA kernel"))
