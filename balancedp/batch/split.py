"""This module holds one call's arguments, and cuts pieces from them."""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from balancedp.batch.flatten import FlatArguments, holds_batch, is_graph_batch
from balancedp.batch.roles import BatchLayout, BatchParser, Kind, Role, Stated
from balancedp.batch.traits import KeyFilter, trait
from balancedp.batch.tree import Path, dotted, is_cache, tensors_in
from balancedp.comm.copies import send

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
        self._batch_dims = {self.spelled(str(key)): value for key, value in batch_dims.items()}
        self._items = [name for name, dim in self._batch_dims.items() if dim == "items"]
        self._flat = FlatArguments(self._template, self._is_items, self._leads_to_items)
        self.paths = self._flat.paths
        self.leaves: Leaves = self._flat.leaves
        self.names = [self.spelled(dotted(path)) for path in self.paths]
        self.layout = BatchLayout(0, (Role(Kind.SHARED),) * len(self.leaves))
        self._sample_keys: set[Path] = set()  # the paths that end in one
        self.unreadable: str | None = None  # the error of a `read` that the caller got over

    def find_sample_keys(self, keys: KeyFilter) -> None:
        """This finds the dicts' keys that change from call to call, such as the samples' ids."""
        for path, (container, contents) in self._flat.containers.items():
            if path and isinstance(container, Mapping):
                changing = keys.changing(self._general(path), frozenset(contents))
                self._sample_keys.update((*path, key) for key in changing)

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

    @property
    def is_flat(self) -> bool:
        """This is true if all values are leaves, and no list of data may have one for each row."""
        listed = (
            any(isinstance(key, int) for key in path[1:]) and not isinstance(leaf, Tensor)
            for path, leaf in zip(self.paths, self.leaves, strict=True)
        )
        return not (self._flat.abridged or any(listed))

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
        found: dict[str, Hashable] = {}
        by_sample: set[Hashable] = set()
        for path, name, leaf, role in entries:
            general = self._general(path)
            if isinstance(leaf, Tensor):
                form = role.kind, leaf.dtype, leaf.dim(), leaf.requires_grad
                if general is path:
                    found[name] = form
                else:
                    by_sample.add((general, form))
            # What a list holds is data, such as file names, and so is what a sample's key does.
            elif general is path and not any(isinstance(key, int) for key in path[1:]):
                found[name] = trait(leaf)
        return frozenset([*found, *by_sample]), tuple(found[name] for name in sorted(found))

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
            name = self.spelled(dotted(path))
            if name in self._batch_dims or isinstance(value, Tensor | torch.nn.Module):
                continue
            if self._general(path) is not path:
                continue  # no name in batch_dims could refer to it
            if _looks_like_items(value, self.size):
                return name, f"pass batch_dims={{{name!r}: 'items'}}"
            if path in self._flat.containers:
                pending += [((*path, k), v) for k, v in self._flat.containers[path][1].items()]
                continue
            arrays = [value, *getattr(value, "__dict__", {}).values()]
            shapes = [a.shape for a in arrays if isinstance(a, Tensor | np.ndarray)]
            if any(shape[:1] == (self.size,) for shape in shapes):
                return name, "make it a tensor, a dict or a dataclass"
        return None

    def with_leaves(self, leaves: Leaves) -> "Batch":
        other = copy.copy(self)
        other.leaves = leaves
        return other

    def replaced(self, leaves: Leaves, layout: BatchLayout) -> "Batch":
        """The result is another call of the same form."""
        args, kwargs = self.arguments(leaves)
        other = Batch(args, kwargs, list(self._names.values()), {})
        other.layout = layout
        return other

    def reordered(self, order: Sequence[int]) -> "Batch":
        """The result has these samples, in this order."""

        @functools.cache
        def rows(each: int, device: torch.device) -> Tensor:
            found = [k * each + j for k in order for j in range(each)]
            return send(torch.tensor(found, dtype=torch.long, device="cpu"), device)

        def taken(leaf: Any, role: Role) -> Any:
            if role.kind is Kind.ITEMS:
                return type(leaf)(leaf[k] for k in order)
            cut = role.kind is Kind.CUT
            return leaf.index_select(role.dim, rows(role.rows, leaf.device)) if cut else leaf

        return self.with_leaves(list(map(taken, self.leaves, self.layout.roles)))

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
        built = dict(self._template) if leaves is self.leaves else self._flat.rebuilt(leaves)
        args = tuple(built.pop(position) for position in range(self._count))
        return args, built

    def spelled(self, name: str) -> str:
        """Where a dotted name starts with a position, the parameter's name replaces it."""
        head, dot, rest = name.partition(".")
        return self._names.get(int(head), head) + dot + rest if head.isdecimal() else name

    def _is_items(self, path: Path) -> bool:
        return bool(self._items) and self.spelled(dotted(path)) in self._items

    def _leads_to_items(self, path: Path) -> bool:
        return any(name.startswith(f"{self.spelled(dotted(path))}.") for name in self._items)

    def _general(self, path: Path) -> Path:
        """This puts "*" for each sample's key. It returns `path` itself if there is none."""
        if not self._sample_keys:
            return path
        marks = [path[: k + 1] in self._sample_keys for k in range(len(path))]
        pairs = zip(marks, path, strict=True)
        return tuple("*" if mark else key for mark, key in pairs) if any(marks) else path


def _looks_like_items(value: Any, size: int) -> bool:
    if type(value) is tuple:  # a DataLoader collates strings into one; numbers are likely a shape
        return len(value) == size and all(map(isinstance, value, repeat(str)))
    return isinstance(value, list) and len(value) == size and not holds_batch([value])


def _refuse_uncuttable(name: str, leaf: Any) -> None:
    """These hold a batch that cutting would scramble, and that sharing would repeat."""
    if isinstance(leaf, PackedSequence):
        raise ValueError(
            f"argument {name!r} is a PackedSequence, whose rows are not samples. Pass the padded "
            "tensor and the lengths, and pack in forward."
        )
    edges = isinstance(leaf, Tensor) and name.endswith("edge_index") and leaf.shape[:1] == (2,)
    if edges or is_graph_batch(type(leaf)):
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
