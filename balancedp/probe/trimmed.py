"""This module compares a few samples' results with and without their padding."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from balancedp.batch.restore import region
from balancedp.batch.rules import output_name
from balancedp.batch.scalars import Trial
from balancedp.batch.tree import Path, tensors_in, transform, walk
from balancedp.batchnorm.interception import HeldMoments
from balancedp.hardware.memory import is_out_of_memory
from balancedp.probe.dry_run import DryRun, DryRunOutput
from balancedp.probe.outputs import describe
from balancedp.probe.rows import MARGIN, difference
from balancedp.replica.buffers import constant_positions
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.request.request import Goal

_ROUNDING = 1e-6  # of an output's influence on the loss
_BUFFER_TOLERANCE = 1e-5  # at any precision, since RoPE multiplies them by large positions


class DependsError(Exception):
    """The results change with the padding, or cannot be given their padding back."""


class BlankError(Exception):
    """The samples' loss is 0 or NaN, which no padding would change."""


@dataclass(frozen=True)
class _Pass:
    run: DryRunOutput
    value: Any  # what a piece would give
    shapes: dict[Path, torch.Size]  # of the module's own outputs


def compare(
    long: DryRun, short: DryRun, starts: Sequence[int], dropped: Sequence[int], *, loss_inside: bool
) -> tuple[dict[Path, dict[int, int]], set[Path]]:
    """`short` has lost `dropped` columns of each axis.

    The results are each output's axes by dimension, and the outputs with values in their padding.
    """
    request = long.request
    try:
        whole = _run(long, starts, loss_inside)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        long.precise = short.precise = False
        whole = _run(long, starts, loss_inside)
    if _is_blank(whole.value):
        raise BlankError
    try:
        part = _run(short, starts, loss_inside)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise DependsError(f"it fails without it ({describe(error)})") from None
    tolerance = long.tolerance(1e-4)
    axes = _axes(whole.value, part.value, dropped, tolerance)
    _compare_closely(whole.run.trial, part.run.trial, tolerance, grad=request.caller.grad)
    _compare_buffers(request.snapshot, whole.run.replica, part.run.replica)
    if request.goal is Goal.LOSS and not loss_inside:
        _axes(*_gathered_losses(long, whole, part), dropped, tolerance)
    nonzero, shapes = (
        _nonzero_in_padding(whole.value, part.value, axes),
        (whole.shapes, part.shapes),
    )
    del whole, part
    if request.caller.grad and (request.goal is not Goal.OUTPUT or () in shapes[0].values()):
        try:
            _check_unread(long, starts, *shapes)
        except RuntimeError as error:
            if not is_out_of_memory(error):  # what it would have found is below `tolerance`
                raise
    return axes, nonzero


def _run(dry_run: DryRun, starts: Sequence[int], with_loss: bool) -> _Pass:
    shapes: dict[Path, torch.Size] = {}

    def note(output: Any) -> None:
        shapes.update((p, t.shape) for p, t in walk(output, result=True) if _is_strided(t))

    run = dry_run.forward(starts, HeldMoments(), on_output=note)
    value = run.trial.value
    value = _loss(dry_run, value, run.target, run.replica.loss_fn) if with_loss else value
    return _Pass(run, value, shapes)


def _gathered_losses(long: DryRun, whole: _Pass, part: _Pass) -> tuple[Any, Any]:
    like = dict(walk(whole.value, result=True))
    padded = transform(part.value, lambda p, leaf: _padded(leaf, like[p]), result=True)
    return _loss(long, whole.value, whole.run.target), _loss(long, padded, whole.run.target)


