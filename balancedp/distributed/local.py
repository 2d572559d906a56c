"""This module computes a rank's own result, before the rank knows what it counts for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from balancedp._torch_compat import version_of
from balancedp.batch.denominators import pooled
from balancedp.batch.rules import Join, Piece, Rule
from balancedp.batch.split import Leaves
from balancedp.batch.tree import map_tensors, tensors_in, walk
from balancedp.planning.plan import Sizes
from balancedp.replica.compiling import stance
from balancedp.request.request import OutputSpec, Request
from balancedp.runtime.gathered_loss import gathered_loss
from balancedp.runtime.transaction import Transaction


@dataclass(frozen=True)
class LocalResult:
    """A local result is the rank's whole batch as one piece, whose graph ends in the parameters."""

    piece: Piece
    spec: OutputSpec
    passes: Sizes
    doubt: str | None = None  # why its coefficient may be wrong


def as_one_piece(value: Any, pieces: Sequence[Piece], device: torch.device) -> Piece:
    """The new piece has the joined `value`, and the sums of the pieces' counts."""
    if value is pieces[0].value:  # the module itself ran
        return pieces[0]
    whole = Piece(0, 0, sum(piece.size for piece in pieces), value)
    whole.external = any(piece.external for piece in pieces)
    for path, (basis, _, opaque) in pieces[0].counted.items():
        whole.counted[path] = basis, any(piece.counted[path][1] for piece in pieces), opaque
        rows = [own for piece in pieces if (own := piece.denominators.get(path))]
        columns = zip(*rows, strict=False)
        whole.denominators[path] = tuple(pooled(column, device) for column in columns)
    for path, reading in pieces[0].readings.items():
        columns = zip(*(piece.readings[path].denominators for piece in pieces), strict=True)
        sums = tuple(pooled(column, device) for column in columns)
        whole.readings[path] = replace(reading, denominators=sums)
    for path in pieces[0].user_counts:
        whole.user_counts[path] = sum(piece.user_counts[path] for piece in pieces)
    return whole


def with_own_loss(request: Request, local: LocalResult, transaction: Transaction) -> LocalResult:
    """As under DDP, a loss that couples samples sees only this rank's."""
    _, kwargs = request.batch.arguments(request.batch.leaves)
    target = [kwargs["target"]] if "target" in kwargs else []
    if local.piece.value is None:
        return local
    value = gathered_loss(request, transaction, local.piece.value, target)
    leaves = walk(value, result=True)
    rules = {
        p: Rule(Join.MEAN) for p, v in leaves if isinstance(v, torch.Tensor) and v.numel() == 1
    }
    return replace(local, piece=Piece(0, 0, local.piece.size, value), spec=OutputSpec(rules, True))


def no_pass(*_: object) -> Piece:
    """This is the result of a window without batches."""
    return Piece(0, 0, 0, None)


def forward_once(spec: OutputSpec, request: Request, transaction: Transaction) -> Piece:
    """This is one pass of the module itself, as in DDP, with the counts that `spec` needs."""
    leaves, piece = restorable_inputs(request, transaction), Piece(0, 0, request.batch.size, None)
    with stance("force_eager", spec.eager):
        request.run(spec, request.snapshot, leaves, piece)
    return piece


def restorable_inputs(request: Request, transaction: Transaction) -> Leaves:
    """The ranks may agree to run the pass again, so a rollback undoes its writes to the inputs."""
    leaves: Leaves = map_tensors(
        request.batch.leaves, lambda t: t.clone() if t.requires_grad else t
    )
    plain = [t for t in tensors_in(leaves) if not (t.requires_grad or t.is_inference())]
    saved = [(t, version_of(t), t.clone()) for t in plain]

    def restore() -> None:
        for tensor, version, old in saved:
            if version_of(tensor) != version and tensor.shape == old.shape:
                tensor.detach().copy_(old)

    transaction.on_rollback(restore)
    return leaves
