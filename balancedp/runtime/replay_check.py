"""This module checks that micro-batches, computed again, give what they gave in forward."""

import torch
from torch import Tensor

from balancedp._torch_compat import autocast_disabled
from balancedp.hardware.devices import CPU
from balancedp.hardware.timer import Timer
from balancedp.request.request import Request

_MOST_VALUES = 256


def fingerprint(result: Tensor) -> Tensor:
    """A fingerprint has values from all over a result, and its norm, which any value may change."""
    if result.layout != torch.strided or result.is_nested:
        return torch.zeros(1, device=result.device)
    with autocast_disabled():
        flat = result.detach().reshape(-1)
        values = flat[:: len(flat) // _MOST_VALUES | 1]
        wide = torch.promote_types(flat.dtype, torch.float32)
        norm = torch.linalg.vector_norm(flat, dtype=wide) * (len(values) / (len(flat) or 1)) ** 0.5
        return torch.cat([values.to(wide), norm.view(1)]).nan_to_num_(0, 0, 0)  # masked logits


class ReplayCheck:
    """A check compares fingerprints on the device, and tells the host of all pieces at once."""

    def __init__(self, request: Request, device: torch.device) -> None:
        self._dtypes = {*request.snapshot.params.dtypes, *dict(request.caller.precision).values()}
        self._device, self._timer = device, Timer(device)
        self._pairs: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by position among the results
        self._norms: Tensor | None = None

    def add(self, position: int, before: Tensor, result: Tensor) -> None:
        self._dtypes.add(result.dtype)
        self._pairs.setdefault(position, []).append((before, fingerprint(result)))

    def send(self) -> None:
        """This precedes a piece's backward pass, so the device has work while the host reads."""
        norms = []
        for pairs in self._pairs.values():
            before, after = (torch.cat(column) for column in zip(*pairs, strict=True))
            norms += [torch.linalg.vector_norm(each) for each in (after - before, before)]
        self._pairs.clear()
        self._timer.start()
        stacked = torch.stack([norm.to(self._device) for norm in norms])
        self._norms = stacked.to(CPU, non_blocking=True)
        self._timer.stop()

    def conclude(self) -> None:
        """The host waits only if the device has not yet begun that backward pass."""
        if self._norms is None:
            return
        self._timer.seconds()
        rows, self._norms, tolerance = self._norms.view(-1, 2).tolist(), None, self._tolerance()
        if any(error > tolerance * (size + tolerance) for error, size in rows):
            raise different_results("values")

    def _tolerance(self) -> float:
        """Kernels that add in no fixed order, or that change with the free memory, round apart."""
        epsilons = [torch.finfo(dtype).eps for dtype in self._dtypes if dtype.is_floating_point]
        epsilon = max(epsilons, default=torch.finfo(torch.float32).eps)
        if epsilon > torch.finfo(torch.float32).eps:
            return 4e-2
        if epsilon > torch.finfo(torch.float64).eps:
            return 5e-3 if self._device.type == "cuda" else 5e-4  # CUDA may compute in TF32
        return 1e-6


def different_results(kind: str) -> RuntimeError:
    return RuntimeError(
        f"a micro-batch gave results of other {kind} when it was computed again for backward, so "
        "its gradients would be wrong. Something that forward reads has changed since, such as a "
        "configuration object, a global or a large buffer. Change it after backward, or use "
        "forward_backward, which leaves no time for a change."
    )