def _is_strided(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout is torch.strided and not leaf.is_nested


def _compare_buffers(snapshot: ModuleSnapshot, whole: Replica, part: Replica) -> None:
    """RoPE's scaling follows the length, by too little to show in a few tokens' results."""
    constants = {id(whole.buffers[k]) for k in constant_positions(snapshot)}
    others = dict(part.module.named_buffers())
    for name, buffer in whole.module.named_buffers():
        if id(buffer) not in constants and difference(others.get(name), buffer) > _BUFFER_TOLERANCE:
            raise DependsError(f"the buffer {name!r} changes with it")


def _check_unread(
    dry_run: DryRun,
    starts: Sequence[int],
    long: dict[Path, torch.Size],
    short: dict[Path, torch.Size],
) -> None:
    """A small term, such as a z-loss, hides in the rounding of a loss but not of exact zeros."""
    paths = [p for p, shape in short.items() if long.get(p, shape) != shape]
    paths = [p for p in paths if len(long[p]) == len(short[p])]
    for path, influence in dry_run.influence(starts, paths).items() if paths else ():
        for dim, kept in enumerate(short[path]):
            columns = influence.movedim(dim, 0)[..., None].flatten(1).sum(1, dtype=torch.float32)
            if columns.sort(descending=True).values[kept:].sum() > _ROUNDING * columns.sum():
                raise DependsError(f"the loss reads the padding of {output_name(path)}")


def _nonzero_in_padding(whole: Any, part: Any, axes: dict[Path, dict[int, int]]) -> set[Path]:
    long, short = (dict(walk(each, result=True)) for each in (whole, part))
    return {
        path
        for path, dims in axes.items()
        if dims
        and long[path].count_nonzero() > region(long[path], short[path].shape).count_nonzero()
    }


def _is_blank(result: Any) -> bool:
    tensors = tensors_in(result, result=True)
    return bool(tensors) and not any(t.dim() or t.nan_to_num(0, 0, 0).any() for t in tensors)


def _compare_closely(whole: Trial, part: Trial, tolerance: float, *, grad: bool) -> None:
    """A loss hides much. Its gradient shows more, and so do pooled outputs."""
    others = dict(walk(part.value, result=True))
    for path, long in walk(whole.value, result=True):
        short = others.get(path)
        if not (isinstance(long, Tensor) and isinstance(short, Tensor)) or not (long.dim() or grad):
            continue
        pair = (long, short) if long.dim() else (whole.gradient(path), part.gradient(path))
        if difference(*pair) > MARGIN * tolerance:
            raise DependsError(f"{output_name(path)} changes with it")


def _loss(dry_run: DryRun, value: Any, target: list[Any], loss_fn: Any = None) -> Any:
    loss_fn = loss_fn or dry_run.replica().loss_fn
    with dry_run.modes(contextlib.nullcontext(), None, grad=not dry_run.precise):
        return loss_fn(value, *target)


def _padded(leaf: Any, like: Any) -> Any:
    if not isinstance(leaf, Tensor) or leaf.shape == like.shape:
        return leaf
    return F.pad(
        leaf, [n for a, b in zip(leaf.shape, like.shape, strict=True) for n in (b - a, 0)][::-1]
    )


def _axes(
    whole: Any, part: Any, dropped: Sequence[int], tolerance: float
) -> dict[Path, dict[int, int]]:
    """The result has the axis of each dimension that has lost columns."""
    before, after = (dict(walk(each, result=True)) for each in (whole, part))
    if before.keys() != after.keys():
        raise DependsError("its outputs have another structure without it")
    found = {}
    for path, long in before.items():
        short, name = after[path], output_name(path)
        if not isinstance(long, Tensor):
            if isinstance(long, int | float) and long != short and long == long:
                raise DependsError(f"{name} changes with it")
            continue
        same_rank = isinstance(short, Tensor) and short.dim() == long.dim()
        lost = {d: n - short.shape[d] for d, n in enumerate(long.shape)} if same_rank else {}
        if not same_rank or not {0, *dropped}.issuperset(lost.values()):
            raise DependsError(f"{name} cannot be padded back to its shape {tuple(long.shape)}")
        found[path] = {d: dropped.index(n) for d, n in lost.items() if n}
        pair = [t.detach() for t in (short, region(long, short.shape))]
        error = difference(*(t if t.is_floating_point() else t.float() for t in pair))
        if error > tolerance * (MARGIN if long.dim() else 1):
            raise DependsError(f"{name} changes with it")
    return found
