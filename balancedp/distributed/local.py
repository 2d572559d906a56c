"""What one rank computes in a call, before it knows its weight."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import version_of
from balancedp.batch.graph import nodes_behind
from balancedp.batch.rules import Piece, find_loss
from balancedp.batch.split import Leaves
from balancedp.batch.tree import map_tensors, tensors_in, transform
from balancedp.distributed.nodes import carry
from balancedp.planning.plan import Sizes
from balancedp.replica.buffers import save_buffers
from balancedp.replica.replica import Replica
from balancedp.request.request import OutputSpec, Request
from balancedp.runtime.fused import DeviceStep, corrections, scale_of
from balancedp.runtime.graph import run_pieces
from balancedp.runtime.replicas import ReplanError, Step
from balancedp.runtime.shard import Shard


def _nothing() -> None:
    pass


@dataclass
class LocalResult:
    """The rank's whole batch as one piece, whose graph ends in the real parameters."""

    piece: Piece
    spec: OutputSpec
    passes: Sizes
    commit: Callable[[], None] = _nothing
    undo: Callable[[], None] = _nothing
    doubt: str | None = None  # why its weight may be wrong


def run_itself(request: Request, run: Callable[[Leaves, Piece], OutputSpec]) -> LocalResult:
    """One pass of the module itself, as in DDP, which `undo` takes back."""
    restore = save_buffers(request.snapshot)
    leaves = map_tensors(request.batch.leaves, lambda t: t.clone() if t.requires_grad else t)
    plain = [t for t in tensors_in(leaves) if not (t.requires_grad or t.is_inference())]
    saved = [(t, version_of(t), t.clone()) for t in plain]

    def undo() -> None:
        restore()
        for tensor, version, old in saved:
            if version_of(tensor) != version and tensor.shape == old.shape:
                tensor.detach().copy_(old)

    piece = Piece(0, 0, request.batch.size, None)
    try:
        spec = run(leaves, piece)
    except BaseException:
        undo()
        raise
    return LocalResult(piece, spec, (piece.size,), undo=undo)


def run_replayed(step: Step) -> LocalResult:
    """Micro-batches that backward computes again."""
    return _whole(step, *run_pieces(step))


def run_accumulated(step: Step, *, live: bool, without: Collection[int] = ()) -> LocalResult:
    """Micro-batches whose backward passes have run already, on private copies.

    If `live`, the last is left for DDP, which then has a backward to overlap with.
    `without` has the ids of weights that are to get no gradient.
    """
    scale = scale_of(step)
    lane = _OpenLane(step, step.distribute()[0], scale, live)
    [pieces] = step.run({0: lane.run})
    with torch.no_grad():
        value = step.join(pieces, list)
    if not lane.differentiable:
        return _whole(step, value, pieces)
    path, shown = find_loss(value, "loss_fn")
    targets = [*step.request.snapshot.params, *lane.inputs]
    pairs = zip(targets, lane.accumulator.sums, strict=True)
    sums = [None if id(target) in without else grad for target, grad in pairs]
    correction = corrections([lane], step.request.settings.first_device)[0]
    loss = carry(shown, lane.last, sums, targets, correction, scale)
    share = _whole(step, transform(value, lambda at, v: loss if at == path else v), pieces)
    replica = lane.replica  # a checkpoint needs it until backward has run
    if replica is not None and replica.cyclic:

        def commit() -> None:
            replica.release()
            step.commit()

        share.commit, share.undo = commit, replica.release
    return share


def _whole(step: Step, value: Any, pieces: Sequence[Piece]) -> LocalResult:
    whole = Piece(0, 0, step.request.batch.size, value)
    for path, rule in step.spec.rules.items():
        if rule.needs_labels:
            columns = zip(*(piece.labels.get(path, ()) for piece in pieces), strict=False)
            whole.labels[path] = [torch.stack(column).sum() for column in columns]
    for path in pieces[0].user_counts:
        whole.user_counts[path] = sum(piece.user_counts[path] for piece in pieces)
    return LocalResult(whole, step.spec, step.plan.micro_batches[0], commit=step.commit)


class _OpenLane(DeviceStep):
    """Its last piece runs on the real parameters, and keeps its graph."""

    def __init__(self, step: Step, shard: Shard, scale: Tensor, live: bool) -> None:
        super().__init__(step, shard, scale)
        real = shard.with_sources([*step.request.snapshot.params, *self.inputs])
        self._real = real if live else None
        self.last: Tensor | None = None  # the last piece's loss, times its weight
        self.replica: Replica | None = None

    def _run_piece(self, start: int, size: int) -> Piece:
        if self._real is None or start + size < self._real.size:
            return super()._run_piece(start, size)
        piece, self.replica, accept = self._step.forward(self._real, start, size)
        loss, count = self._weighted_loss(piece)
        if loss is not None and any("CheckpointFunction" in n.name() for n in nodes_behind([loss])):
            # Its inner backward would show each parameter to DDP a second time.
            self._step.effects.reentrant = True
            raise ReplanError
        piece.value, self.last = self._step.set_down(self._real, piece.value), loss
        if count is not None:
            self.counts.append(count)
        accept()
        return piece
