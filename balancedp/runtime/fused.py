"""forward_backward: each device goes from its forward straight into its backward."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.labels import nonzero
from balancedp.batch.rules import Count, Join, OutputMismatchError, Piece, find_loss
from balancedp.batch.tree import tensors_in
from balancedp.comm.buckets import Bucket
from balancedp.comm.copies import send
from balancedp.comm.grad_reducer import BucketSender, plan_convoy, unload
from balancedp.comm.gradients import Coefficients, Gradients, reduce_gradients
from balancedp.runtime.replicas import ReplanError, Step
from balancedp.runtime.shard import GradAccumulator, Shard

NO_GRADIENT = (
    "forward_backward got a loss that does not require a gradient. Unfreeze a parameter, and do "
    "not detach the loss; to evaluate, call the wrapper itself."
)


class DeviceStep:
    """One shard's gradients.

    A mean over labels is weighted by its piece's part of a total that no worker knows yet. So
    each worker divides by a guess, which keeps half precision in range, and the reduction's
    weights put that right.
    """

    def __init__(
        self, step: Step, shard: Shard, scale: Tensor, buckets: Sequence[Bucket] = ()
    ) -> None:
        """The gradients in `buckets` leave for the first device as they become ready."""
        self._step, self._scale, self.device_index = step, scale, shard.device_index
        self.sender = BucketSender(buckets)
        self.inputs = tensors_in(shard.leaves)
        params = step.request.snapshot.params
        needed = [*params.requires_grad, *(tensor.requires_grad for tensor in self.inputs)]
        self.accumulator = GradAccumulator(shard.sources, needed, len(shard.params))
        self._shard = shard.with_sources(self.accumulator.leaves)
        self.counts: list[Tensor | float] = []
        self.guess: Tensor | float | None = None
        self.differentiable = False

    def run(self) -> list[Piece]:
        pieces = self._step.each_piece(self._shard, self._run_piece, elastic=True)
        self.sender.load_rest(self.accumulator.sums)
        return pieces

    def _run_piece(self, start: int, size: int) -> Piece:
        piece, replica, accept = self._step.forward(self._shard, start, size)
        try:
            loss, count = self._weighted_loss(piece)
            if loss is not None:
                only = size == self._shard.size and self._shard.device != self._step.devices[0]
                with self.sender.loading(self.accumulator.leaves) if only else nullcontext():
                    (loss * self._scale).backward()
            piece.value = self._step.set_down(self._shard, piece.value)
            self.accumulator.keep()
        except BaseException:
            self.accumulator.discard()
            self.sender.discard()
            raise
        finally:
            replica.release()
        if count is not None:
            self.counts.append(count)
        accept()
        return piece

    def _weighted_loss(self, piece: Piece) -> tuple[Tensor | None, Tensor | float | None]:
        """None if it adds no gradient; and the piece's count, if the total is unknown."""
        if piece.external:  # a critic that has just joined in, say
            self._step.effects.external = True
            raise ReplanError
        path, loss = find_loss(piece.value, "loss_fn")
        coefficient, count = self._coefficient(piece, path)
        self.differentiable |= loss.requires_grad
        adds = loss.requires_grad and (isinstance(coefficient, Tensor) or coefficient)
        return loss * coefficient if adds else None, count

    def _coefficient(self, piece: Piece, path: Any) -> tuple[Tensor | float, Tensor | float | None]:
        """What the piece's loss is multiplied by, and its count if the total is unknown."""
        step, total = self._step, self._step.request.batch.size
        rule = step.spec.rules.get(path)
        if rule is None or not rule.settled:
            return 1 / len(step.device_indices), None  # the plain mean of stock's vector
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
            raise OutputMismatchError(path)
        if self.guess is None:
            usual = nonzero(count, piece.size) if isinstance(count, Tensor) else count or piece.size
            self.guess = usual * (total / piece.size)
        return count / self.guess, count


def run_fused(step: Step) -> tuple[Any, Callable[[], None]]:
    """The detached result, and what hands the gradients over."""
    request, settings = step.request, step.request.settings
    step.timer.forward.whole.start()
    scale = scale_of(step)
    scales = {
        device_index: send(scale, step.devices[device_index])
        for device_index in step.device_indices
    }
    buckets = plan_convoy(request.snapshot.params, settings.first_device, step.room_for_convoys())
    lanes = [
        DeviceStep(step, shard, scales[shard.device_index], buckets) for shard in step.distribute()
    ]
    results = step.run({lane.device_index: lane.run for lane in lanes})
    pieces = [piece for own in results for piece in own]
    if not any(lane.differentiable for lane in lanes):
        raise RuntimeError(NO_GRADIENT)
    count = len(request.snapshot.params)
    sums, senders = [lane.accumulator.sums for lane in lanes], [lane.sender for lane in lanes]
    with torch.no_grad():
        value = step.join(pieces, lambda parts: [send(t, settings.output_device) for t in parts])
        coefficients = corrections(lanes, settings.first_device)
        inputs = [tensor for lane in lanes for tensor in lane.inputs]
        input_grads = [
            grad if grad is None else _times(grad, coefficients[k])
            for k, own in enumerate(sums)
            for grad in own[count:]
        ]
        del lanes  # the copies of the weights make room for the reduction
        grads = reduce_gradients(request.snapshot.params, sums, coefficients)
        unload(buckets, senders, coefficients, grads)
    step.timer.forward.whole.stop()
    return value, partial(_deliver, step, [*request.snapshot.params, *inputs], grads + input_grads)


def scale_of(step: Step) -> Tensor:
    """What the caller multiplies the loss by."""
    request = step.request
    assert request.scale_loss is not None
    wide = request.snapshot.params.dtypes & {torch.float64, torch.complex128}
    dtype = torch.float64 if wide else torch.float32
    return request.scale_loss(
        torch.ones((), device=request.settings.first_device, dtype=dtype)
    ).detach()


def _times(grad: Tensor, factor: Tensor | float) -> Tensor:
    return grad * (send(factor, grad.device) if isinstance(factor, Tensor) else factor)


def corrections(lanes: list[DeviceStep], first_device: torch.device) -> Coefficients:
    """Each worker's guess of the total count, over the true total."""
    guesses = [lane.guess for lane in lanes if lane.guess is not None]
    if not guesses:
        return [1.0] * len(lanes)
    if not isinstance(guesses[0], Tensor):
        total = sum(float(count) for lane in lanes for count in lane.counts)
        return [float(guess) / (total or 1.0) for guess in guesses]
    columns: list[Any] = [[lane.guess, *lane.counts] for lane in lanes]
    rows = [send(torch.stack(column), first_device) for column in columns]
    labels = torch.cat([row[1:] for row in rows]).sum()
    return torch.stack([row[0] for row in rows]) / nonzero(labels)


def _deliver(step: Step, targets: list[Tensor], grads: Gradients) -> None:
    """Through autograd, so that hooks fire and the inputs' own graphs get their gradients."""
    step.timer.delivering = True
    found = [k for k, grad in enumerate(grads) if grad is not None]
    if found:
        box = [grads[k] for k in found]
        grads.clear()
        root = _Deliver.apply(box, step.request.settings.first_device, *(targets[k] for k in found))
        root.backward(root)


class _Deliver(torch.autograd.Function):
    """Gives the gradients away, so that autograd can keep them without a copy."""

    @staticmethod
    def forward(ctx: Any, box: Gradients, first_device: torch.device, *targets: Tensor) -> Tensor:
        ctx.box = box
        return torch.empty(0, device=first_device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = tuple(ctx.box)
        ctx.box.clear()
        return None, None, *grads
