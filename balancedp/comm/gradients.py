"""This module sums the replicas' gradients on the devices that hold the originals."""

from collections.abc import Sequence

import torch
from torch import Tensor

from balancedp._torch_compat import (
    has_grad_hook,
    has_post_accumulate_hook,
    has_storage,
    shares_memory,
)
from balancedp.comm.buckets import BUCKET_BYTES, Bucket, is_dense
from balancedp.comm.copies import send
from balancedp.comm.tensor_list import TensorList
from balancedp.reduce.dispatch import weighted_sum

Gradients = list[Tensor | None]
Coefficients = Sequence[float] | Tensor
GRADIENT_ALIGNMENT = 16  # bytes; an optimizer's elementwise kernels load no more at once


def reduce_gradients(
    originals: TensorList, replicas: Sequence[Gradients], coefficients: Coefficients
) -> Gradients:
    """Each original gets the weighted sum of its gradients, or None where no replica has one.

    It goes bucket by bucket and empties `replicas` on the way, so that staging stays small.
    """
    totals: Gradients = [None] * len(originals)
    packable = tuple(_sum_odd_ones(originals, replicas, coefficients, totals))
    dense = originals.part(packable)
    limit = _bucket_limit(dense.nbytes)
    for bucket in dense.buckets(limit, GRADIENT_ALIGNMENT):
        members = [packable[position] for position in bucket.members]
        rows = [[gradients[k] for k in members] for gradients in replicas]
        if bucket.slots:
            sums = bucket.views(_sum_bucket(bucket, rows, coefficients))
        else:
            sums = [
                _sum_alone(originals[members[0]], [row[0] for row in rows], coefficients, limit)
            ]
        for k, total in zip(members, sums, strict=True):
            totals[k] = total
        for gradients in replicas:
            for k in members:
                gradients[k] = None
    return totals


def staging_bytes(gradient_bytes: int, replicas: int) -> int:
    """Each replica's bucket waits beside the sums, and a sum in plain torch needs one more."""
    return min(gradient_bytes, _bucket_limit(gradient_bytes)) * (replicas + 1)


def _bucket_limit(gradient_bytes: int) -> int:
    """A small model must not need several times its size for staging."""
    return min(BUCKET_BYTES, max(1 << 20, gradient_bytes // 4))


def _sum_odd_ones(
    originals: TensorList,
    replicas: Sequence[Gradients],
    coefficients: Coefficients,
    totals: Gradients,
) -> list[int]:
    """This fills in the totals that need no bucket or fit in none.

    It returns the other positions.
    """
    count = len(originals)
    reached = {k for own in replicas for k, grad in enumerate(own[:count]) if grad is not None}
    unweighted = not isinstance(coefficients, Tensor) and list(coefficients) == [1]
    differentiable, packable = torch.is_grad_enabled(), []
    plain = not differentiable and all(map(are_plain, replicas))
    if plain and not unweighted:
        return sorted(reached)
    for k in sorted(reached):
        grads, original = [own[k] for own in replicas], originals[k]
        first = grads[0]
        if unweighted and first is not None and first.device == original.device:
            totals[k] = first if first.dtype == original.dtype else first.to(original.dtype)
        elif differentiable or not (plain or are_plain(grads)):
            totals[k] = _sum_in_torch(original, grads, coefficients)
        else:
            packable.append(k)
    return packable


def has_own_node(tensor: Tensor) -> bool:
    """Backward must not visit such a parameter if no pass used it: a hook would get None."""
    return has_grad_hook(tensor) or has_post_accumulate_hook(tensor) or not tensor.is_leaf


def are_plain(grads: Gradients) -> bool:
    """Plain gradients are neither sparse nor batched."""
    present = [grad for grad in grads if grad is not None]
    return {Tensor}.issuperset(map(type, present)) and all(map(has_storage, present))


def can_overwrite(grad: Tensor) -> bool:
    """This is true of a plain gradient whose memory no other tensor has."""
    return are_plain([grad]) and not shares_memory(grad)


def chosen(
    coefficients: Coefficients, device_indices: list[int], device: torch.device
) -> Coefficients:
    if not isinstance(coefficients, Tensor):
        return [coefficients[k] for k in device_indices]
    if len(device_indices) < len(coefficients):
        coefficients = torch.stack([coefficients[k] for k in device_indices])
    return send(coefficients, device)


def _sum_bucket(bucket: Bucket, rows: list[Gradients], coefficients: Coefficients) -> Tensor:
    indices, flats = [], []
    for device_index, row in enumerate(rows):
        first = next((grad for grad in row if grad is not None), None)
        if first is not None:
            indices.append(device_index)
            flats.append(send(bucket.pack(row, first.device), bucket.device))
    return weighted_sum(flats, chosen(coefficients, indices, bucket.device), out=flats[0])


def _sum_alone(
    original: Tensor, grads: Gradients, coefficients: Coefficients, limit: int
) -> Tensor:
    """This sums one large tensor, in slices of `limit` bytes."""
    indices = [k for k, grad in enumerate(grads) if grad is not None]
    present = [grad for grad in grads if grad is not None]
    if not is_dense(original) or not original.numel():
        return _sum_in_torch(original, grads, coefficients)
    total = torch.empty_like(original, requires_grad=False)
    factors = chosen(coefficients, indices, total.device)
    rows = max(1, len(total) * limit // total.nbytes)
    for start in range(0, len(total), rows):
        parts = [send(grad[start : start + rows].to(total.dtype), total.device) for grad in present]
        weighted_sum(parts, factors, out=total[start : start + rows])
    return total


def _sum_in_torch(original: Tensor, grads: Gradients, coefficients: Coefficients) -> Tensor:
    """This serves gradients that are sparse, or that autograd must differentiate again."""
    indices = [k for k, grad in enumerate(grads) if grad is not None]
    parts = [send(grad.to(original.dtype), original.device) for grad in grads if grad is not None]
    if len({part.layout for part in parts}) > 1:
        parts = [part.to_dense() for part in parts]
    return weighted_sum(parts, chosen(coefficients, indices, original.device))
