"""This module runs forward_backward with each device going straight from forward into backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import drop_failed_backward
from balancedp.batch.denominators import Amount, Denominator, nonzero, stacked, whole_divisor
from balancedp.batch.rules import Count, Join, OutputMismatchError, Piece, find_loss
from balancedp.batch.tree import Path, tensors_in
from balancedp.comm.bucket_sender import BucketSender
from balancedp.comm.copies import send
from balancedp.comm.grad_reducer import GradReducer
from balancedp.comm.gradients import Coefficients, Gradients
from balancedp.comm.owner_sums import GradientSender
from balancedp.comm.side_streams import as_of
from balancedp.hardware.events import current_stream
from balancedp.hardware.timer import Timer
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.replica import Replica
from balancedp.request.request import Request
from balancedp.runtime.context import CallContext
from balancedp.runtime.delivery import NO_GRADIENT, deliver, deliver_singly
from balancedp.runtime.device_step import DeviceStep
from balancedp.runtime.record import StepRecord
from balancedp.runtime.replicas import ReplicaSet
from balancedp.runtime.retry import ReplanError
from balancedp.runtime.shard import GradAccumulator, Shard
from balancedp.runtime.transaction import Transaction
from balancedp.scheduler.schedule import Schedule


class FusedExecutor:
    """This executor sums the workers' gradients itself, and delivers them in the commit."""

    def __init__(self, call: CallContext, schedule: Schedule, transaction: Transaction) -> None:
        self._request, self._transaction = call.request, transaction
        self._replicas = ReplicaSet(call, schedule, transaction)
        self._devices: dict[int, FusedPasses] = {}

    def send(self) -> None:
        replicas, scale = self._replicas, loss_scale(self._request)
        scales = {k: send(scale, device) for k, device in replicas.devices.items()}
        shards, params = replicas.send(), self._request.snapshot.params
        buckets = [bucket for own in replicas.early_buckets() for bucket in own]
        self._reducer = GradReducer(params, buckets, [shard.device for shard in shards])
        for shard, sender in zip(shards, self._reducer.senders, strict=True):
            k, step = shard.device_index, replicas.device_step(shard)
            to_owners = None if replicas.pool is None else replicas.pool.senders[k]
            self._devices[k] = FusedPasses(step, scales[k], sender, to_owners)

    def compute(self) -> list[Piece]:
        jobs, timer = self._devices.items(), self._replicas.timer
        results = self._replicas.compute({k: partial(each.run, timer.tails[k]) for k, each in jobs})
        return [piece for own in results for piece in own]

    def reduce(self, pieces: Sequence[Piece]) -> Any:
        settings, params = self._request.settings, self._request.snapshot.params
        devices, self._devices = list(self._devices.values()), {}
        if not any(each.differentiable for each in devices):
            raise RuntimeError(NO_GRADIENT)
        sums = [each.accumulator.sums for each in devices]
        inputs = [tensor for each in devices for tensor in each.inputs]
        with torch.no_grad():
            # The first device sums what has arrived while the others still compute.
            with as_of(_counted(devices) if self._reducer.has_arrivals else {}):
                coefficients = corrections(devices, settings.first_device)
            summed = self._take_sums(devices)
            del devices  # the copies of the parameters make room for the reduction
            grads = self._reducer.reduce(sums, coefficients, self._replicas.timer.sums)
            grads += [
                grad if grad is None else _times(grad, coefficients[k])
                for k, own in enumerate(sums)
                for grad in own[len(params) :]
            ]
            hosted = _merge(summed, grads, params)
            loss = self._replicas.join(
                pieces, lambda parts: [send(part, settings.output_device) for part in parts]
            )
        self._replicas.timer.forward.whole.stop()
        self._transaction.on_commit(partial(deliver, self._request, [*params, *inputs], grads))
        if hosted:
            self._transaction.on_commit(partial(deliver_singly, self._request, hosted))
        return loss

    def finish(self) -> StepRecord:
        return self._replicas.finish()

    def _take_sums(self, devices: Sequence["FusedPasses"]) -> dict[int, Tensor]:
        if (pool := self._replicas.pool) is None:
            return {}
        divisor = _divisor(devices, self._request.settings.first_device) if pool.trained else None
        pairs = zip(pool.trained, pool.take(pool.trained, divisor), strict=True)
        pool.close()
        return {k: total for k, total in pairs if total is not None}


