"""Sums the replicas' gradients on the devices that hold the originals."""

from collections.abc import Sequence

import torch
from torch import Tensor

from balancedp.reduce.dispatch import weighted_sum
from balancedp.transport.copies import send
from balancedp.transport.parcel import BUCKET_BYTES, Bucket, is_dense, make_buckets

Gradients = list[Tensor | None]
Weights = Sequence[float] | Tensor


def reduce_gradients(
    originals: Sequence[Tensor], replicas: Sequence[Gradients], weights: Weights
) -> Gradients:
    """For each original, the weighted sum of its gradients; None where no replica has one.

    It goes bucket by bucket and empties `replicas` on the way, so that staging stays small.
    """
    totals: Gradients = [None] * len(originals)
    unweighted = not isinstance(weights, Tensor) and list(weights) == [1]
    differentiable, packable = torch.is_grad_enabled(), []
    plain = all(is_plain(grad) for own in replicas for grad in own if grad is not None)
    for k, *grads in zip(range(len(originals)), *replicas, strict=False):
        first = grads[0]
        if first is None and all(grad is None for grad in grads):
            continue
        if unweighted and first.device == originals[k].device:
            same = first.dtype == originals[k].dtype
            totals[k] = first if same else first.to(originals[k].dtype)
        elif differentiable or not (plain or all(g is None or is_plain(g) for g in grads)):
            totals[k] = _sum_in_torch(originals[k], grads, weights)
        else:
            packable.append(k)
    dense = [originals[k] for k in packable]
    # A small model must not need several times its size for staging.
    limit = min(BUCKET_BYTES, max(1 << 20, sum(t.numel() * t.itemsize for t in dense) // 4))
    for bucket in make_buckets(dense, limit):
        members = [packable[position] for position in bucket.members]
        rows = [[gradients[k] for k in members] for gradients in replicas]
        if bucket.slots:
            sums = bucket.views(_sum_bucket(bucket, rows, weights))
        else:
            sums = [_sum_alone(originals[members[0]], [row[0] for row in rows], weights, limit)]
        for k, total in zip(members, sums, strict=True):
            totals[k] = total
        for gradients in replicas:
            for k in members:
                gradients[k] = None
    return totals


def is_plain(grad: Tensor) -> bool:
    return type(grad) is Tensor and torch._C._has_storage(grad)  # not sparse, and not batched


def chosen(weights: Weights, places: list[int], device: torch.device) -> Weights:
    if not isinstance(weights, Tensor):
        return [weights[place] for place in places]
    if len(places) < len(weights):
        weights = torch.stack([weights[place] for place in places])
    return send(weights, device)


def _sum_bucket(bucket: Bucket, rows: list[Gradients], weights: Weights) -> Tensor:
    places, flats = [], []
    for place, row in enumerate(rows):
        first = next((grad for grad in row if grad is not None), None)
        if first is not None:
            places.append(place)
            flats.append(send(bucket.pack(row, first.device), bucket.device))
    return weighted_sum(flats, chosen(weights, places, bucket.device), out=flats[0])


def _sum_alone(original: Tensor, grads: Gradients, weights: Weights, limit: int) -> Tensor:
    """One large tensor, in slices of `limit` bytes."""
    places = [place for place, grad in enumerate(grads) if grad is not None]
    present = [grad for grad in grads if grad is not None]
    if not is_dense(original) or not original.numel():
        return _sum_in_torch(original, grads, weights)
    total = torch.empty_like(original, requires_grad=False)
    factors = chosen(weights, places, total.device)
    rows = max(1, len(total) * limit // total.nbytes)
    for start in range(0, len(total), rows):
        parts = [send(grad[start : start + rows].to(total.dtype), total.device) for grad in present]
        weighted_sum(parts, factors, out=total[start : start + rows])
    return total


def _sum_in_torch(original: Tensor, grads: Gradients, weights: Weights) -> Tensor:
    """For gradients that are sparse, or that autograd must differentiate again."""
    places = [place for place, grad in enumerate(grads) if grad is not None]
    parts = [send(grad.to(original.dtype), original.device) for grad in grads if grad is not None]
    if len({part.layout for part in parts}) > 1:
        parts = [part.to_dense() for part in parts]
    return weighted_sum(parts, chosen(weights, places, original.device))
