"""Gradients that leave for the first device, bucket by bucket, while backward is still running."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from balancedp.comm.buckets import BUCKET_BYTES, Bucket, is_dense
from balancedp.comm.gradients import GRADIENT_ALIGNMENT, Coefficients, Gradients, are_plain, chosen
from balancedp.comm.side_streams import AsyncCopy
from balancedp.comm.tensor_list import TensorList
from balancedp.reduce.dispatch import weighted_sum

_BUCKETS = 4  # only the last one's copy is not hidden


def plan_convoy(originals: TensorList, first_device: torch.device, room: float) -> list[Bucket]:
    """Buckets of at most `room` bytes in all, in the order in which backward usually fills them."""
    if room <= 0:
        return []
    buckets = []
    for bucket, size in originals.kept("convoy", partial(_candidates, originals)):
        if size <= room and bucket.device == first_device:
            room -= size
            buckets.append(bucket)
    return buckets


def _candidates(originals: TensorList) -> list[tuple[Bucket, int]]:
    """Each with its bytes."""
    usable = originals.trainable[::-1]
    tensors = originals.part(usable)
    limit = min(BUCKET_BYTES, tensors.nbytes // _BUCKETS + 1)
    found = []
    for bucket in sorted(tensors.buckets(limit, GRADIENT_ALIGNMENT), key=lambda b: b.members[-1]):
        first = tensors[bucket.members[0]]
        if is_dense(first):
            size = (bucket.length or first.numel()) * first.itemsize
            found.append((replace(bucket, members=[usable[k] for k in bucket.members]), size))
    return found


class BucketSender:
    """One replica's buckets. What it takes is no longer among the replica's other gradients."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets
        self.loads: dict[int, AsyncCopy | Tensor] = {}  # by the bucket's position
        self.used: set[int] = set()  # the weights that have a gradient in them

    @contextlib.contextmanager
    def loading(self, leaves: Sequence[Tensor]) -> Iterator[None]:
        """Around the only backward pass over `leaves`."""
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

    def load_rest(self, sums: Gradients) -> None:
        for position, bucket in enumerate(self._buckets):
            if position not in self.loads and self._load(
                position, [sums[k] for k in bucket.members]
            ):
                for k in bucket.members:
                    sums[k] = None

    def discard(self) -> None:
        self.loads, self.used = {}, set()

    def _if_full(self, leaves: Sequence[Tensor], position: int, _: Tensor) -> None:
        members = self._buckets[position].members
        if position in self.loads or any(leaves[k].grad is None for k in reversed(members)):
            return
        if self._load(position, [leaves[k].grad for k in members]):
            for k in members:
                leaves[k].grad = None

    def _load(self, position: int, grads: Gradients) -> bool:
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
            self.loads[position] = flat if here else AsyncCopy(flat, bucket.device)
        self.used.update(present)
        return True


def unload(
    buckets: Sequence[Bucket],
    senders: Sequence[BucketSender],
    coefficients: Coefficients,
    totals: Gradients,
) -> None:
    """Adds the weighted sums to `totals`, in the replicas' order whichever arrived first."""
    used = set().union(*(sender.used for sender in senders))
    for position, bucket in enumerate(buckets):
        device_indices = [
            device_index for device_index, sender in enumerate(senders) if position in sender.loads
        ]
        loads = [senders[device_index].loads.pop(position) for device_index in device_indices]
        flats = [load if isinstance(load, Tensor) else load.receive() for load in loads]
        if not flats:
            continue
        # A gradient that was neither packed nor shipped may be another tensor's too.
        ours = [f for f, load in zip(flats, loads, strict=True) if bucket.slots or f is not load]
        factors = chosen(coefficients, device_indices, bucket.device)
        flat = weighted_sum(flats, factors, out=next(iter(ours), None))
        for k, grad in zip(bucket.members, bucket.views(flat), strict=True):
            if k in used:
                late = totals[k]  # a reentrant checkpoint reaches a weight more than once
                totals[k] = grad if late is None else grad + late