class FusedPasses:
    """These are one device's forward and backward passes, and the sums of their gradients.

    A mean over labels counts by its piece's part of a total that no worker knows yet. So each
    worker divides by a guess, which keeps half precision in range, and the reduction's
    coefficients put that right.
    """

    def __init__(
        self,
        step: DeviceStep,
        scale: Tensor,
        sender: BucketSender,
        to_owners: GradientSender | None = None,
    ) -> None:
        self._to_owners, self._kept = to_owners, 0  # and its count after the latest good piece
        self.step, self._request, self._scale, self._sender = step, step.call.request, scale, sender
        shard = step.shard
        self.inputs = tensors_in(shard.leaves)
        needed = [*self._request.snapshot.params.requires_grad]
        needed += [tensor.requires_grad for tensor in self.inputs]
        self.accumulator = GradAccumulator(shard.sources, needed, len(shard.params))
        self._shard = shard.with_sources(self.accumulator.leaves)
        self.counts: list[Denominator] = []
        self.guess: Amount | None = None
        self.counted: torch.Event | None = None  # after the last forward pass
        self.differentiable = False

    def run(self, tail: Timer) -> list[Piece]:
        # A bucket is packed on one stream, which must have seen all of its gradients.
        with self.accumulator.on_this_stream() if self._sender.has_buckets else nullcontext():
            pieces = self.step.each_piece(
                self.forward_backward, elastic=True, spoilt=self._is_spoilt
            )
        self._flush()
        self._sender.send_rest(self.accumulator.sums, tail)
        return pieces

    def forward_backward(self, start: int, size: int) -> Piece:
        shard = self._shard
        piece, replica, accept = self.step.forward(shard, start, size)
        try:
            loss, count = self._weighted_loss(piece)
            last = start + size == shard.size and self._sender.has_buckets
            if last:
                self.counted = current_stream(shard.device).record_event()
            elif shard.cuts:  # a dealt piece is never retried alone
                self.accumulator.add_in_backward()
            if loss is not None:
                sending = self._sending(only=size == shard.size) if last else nullcontext()
                with sending, self._summing():
                    (loss * self._scale).backward()
            piece.value = self.step.detached(piece.value)
            self.accumulator.keep()
        except BaseException:
            drop_failed_backward()
            self.accumulator.discard()
            self._sender.discard()
            self._flush()
            replica.release()
            raise
        self.step.keep_replica(replica)
        self._kept = self._to_owners.count if self._to_owners else 0
        self._accept(count, accept)
        return piece

    def forward_only(
        self, shard: Shard, start: int, size: int
    ) -> tuple[Piece, Replica, Tensor | None]:
        """The last result is the piece's weighted loss, whose backward is left to the caller."""
        piece, replica, accept = self.step.forward(shard, start, size)
        loss, count = self._weighted_loss(piece)
        piece.value = self.step.detached(piece.value)
        self._accept(count, accept)
        return piece, replica, loss

    @contextmanager
    def _sending(self, *, only: bool) -> Iterator[None]:
        """Only one pass's gradient of a cast is exact in half precision, and no sum of them."""
        accumulator, incoming, sender = self.accumulator, self._shard.incoming, self._sender
        incoming.send_gradients_to(lambda: sender if only else None)
        try:
            with sender.watching(accumulator.leaves, accumulator.take):
                yield
        finally:
            incoming.send_gradients_to(lambda: None)

    @contextmanager
    def _summing(self) -> Iterator[None]:
        """The owners' sums take the guess back out, so that all devices' terms have one scale."""
        access, sender = self._shard.access, self._to_owners
        if access is None or sender is None:
            yield
            return
        access.sink, sender.factor = sender, 1.0 if self.guess is None else self.guess
        try:
            yield
        finally:
            access.sink = None

    def _flush(self) -> None:
        if self._to_owners is not None:
            self._to_owners.flush()

    def _is_spoilt(self) -> bool:
        return self._to_owners is not None and self._to_owners.count > self._kept

    def _accept(self, count: Denominator | None, accept: Callable[[], None]) -> None:
        if count is not None:
            self.counts.append(count)
        accept()

    def _weighted_loss(self, piece: Piece) -> tuple[Tensor | None, Denominator | None]:
        """The loss is None if it adds no gradient, and the count if the total is known."""
        if piece.external:  # a critic that has just joined in, say
            self.step.report.effects = SideEffects(external=True)
            raise ReplanError
        path, loss = find_loss(piece.value, "loss_fn")
        coefficient, count = self._coefficient(piece, path)
        self.differentiable |= loss.requires_grad
        adds = loss.requires_grad and (isinstance(coefficient, Tensor) or coefficient)
        return loss * coefficient if adds else None, count

    def _coefficient(self, piece: Piece, path: Path) -> tuple[Tensor | float, Denominator | None]:
        schedule, total = self.step.schedule, self._request.size
        rule = (piece.rules or schedule.spec.rules).get(path)
        if rule is None or not rule.settled:
            return 1 / len(schedule.device_indices), None  # the plain mean of stock's vector
        if rule.formulas and path not in piece.readings:
            raise OutputMismatchError(path, piece)
        if rule.join is Join.SUM:
            return 1.0, None
        if rule.count is Count.SAMPLES:
            return piece.size / total, None
        if rule.count is Count.USER:
            count = Denominator.of(piece.user_counts[path])
        else:
            count = piece.readings[path].denominators[0]
        if self.guess is None:
            self.guess = nonzero(count.terms, piece.size) * (total / piece.size)
        return count.divisor / self.guess, count


