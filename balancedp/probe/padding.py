"""This module tests whether a module gives the same results without its padding."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from balancedp.batch.padding import Follower, Padding
from balancedp.batch.restore import region
from balancedp.batch.rules import output_name
from balancedp.batch.scalars import Trial
from balancedp.batch.tree import Path, tensors_in, transform, walk
from balancedp.batchnorm.interception import HeldMoments
from balancedp.hardware.memory import is_out_of_memory
from balancedp.probe.dry_run import DryRun
from balancedp.probe.outputs import describe
from balancedp.probe.rows import MARGIN, difference
from balancedp.probe.side_effects import SideEffects
from balancedp.request.request import Goal, Request

_TRIES = 4  # of the shortest samples, for some whose loss shows anything


@dataclass(frozen=True)
class TrimRules:
    """These rules are what probes have shown of trimming one kind of call."""

    offered: frozenset[Follower] = frozenset()  # the dimensions that were as long as their axis
    followers: frozenset[Follower] = frozenset()  # those of them that are trimmed
    axes: frozenset[int] = frozenset()  # that a probe has trimmed
    outputs: dict[Path, dict[int, int]] = field(default_factory=dict)  # each dimension's axis
    nonzero: frozenset[Path] = frozenset()  # the outputs that have had values in their padding
    refusal: str | None = None  # why nothing may be trimmed
    longest: int = 0  # the most columns, of all axes, that a probe has had
    calls: int = 0
    failures: int = 0  # calls that had to run again with their padding

    @property
    def due(self) -> bool:
        """This is true in calls 1, 2, 4, 8 and so on, whose checks may make the host wait."""
        return not (self.calls + 1) & self.calls

    def wanted(self, padding: Padding) -> set[int]:
        """These axes have padding to cut off, and are due for a probe."""
        short = {k for k, full in enumerate(padding.full) if padding.lengths[k].min() < full}
        known = self.offered == padding.followers and sum(padding.full) <= self.longest
        known &= not self.due
        return set() if self.refusal else short - (self.axes if known else set())


class _DependsError(Exception):
    """The results change with the padding, or cannot be given their padding back."""


class _BlankError(Exception):
    """The samples' loss is 0 or NaN, which no padding would change."""


