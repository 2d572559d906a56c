"""This module finds what a pass has left on its replica: attributes, entries and buffers."""

import copy
import enum
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import HOOK_TABLES, TABLES, buffers_of
from balancedp.batch.tree import parts, remake
from balancedp.batchnorm.pooling import is_statistic
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import RNN_PREFIX, ModuleSnapshot
from balancedp.replica.stored import StoredTensor
from balancedp.replica.writes import WriteWatch

_DEPTH = 4  # of the containers and objects that are searched for tensors


@dataclass(frozen=True)
class Change:
    """A change is an assignment to `key` in one of the module's tables, or a write in place."""

    name: str  # of the attribute, from the root
    table: Any  # the original's dict or list; None for a write to the buffer at position `key`
    key: Any
    old: Any = None
    new: Any = None
    is_buffer: bool = True
    is_entry: bool = False  # of a list or a dict that the attribute holds
    writes: int = 0

    @property
    def subject(self) -> tuple[str, type | None]:
        """The subject is the same in each pass that does the same thing."""
        return self.name, None if self.table is None else type(self.new)

    @property
    def owner(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def counts(self) -> bool:
        """This is true where a number replaces a number."""
        return {type(self.old), type(self.new)} <= {int, float}

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in leaves_of(self.new) if _is_real_tensor(leaf)]

    @property
    def has_code(self) -> bool:
        """A function or a layer may refer to the replica, so it must stay there."""
        leaves = () if self.tensors else leaves_of(self.new)
        return any(callable(leaf) and not isinstance(leaf, type) for leaf in leaves)

    def with_tensors(self, convert: Callable[[Tensor], Tensor]) -> "Change":
        return replace(self, new=_converted(self.new, convert, _DEPTH))


class ChangeTracker:
    """A tracker compares a replica with how it was before a pass, which runs inside `watch`."""

    def __init__(
        self,
        snapshot: ModuleSnapshot,
        replica: Replica,
        constants: Collection[int] = (),
        before_write: Callable[[int], None] = lambda _: None,
        *,
        compiled: bool = False,
    ) -> None:
        """`before_write` gets the position of a constant buffer that is about to be written."""
        self._snapshot, self._replica = snapshot, replica
        self._positions = {id(replica.buffers[k]): k for k in snapshot.watched_buffers}
        positions = self._positions
        self.watch = WriteWatch(
            [replica.buffers[k] for k in positions.values() if k not in constants],
            [replica.buffers[k] for k in constants],
            lambda tensor: before_write(positions[id(tensor)]),
            compiled=compiled,
        )
        self._imprint = replica.imprint

    def changes(self) -> list[Change]:
        snapshot, count, found = self._snapshot, len(self._snapshot.unscripted), []
        containers = self._replica.containers
        first_container = len(self._imprint.containers) - len(containers)
        for k, key, old, new in self._imprint.edits():
            if k >= first_container:
                name, original, _ = containers[k - first_container]
                found.append(Change(name, original, key, old, new, False, is_entry=True))
            if k >= 2 * count:
                continue
            position, is_buffer = snapshot.unscripted[k % count], k >= count
            module = snapshot.modules[position]
            if is_statistic(module, key) or key.startswith(RNN_PREFIX):
                continue
            table = buffers_of(module) if is_buffer else vars(module)
            found.append(Change(snapshot.prefixes[position] + key, table, key, old, new, is_buffer))
        for key, writes in self.watch.counts().items():
            if key in self._positions:  # or it is a nested wrapper's
                k = self._positions[key]
                found.append(Change(snapshot.buffer_names[k], None, k, writes=writes))
        return found


def was_rebuilt(snapshot: ModuleSnapshot, replica: Replica) -> bool:
    """This is true if the pass added hooks, layers or parameters, or froze some."""
    for k in snapshot.unscripted:
        now, before = vars(replica.modules[k]), snapshot.records[k].attributes
        if any(len(now[name]) != len(before[name]) for name in (*HOOK_TABLES, *TABLES[::2])):
            return True
    needed = tuple(param.requires_grad for param in replica.params)
    return torch.is_grad_enabled() and needed != snapshot.params.requires_grad


def leaves_of(value: Any, depth: int = _DEPTH) -> list[Any]:
    contents = _contents(value) if depth else None
    if contents is None:
        return [value]
    return [leaf for item in contents.values() for leaf in leaves_of(item, depth - 1)]


def _is_real_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, StoredTensor)


def _contents(value: Any) -> dict[Any, Any] | None:
    """Objects count as containers, since a distribution or a cache may be stored whole."""
    if isinstance(value, Tensor | enum.Enum | ModuleType) or callable(value):
        return None
    contents = parts(list(value) if isinstance(value, deque) else value)
    return getattr(value, "__dict__", None) if contents is None else contents


def _converted(value: Any, convert: Callable[[Tensor], Tensor], depth: int) -> Any:
    contents = _contents(value) if depth else None
    if contents is None:
        return convert(value) if _is_real_tensor(value) else value
    new = {key: _converted(item, convert, depth - 1) for key, item in contents.items()}
    if all(new[key] is item for key, item in contents.items()):
        return value
    if isinstance(value, deque):
        return deque(new.values(), value.maxlen)
    if parts(value) is not None:
        return remake(value, new)
    duplicate = copy.copy(value)
    vars(duplicate).update(new)
    return duplicate
