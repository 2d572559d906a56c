"""This module holds the batches of one forward_backward_many, which are dealt whole."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from balancedp.batch.roles import BatchLayout, BatchParser
from balancedp.batch.split import Batch, Leaves
from balancedp.batch.tree import tensors_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_MOST_BATCHES = 1 << 16
_PATCH = 768  # the pixels' values that cost about as much as a token
_FORMS = "a mapping of keywords, or a tuple of arguments whose last is the target of any loss_fn"


class Window(list[Arguments]):
    """A window is the only argument of a call that stands for forward_backward_many."""


@dataclass(frozen=True)
class WholeBatch:
    """This is one batch of a window. It counts as one sample, so that nothing cuts it."""

    batch: Batch
    rows: int  # the length of its first tensor
    tokens: float  # a measure of its work
    is_sequence: bool  # its first tensor has token ids, or a vector for each token
    _parsed: list[Batch] = field(default_factory=list)

    @classmethod
    def of(cls, batch: Batch, dim: int) -> "WholeBatch":
        batch.layout = BatchLayout(1, batch.layout.roles)
        batch.leaves = [_Movable(leaf) if _moves_itself(leaf) else leaf for leaf in batch.leaves]
        held = [leaf.tensors() if type(leaf) is _Movable else leaf for leaf in batch.leaves]
        tensors = [tensor for tensor in tensors_in(held) if tensor.dim() and not tensor.is_nested]
        if not tensors:
            return cls(batch, 1, 1.0, is_sequence=False)
        first = tensors[0]
        rows = first.shape[dim if -first.dim() <= dim < first.dim() else 0]
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        ids = [t.numel() for t in tensors if not t.is_floating_point() and t.dim() <= 2]
        vectors = (t.numel() / (_PATCH if t.dim() > 3 else max(t.shape[-1], 1)) for t in floats)
        tokens = max(1.0, max(ids, default=0) + sum(vectors))
        return cls(batch, rows, tokens, first.dim() == 2 + first.is_floating_point())

    def parsed(self, dim: int) -> Batch:
        """The result has its samples found. If it has none that can be cut, it is `unreadable`."""
        if not self._parsed:
            batch = copy.copy(self.batch)
            try:
                if any(type(leaf) is _Movable for leaf in batch.leaves):
                    raise ValueError("it holds an object whose rows are not known")
                batch.read(BatchParser(1, dim))
            except ValueError as error:
                batch.unreadable = str(error)
            if why := batch.unreadable or batch.layout.doubt or batch.layout.packed:
                batch = copy.copy(self.batch)
                batch.unreadable = why.partition(". ")[0]
            self._parsed.append(batch)
        return self._parsed[0]


class _Movable:
    """This box has an object, such as a batch of graphs, that only its own `to` can move."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def tensors(self) -> list[Tensor]:
        if isinstance(self.value, PackedSequence):
            return [self.value.data]
        fields = (
            self.value.to_dict()
            if hasattr(self.value, "to_dict")
            else getattr(self.value, "__dict__", {})
        )
        return tensors_in(fields)


def unboxed(leaves: Leaves, device: torch.device) -> Leaves:
    """Some objects move in place, so it is a copy that goes to `device`."""
    return [copy.copy(x.value).to(device) if type(x) is _Movable else x for x in leaves]


def _moves_itself(leaf: Any) -> bool:
    if isinstance(leaf, Tensor | nn.Module | type):
        return False
    return isinstance(leaf, PackedSequence) or callable(getattr(type(leaf), "to", None))


def window_of(batches: Any, *, has_loss_fn: bool, may_be_empty: bool = False) -> Window:
    """This checks the argument of forward_backward_many."""
    if isinstance(batches, Mapping | Tensor | str | bytes) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be a list of batches, got a {type(batches).__name__}. Each batch is "
            f"{_FORMS}. For one batch, pass [batch] or call forward_backward."
        )
    found = Window()
    for position, batch in enumerate(batches):
        if position == _MOST_BATCHES:
            raise ValueError(f"batches has more than {_MOST_BATCHES} batches. Pass one step's.")
        found.append(_arguments(position, batch, has_loss_fn))
    if not (found or may_be_empty):
        raise ValueError("batches is empty. Pass at least one batch, or skip this step.")
    return found


def _arguments(position: int, batch: Any, has_loss_fn: bool) -> Arguments:
    if isinstance(batch, Mapping) and batch and all(isinstance(key, str) for key in batch):
        return (), dict(batch)
    is_tuple = isinstance(batch, Sequence) and not isinstance(batch, str | bytes | PackedSequence)
    if is_tuple and len(batch) > has_loss_fn:
        return (tuple(batch[:-1]), {"target": batch[-1]}) if has_loss_fn else (tuple(batch), {})
    what = f"a {type(batch).__name__}"
    if isinstance(batch, Mapping):
        what += f" with the keys {list(batch)[:8]}"
    elif is_tuple:
        what += f" of length {len(batch)}"
    raise TypeError(f"batches[{position}] is {what}. Make each batch {_FORMS}.")
