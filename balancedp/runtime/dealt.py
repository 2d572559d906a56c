"""This module cuts the shards of a step that was dealt by cost, and checks what a window counts."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from balancedp.batch.counting import Basis
from balancedp.batch.denominators import Denominator, in_proportion
from balancedp.batch.formula import Reading
from balancedp.batch.restore import Restorer
from balancedp.batch.rules import Count, Join, Piece, Rule, Rules, output_name
from balancedp.batch.split import Batch, Leaves
from balancedp.batch.tree import Path, map_tensors
from balancedp.batch.window import unboxed
from balancedp.hardware.devices import CPU
from balancedp.planning.deal import DealtPiece
from balancedp.probe.padding import TrimRules
from balancedp.request.request import Request
from balancedp.request.warn import Warn
from balancedp.scheduler.schedule import Schedule

_OPAQUE = (
    "forward_backward_many cannot see how {name} is made, so it weights the batches by their "
    "lengths. If it is a mean over tokens, pass loss_count; otherwise state reduction."
)
SEVERAL = (
    "The terms of {name} count the batches differently, but forward_backward_many gives each batch "
    "one weight, that of the first mean. Join the batches for forward_backward, or choose the "
    "weight with loss_count."
)
_ZEROS = (
    "The loss reads {name} at padded positions, where trim_padding has computed nothing and left "
    "zeros, so the loss and its gradient differ from the untrimmed ones. Mask the padding in the "
    "loss, or pass trim_padding=False."
)
_NONE = Basis.EMPTY, False, False
_NOTHING = Denominator(0.0, 0.0, floor=1.0)


@dataclass(frozen=True)
class Cut:
    """A cut says how to get one dealt piece from its shard's leaves."""

    piece: DealtPiece
    slot: int  # among the shard's pieces
    rules: TrimRules | None

    def take(
        self,
        request: Request,
        shard: Leaves,
        start: int,
        device: torch.device,
        copy: Callable[[Tensor], Tensor],
    ) -> tuple[Request, Leaves]:
        """The results are the piece's own request, and copies of its leaves on `device`."""
        piece = self.piece
        if request.window:
            request, leaves = request.for_batch(piece.batch), shard[self.slot]
        else:
            leaves = request.batch.piece(shard, start, piece.size)
        if self.rules is not None:
            padding = request.paddings[0]
            leaves = padding.trim(request.batch, leaves, piece.kept, self.rules.followers)
        return request, unboxed(map_tensors(leaves, copy), device)


def dealt_shards(request: Request, schedule: Schedule) -> dict[int, tuple[Leaves, dict[int, Cut]]]:
    """Each device that works gets its leaves, and a cut for the start of each of its pieces."""
    assert schedule.deal is not None
    batch = request.batch if request.window else request.batch.reordered(_order(schedule))
    found, first = {}, 0
    for k in schedule.device_indices:
        own = schedule.deal[k]
        *starts, size = accumulate((piece.size for piece in own), initial=0)
        cuts = [Cut(piece, slot, schedule.trims.get(piece.batch)) for slot, piece in enumerate(own)]
        if request.window:
            leaves: Leaves = [_rows(request, piece) for piece in own]
            leaves += [None] * (max(map(len, schedule.deal)) - len(own))
        else:
            leaves = batch.shard(k, first, size)
        found[k], first = (leaves, dict(zip(starts, cuts, strict=True))), first + size
    return found


def restorer(request: Request, schedule: Schedule, warn: Warn) -> Restorer | None:
    if schedule.deal is None or request.window:
        return None
    pieces, full = [piece for own in schedule.deal for piece in own], request.paddings[0].full
    starts = accumulate((piece.size for piece in pieces), initial=0)
    dropped = ([a - b for a, b in zip(full, piece.kept, strict=True)] for piece in pieces)
    by_start = dict(zip(starts, dropped, strict=False))

    def on_zeros_used(path: Path) -> None:
        if path in rules.nonzero:  # or the module itself leaves zeros there
            warn(("zeros", path), _ZEROS.format(name=output_name(path)))

    rules = schedule.trims[0]
    return Restorer(_order(schedule), by_start, rules.outputs, on_zeros_used if rules.due else None)