def loss_scale(request: Request) -> Tensor:
    """This is what the caller multiplies the loss by."""
    assert request.scale_loss is not None
    wide = request.snapshot.params.dtypes & {torch.float64, torch.complex128}
    dtype = torch.float64 if wide else torch.float32
    one = torch.ones((), device=request.settings.first_device, dtype=dtype)
    return request.scale_loss(one).detach()


def corrections(
    devices: Sequence[FusedPasses], first_device: torch.device, *, partial: bool = False
) -> Coefficients:
    """Each device's coefficient is its guess of the whole batch's divisor, over the true one."""
    total = _divisor(devices, first_device, partial=partial)
    if total is None:
        return [1.0] * len(devices)
    guesses = [1.0 if each.guess is None else each.guess for each in devices]
    if isinstance(total, Tensor):
        return stacked(guesses, first_device, total.dtype) / total
    return [float(guess) / total for guess in guesses]


def _divisor(
    devices: Sequence[FusedPasses], first_device: torch.device, *, partial: bool = False
) -> Amount | None:
    """This is the whole batch's. It is None where nobody had to guess it."""
    if all(each.guess is None for each in devices):
        return None
    counts = [count for each in devices for count in each.counts]
    return nonzero(whole_divisor(counts, first_device, partial=partial))


def _merge(
    summed: dict[int, Tensor], grads: Gradients, params: Sequence[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """This moves the owners' sums into `grads`. The result has those that are on the host."""
    hosted = []
    while summed:
        k, total = summed.popitem()
        if (other := grads[k]) is not None:
            total, grads[k] = total.add_(send(other, total.device)), None
        if total.device == params[k].device or params[k].grad is None:
            grads[k] = send(total, params[k].device)
        else:
            torch.empty_like(params[k])  # the commit must not be what finds that it has no room
            hosted.append((params[k], total))
    return hosted


def _counted(devices: Sequence[FusedPasses]) -> dict[torch.device, list[torch.Event]]:
    found: dict[torch.device, list[torch.Event]] = {}
    for each in devices:
        if each.counted is not None and isinstance(each.guess, Tensor):
            found.setdefault(each.step.shard.device, []).append(each.counted)
    return found


def _times(grad: Tensor, factor: Tensor | float) -> Tensor:
    return grad * (send(factor, grad.device) if isinstance(factor, Tensor) else factor)
