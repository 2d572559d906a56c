"""This module builds a replica's modules all at once, since a loop would hold the GIL longer."""

import copy
import operator
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from torch import nn

from balancedp._torch_compat import HOOK_TABLES, IS_REPLICA, TABLES, replicate_scripted
from balancedp.replica.module_copies import ModuleCopies

_thread = threading.local()


@dataclass(slots=True)
class ModuleContents:
    """This record copies one module's contents, so that later changes do not reach a replica."""

    attributes: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, Any]
    references: list[str] = field(default_factory=list)  # attributes that may need rebinding
    hooked: bool = False
    scripted: bool = False

    @property
    def tables(self) -> tuple[dict[str, Any], ...]:
        return self.parameters, self.buffers, self.children


class ReplicaBuilder:
    """A builder makes copies of a snapshot's modules, from tables that it prepares once."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        records: Sequence[ModuleContents],
        tensors: Sequence[Any],
    ) -> None:
        self.ids = list(map(id, (*modules, *tensors)))
        self.referring = [(k, each.references) for k, each in enumerate(records) if each.references]
        self._kinds = list(map(type, modules))
        self._scripted = [(k, modules[k]) for k, each in enumerate(records) if each.scripted]
        self.hooked = [(k, each.attributes) for k, each in enumerate(records) if each.hooked]
        self._attributes = [record.attributes | {IS_REPLICA: True} for record in records]
        # Each module's parameters, then each one's buffers, then each one's children.
        tables = [record.tables[kind] for kind in range(len(TABLES)) for record in records]
        self._roles = [name for name in TABLES for _ in records]
        self._tables = list(map(dict.fromkeys, tables))
        positions = dict(zip(self.ids, range(len(self.ids)), strict=True))
        slots: list[tuple[Any, ...]] = [
            (k, name, positions[id(value)])
            for k, table in enumerate(tables)
            for name, value in table.items()
            if value is not None
        ]
        self._child_slots, self._tensor_slots = (
            [[s[k] for s in slots if (s[2] >= len(modules)) is is_tensor] for k in range(3)]
            for is_tensor in (False, True)
        )
        # Each layer's parameters by name, with their positions among the tensors.
        self.layers: dict[int, dict[str, int]] = {}
        self.elsewhere: set[int] = set()  # those that can be reached without asking such a table
        for k, name, filling in (slot for slot in slots if slot[2] >= len(modules)):
            if k < len(records) and not records[k].scripted:
                self.layers.setdefault(k, {})[name] = filling - len(modules)
            else:
                self.elsewhere.add(filling - len(modules))
        self._kept: dict[int, ModuleCopies] = {}  # by thread

    def with_attribute(self, position: int, name: str, value: Any) -> "ReplicaBuilder":
        other = copy.copy(self)
        other._attributes, other._kept = self._attributes.copy(), {}
        other._attributes[position] = self._attributes[position] | {name: value}
        return other

    def build(self, tensors: Sequence[Any]) -> ModuleCopies:
        """The modules hold `tensors`. Their other attributes are the originals' own."""
        copies = self._kept.pop(threading.get_ident(), None)
        if copies is None or any(copies.hook_tables):
            copies = self._new_copies()
        owners, names, fillings = self._tensor_slots
        objects = [*copies.modules, *tensors]
        tables = map(copies.tables.__getitem__, owners)
        _run(map(operator.setitem, tables, names, map(objects.__getitem__, fillings)))
        # Some modules add hooks to themselves in forward, which must not pile up on the original.
        for position, hooks in self.hooked:
            copies.attributes[position].update({name: hooks[name].copy() for name in HOOK_TABLES})
        for position, _ in self._scripted:
            for table in copies.tables[position :: len(copies.modules)]:
                _run(map(setattr, repeat(copies.modules[position]), table, table.values()))
        return copies

    def keep(self, copies: ModuleCopies) -> None:
        """The thread that built these modules gets them again, if nothing else refers to them."""
        if not self._scripted and copies.reset():
            self._kept[copies.thread] = copies

    def _new_copies(self) -> ModuleCopies:
        blanks: list[nn.Module] = list(map(object.__new__, self._kinds))
        modules = blanks.copy()
        for position, original in self._scripted:
            modules[position] = replicate_scripted(original)
        tables = list(map(dict.copy, self._tables))
        owners, names, fillings = self._child_slots
        children = map(modules.__getitem__, fillings)
        _run(map(operator.setitem, map(tables.__getitem__, owners), names, children))
        hooks, hook_tables = _empty_hook_tables(len(modules))
        attributes = list(map(operator.or_, self._attributes, hooks))
        _run(map(operator.setitem, attributes * len(TABLES), self._roles, tables))
        _run(map(object.__setattr__, blanks, repeat("__dict__"), attributes))
        del blanks, children  # their references would count
        return ModuleCopies(modules, attributes, tables, hook_tables)


def _run(calls: Iterator[None]) -> None:
    deque(calls, maxlen=0)


def _empty_hook_tables(count: int) -> tuple[list[dict[str, Any]], list[Any]]:
    """A thread's replicas run one at a time, and use the same tables until one adds a hook.

    New ones for each module would be most of what a step gives the garbage collector to do.
    """
    hooks = vars(_thread).get("hooks", [])
    if len(hooks) < count or any(_thread.tables):
        hooks = _thread.hooks = [{n: OrderedDict() for n in HOOK_TABLES} for _ in range(count)]
        _thread.tables = [table for each in hooks for table in each.values()]
    return hooks, _thread.tables