class PaddingProbe:
    """A padding probe runs a batch's shortest samples with and without their padding."""

    def __init__(
        self, request: Request, padding: Padding, least: int, *, loss_inside: bool
    ) -> None:
        """A pass needs at least `least` units of `multiple_of` samples."""
        self._request, self._padding = request, padding
        self._least, self._loss_inside = least, loss_inside

    def look(self, known: TrimRules, device: torch.device, effects: SideEffects) -> TrimRules:
        padding, wanted = self._padding, known.wanted(self._padding)
        if known.offered != padding.followers:
            known = TrimRules(padding.followers, calls=known.calls)
        for skipped in range(_TRIES):
            with contextlib.suppress(_BlankError):
                known = self._look(known, *self._shortest(wanted, skipped), device, effects)
                return replace(known, longest=max(known.longest, sum(padding.full)))
        return known

    def _look(
        self,
        known: TrimRules,
        starts: list[int],
        kept: list[int],
        device: torch.device,
        effects: SideEffects,
    ) -> TrimRules:
        padding = self._padding
        axes = {k for k, full in enumerate(padding.full) if kept[k] < full}
        if not axes:
            return known
        refusal = None
        for followers in dict.fromkeys([known.followers or known.offered, padding.certain]):
            try:
                outputs, nonzero = self._compare(starts, kept, followers, device, effects)
            except _DependsError as error:
                refusal = refusal or str(error)
                continue
            if followers != known.followers:
                known = replace(known, axes=frozenset(), outputs={})
            merged = {p: known.outputs.get(p, {}) | dims for p, dims in outputs.items()}
            outputs, known = known.outputs | merged, replace(known, nonzero=known.nonzero | nonzero)
            return replace(known, followers=followers, axes=known.axes | axes, outputs=outputs)
        return replace(known, refusal=refusal)

    def _shortest(self, wanted: set[int], skipped: int) -> tuple[list[int], list[int]]:
        """The results are the units' starts, and the length of each axis for them."""
        request, padding = self._request, self._padding
        size, lengths = request.batch.size, padding.lengths
        if not request.batch.divisible:
            starts, kept = [0], lengths.max(1)
        else:
            unit = min(request.settings.multiple_of, size)
            units = lengths[:, : size // unit * unit].reshape(len(lengths), -1, unit).max(2)
            parts = units / np.maximum(padding.full, 1)[:, None]
            order = np.argsort(parts[sorted(wanted)].max(0), kind="stable")
            chosen = np.roll(order, -skipped)[: self._least]
            starts, kept = (chosen * unit).tolist(), units[:, chosen].max(1)
        # A row of one would broadcast, and two axes that lose as much could not be told apart.
        found: list[int] = np.minimum(np.maximum(kept, 2), padding.full).tolist()
        if len(found) > 1 and padding.full[0] - found[0] == padding.full[1] - found[1] > 0:
            found[0 if 1 in wanted else 1] += 1
        return starts, found

    def _compare(
        self,
        starts: Sequence[int],
        kept: Sequence[int],
        followers: frozenset[Follower],
        device: torch.device,
        effects: SideEffects,
    ) -> tuple[dict[Path, dict[int, int]], set[Path]]:
        request, batch = self._request, self._padding.labelled(self._request.batch)
        trimmed = batch.with_leaves(self._padding.trim(batch, batch.leaves, kept, followers))
        long, short = (
            # A layer that starts at 0 would hide what it is given.
            DryRun(replace(request, batch=each), device, effects).with_zeros_filled()
            for each in (batch, trimmed)
        )
        dropped = [full - own for full, own in zip(self._padding.full, kept, strict=True)]
        with contextlib.closing(long), contextlib.closing(short):
            try:
                whole = _run(long, starts, self._loss_inside)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                long.precise = short.precise = False
                whole = _run(long, starts, self._loss_inside)
            if _is_blank(whole[0]):
                raise _BlankError
            try:
                part = _run(short, starts, self._loss_inside)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                raise _DependsError(f"it fails without it ({describe(error)})") from None
            tolerance = long.tolerance(1e-4)
            axes = _axes(whole[0], part[0], dropped, tolerance)
            _compare_closely(whole[2], part[2], tolerance, grad=request.caller.grad)
            if request.goal is Goal.LOSS and not self._loss_inside:
                shapes = dict(walk(whole[0], result=True))
                padded = transform(part[0], lambda p, leaf: _padded(leaf, shapes[p]), result=True)
                losses = [_loss(long, each, whole[1]) for each in (whole[0], padded)]
                _axes(losses[0], losses[1], dropped, tolerance)
            return axes, _nonzero_in_padding(whole[0], part[0], axes)


def _run(dry_run: DryRun, starts: Sequence[int], with_loss: bool) -> tuple[Any, list[Any], Trial]:
    """The results are what a piece would give, its target, and the module's own pass."""
    run = dry_run.forward(starts, HeldMoments())
    value = run.trial.value
    value = _loss(dry_run, value, run.target, run.replica.loss_fn) if with_loss else value
    return value, run.target, run.trial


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
            raise _DependsError(f"{output_name(path)} changes with it")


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
        raise _DependsError("its outputs have another structure without it")
    found = {}
    for path, long in before.items():
        short, name = after[path], output_name(path)
        if not isinstance(long, Tensor):
            if isinstance(long, int | float) and long != short and long == long:
                raise _DependsError(f"{name} changes with it")
            continue
        same_rank = isinstance(short, Tensor) and short.dim() == long.dim()
        lost = {d: n - short.shape[d] for d, n in enumerate(long.shape)} if same_rank else {}
        if not same_rank or not {0, *dropped}.issuperset(lost.values()):
            raise _DependsError(f"{name} cannot be padded back to its shape {tuple(long.shape)}")
        found[path] = {d: dropped.index(n) for d, n in lost.items() if n}
        pair = [t.detach() for t in (short, region(long, short.shape))]
        error = difference(*(t if t.is_floating_point() else t.float() for t in pair))
        if error > tolerance * (MARGIN if long.dim() else 1):
            raise _DependsError(f"{name} changes with it")
    return found