def in_window_order(schedule: Schedule, pieces: Sequence[Piece]) -> list[Piece]:
    assert schedule.deal is not None
    keys = [(each.batch, each.samples or ()) for own in schedule.deal for each in own]
    return [pieces[k] for k in sorted(range(len(pieces)), key=keys.__getitem__)]


def window_rules(schedule: Schedule, pieces: Sequence[Piece]) -> tuple[Rules, dict[Hashable, str]]:
    """The results are the rules that all batches have shown, and any warnings."""
    assert schedule.deal is not None
    dealt, warnings = [each for own in schedule.deal for each in own], dict[Hashable, str]()
    _settle_empty_ones(pieces)
    for path, (basis, _, _) in pieces[0].counted.items():
        several = any(piece.counted.get(path, _NONE)[1] for piece in pieces) or are_unlike(
            path, pieces
        )
        for each, piece in zip(dealt, pieces, strict=True):
            own, _, opaque = piece.counted.get(path, (basis, False, False))
            name = output_name(path) if path else "the loss"
            if own is not basis:
                raise ValueError(
                    f"{name} {basis.value} in batches[{dealt[0].batch}], but {own.value} in "
                    f"batches[{each.batch}], so they cannot be weighted as one. Pass loss_count "
                    "or reduction."
                )
            if several and each.samples is not None:
                raise ValueError(
                    f"batches[{each.batch}] is too large for one pass, and cannot be cut, because "
                    f"{name} has several denominators. Pass smaller batches."
                )
            if several and len(pieces) > 1:
                warnings["several", path] = SEVERAL.format(name=name)
            if opaque and basis is Basis.LENGTH:
                warnings["opaque", path] = _OPAQUE.format(name=name)
    partial = schedule.spec.partial
    rules = {path: replace(rule, partial=partial) for path, rule in pieces[0].rules.items()}
    return rules, warnings


def _settle_empty_ones(pieces: Sequence[Piece]) -> None:
    """A batch that returns 0 because it has no labels counts for nothing, beside any that do."""
    for path in pieces[0].counted:
        bases = [piece.counted.get(path, _NONE)[0] for piece in pieces]
        other = next((p for p, b in zip(pieces, bases, strict=True) if b is not Basis.EMPTY), None)
        basis = Basis.TOKENS if other is None else other.counted[path][0]
        for piece, own in zip(pieces, bases, strict=True):
            if own is not Basis.EMPTY or basis is Basis.LENGTH or path not in piece.counted:
                continue
            piece.counted[path] = basis, False, False
            if basis is not Basis.SUM:
                like = _NOTHING if other is None else other.readings[path].denominators[0]
                piece.readings[path] = Reading(0, (), (replace(like, terms=0.0, divisor=0.0),))
                piece.rules[path] = Rule(Join.MEAN, count=Count.TRACED)


def are_unlike(path: Path, pieces: Sequence[Piece]) -> bool:
    """This is true if a scalar's means are out of proportion. Counts on a device cost one wait."""
    rows = [own for piece in pieces if (own := piece.denominators.get(path))]
    if len(set(map(len, rows))) != 1:
        return bool(rows)
    counts = (each.terms for own in rows for each in own if isinstance(each.terms, Tensor))
    device = next((count.device for count in counts), CPU)
    return not in_proportion(list(zip(*rows, strict=True)), device)


def _order(schedule: Schedule) -> list[int]:
    return [k for own in schedule.deal or () for piece in own for k in piece.samples or ()]


def _rows(request: Request, piece: DealtPiece) -> Leaves:
    batch: Batch = request.window[piece.batch].batch
    if piece.samples is None:
        return list(batch.leaves)
    return request.cuttable(piece.batch).shard(0, piece.samples[0], piece.size)
