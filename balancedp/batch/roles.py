"""This module decides which arguments carry the batch, and which are shared."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.offsets import OffsetFinder
from balancedp.planning.plan import equal_split

Stated = int | str | None  # a value of `batch_dims`


class Kind(enum.Enum):
    """A kind says whether an argument is divided among the pieces, and how."""

    CUT = enum.auto()  # a tensor with the same number of rows for each sample
    ITEMS = enum.auto()  # a list with an item for each sample
    PARTS = enum.auto()  # a tensor with a part for each device
    SHARED = enum.auto()


@dataclass(frozen=True)
class Role:
    """A role is one leaf's kind, with the dimension and the rows by which it is divided."""

    kind: Kind
    dim: int = 0
    rows: int = 1  # for each sample, or for each device


@dataclass(frozen=True)
class BatchLayout:
    """A layout is what a call's arguments turned out to be: a batch size, and each leaf's role."""

    size: int
    roles: tuple[Role, ...]
    equal: bool = False  # two readings are possible, and they agree only on equal shards
    doubt: str | None = None  # why the call must be split as nn.DataParallel splits it
    packed: str | None = None  # why it cannot be split at all


class BatchParser:
    """A parser finds the batch in a call's arguments.

    It remembers the roles of earlier calls, so that a short last batch is not misread.
    """

    def __init__(self, devices: int, dim: int) -> None:
        self._devices, self._dim = devices, dim
        self._known: dict[str, tuple[Role, torch.Size]] = {}
        self._offsets = OffsetFinder()

    def read(
        self, names: Sequence[str], leaves: Sequence[Any], stated: Mapping[int, Stated]
    ) -> BatchLayout:
        """`stated` has what `batch_dims` says of the leaves, by position."""
        roles = [Role(Kind.SHARED)] * len(leaves)
        lengths: dict[int, int] = {}
        for k, leaf in enumerate(leaves):
            dim = stated.get(k, self._dim)
            if dim == "items":
                _check_items(names[k], leaf)
                roles[k], lengths[k] = Role(Kind.ITEMS), len(leaf)
            elif isinstance(dim, int) and isinstance(leaf, Tensor) and leaf.dim():
                if -leaf.dim() <= dim < leaf.dim():
                    roles[k], lengths[k] = Role(Kind.CUT, dim % leaf.dim()), leaf.shape[dim]
                elif k in stated or leaf.numel() > 1:
                    raise ValueError(
                        f"argument {names[k]!r} has shape {tuple(leaf.shape)}, so it cannot be "
                        f"split along dim={dim}. Correct dim, or give its batch dimension (None "
                        f"to share it) in batch_dims={{{names[k]!r}: ...}}."
                    )
        if not lengths:
            return BatchLayout(0, tuple(roles))
        unstated = [k for k in lengths if k not in stated]
        if (found := self._offsets.find(names, leaves, unstated)) is not None:
            why = (
                f"argument {names[found]!r} holds offsets into a packed batch, whose rows are not "
                "samples. To use every device, pass a padded batch, or a list of samples as "
                '"items" in batch_dims, and pack it in forward.'
            )
            return BatchLayout(1, (Role(Kind.SHARED),) * len(leaves), packed=why)

        first = self._set_aside(names, leaves, roles, lengths, set(stated))
        items = [k for k in lengths if roles[k].kind is Kind.ITEMS]
        divisors = [k for k, n in lengths.items() if n and lengths[first] % n == 0]
        anchor = items[0] if items else min(divisors, key=lengths.__getitem__, default=first)
        size = lengths[anchor] if all(lengths.values()) else 0
        doubt = None
        for k, length in lengths.items():
            if not size or length == size or (k not in items and length % size == 0):
                roles[k] = (
                    Role(roles[k].kind, roles[k].dim, length // size) if size else Role(Kind.SHARED)
                )
                continue
            problem = (
                f"argument {names[k]!r} has length {length}, but the batch has {size} samples "
                f"(from {names[anchor]!r}). Give its batch dimension, or None to share it, in "
                f"batch_dims={{{names[k]!r}: ...}}."
            )
            if k in stated or length % self._devices or 0 in equal_split(size, self._devices):
                raise ValueError(problem)
            roles[k], doubt = Role(Kind.PARTS, roles[k].dim, length // self._devices), problem

        if size not in (0, 1, self._devices) and doubt is None:
            if len(self._known) > 4096:
                self._known.clear()
            for k, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    self._known[names[k]] = roles[k], leaf.shape
        unsure = any(role.kind is Kind.PARTS or role.rows > 1 for role in roles)
        equal = size == self._devices and unsure and not stated and names[first] not in self._known
        return BatchLayout(size, tuple(roles), equal, doubt)

    def _set_aside(
        self,
        names: Sequence[str],
        leaves: Sequence[Any],
        roles: list[Role],
        lengths: dict[int, int],
        stated: set[int],
    ) -> int:
        """This takes shared tensors out of `lengths`, and returns a leaf that carries the batch."""
        devices = self._devices
        past = {k: self._known[names[k]] for k in lengths if names[k] in self._known}
        cut = {k: role.rows for k, (role, _) in past.items() if role.kind is Kind.CUT}

        def expanded(k: int) -> bool:
            strided = isinstance(leaves[k], Tensor) and leaves[k].layout == torch.strided
            return strided and lengths[k] == devices > 1 and not leaves[k].stride(roles[k].dim)

        # Beside a batch, an empty tensor is a placeholder, such as a memory not yet filled.
        if any(length > 1 or (length and k in cut) for k, length in lengths.items()):
            for k in [k for k, length in lengths.items() if not length and k not in stated]:
                roles[k] = Role(Kind.SHARED)
                del lengths[k]

        def rank(k: int) -> tuple[bool, ...]:
            if k in stated or k in cut:
                return False, roles[k].kind is not Kind.ITEMS, k not in stated, lengths[k] <= 1
            return True, k in past, expanded(k), lengths[k] == 1

        first = min(lengths, key=rank)
        batch = lengths[first]
        for k, length in list(lengths.items()):
            in_step = k in cut and first in cut and length * cut[first] == batch * cut[k]
            if k == first or k in stated or in_step:
                continue
            dim = roles[k].dim
            if length == 1 and batch != 1:
                roles[k] = Role(Kind.SHARED)
            elif (
                (k in past and past[k][0].kind is Kind.PARTS and past[k][1] == leaves[k].shape)
                or expanded(k)
                or (length == devices != batch and names[k] != "target")
                or _repeats(leaves[k], dim, devices, batch)
            ):
                roles[k] = Role(Kind.PARTS, dim, length // devices)
            else:
                continue
            del lengths[k]
        return first


def _check_items(name: str, leaf: Any) -> None:
    if not isinstance(leaf, list | tuple):
        raise TypeError(
            f'batch_dims says that {name!r} has "items", but it is a {type(leaf).__name__}. '
            "Pass a list with one item for each sample, or give a tensor's batch dimension."
        )


def _repeats(tensor: Tensor, dim: int, devices: int, batch: int) -> bool:
    """It does if it is one value repeated for each device, as in `torch.cat([value] * devices)`."""

    def alike(count: int) -> bool:
        first, *others = tensor.chunk(count, dim)
        return all(torch.equal(first, other) for other in others)

    length = tensor.shape[dim]
    if devices == 1 or not batch or length in (0, batch) or length % devices:
        return False
    if tensor.layout != torch.strided or not alike(devices):
        return False
    if length % batch and batch % length:
        return True
    # It could be cut too. Labels and positions repeat by nature, so only other values count.
    return tensor.is_floating_point() and not alike(min(batch, length))
