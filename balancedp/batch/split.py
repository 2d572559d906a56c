"""This module holds one call's arguments, and cuts pieces from them."""

import contextlib
import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from balancedp.batch.roles import BatchLayout, BatchParser, Kind, Role, Stated
from balancedp.batch.traits import trait
from balancedp.batch.tree import Path, dotted, is_cache, parts, tensors_in, transform, walk

BatchDims = Mapping[str | int, Stated]
Leaves = list[Any]
Span = tuple[int, int]  # the first sample, and how many


def positional_names(forward: Callable[..., Any]) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):  # a builtin has no signature
        parameters = inspect.signature(forward).parameters.values()
        return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return []


class Batch:
    """A batch is a call's arguments as a flat list of leaves, each with its role."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        names: Sequence[str],
        batch_dims: BatchDims,
    ) -> None:
        """`names` are those of `forward`'s positional parameters."""
        self._count = len(args)
        self._template: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        self._names = dict(enumerate(names))
        self._batch_dims = {self._spelled(str(key)): value for key, value in batch_dims.items()}
        self._whole = self._is_items if "items" in batch_dims.values() else None
        found = list(walk(self._template, whole=self._whole))
        self.paths = [path for path, _ in found]
        self.leaves: Leaves = [leaf for _, leaf in found]
        self.names = [self._spelled(dotted(path)) for path in self.paths]
        self.layout = BatchLayout(0, (Role(Kind.SHARED),) * len(found))
        self.unreadable: str | None = None  # the error of a `read` that the caller got over

    def read(self, parser: BatchParser) -> None:
        """This finds the batch in the arguments. Until then everything counts as shared."""
        stated: dict[int, Stated] = {}
        for k, name in enumerate(self.names if self._batch_dims else ()):
            keys = [key for key in self._batch_dims if f"{name}.".startswith(f"{key}.")]
            if keys and self.leaves[k] is not None:
                stated[k] = self._batch_dims[max(keys, key=len)]
        for k, (name, leaf) in enumerate(zip(self.names, self.leaves, strict=True)):
            if k not in stated:
                _refuse_uncuttable(name, leaf)
        self.layout = parser.read(self.names, self.leaves, stated)

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def divisible(self) -> bool:
        return any(role.kind in (Kind.CUT, Kind.ITEMS) for role in self.layout.roles)

    def why_unsized(self) -> str | None:
        """The answer is None where `size` is the true number of samples, 0 included."""
        if self.unreadable or self.size:
            return self.unreadable or self.layout.doubt
        lists = (value for value in self._template.values() if isinstance(value, list | tuple))
        if not all(lists) or any(not tensor.numel() for tensor in tensors_in(self.leaves)):
            return None
        return 'no argument is a tensor. Name the list of samples in batch_dims={...: "items"}.'

    def signature(self) -> Hashable:
        """A signature is what must stay the same for the module's results to keep their meaning."""
        entries = zip(self.paths, self.names, self.leaves, self.layout.roles, strict=True)
        found = {
            name: (role.kind, leaf.dtype, leaf.dim(), leaf.requires_grad)
            if isinstance(leaf, Tensor)
            else trait(leaf)
            for path, name, leaf, role in entries
            # What a list holds is data, such as file names.
            if isinstance(leaf, Tensor) or not any(isinstance(key, int) for key in path[1:])
        }
        return frozenset(found), tuple(found[name] for name in sorted(found))

    def sample_shape(self) -> tuple[float, ...]:
        """The result counts the elements that a sample has in each argument that is cut."""
        return tuple(
            max(1.0, sum(t.numel() for t in tensors_in(leaf)) / max(self.size, 1))
            for leaf, role in zip(self.leaves, self.layout.roles, strict=True)
            if role.kind in (Kind.CUT, Kind.ITEMS)
        )

    def sample_bytes(self) -> float:
        pairs = zip(self.leaves, self.layout.roles, strict=True)
        cut = [leaf for leaf, role in pairs if role.kind in (Kind.CUT, Kind.ITEMS)]
        return sum(math.prod(t.shape) * t.itemsize for t in tensors_in(cut)) / max(self.size, 1)

    def suspect(self) -> tuple[str, str] | None:
        """A suspect is a shared argument that seems to hold the batch.

        The result is its name, and how to split it.
        """
        pending: list[tuple[Path, Any]] = [((key,), v) for key, v in self._template.items()]
        while pending and self.size > 1:
            path, value = pending.pop()
            name = self._spelled(dotted(path))
            if name in self._batch_dims or isinstance(value, Tensor | torch.nn.Module):
                continue
            contents = parts(value)
            if contents is None:
                arrays = [value, *getattr(value, "__dict__", {}).values()]
                shapes = [a.shape for a in arrays if isinstance(a, Tensor | np.ndarray)]
                if any(shape[:1] == (self.size,) for shape in shapes):
                    return name, "make it a tensor, a dict or a dataclass"
            elif len(contents) == self.size and _looks_like_items(value):
                return name, f"pass batch_dims={{{name!r}: 'items'}}"
            else:
                pending += [((*path, key), item) for key, item in contents.items()]
        return None

    def shard(self, device: int, start: int, size: int) -> Leaves:
        """A shard is the leaves for the device at this position in the list."""
        return [
            leaf.narrow(role.dim, device * role.rows, role.rows)
            if role.kind is Kind.PARTS
            else _cut(leaf, role, start, size)
            for leaf, role in zip(self.leaves, self.layout.roles, strict=True)
        ]

    def piece(self, shard: Leaves, start: int, size: int) -> Leaves:
        """A piece is some of a shard's samples, counted from the shard's start."""
        roles = self.layout.roles
        return [_cut(leaf, role, start, size) for leaf, role in zip(shard, roles, strict=True)]

    def select(self, spans: Sequence[Span], only: str | None = None) -> Leaves:
        """This makes one piece of these samples.

        With `only`, the other arguments' leaves are None.
        """
        columns = zip(*(self.shard(0, *span) for span in spans), strict=True)
        picked: Leaves = []
        for path, column, role in zip(self.paths, columns, self.layout.roles, strict=True):
            if only not in (None, path[0]):
                picked.append(None)
            elif role.kind is Kind.CUT:
                picked.append(torch.cat(column, role.dim))
            elif role.kind is Kind.ITEMS:
                picked.append(type(column[0])(item for items in column for item in items))
            else:
                picked.append(column[0])
        return picked

    def arguments(self, leaves: Leaves) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """This rebuilds the call's `args` and `kwargs` with other leaves."""
        remaining, built = iter(leaves), dict(self._template)
        if leaves is not self.leaves:
            built = transform(built, lambda *_: next(remaining), whole=self._whole)
        args = tuple(built.pop(position) for position in range(self._count))
        return args, built

    def _spelled(self, name: str) -> str:
        """Where a dotted name starts with a position, the parameter's name replaces it."""
        head, dot, rest = name.partition(".")
        return self._names.get(int(head), head) + dot + rest if head.isdecimal() else name

    def _is_items(self, path: Path) -> bool:
        return self._batch_dims.get(self._spelled(dotted(path))) == "items"


