"""This module caches what need be worked out only once about tensors that every step uses."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from balancedp.comm.buckets import (
    ALIGNMENT,
    BUCKET_BYTES,
    ORDINARY,
    Bucket,
    Form,
    is_dense,
    kind_of,
    lay_out,
)

T = TypeVar("T")
_MOST_ANSWERS = 32
_outline = operator.attrgetter("dtype", "device", "requires_grad", "__class__", "layout")
_shape = operator.attrgetter("shape")


class TensorList(tuple[Tensor, ...]):
    """A tensor list is a tuple of tensors that remembers the answers to questions about them.

    The answers describe the tensors as they were when it was made, and never their values.
    """

    def __init__(self, _: Iterable[Tensor] = ()) -> None:
        self.ordinary = ORDINARY.issuperset(map(kind_of, self))
        self._outlines = list(map(_outline, self))
        # Lazy tensors have no shape, and sparse ones no strides.
        self._shapes = list(map(_shape, self)) if self.ordinary else []
        self._strides = list(map(Tensor.stride, self)) if self.ordinary else []
        self._answers: dict[Hashable, Any] = {}

    def is_current(self) -> bool:
        """Assigning to `.data` changes a tensor's form and keeps its identity."""
        return (
            self.ordinary
            and all(map(operator.eq, map(_outline, self), self._outlines))
            and all(map(operator.eq, map(_shape, self), self._shapes))
            and all(map(operator.eq, map(Tensor.stride, self), self._strides))
        )

    @cached_property
    def requires_grad(self) -> tuple[bool, ...]:
        return tuple(outline[2] for outline in self._outlines)

    @cached_property
    def trainable(self) -> tuple[int, ...]:
        return tuple(k for k, needed in enumerate(self.requires_grad) if needed)

    @cached_property
    def frozen(self) -> tuple[int, ...]:
        """These are the dense ones among those that take no gradient."""
        flags = enumerate(self.requires_grad)
        return tuple(k for k, needed in flags if not needed and is_dense(self[k]))

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        return {outline[0] for outline in self._outlines}

    @cached_property
    def devices(self) -> set[torch.device]:
        return {outline[1] for outline in self._outlines}

    @cached_property
    def nbytes(self) -> int:
        return bytes_of(self)

    @cached_property
    def wide_bytes(self) -> int:
        return sum(map(sum_bytes, self))

    def part(self, positions: tuple[int, ...]) -> "TensorList":
        return self.kept(positions, lambda: self._part(positions))

    def buckets(self, limit: int = BUCKET_BYTES, alignment: int = ALIGNMENT) -> Sequence[Bucket]:
        return self.kept(
            ("buckets", limit, alignment), lambda: lay_out(self.forms, limit, alignment)
        )

    def kept(self, question: Hashable, answer: Callable[[], T]) -> T:
        """The result is what `answer` returned when `question` was first asked."""
        found: T | None = self._answers.get(question)
        if found is None:
            if len(self._answers) >= _MOST_ANSWERS:
                self._answers.clear()
            found = self._answers[question] = answer()
        return found

    def _part(self, positions: tuple[int, ...]) -> "TensorList":
        part = TensorList(map(self.__getitem__, positions))
        if self.ordinary:  # the tensors may have been converted since
            part._outlines = [self._outlines[k] for k in positions]
            part._shapes = [self._shapes[k] for k in positions]
            part._strides = [self._strides[k] for k in positions]
        return part

    @cached_property
    def forms(self) -> tuple[Form, ...]:
        if not self.ordinary:
            return tuple(
                (t.shape, t.dtype, t.device, t.stride() if is_dense(t) else None) for t in self
            )
        rows = zip(self._shapes, self._outlines, self._strides, strict=True)
        return tuple((shape, outline[0], outline[1], strides) for shape, outline, strides in rows)


def sum_bytes(tensor: Tensor) -> int:
    """In a sum of gradients, each element counts as at least a float32."""
    return tensor.numel() * max(tensor.itemsize, 4)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Sparse tensors count as nothing, since their shape says little of their size."""
    return sum([t.nbytes for t in tensors if t.layout is torch.strided])
