"""This module gives the results of sorted and trimmed pieces the caller's order and lengths."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.rules import OutputMismatchError, Piece
from balancedp.batch.tree import Path
from balancedp.comm.copies import send

Axes = Mapping[Path, Mapping[int, int]]  # for each output, the axis that a dimension runs along


@dataclass(frozen=True)
class Restorer:
    """A restorer knows which samples each piece had, and what was cut off them."""

    order: Sequence[int]  # the caller's index of each sample, piece after piece
    dropped: Mapping[int, Sequence[int]]  # columns of each axis, by the piece's start
    axes: Axes
    on_zeros_used: Callable[[Path], None] | None = None  # looking for that costs a host wait

    def items(self, items: Sequence[Any]) -> list[Any]:
        each = len(items) // len(self.order)
        places = sorted(range(len(self.order)), key=self.order.__getitem__)
        return [item for place in places for item in items[place * each : (place + 1) * each]]

    def tensor(self, path: Path, values: list[Tensor], pieces: Sequence[Piece], dim: int) -> Tensor:
        """The result is 0 where nothing was computed."""
        shapes, axes = set(), self.axes.get(path, {})
        for value, piece in zip(values, pieces, strict=True):
            shape = [
                n + self.dropped[piece.start][axes[d]] if d in axes else n
                for d, n in enumerate(value.shape)
            ]
            shape[dim] = shape[dim] // piece.size * len(self.order)
            shapes.add(torch.Size(shape))
        if len(shapes) > 1:
            raise OutputMismatchError(path)
        whole = shapes.pop()
        each = whole[dim] // len(self.order)
        rows = torch.tensor(self.order, device="cpu")[:, None] * each + torch.arange(
            each, device="cpu"
        )
        indices = send(rows.flatten(), values[0].device).split([v.shape[dim] for v in values])
        restored: Tensor = _Scatter.apply(whole, dim, indices, *values)
        if self.on_zeros_used is not None and restored.grad_fn is not None:
            pairs = zip(indices, values, strict=True)
            cut = [(d, own) for own, value in pairs for d in axes if value.shape[d] < whole[d]]
            report = partial(self.on_zeros_used, path)
            restored.grad_fn.register_prehook(partial(_check_unused, dim, cut, report))
        return restored


def _check_unused(
    dim: int, cut: Sequence[tuple[int, Tensor]], report: Callable[[], None], grads: Sequence[Any]
) -> None:
    """A loss that reads the padding reads its last column. `cut` has dimensions and their rows."""
    if cut and grads[0] is not None:
        last = [grads[0].narrow(d, -1, 1).index_select(dim, rows) for d, rows in cut]
        if torch.stack([each.nan_to_num(0, 0, 0).any() for each in last]).any():  # 0 * inf is NaN
            report()


def region(whole: Tensor, shape: Sequence[int], dim: int | None = None) -> Tensor:
    """This is the start of `whole` that has `shape`, but for the dimension `dim`."""
    return whole[tuple(slice(None if d == dim else n) for d, n in enumerate(shape))]


class _Scatter(torch.autograd.Function):
    """This node writes all pieces into one tensor. Autograd's own would copy that for each."""

    @staticmethod
    def forward(
        ctx: Any, shape: torch.Size, dim: int, indices: Sequence[Tensor], *values: Tensor
    ) -> Tensor:
        ctx.dim, ctx.indices, ctx.shapes = dim, indices, [value.shape for value in values]
        whole = values[0].new_zeros(shape)
        for rows, value in zip(indices, values, strict=True):
            region(whole, value.shape, dim).index_copy_(dim, rows, value)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.indices, ctx.shapes, strict=True)
        grads = (region(grad, shape, ctx.dim).index_select(ctx.dim, rows) for rows, shape in pairs)
        return None, None, None, *grads
