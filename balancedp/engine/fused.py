"""forward_backward: each device goes from its forward straight into its backward."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.rules import Count, Join, Piece, SurpriseError, find_loss
from balancedp.batch.tally import nonzero
from balancedp.batch.tree import tensors_in
from balancedp.engine.shard import Accumulator, Shard
from balancedp.engine.step import ReplanError, Step
from balancedp.reduce.convoy import Convoy, plan_convoy, unload
from balancedp.reduce.gradients import Gradients, Weights, reduce_gradients
from balancedp.transport.buckets import Bucket
from balancedp.transport.copies import send

NO_GRADIENT = (
    "forward_backward got a loss that does not require a gradient. Unfreeze a parameter, and do "
    "not detach the loss; to evaluate, call the wrapper itself."
)


class Lane:
    """One shard's gradients.

    A mean over labels is weighted by its piece's part of a total that no worker knows yet. So
    each worker divides by a guess, which keeps half precision in range, and the reduction's
    weights put that right.
    """

    def __init__(
        self, step: Step, shard: Shard, scale: Tensor, buckets: Sequence[Bucket] = ()
    ) -> None:
        """The gradients in `buckets` leave for the first device as they become ready."""
        self._step, self._scale, self.place = step, scale, shard.place
        self.convoy = Convoy(buckets)
        self.inputs = tensors_in(shard.leaves)
        weights = step.task.blueprint.weights
        needed = [*weights.requires_grad, *(tensor.requires_grad for tensor in self.inputs)]
        self.accumulator = Accumulator(shard.sources, needed, len(shard.weights))
        self._shard = shard.with_sources(self.accumulator.leaves)
        self.counts: list[Tensor | float] = []
        self.guess: Tensor | float | None = None
        self.differentiable = False

    def run(self) -> list[Piece]:
        pieces = self._step.each_piece(self._shard, self._run_piece, elastic=True)
        self.convoy.load_rest(self.accumulator.sums)
        return pieces

    def _run_piece(self, start: int, size: int) -> Piece:
        piece, replica, accept = self._step.forward(self._shard, start, size)
        try:
            loss, count = self._weighted_loss(piece)
            if loss is not None:
                only = size == self._shard.size and self._shard.device != self._step.devices[0]
                with self.convoy.loading(self.accumulator.leaves) if only else nullcontext():
                    (loss * self._scale).backward()
            piece.value = self._step.set_down(self._shard, piece.value)
            self.accumulator.keep()
        except BaseException:
            self.accumulator.discard()
            self.convoy.discard()
            raise
        finally:
            replica.dissolve()
        if count is not None:
            self.counts.append(count)
        accept()
        return piece

    def _weighted_loss(self, piece: Piece) -> tuple[Tensor | None, Tensor | float | None]:
        """None if it adds no gradient; and the piece's count, if the total is unknown."""
        if piece.foreign:  # a critic that has just joined in, say
            self._step.habits.foreign = True
            raise ReplanError
        path, loss = find_loss(piece.value, "loss_fn")
        weight, count = self._weight(piece, path)
        self.differentiable |= loss.requires_grad
        adds = loss.requires_grad and (isinstance(weight, Tensor) or weight)
        return loss * weight if adds else None, count

    def _weight(self, piece: Piece, path: Any) -> tuple[Tensor | float, Tensor | float | None]:
        """What the piece's loss is multiplied by, and its count if the total is unknown."""
        step, total = self._step, self._step.task.batch.size
        rule = step.recipe.rules.get(path)
        if rule is None or not rule.settled:
            return 1 / len(step.places), None  # the plain mean of stock's vector
        if rule.join is Join.SUM:
            return 1.0, None
        if rule.count is Count.SAMPLES:
            return piece.size / total, None
        count: Tensor | float
        if rule.count is Count.USER:
            count = piece.user_counts[path]
        elif piece.labels.get(path):
            count = piece.labels[path][0]
        else:
            raise SurpriseError(path)
        if self.guess is None:
            usual = nonzero(count, piece.size) if isinstance(count, Tensor) else count or piece.size
            self.guess = usual * (total / piece.size)
        return count / self.guess, count


