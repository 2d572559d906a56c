"""This module sums the replicas' gradients, some of which travel while backward still runs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from balancedp.comm.buckets import BUCKET_BYTES, Bucket, is_dense
from balancedp.comm.gradients import (
    GRADIENT_ALIGNMENT,
    Coefficients,
    Gradients,
    are_plain,
    chosen,
    reduce_gradients,
)
from balancedp.comm.side_streams import AsyncCopy
from balancedp.comm.tensor_list import TensorList
from balancedp.reduce.dispatch import weighted_sum

_BUCKETS = 4  # only the last one's copy is not hidden


class GradReducer:
    """A reducer makes one step's weighted sums, in the replicas' order whichever arrives first."""

    def __init__(self, params: TensorList, first_device: torch.device, room: float) -> None:
        """Up to `room` bytes of each replica's gradients may come early, in buckets."""
        self._params = params
        self._senders: list[BucketSender] = []
        self._buckets: list[Bucket] = []
        candidates = params.kept("early", partial(_candidates, params)) if room > 0 else []
        for bucket, size in candidates:
            if size <= room and bucket.device == first_device:
                room -= size
                self._buckets.append(bucket)

    def new_sender(self) -> "BucketSender":
        """Each replica takes one, in order."""
        self._senders.append(BucketSender(self._buckets))
        return self._senders[-1]

    def reduce(self, replicas: Sequence[Gradients], coefficients: Coefficients) -> Gradients:
        """`replicas` have the gradients that no sender took, and are emptied."""
        totals, senders = reduce_gradients(self._params, replicas, coefficients), self._senders
        used = set().union(*(sender.used for sender in senders))
        for position, bucket in enumerate(self._buckets):
            indices = [k for k, sender in enumerate(senders) if position in sender.sent]
            sent = [senders[k].sent.pop(position) for k in indices]
            flats = [each if isinstance(each, Tensor) else each.receive() for each in sent]
            if not flats:
                continue
            # A gradient that was neither packed nor copied may be another tensor's too.
            ours = [f for f, each in zip(flats, sent, strict=True) if bucket.slots or f is not each]
            factors = chosen(coefficients, indices, bucket.device)
            flat = weighted_sum(flats, factors, out=next(iter(ours), None))
            for k, grad in zip(bucket.members, bucket.views(flat), strict=True):
                if k in used:
                    late = totals[k]  # a reentrant checkpoint reaches a parameter more than once
                    totals[k] = grad if late is None else grad + late
        return totals


def _candidates(params: TensorList) -> list[tuple[Bucket, int]]:
    """The buckets come with their bytes, in the order in which backward usually fills them."""
    usable = params.trainable[::-1]
    tensors = params.part(usable)
    limit = min(BUCKET_BYTES, tensors.nbytes // _BUCKETS + 1)
    found = []
    for bucket in sorted(tensors.buckets(limit, GRADIENT_ALIGNMENT), key=lambda b: b.members[-1]):
        first = tensors[bucket.members[0]]
        if is_dense(first):
            size = (bucket.length or first.numel()) * first.itemsize
            found.append((replace(bucket, members=[usable[k] for k in bucket.members]), size))
    return found


class BucketSender:
    """A sender takes full buckets out of one replica's gradients, and starts their copies."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets
        self.sent: dict[int, AsyncCopy | Tensor] = {}  # by the bucket's position
        self.used: set[int] = set()  # the parameters that have a gradient in them

    @contextlib.contextmanager
    def sending(self, leaves: Sequence[Tensor]) -> Iterator[None]:
        """This context goes around the only backward pass over `leaves`."""
        # A layer's weight and bias come in either order.
        handles = [
            leaves[k].register_post_accumulate_grad_hook(partial(self._if_full, leaves, position))
            for position, bucket in enumerate(self._buckets[:-1])
            for k in bucket.members[-2:]
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def send_rest(self, sums: Gradients) -> None:
        for position, bucket in enumerate(self._buckets):
            members = bucket.members
            if position not in self.sent and self._send(position, [sums[k] for k in members]):
                for k in members:
                    sums[k] = None

    def discard(self) -> None:
        self.sent, self.used = {}, set()

    def _if_full(self, leaves: Sequence[Tensor], position: int, _: Tensor) -> None:
        members = self._buckets[position].members
        if position in self.sent or any(leaves[k].grad is None for k in reversed(members)):
            return
        if self._send(position, [leaves[k].grad for k in members]):
            for k in members:
                leaves[k].grad = None

    def _send(self, position: int, grads: Gradients) -> bool:
        bucket = self._buckets[position]
        present = {k: g for k, g in zip(bucket.members, grads, strict=True) if g is not None}
        if not present or not are_plain(grads):
            return False
        first = next(iter(present.values()))
        with torch.no_grad():
            flat = bucket.pack(grads, first.device) if bucket.slots else first.to(bucket.dtype)
            if not is_dense(flat):
                return False
            here = flat.device == bucket.device
            self.sent[position] = flat if here else AsyncCopy(flat, bucket.device)
        self.used.update(present)
        return True
