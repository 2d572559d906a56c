"""This module makes one update of the running statistics from all the pieces of a call."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from balancedp._torch_compat import (
    BatchNormBase,
    add_pre_hook,
    autocast_disabled,
    buffers_of,
    check_batch_norm_input,
    foreach_add_,
    foreach_lerp_,
    parameters_of,
    untracked,
)
from balancedp.comm.copies import send

_Key = tuple[int, int]  # a layer's position among the modules, and which of its calls this is
_Seen = dict[_Key, tuple[int, Tensor, Tensor]]  # values in each channel, means and variances
_MOST_PARTS = 8  # that wait to be pooled
_REPLACE = 1.0  # the momentum with which the layer's kernel leaves a batch's statistics behind
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_FORWARD = BatchNormBase.forward
_placing = operator.attrgetter("dtype", "device")


@dataclass(frozen=True)
class _Moments:
    """This record holds the batch statistics of all layers.

    They share one tensor, since an operation for each would keep the host busy.
    """

    widths: dict[_Key, int]
    counts: dict[_Key, int]
    flat: Tensor  # the means, and below them the unbiased variances


def uses_batch_statistics(module: nn.Module) -> bool:
    if not isinstance(module, BatchNormBase):
        return is_scripted_batch_norm(module)
    return module.training or module.running_mean is None


def is_scripted_batch_norm(module: nn.Module) -> bool:
    """A training layer in TorchScript takes no hooks, and cannot be synchronised."""
    if not isinstance(module, torch.jit.ScriptModule):
        return False
    name = getattr(module, "original_name", "")
    return name.startswith(("BatchNorm", "SyncBatchNorm")) and getattr(module, "training", False)


def is_statistic(module: nn.Module, name: str) -> bool:
    """This is true of a buffer that BatchNorm keeps for itself."""
    return name in _STATISTICS and (
        isinstance(module, BatchNormBase) or is_scripted_batch_norm(module)
    )


def tracking(modules: Sequence[nn.Module]) -> list[int]:
    """The result has the positions of the layers that update their running statistics."""
    layers = ((k, module) for k, module in enumerate(modules) if isinstance(module, BatchNormBase))
    return [k for k, layer in layers if layer.training and layer.track_running_stats]


class BatchNormStats:
    """These statistics are what the BatchNorm layers saw of one piece, or of several."""

    def __init__(self) -> None:
        self._parts: list[_Moments] = []

    @property
    def layers(self) -> set[int]:
        return {layer for part in self._parts for layer, _ in part.widths}

    @contextlib.contextmanager
    def listening(self, replicas: Sequence[Any], layers: Sequence[int]) -> Iterator[None]:
        """This context goes around a replica's forward pass.

        The replica's own running statistics are overwritten in it.
        """
        seen: _Seen = {}
        taps = [_tap(seen, position, replicas[position]) for position in layers]
        hooked = (replicas[k] for k, tap in zip(layers, taps, strict=True) if tap[1] != "forward")
        momenta = [(layer, layer.momentum) for layer in hooked]
        try:
            yield
        finally:
            for table, key in taps:  # a checkpoint's recomputation does not count
                table.pop(key, None)
            for layer, momentum in momenta:
                layer.momentum = momentum
        seen = {key: each for key, each in seen.items() if each[0]}
        if seen:
            counts, means, variances = zip(*seen.values(), strict=True)
            widths = dict(zip(seen, map(Tensor.numel, means), strict=True))
            with untracked(), autocast_disabled():
                flat = torch.cat(means + variances).view(2, -1)
            self._parts.append(_Moments(widths, dict(zip(seen, counts, strict=True)), flat))

    def absorb(self, other: "BatchNormStats", device: torch.device) -> None:
        """This adds `other`'s samples. The result is on `device`, where this one's is."""
        moved = [_Moments(p.widths, p.counts, send(p.flat, device)) for p in other._parts]
        parts = self._parts + moved
        self._parts = [_pool(parts)] if len(parts) > _MOST_PARTS else parts

    def prepare(self, originals: Sequence[Any]) -> Callable[[], None]:
        """This pools the parts, and returns what makes the updates of one pass over the batch."""
        if not self._parts:
            return lambda: None
        whole = _pool(self._parts)
        widths = list(whole.widths.values())
        columns = whole.flat.flatten().unsafe_split_with_sizes(widths * 2)
        calls: dict[int, list[tuple[Any, ...]]] = {}
        for (k, call), *pair in zip(whole.widths, columns, columns[len(widths) :], strict=False):
            calls.setdefault(call, []).append((originals[k], *pair))
        updates = [_prepared(*zip(*calls[call], strict=True)) for call in sorted(calls)]

        def write() -> None:
            for update in updates:
                _update(*update)

        return write


def _prepared(
    layers: Sequence[Any], means: Sequence[Tensor], variances: Sequence[Tensor]
) -> tuple[Sequence[Any], list[Tensor], list[Tensor]]:
    """The result has the layers, their running statistics, and the batch's in the same form."""
    tables = list(map(buffers_of, layers))
    running = [table[name] for name in ("running_mean", "running_var") for table in tables]
    seen = [*means, *variances]
    if set(map(_placing, running)) != {_placing(seen[0])}:
        seen = [new.to(old) for new, old in zip(seen, running, strict=True)]
    return layers, running, seen


