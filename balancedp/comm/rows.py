"""This module picks the rows of an embedding that a shard looks up, and checks that it does."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from balancedp._torch_compat import storage_id, version_of

_DATA: Any = Tensor.data


class Rows(NamedTuple):
    """These are the rows of an embedding that one shard looks up. They may be on their way."""

    values: Tensor
    places: Tensor  # of each index, among the values
    wait: Callable[[], None]


class Indices:
    """The indices are one pass's own copy of the argument whose rows were sent."""

    def __init__(self, argument: Tensor) -> None:
        self._argument, self._first_version = argument, version_of(argument)
        self._stayed, argument.__class__ = False, _Unedited

    def cover(self, indices: Tensor) -> bool:
        """This is true if `indices` show the argument, and nothing can have written that."""
        argument = self._argument
        if not (self._stayed or type(argument) is _Unedited) or type(indices) not in (
            Tensor,
            _Unedited,
        ):
            return False
        same = storage_id(indices) == storage_id(argument) and indices.dtype == argument.dtype
        return same and version_of(argument) == self._first_version

    def close(self) -> None:
        """The pass is over, although a checkpoint may look the rows up again."""
        self._stayed, self._argument.__class__ = type(self._argument) is _Unedited, Tensor


class _Unedited(Tensor):
    """This tensor becomes an ordinary one once `.data` is used, whose writes no version shows."""

    __torch_function__ = nn.Parameter.__torch_function__

    @property
    def data(self) -> Tensor:
        _make_ordinary(self)
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        _make_ordinary(self)
        _DATA.__set__(self, value)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def _make_ordinary(tensor: Tensor) -> None:
    tensor.__class__ = Tensor


def rows_of(weight: Tensor, indices: Tensor) -> list[Tensor]:
    """The result has the weight's rows at `indices`, and a table of each index's place among them.

    Any other index leads to a row of NaN, so that a write which nothing saw gives no stale row.
    """
    wanted = indices.flatten().clamp(0, len(weight) - 1)  # forward may never look up the others
    rows = weight.new_empty(len(wanted) + 1, weight.shape[1])
    torch.index_select(weight.detach(), 0, wanted, out=rows[:-1])
    rows[-1].fill_(torch.nan)
    places = torch.full((len(weight),), len(wanted), dtype=torch.int32, device=weight.device)
    order = torch.arange(len(wanted), dtype=torch.int32, device=weight.device)
    return [rows, places.index_put_((wanted,), order)]


def dense_gradient(rows: Tensor, indices: Tensor, count: int, padding: int) -> Tensor:
    """The result is the gradient of an embedding of `count` rows, as autograd computes it."""
    dense: Tensor = torch.ops.aten.embedding_dense_backward(rows, indices, count, padding, False)
    return dense
