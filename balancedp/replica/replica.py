"""This module copies the user's module, as it is now, around other tensors."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

from torch import Tensor

from balancedp._torch_compat import (
    HOOK_TABLES,
    RNN_PARAMS,
    TABLES,
    buffers_of,
    has_grad_hook,
    uncompiled,
)
from balancedp.comm.gradients import are_plain
from balancedp.replica.arriving import ArrivingParams, Replacements
from balancedp.replica.imprint import Imprint, VersionedImprint, put, values_of
from balancedp.replica.module_copies import ModuleCopies
from balancedp.replica.rebind import PLAIN, rebind
from balancedp.replica.snapshot import ModuleSnapshot


class Replica:
    """A replica is a copy of the module. It serves one pass, or several that leave it unchanged.

    Its `parameters()` are `params`, but for quantized weights, whose parts those are.
    """

    def __init__(
        self,
        snapshot: ModuleSnapshot,
        params: Sequence[Tensor],
        buffers: Sequence[Tensor],
        *,
        compiled: bool = False,
    ) -> None:
        """Unless `compiled`, what torch.compile has wrapped runs without it."""
        self.params, self.buffers = params, buffers
        builder, held = snapshot.builder, [*params, *buffers]
        quantized = snapshot.rebuilt(held) if snapshot.quantized else []
        held += quantized
        self._copies: ModuleCopies | None = builder.build(held)
        self.modules = self._copies.modules
        self.module = self.modules[0]
        replacements = Replacements(zip(builder.ids, (*self.modules, *held), strict=True))
        # Each has its attribute's name, the original, and this replica's copy.
        self.containers = [(name, each, now.copy()) for name, each, now in snapshot.containers()]
        replacements.update((id(original), own) for _, original, own in self.containers)
        free = self._rebind_entries(replacements).union(map(id, quantized))
        unwrapped = {} if compiled else {id(f): uncompiled(f) for f in snapshot.compiled}
        self._rebound: list[tuple[dict[str, Any], str]] = []
        for position, names in builder.referring:
            attributes = vars(self.modules[position])
            for name in names:
                old = attributes[name]
                new = attributes[name] = rebind(unwrapped.get(id(old), old), replacements)
                harmless = isinstance(new, Tensor) or name == RNN_PARAMS or id(new) in free
                if new is not old and not harmless:
                    self._rebound.append((attributes, name))
        self.loss_fn = rebind(snapshot.loss_fn, replacements)
        self._snapshot, self._builder, self._rebound_ids = snapshot, builder, replacements.used

    def wait_on_use(self, wait: Callable[[int], None]) -> None:
        """`wait` gets a parameter's position before anything can read it."""
        builder = self._builder
        ids = builder.ids[len(self.modules) :]
        first = len(self.params) + len(self.buffers)
        if self._snapshot.quantized:
            wait = partial(_wait_for_parts, self._snapshot, first, wait)
        for position in chain(range(len(self.params)), range(first, len(ids))):
            if position in builder.elsewhere or ids[position] in self._rebound_ids:
                wait(position)
        for k, positions in builder.layers.items():
            attributes = vars(self.modules[k])
            attributes[TABLES[0]] = ArrivingParams(attributes[TABLES[0]], positions, wait)

    @cached_property
    def imprint(self) -> Imprint:
        """The imprint has all that a pass could edit, as it was when this was first read.

        It starts with the unscripted modules' attributes and then their buffers, and it ends with
        the `containers`.
        """
        assert self._copies is not None
        modules = list(map(self.modules.__getitem__, self._snapshot.unscripted))
        count, tables = len(self.modules), self._copies.tables
        dicts = [*map(vars, modules), *map(buffers_of, modules), *tables[:count], *tables[-count:]]
        hooked = (vars(self.modules[k]) for k, _ in self._builder.hooked)
        others = [attributes[name] for attributes in hooked for name in HOOK_TABLES]
        rebound = (attributes[name] for attributes, name in self._rebound)
        others += [each for each in rebound if isinstance(each, list | dict)]
        return VersionedImprint(dicts, others + [each for _, _, each in self.containers])

    def can_run_again(self) -> bool:
        """This is true if, after `reset_buffers`, it would be the same as a new replica."""
        copies = self._copies
        if copies is None or len(self._snapshot.unscripted) < len(self.modules):
            return False
        intact = copies.are_intact() and not any(copies.hook_tables)
        return intact and all(map(_has_only_values, self.buffers)) and self.imprint.is_current()

    def reset_buffers(self, values: Sequence[Tensor]) -> None:
        """Some kernels write without a trace, so even buffers that seem unchanged are replaced."""
        for buffer, value in zip(self.buffers, values, strict=True):
            buffer.data = value

    @property
    def cyclic(self) -> bool:
        """A cyclic replica may refer to itself, and so keep its tensors until `release`."""
        return bool(self._rebound)

    def release(self) -> None:
        """The replica's modules serve a later pass, unless a graph or the user still has one."""
        for attributes, name in self._rebound:
            attributes.pop(name, None)
        copies, self._copies, self._rebound = self._copies, None, []
        if copies is not None:
            del self.module, self.modules, self.loss_fn, self.containers
            vars(self).pop("imprint", None)
            self._builder.keep(copies)

    def _rebind_entries(self, replacements: dict[int, Any]) -> set[int]:
        """The result has the ids of the containers that cannot lead back to the replica."""
        free: set[int] = set()
        for _, _, own in self.containers:
            values = values_of(own)
            if PLAIN.issuperset(map(type, values)) or isinstance(own, set):
                free.add(id(own))
                continue
            old = list(values)
            new = [v if type(v) in PLAIN else rebind(v, replacements) for v in old]
            changed = [b for a, b in zip(old, new, strict=True) if a is not b]
            if all(isinstance(each, Tensor) or id(each) in free for each in changed):
                free.add(id(own))
            if isinstance(own, dict):
                dict.update(own, zip(list(own), new, strict=True))
            else:
                put(own, 0, new)
        return free


def _has_only_values(buffer: Tensor) -> bool:
    """A gradient, a hook or an attribute would outlast new values."""
    if not are_plain([buffer]) or buffer.requires_grad:
        return False
    return buffer.grad is None and not (vars(buffer) or has_grad_hook(buffer))


def _wait_for_parts(
    snapshot: ModuleSnapshot, first: int, wait: Callable[[int], None], position: int
) -> None:
    """The positions from `first` on stand for the snapshot's quantized weights."""
    if position < first:
        wait(position)
        return
    for part in snapshot.positions_of(snapshot.quantized[position - first]):
        wait(part)