def _update(layers: Sequence[Any], running: list[Tensor], seen: list[Tensor]) -> None:
    counters = [buffers_of(layer).get("num_batches_tracked") for layer in layers]
    if counters := [counter for counter in counters if counter is not None]:
        foreach_add_(counters, 1)
    rates = [1 / float(m.num_batches_tracked) if m.momentum is None else m.momentum for m in layers]
    with untracked():  # as in the layer's kernel: a live graph may have saved them
        foreach_lerp_(running, seen, rates * 2)


def _tap(seen: _Seen, position: int, layer: Any) -> tuple[dict[Any, Any], Any]:
    """This has each input recorded, and returns the table and the key that undo that."""
    attributes = vars(layer)
    if type(layer).forward is _FORWARD and "forward" not in attributes:
        # Not a partial: torch.compile would guard on the identity of its arguments.
        attributes["forward"] = lambda input: _forward(seen, position, layer, input)
        return attributes, "forward"

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        batch = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if batch is not None and _record(seen, position, layer, batch):
            layer.momentum = _REPLACE

    return add_pre_hook(layer, hook)


def _forward(seen: _Seen, position: int, layer: Any, input: Tensor) -> Tensor:
    """This runs the operations of torch's own, with the momentum that leaves statistics behind."""
    check_batch_norm_input(layer, input)
    statistics = _record(seen, position, layer, input)
    if statistics is None:
        return _FORWARD(layer, input)
    if (counter := buffers_of(layer).get("num_batches_tracked")) is not None:
        counter.add_(1)
    own = parameters_of(layer)  # attributes are found only after a slow, failed lookup
    usual = "weight" in own and "bias" in own
    weight, bias = (own["weight"], own["bias"]) if usual else (layer.weight, layer.bias)
    return F.batch_norm(input, *statistics, weight, bias, True, _REPLACE, layer.eps)


def _record(seen: _Seen, position: int, layer: Any, batch: Tensor) -> tuple[Tensor, Tensor] | None:
    """The result is where this call must leave the batch's statistics, if the layer tracks any."""
    buffers, call = buffers_of(layer), 0
    if not (layer.training and layer.track_running_stats) or buffers.get("running_mean") is None:
        return None
    while (position, call) in seen:
        call += 1
    if call:
        buffers.update({name: buffers[name].clone() for name in ("running_mean", "running_var")})
    mean, variance = buffers["running_mean"], buffers["running_var"]
    seen[position, call] = batch.numel() // mean.numel(), mean, variance
    return mean, variance


@torch.no_grad()
def _pool(parts: Sequence[_Moments]) -> _Moments:
    if len(parts) == 1:
        return parts[0]
    widths = {key: width for part in parts for key, width in part.widths.items()}
    counts = [[part.counts.get(key, 0) for key in widths] for part in parts]
    with autocast_disabled():
        flats = torch.stack([_laid_out(part, widths) for part in parts])
    means, variances = flats.to(torch.promote_types(flats.dtype, torch.float32)).unbind(1)
    table = send(torch.tensor([list(widths.values()), *counts], device="cpu"), flats.device)
    count = table[1:].repeat_interleave(table[0], 1, output_size=means.shape[1]).to(means.dtype)
    total = count.sum(0)
    mean = (means * (count / total)).sum(0)
    squares = (count - 1).clamp_min(0) * variances + count * (means - mean).square()
    totals = dict(zip(widths, map(sum, zip(*counts, strict=True)), strict=True))
    with autocast_disabled():
        return _Moments(widths, totals, torch.stack([mean, squares.sum(0) / (total - 1)]))


def _laid_out(part: _Moments, widths: dict[_Key, int]) -> Tensor:
    """The result has zeros for the layers that this part did not reach."""
    if list(part.widths) == list(widths):
        return part.flat
    own = dict(zip(part.widths, part.flat.split(list(part.widths.values()), 1), strict=True))
    return torch.cat(
        [own[k] if k in own else part.flat.new_zeros(2, n) for k, n in widths.items()], 1
    )
