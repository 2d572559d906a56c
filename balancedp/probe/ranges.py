"""This module checks an operation's indices before it runs.

On CUDA an index out of range is a device-side assert, which ends the context. A probe meets such
indices in sound code, where a few samples have positions in the whole batch as their targets.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

Arguments = Mapping[str, Any]  # by their names in the schema


class _Range(NamedTuple):
    """A range says that `values` must lie between `low` and `high`, or else be `ignored`."""

    values: Tensor
    low: int
    high: int
    ignored: int | None = None


def is_checked(operation: str) -> bool:
    return operation in _RANGES


def check_ranges(operation: str, named: Arguments) -> None:
    """This raises IndexError where a kernel would assert. It makes the host wait."""
    tensors = [value for value in named.values() if isinstance(value, Tensor)]
    if any(t.is_meta or t.is_nested or t.layout is not torch.strided for t in tensors):
        return
    for values, low, high, ignored in _RANGES[operation](named):
        if not values.numel():
            continue
        # Comparing with a Python number would wrap it around in a narrow type.
        wide = values if values.is_floating_point() else values.long()
        outside = ~((wide >= low) & (wide <= high))  # NaN too
        if ignored is not None:
            outside &= wide != ignored
        if outside.any():
            raise IndexError(
                f"{wide[outside][0].item()} is out of bounds for {operation}, which here takes "
                f"{low} to {high}."
            )


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.size(dim) if tensor.dim() else 1


def _subscripts(named: Arguments) -> Iterator[_Range]:
    dim = 0
    for index in named["indices"]:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dim += index.dim()  # torch checks a mask's shape on the host
            continue
        if index is not None and dim < named["self"].dim():
            size = named["self"].size(dim)
            yield _Range(index, -size, size - 1)
        dim += 1


def _along_dim(named: Arguments, *, wraps: bool = False) -> Iterator[_Range]:
    """With no `dim`, it indexes the flattened tensor. If it `wraps`, -1 is the last entry."""
    tensor, dim = named["self"], named.get("dim")
    size = tensor.numel() if dim is None else _size(tensor, dim)
    yield _Range(named.get("index", named.get("indices")), -size * wraps, size - 1)


def _rows(named: Arguments) -> Iterator[_Range]:
    yield _Range(named["indices"], 0, _size(named.get("weight", named.get("self")), 0) - 1)
    if "offsets" in named:
        yield _Range(named["offsets"], 0, named["indices"].numel())


def _labels(named: Arguments, *, ignored: int | None = None) -> Iterator[_Range]:
    scores, target = named["self"], named["target"]
    if not target.is_floating_point():
        classes = _size(scores, min(1, scores.dim() - 1))
        yield _Range(target, 0, classes - 1, named.get("ignore_index", ignored))


def _fused_labels(named: Arguments) -> Iterator[_Range]:
    if not named["target"].is_floating_point():
        yield _Range(named["target"], 0, len(named["linear_weight"]) - 1, named["ignore_index"])


def _one_hot(named: Arguments) -> Iterator[_Range]:
    classes = named.get("num_classes", -1)
    yield _Range(named["self"], 0, classes - 1 if classes > 0 else torch.iinfo(torch.int64).max)


def _unpooled(named: Arguments) -> Iterator[_Range]:
    yield _Range(named["indices"], 0, torch.Size(named["output_size"]).numel() - 1)


def _masked_source(named: Arguments) -> Iterator[_Range]:
    mask = torch.broadcast_tensors(named["self"], named["mask"])[1]
    yield _Range(mask.sum(), 0, named["source"].numel())


def _probabilities(named: Arguments) -> Iterator[_Range]:
    """A statistic of one sample is often NaN."""
    yield from (_Range(named[name], 0, 1) for name in ("self", "target"))


# By the name without outer underscores, so that in-place forms count too. Composite operations are
# here because inference mode hides their parts.
_GROUPS: dict[str, Callable[[Arguments], Iterator[_Range]]] = {
    "index index_put index_put_impl unsafe_index unsafe_index_put": _subscripts,
    "gather scatter scatter_add scatter_reduce": _along_dim,
    "index_select index_add index_copy index_reduce": _along_dim,
    "index_fill take put take_along_dim": partial(_along_dim, wraps=True),
    "embedding embedding_renorm embedding_bag embedding_bag_forward_only": _rows,
    "nll_loss_forward nll_loss2d_forward multi_margin_loss": _labels,
    "cross_entropy_loss nll_loss nll_loss2d nll_loss_nd": partial(_labels, ignored=-100),
    "multilabel_margin_loss multilabel_margin_loss_forward": partial(_labels, ignored=-1),
    "linear_cross_entropy_batch_chunked": _fused_labels,
    "linear_cross_entropy_batch_chunked_no_reduction": _fused_labels,
    "one_hot": _one_hot,
    "max_unpool2d max_unpool3d": _unpooled,
    "masked_scatter": _masked_source,
    "binary_cross_entropy": _probabilities,
}
_RANGES = {name: ranges for names, ranges in _GROUPS.items() for name in names.split()}
