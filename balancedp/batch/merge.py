"""This module pads a window's batches to one length, and makes one batch of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from balancedp.batch.padding import Follower, Padding
from balancedp.batch.roles import BatchLayout, Kind, Role
from balancedp.batch.split import Batch, Leaves
from balancedp.batch.window import WholeBatch
from balancedp.planning.lengths import Ints

_MOST_ELEMENTS = 1 << 22  # in a merged tensor, which is a copy
_OPTIONS = (bool, int, float, str, type(None))


class UnmergeableError(Exception):
    """The window's batches must run whole. The message says why, to follow "because"."""


@dataclass(frozen=True)
class Merge:
    """A merge records how many columns each row had, in each tensor with a second dimension."""

    widths: dict[str, Ints]

    def only_pads(self, padding: Padding, followers: frozenset[Follower]) -> bool:
        """This is true if all that was added is padding, and runs along one of `followers`."""
        by_axis: dict[int, Ints] = {}
        for name, dim, axis in followers:
            own = self.widths.get(name) if dim == 1 else None
            if own is None or (own != by_axis.setdefault(axis, own)).any():
                return False
            if (padding.lengths[axis] > own).any():
                return False
        names = {name for name, *_ in followers}
        return all(name in names or own.min() == own.max() for name, own in self.widths.items())


def merged(window: Sequence[WholeBatch], fill: Callable[[str], int]) -> tuple[Batch, Merge]:
    """The batches may differ only in their rows, and in the rows' lengths."""
    first, rows = window[0].batch, [each.rows for each in window]
    for position, each in enumerate(window):
        if flaw := _flaw(each, first):
            raise UnmergeableError(f"batches[{position}] {flaw}")
    columns = list(zip(*(each.batch.leaves for each in window), strict=True))
    by_rows = [_has_rows(column, rows) for column in columns]
    for name, cut, column in zip(first.names, by_rows, columns, strict=True):
        if not (cut or _is_shared(column)):
            raise UnmergeableError(
                f"{name!r} is neither one object in all of them, nor rows that can be padded and "
                f"stacked (at most {_MOST_ELEMENTS} elements, with no gradient)"
            )
    leaves: Leaves = list(first.leaves)
    widths = {}
    for k in np.flatnonzero(by_rows).tolist():
        name, tensors = first.names[k], columns[k]
        if tensors[0].dim() > 1:
            widths[name] = np.repeat([tensor.shape[1] for tensor in tensors], rows)
        leaves[k] = _stacked(tensors, fill(name))
    roles = tuple(Role(Kind.CUT if cut else Kind.SHARED) for cut in by_rows)
    return first.replaced(leaves, BatchLayout(sum(rows), roles)), Merge(widths)


def _flaw(whole: WholeBatch, first: Batch) -> str | None:
    if whole.batch.paths != first.paths:
        return "has other arguments than batches[0], or has them in another order"
    # Some models heed a packed row's documents only in a lone row.
    if positions := [name for name in whole.batch.names if "position" in name]:
        return f"has {positions[0]!r}, which may mark the documents of a packed row"
    if not whole.rows or whole.parsed(0).unreadable:
        return "has no rows that are known to be samples"
    return None if whole.batch.is_flat else "has a list of data"


def _has_rows(column: Sequence[Any], rows: Sequence[int]) -> bool:
    if any(type(t) is not Tensor or t.is_nested or not t.dim() or t.requires_grad for t in column):
        return False
    forms = {(t.dtype, t.device, t.layout, t.dim(), t.shape[1:] * (t.dim() != 2)) for t in column}
    alike = len(forms) == 1 and column[0].layout is torch.strided
    elements = sum(rows) * max(math.prod(t.shape[1:]) for t in column)
    return alike and [len(t) for t in column] == rows and elements <= _MOST_ELEMENTS


def _is_shared(column: Sequence[Any]) -> bool:
    first = column[0]
    is_option = type(first) in _OPTIONS
    return all(v is first or (is_option and type(v) is type(first) and v == first) for v in column)


def _stacked(tensors: Sequence[Tensor], fill: int) -> Tensor:
    if tensors[0].dim() != 2:
        return torch.cat(list(tensors))
    longest = max(tensor.shape[1] for tensor in tensors)
    fill *= tensors[0].dtype in (torch.int64, torch.int32)
    return torch.cat([F.pad(t, (0, longest - t.shape[1]), value=fill) for t in tensors])