def run_fused(step: Step) -> tuple[Any, Callable[[], None]]:
    """The detached result, and what hands the gradients over."""
    task, settings = step.task, step.task.settings
    step.watch.forward.whole.start()
    scale = scale_of(step)
    scales = {place: send(scale, step.devices[place]) for place in step.places}
    buckets = plan_convoy(task.blueprint.weights, settings.home, step.room_for_convoys())
    lanes = [Lane(step, shard, scales[shard.place], buckets) for shard in step.distribute()]
    results = step.run({lane.place: lane.run for lane in lanes})
    pieces = [piece for own in results for piece in own]
    if not any(lane.differentiable for lane in lanes):
        raise RuntimeError(NO_GRADIENT)
    count = len(task.blueprint.weights)
    sums, convoys = [lane.accumulator.sums for lane in lanes], [lane.convoy for lane in lanes]
    with torch.no_grad():
        value = step.join(pieces, lambda parts: [send(t, settings.output_device) for t in parts])
        weights = corrections(lanes, settings.home)
        inputs = [tensor for lane in lanes for tensor in lane.inputs]
        input_grads = [
            grad if grad is None else _times(grad, weights[k])
            for k, own in enumerate(sums)
            for grad in own[count:]
        ]
        del lanes  # the copies of the weights make room for the reduction
        grads = reduce_gradients(task.blueprint.weights, sums, weights)
        unload(buckets, convoys, weights, grads)
    step.watch.forward.whole.stop()
    return value, partial(_deliver, step, [*task.blueprint.weights, *inputs], grads + input_grads)


def scale_of(step: Step) -> Tensor:
    """What the caller multiplies the loss by."""
    task = step.task
    assert task.scale_loss is not None
    wide = task.blueprint.weights.dtypes & {torch.float64, torch.complex128}
    dtype = torch.float64 if wide else torch.float32
    return task.scale_loss(torch.ones((), device=task.settings.home, dtype=dtype)).detach()


def _times(grad: Tensor, factor: Tensor | float) -> Tensor:
    return grad * (send(factor, grad.device) if isinstance(factor, Tensor) else factor)


def corrections(lanes: list[Lane], home: torch.device) -> Weights:
    """Each worker's guess of the total count, over the true total."""
    guesses = [lane.guess for lane in lanes if lane.guess is not None]
    if not guesses:
        return [1.0] * len(lanes)
    if not isinstance(guesses[0], Tensor):
        total = sum(float(count) for lane in lanes for count in lane.counts)
        return [float(guess) / (total or 1.0) for guess in guesses]
    columns: list[Any] = [[lane.guess, *lane.counts] for lane in lanes]
    rows = [send(torch.stack(column), home) for column in columns]
    labels = torch.cat([row[1:] for row in rows]).sum()
    return torch.stack([row[0] for row in rows]) / nonzero(labels)


def _deliver(step: Step, targets: list[Tensor], grads: Gradients) -> None:
    """Through autograd, so that hooks fire and the inputs' own graphs get their gradients."""
    step.watch.delivering = True
    found = [k for k, grad in enumerate(grads) if grad is not None]
    if found:
        box = [grads[k] for k in found]
        grads.clear()
        root = _Deliver.apply(box, step.task.settings.home, *(targets[k] for k in found))
        root.backward(root)


class _Deliver(torch.autograd.Function):
    """Gives the gradients away, so that autograd can keep them without a copy."""

    @staticmethod
    def forward(ctx: Any, box: Gradients, home: torch.device, *targets: Tensor) -> Tensor:
        ctx.box = box
        return torch.empty(0, device=home)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = tuple(ctx.box)
        ctx.box.clear()
        return None, None, *grads
