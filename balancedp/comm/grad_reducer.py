"""This module sums the replicas' gradients on their owners, bucket by bucket as they arrive."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from balancedp.comm.bucket_sender import BucketSender
from balancedp.comm.buckets import Bucket
from balancedp.comm.copies import send
from balancedp.comm.gradients import Coefficients, Gradients, are_plain, chosen, reduce_gradients
from balancedp.comm.param_groups import ParamGroup, bucket_bytes
from balancedp.comm.tensor_list import TensorList
from balancedp.hardware.timer import Timer
from balancedp.reduce.dispatch import weighted_sum


def early_buckets(
    groups: Sequence[ParamGroup],
    rooms: dict[torch.device, float],
    favoured: Collection[int] = (),
    without: Collection[int] = (),
) -> list[list[Bucket]]:
    """The result has each group's buckets that may leave during backward, in that pass's order.

    `rooms` has the bytes of one replica's gradients that may wait on each owner, and is used up.
    The parameters at the `favoured` positions get room first, and those `without` get none.
    """
    buckets, granted = [bucket for group in groups[::-1] for bucket in group.gradients], set[int]()
    for bucket in sorted(buckets, key=lambda each: each.members[0] not in favoured):
        size = bucket_bytes(bucket)
        if size <= rooms.get(bucket.device, -1) and not any(k in without for k in bucket.members):
            rooms[bucket.device] -= size
            granted.add(id(bucket))
    found = ([each for each in group.gradients if id(each) in granted] for group in groups[::-1])
    return list(filter(None, found))


class GradReducer:
    """A reducer makes one backward pass's weighted sums.

    It adds in the replicas' order, whichever arrives first and in whatever form.
    """

    def __init__(
        self, params: TensorList, buckets: Sequence[Bucket], devices: Sequence[torch.device]
    ) -> None:
        """`devices` has each replica's."""
        self._params, self._buckets = params, buckets
        self.senders = [BucketSender(buckets, device) for device in devices]

    @property
    def has_arrivals(self) -> bool:
        return any(sender.sent or sender.rows for sender in self.senders)

    def reduce(
        self, replicas: Sequence[Gradients], coefficients: Coefficients, timer: Timer | None = None
    ) -> Gradients:
        """`replicas` have the gradients that no sender took, and are emptied.

        `timer` runs for the sums that need not wait for the last arrival.
        """
        senders, early = self.senders, dict[int, Tensor]()
        sent = {position for sender in senders for position in (*sender.sent, *sender.rows)}
        by_rows = {position for sender in senders for position in sender.rows}
        order = sorted(sent, key=lambda position: (position in by_rows, position))
        for position in order:
            bucket = self._buckets[position]
            used = {k for sender in senders for k in sender.members_sent(position)}
            used.update(k for own in replicas for k in bucket.members if own[k] is not None)
            arrivals = [sender.receive(position) for sender in senders]
            if timer is not None and position != order[-1]:
                timer.start()
            flats = [
                _completed(bucket, arrival(), own)
                for arrival, own in zip(arrivals, replicas, strict=True)
            ]
            indices = [k for k, flat in enumerate(flats) if flat is not None]
            present = [flat for flat in flats if flat is not None]
            # A gradient that was neither packed nor copied may be another tensor's too.
            ours = [flats[k] for k in indices if bucket.slots or senders[k].device != bucket.device]
            total = weighted_sum(present, chosen(coefficients, indices, bucket.device), out=ours[0])
            if timer is not None:
                timer.stop()
            pairs = zip(bucket.members, bucket.views(total), strict=True)
            early.update((k, grad) for k, grad in pairs if k in used)
        totals = reduce_gradients(self._params, replicas, coefficients)
        for k, grad in early.items():
            odd = totals[k]
            totals[k] = grad if odd is None else grad + odd
        return totals


def _completed(bucket: Bucket, arrived: Tensor | None, own: Gradients) -> Tensor | None:
    """The result is one replica's whole bucket on its owner. It takes the rest from `own`."""
    late = [own[k] for k in bucket.members]
    first = next((grad for grad in late if grad is not None), None)
    if first is None or not are_plain(late):
        return arrived
    for k in bucket.members:
        own[k] = None
    flat = bucket.pack(late, first.device) if bucket.slots else first.to(bucket.dtype)
    flat = send(flat, bucket.device)
    return flat if arrived is None else arrived.add_(flat)
