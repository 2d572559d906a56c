"""This module gathers a batch's metrics, whose shards are not of the script's batch size."""

from typing import Any

import torch
from accelerate.utils import gather, gather_object, recursively_apply
from torch import Tensor
from torch.nn import functional as F

from balancedp.request.warn import Warn

UNWEIGHTED = (
    "The ranks' shards are unequal, so a plain mean of one value from each rank is not the "
    "batch's mean. Gather a value for each sample, such as loss.repeat(len(batch)), or reduce "
    "sums and counts. Gradients are not affected."
)
AFTER_ANOTHER_PASS = (
    "This rank's training batch only stands in for an empty shard, but its values are counted, "
    "since another loader has run meanwhile. That is right for a validation's totals. Gather the "
    "training batch's own values before validating."
)


def gather_unequal(data: Any, samples: int, usual: int, warn: Warn) -> Any:
    """This joins the ranks' rows in the global batch's order.

    This rank has `samples`, which is 0 for a stand-in. With equal shards it would have `usual`.
    """

    def joined(tensor: Tensor) -> Tensor:
        rows = tensor.detach().reshape(1) if tensor.dim() == 0 else tensor.detach()
        own = torch.tensor([[samples, len(rows), _is_repeated(rows, usual)]], device=rows.device)
        counts, lengths, repeats = gather(own).T.tolist()
        parts = gather(_padded(rows, max(lengths))).unflatten(0, (len(counts), max(lengths)))
        if all(repeats) and tensor.dim():
            return torch.cat([part[:1].expand(n) for part, n in zip(parts, counts, strict=True)])
        uneven = len(set(counts) - {0}) > 1
        if uneven and set(lengths) == {1} and rows.is_floating_point():
            warn("unweighted", UNWEIGHTED)
        kept = zip(parts, lengths, counts, strict=True)
        return torch.cat([part[:length] for part, length, count in kept if count])

    return recursively_apply(joined, data, error_on_other_type=True)


def for_all_devices(data: Any, batch_size: int, devices: int) -> Any:
    """One process's repeated loss stands for a batch on each device."""

    def widened(tensor: Tensor) -> Tensor:
        repeated = batch_size > 1 and _is_repeated(tensor, batch_size)
        return tensor.repeat(devices) if repeated else tensor

    return recursively_apply(widened, data)


def gather_objects(data: Any, samples: int) -> Any:
    """A stand-in adds nothing."""
    return gather_object(data if samples else [])


def only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _is_repeated(tensor: Tensor, batch_size: int) -> bool:
    """Scripts write `loss.repeat(batch_size)` to give each sample its batch's mean.

    Whole numbers are left out, since hits and counts are often equal by chance.
    """
    if tensor.shape != (batch_size,) or not tensor.is_floating_point():
        return False
    return bool((tensor == tensor[0]).all() & (tensor[0].frac() != 0))


def _padded(rows: Tensor, length: int) -> Tensor:
    return F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, length - len(rows)))
