"""One update of the running statistics from all the pieces of a call."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from balancedp.transport.copies import send

_Key = tuple[int, int]  # a layer's position among the modules, and which of its calls this is
_MOST_PARTS = 8  # that wait to be pooled


@dataclass(frozen=True)
class _Moments:
    """Of all layers in one tensor, since an operation for each would keep the host busy."""

    widths: dict[_Key, int]
    counts: dict[_Key, int]
    flat: Tensor  # the means, and below them the unbiased variances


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
        self._parts: list[_Moments] = []

    @property
    def layers(self) -> set[int]:
        return {layer for part in self._parts for layer, _ in part.widths}

    @contextlib.contextmanager
    def listening(self, replicas: Sequence[nn.Module]) -> Iterator[None]:
        """Around a replica's forward pass, in which its own running statistics are overwritten."""
        seen: dict[_Key, tuple[int, Tensor, Tensor]] = {}
        taps: list[tuple[dict[Any, Any], Any]] = []
        for position, module in enumerate(replicas):
            if isinstance(module, _BatchNorm) and module.training and module.track_running_stats:
                taps.append(_tap(module, partial(_record, seen, position, module)))
        try:
            yield
        finally:
            for table, key in taps:  # a checkpoint's recomputation does not count
                table.pop(key, None)
        seen = {key: each for key, each in seen.items() if each[0]}
        if seen:
            counts, means, variances = zip(*seen.values(), strict=True)
            widths = dict(zip(seen, map(Tensor.numel, means), strict=True))
            with torch.no_grad(), torch._C._DisableAutocast():
                flat = torch.cat(means + variances).view(2, -1)
            self._parts.append(_Moments(widths, dict(zip(seen, counts, strict=True)), flat))

    def absorb(self, other: "Statistics", device: torch.device) -> None:
        """Adds `other`'s samples. The result is on `device`, where this one's is."""
        moved = [_Moments(p.widths, p.counts, send(p.flat, device)) for p in other._parts]
        parts = self._parts + moved
        self._parts = [_pool(parts)] if len(parts) > _MOST_PARTS else parts

    @torch.no_grad()
    def update(self, originals: Sequence[Any]) -> None:
        """Makes the momentum updates that one pass over the whole batch makes."""
        if not self._parts:
            return
        whole = _pool(self._parts)
        columns = (row.split(list(whole.widths.values())) for row in whole.flat)
        moments = dict(zip(whole.widths, zip(*columns, strict=True), strict=True))
        for call in sorted({call for _, call in moments}):
            found = [(originals[k], pair) for (k, c), pair in moments.items() if c == call]
            counters = [layer._buffers.get("num_batches_tracked") for layer, _ in found]
            if counters := [counter for counter in counters if counter is not None]:
                torch._foreach_add_(counters, 1)
            running, seen, rates = [], list[Tensor](), []
            for layer, pair in found:
                rate, buffers = layer.momentum, layer._buffers
                rates += [1 / float(layer.num_batches_tracked) if rate is None else rate] * 2
                # Through `.data`, as in the layer's kernel: a live graph may have saved them.
                running += [buffers["running_mean"].data, buffers["running_var"].data]
                seen += pair
            if {(t.dtype, t.device) for t in running} != {(whole.flat.dtype, whole.flat.device)}:
                seen = [new.to(old) for new, old in zip(seen, running, strict=True)]
            torch._foreach_lerp_(running, seen, rates)


def _tap(layer: _BatchNorm, record: "partial[None]") -> tuple[dict[Any, Any], Any]:
    """Has `record` called with each input. Returns the table and the key that undo this."""
    attributes = vars(layer)
    if type(layer).forward is _BatchNorm.forward and "forward" not in attributes:
        # It is forward's first step. A hook would cost the host several times as much.
        attributes["_check_input_dim"] = partial(_checked, layer._check_input_dim, record)
        return attributes, "_check_input_dim"

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        batch = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if batch is not None:
            record(batch)

    layer._forward_pre_hooks[-1], layer._forward_pre_hooks_with_kwargs[-1] = hook, True
    return layer._forward_pre_hooks, -1


def _checked(check: Any, record: "partial[None]", batch: Tensor) -> None:
    check(batch)
    record(batch)


def _record(
    seen: dict[_Key, tuple[int, Tensor, Tensor]], position: int, layer: Any, batch: Tensor
) -> None:
    buffers, call = layer._buffers, 0
    if not layer.training or buffers.get("running_mean") is None:
        return
    while (position, call) in seen:
        call += 1
    if call:
        buffers.update({name: buffers[name].clone() for name in ("running_mean", "running_var")})
    # With a momentum of 1 the layer's own kernel leaves the batch's statistics behind.
    vars(layer)["momentum"] = 1.0
    mean = buffers["running_mean"]
    seen[position, call] = batch.numel() // mean.numel(), mean, buffers["running_var"]


@torch.no_grad()
def _pool(parts: Sequence[_Moments]) -> _Moments:
    if len(parts) == 1:
        return parts[0]
    widths = {key: width for part in parts for key, width in part.widths.items()}
    counts = [[part.counts.get(key, 0) for key in widths] for part in parts]
    with torch._C._DisableAutocast():
        flats = torch.stack([_laid_out(part, widths) for part in parts])
    means, variances = flats.to(torch.promote_types(flats.dtype, torch.float32)).unbind(1)
    table = send(torch.tensor([list(widths.values()), *counts], device="cpu"), flats.device)
    count = table[1:].repeat_interleave(table[0], 1, output_size=means.shape[1]).to(means.dtype)
    total = count.sum(0)
    mean = (means * (count / total)).sum(0)
    squares = (count - 1).clamp_min(0) * variances + count * (means - mean).square()
    totals = dict(zip(widths, map(sum, zip(*counts, strict=True)), strict=True))
    with torch._C._DisableAutocast():
        return _Moments(widths, totals, torch.stack([mean, squares.sum(0) / (total - 1)]))


def _laid_out(part: _Moments, widths: dict[_Key, int]) -> Tensor:
    """With zeros for the layers that this part did not reach."""
    if list(part.widths) == list(widths):
        return part.flat
    own = dict(zip(part.widths, part.flat.split(list(part.widths.values()), 1), strict=True))
    return torch.cat(
        [own[k] if k in own else part.flat.new_zeros(2, n) for k, n in widths.items()], 1
    )
