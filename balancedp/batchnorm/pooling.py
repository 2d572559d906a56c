"""One update of the running statistics from all the pieces of a call."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from balancedp.transport.parcel import send_all

_Key = tuple[int, int]  # a layer's position among the modules, and which of its calls this is


@dataclass(frozen=True)
class _Moments:
    count: int
    mean: Tensor
    variance: Tensor  # unbiased


def uses_batch_statistics(module: nn.Module) -> bool:
    if not isinstance(module, _BatchNorm):
        return is_scripted_batch_norm(module)
    return module.training or module.running_mean is None


def is_scripted_batch_norm(module: nn.Module) -> bool:
    """A training layer in TorchScript, which takes no hooks and cannot be synchronised."""
    if not isinstance(module, torch.jit.ScriptModule):
        return False
    name = getattr(module, "original_name", "")
    return name.startswith(("BatchNorm", "SyncBatchNorm")) and getattr(module, "training", False)


class Statistics:
    """What the BatchNorm layers saw of one piece, or of several."""

    def __init__(self) -> None:
        self._moments: dict[_Key, _Moments] = {}
        self._calls: dict[int, int] | None = {}

    @property
    def layers(self) -> set[int]:
        return {layer for layer, _ in self._moments}

    def listen(self, replicas: Sequence[nn.Module]) -> None:
        """Hooks the modules of a replica, whose own running statistics are then overwritten."""
        for position, module in enumerate(replicas):
            if isinstance(module, _BatchNorm) and module.training and module.track_running_stats:
                # A replica shares its hook tables with the original.
                hooks = module._forward_pre_hooks = OrderedDict(module._forward_pre_hooks)
                hooks[-1] = partial(self._record, position)
                with_kwargs = module._forward_pre_hooks_with_kwargs
                module._forward_pre_hooks_with_kwargs = {**with_kwargs, -1: True}

    def close(self) -> None:
        """Ignores later calls, which are a checkpoint's recomputation."""
        self._calls = None

    def _record(
        self, position: int, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        batch = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if batch is None or not layer.training or layer.running_mean is None:
            return
        if self._calls is None or position in self._calls:
            layer.running_mean = layer.running_mean.clone()
            layer.running_var = layer.running_var.clone()
        if self._calls is not None:
            call = self._calls[position] = self._calls.get(position, -1) + 1
            # With a momentum of 1 the layer's own kernel leaves the batch's statistics behind.
            layer.momentum = 1.0
            count = batch.numel() // len(layer.running_mean)
            if count:
                moments = _Moments(count, layer.running_mean, layer.running_var)
                self._moments[position, call] = moments

    @torch.no_grad()
    def absorb(self, other: "Statistics", device: torch.device) -> None:
        """Adds `other`'s samples. The result is on `device`, where this one's is."""
        if not other._moments:
            return
        flat = send_all([t for m in other._moments.values() for t in (m.mean, m.variance)], device)
        flat = [t.to(torch.promote_types(t.dtype, torch.float32)) for t in flat]
        theirs = {
            key: _Moments(moments.count, flat[2 * k], flat[2 * k + 1])
            for k, (key, moments) in enumerate(other._moments.items())
        }
        shared = [key for key in theirs if key in self._moments]
        if shared:
            pooled = _pool([self._moments[key] for key in shared], [theirs[key] for key in shared])
            theirs.update(zip(shared, pooled, strict=True))
        self._moments.update(theirs)

    @torch.no_grad()
    def update(self, originals: Sequence[Any]) -> None:
        """Makes the momentum updates that one pass over the whole batch makes."""
        for call in sorted({call for _, call in self._moments}):
            found = [(originals[k], m) for (k, c), m in self._moments.items() if c == call]
            counters = [layer.num_batches_tracked for layer, _ in found]
            if counters := [counter for counter in counters if counter is not None]:
                torch._foreach_add_(counters, 1)
            running, seen, rates = [], [], []
            for layer, moments in found:
                rate = layer.momentum
                rates += [1 / float(layer.num_batches_tracked) if rate is None else rate] * 2
                # Through `.data`, as in the layer's kernel: a live graph may have saved them.
                running += [layer.running_mean.data, layer.running_var.data]
                seen += [moments.mean, moments.variance]
            seen = [new.to(old) for new, old in zip(seen, running, strict=True)]
            torch._foreach_lerp_(running, seen, rates)


def _pool(first: list[_Moments], second: list[_Moments]) -> list[_Moments]:
    """Chan's formula, for many layers at once."""
    counts = [(a.count, b.count, a.count + b.count) for a, b in zip(first, second, strict=True)]
    gaps = torch._foreach_sub([m.mean for m in second], [m.mean for m in first])
    shifts = torch._foreach_mul(gaps, [b / n for _, b, n in counts])
    means = torch._foreach_add([m.mean for m in first], shifts)
    variances = torch._foreach_mul(gaps, shifts)
    torch._foreach_mul_(variances, [a / (n - 1) for a, _, n in counts])
    for side, group in enumerate((first, second)):
        shares = [(count[side] - 1) / (count[2] - 1) for count in counts]
        torch._foreach_add_(variances, torch._foreach_mul([m.variance for m in group], shares))
    return [_Moments(n, m, v) for (*_, n), m, v in zip(counts, means, variances, strict=True)]