def _looks_like_items(value: Any) -> bool:
    if type(value) is tuple:  # a DataLoader collates strings into one; numbers are likely a shape
        return all(isinstance(item, str) for item in value)
    return isinstance(value, list) and not tensors_in(value)


def _refuse_uncuttable(name: str, leaf: Any) -> None:
    """These hold a batch that cutting would scramble, and that sharing would repeat."""
    if isinstance(leaf, PackedSequence):
        raise ValueError(
            f"argument {name!r} is a PackedSequence, whose rows are not samples. Pass the padded "
            "tensor and the lengths, and pack in forward."
        )
    edges = isinstance(leaf, Tensor) and name.endswith("edge_index") and leaf.shape[:1] == (2,)
    if edges or any(hasattr(type(leaf), mark) for mark in ("num_graphs", "batch_num_nodes")):
        raise ValueError(
            f"argument {name!r} belongs to a batch of graphs, whose rows are not samples. Pass a "
            'list of graphs, name it "items" in batch_dims, and collate in forward. For one '
            f"graph that all samples share, pass batch_dims={{{name!r}: None}}."
        )
    if is_cache(leaf):
        raise ValueError(
            f"argument {name!r} is an empty cache, which every piece would fill at once. Pass "
            "None, and use the cache that the call returns."
        )


def _cut(leaf: Any, role: Role, start: int, size: int) -> Any:
    if role.kind is Kind.ITEMS:
        return leaf[start : start + size]
    if role.kind is not Kind.CUT or size * role.rows == leaf.shape[role.dim]:
        return leaf
    narrow = leaf.narrow if leaf.layout == torch.strided else leaf.narrow_copy
    return narrow(role.dim, start * role.rows, size * role.rows)
