"""This module leaves on the module what one pass over the whole batch would, or says it cannot.

What forward leaves                        What the module gets
a value that is the same for any samples   the first piece's
a number that grows with the piece         the whole batch's
state that depends on the samples          the first piece's, with a warning
a result that forward does not read later  a `StoredTensor`, which warns if it is read
"""

import threading
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from balancedp._torch_compat import has_storage, profiler_label
from balancedp.batch.rules import Piece
from balancedp.comm.copies import send
from balancedp.probe.side_effects import Dependence
from balancedp.probe.state import StateProbe, alike
from balancedp.replica.changes import Change, leaves_of
from balancedp.replica.compiling import stance
from balancedp.replica.imprint import put
from balancedp.replica.rebind import rebind
from balancedp.replica.stored import StoredTensor
from balancedp.request.warn import Warn, quietly
from balancedp.runtime.context import CallContext
from balancedp.runtime.transaction import Transaction

_UNKNOWN = Dependence(on_values=True, differs=True)
_STATE = (
    "forward updates {name!r} from the batch, but each piece sees only its own samples, so {kept}. "
    "Return what the update needs from forward, and make the update after the call."
)
_READ = (
    "{name!r} is read after the call, but forward stored it for each piece of the batch: it has "
    "one piece's value and no gradient. Return it from forward instead."
)
_READ_BY_LOSS = (
    "loss_fn seems to read {name!r} from the original module, but forward stores it on a replica, "
    "so loss_fn gets an old value. Return it from forward instead."
)
_NO_GRAPH = (
    "A gradient reached {name!r}, which forward stored in a pass whose graph is gone, so it goes "
    "no further. Return it from forward, or add its term to the loss there."
)


@dataclass
class _Slot:
    """A slot has the first piece that changed one entry, and what the later ones put there."""

    change: Change
    piece: Piece
    values: list[tuple[int, Any]]  # each piece's size, and its value if that has no tensor


@dataclass
class PieceChanges:
    """These are the changes of some pieces, in the order of the batch."""

    slots: dict[Hashable, _Slot] = field(default_factory=dict)
    rebuilt: bool = False  # some of what a pass did stays with its replica

    def add(self, piece: Piece, changes: Iterable[Change]) -> None:
        """`piece` says where they were made, and has no value."""
        for change in changes:
            if change.has_code:
                self.rebuilt = True
                continue
            key = id(change.table), change.key, change.writes > 0
            slot = self.slots.setdefault(key, _Slot(change, piece, []))
            slot.values.append((piece.size, None if change.tensors else change.new))

    def absorb(self, later: "PieceChanges") -> None:
        self.rebuilt |= later.rebuilt
        for key, slot in later.slots.items():
            self.slots.setdefault(key, replace(slot, values=[])).values.extend(slot.values)


class StateUpdate:
    """An update decides what becomes of each change that one step's pieces have made."""

    def __init__(
        self, call: CallContext, seen: PieceChanges, sizes: Sequence[int], *, with_loss: bool
    ) -> None:
        self._call, self._seen, self._sizes, self._with_loss = call, seen, sizes, with_loss
        self.warnings: dict[Hashable, str] = {}

    def apply(self, transaction: Transaction) -> None:
        """This assigns at once, since a gathered loss may read the module. A rollback undoes it."""
        slots, snapshot = list(self._seen.slots.values()), self._call.request.snapshot
        self._probe([slot for slot in slots if self._needs_probe(slot)])
        caches = {s.change.owner: s.change.is_buffer for s in slots if self._is_piece_cache(s)}
        decided = [
            self._for_tensors(slot) if _has_tensors(slot) else self._for_others(slot, caches)
            for slot in slots
        ]
        changes = [each for each in decided if each is not None and each.table is not None]
        for change in changes:
            old = put(change.table, change.key, change.new)
            transaction.on_rollback(partial(put, change.table, change.key, old))
        if changes:
            transaction.on_commit(partial(snapshot.catch_up, [each.table for each in changes]))

    def _needs_probe(self, slot: _Slot) -> bool:
        if _question(slot) in self._call.effects.state:
            return False
        if len(self._sizes) == 1:  # it is right, but a later call may be split
            several = len(self._call.request.settings.devices) > 1
            return several and bool(slot.change.tensors) and not slot.change.is_buffer
        # Pieces of one size cannot tell a count of calls from a count of samples.
        is_number = type(slot.change.new) in (int, float)
        return _has_tensors(slot) or (is_number and len(set(self._sizes)) == 1)

    def _probe(self, slots: list[_Slot]) -> None:
        call = self._call
        for piece in {slot.piece.start: slot.piece for slot in slots}.values():
            own, k = [slot for slot in slots if slot.piece == piece], piece.device_index
            request = call.request
            if request.window:
                request = replace(
                    request.for_batch(piece.batch), batch=request.cuttable(piece.batch)
                )
                piece = replace(piece, start=0, size=request.batch.size)
            probe = StateProbe(request, piece, with_loss=self._with_loss)
            job = partial(quietly, probe.look, [slot.change.subject for slot in own])
            with profiler_label("balancedp::probe"), stance("force_eager"):
                found = call.workers.run({k: job}, call.request.caller, threading.Event())[k]
            if isinstance(found, BaseException):
                raise found
            for slot in own:
                # A write that only an earlier probe saw may have been the first call's alone.
                rumour = slot.change.table is None and not slot.change.writes
                default = Dependence() if rumour else _UNKNOWN
                call.effects.state[_question(slot)] = found.get(slot.change.subject, default)

    def _dependence(self, slot: _Slot) -> Dependence:
        change, found = slot.change, self._call.effects.state.get(_question(slot), Dependence())
        if len(self._sizes) == 1 and (_keeps_shape(change) or not found.read_later):
            return Dependence()
        if change.writes and len(slot.values) < len(self._sizes):
            return _UNKNOWN  # the samples decide whether it is written
        return found

    def _is_piece_cache(self, slot: _Slot) -> bool:
        """Such a cache serves one piece only, since it has that piece's shape or graph."""
        change, found = slot.change, self._dependence(slot)
        if found.on_values or not change.tensors:
            return False
        if found.differs:
            return not _keeps_shape(change) and (change.is_buffer or found.read_later)
        return found.read_later and any(tensor.requires_grad for tensor in change.tensors)

    def _for_tensors(self, slot: _Slot) -> Change | None:
        change, found = slot.change, self._dependence(slot)
        if self._is_piece_cache(slot):
            return change.with_tensors(self._plain) if change.is_buffer else None
        if not (found.on_values or found.differs):
            if change.is_buffer:
                return change.with_tensors(self._plain)
            self._check_loss(change)
            return change.with_tensors(partial(self._exact, change))
        if change.is_buffer or found.read_later:
            kept = change.is_buffer or _keeps_shape(change)
            self._warn_of_state(change, kept)
            return change.with_tensors(self._plain) if kept else None
        self._check_loss(change)
        warn = partial(self._call.warn, ("read", change.name), _READ.format(name=change.name))
        return change.with_tensors(lambda tensor: StoredTensor.of(self._plain(tensor), warn))

    def _for_others(self, slot: _Slot, caches: dict[str, bool]) -> Change | None:
        """A flag or a length that describes something else is kept only if that is kept too."""
        change, values = slot.change, [leaves_of(value) for _, value in slot.values]
        if change.owner in caches:
            counts = change.counts and change.new == change.old + 1
            return change if counts or caches[change.owner] else None
        if self._seen.rebuilt and not change.counts:
            return None
        everywhere = len(values) == len(self._sizes)
        agree = everywhere and all(alike(values[0], other) for other in values[1:])
        if agree and not self._dependence(slot).differs:
            return change
        whole = _for_the_whole_batch(slot) if everywhere else None
        if whole is not None:
            return replace(change, new=whole)
        # A shape or a flag is forward's note to itself.
        if type(change.new) is int or any(isinstance(v, float | np.ndarray) for v in values[0]):
            self._warn_of_state(change, kept=True)
        return change

    def _plain(self, tensor: Tensor) -> Tensor:
        """A part of a larger block is copied, or it would keep the block alive."""
        moved = send(tensor.detach(), self._home(tensor))
        part = has_storage(moved) and moved.untyped_storage().nbytes() > moved.nbytes
        return moved.clone() if part else moved

    def _home(self, tensor: Tensor) -> torch.device:
        settings = self._call.request.settings
        return settings.first_device if tensor.device in settings.devices else tensor.device

    def _exact(self, change: Change, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            # Only attributes follow a replica to its device, so a dict has an entry for each.
            return tensor if change.is_entry else self._plain(tensor)
        if not tensor.is_leaf:
            return StoredTensor.of(send(tensor, self._home(tensor)), None)
        leaf = self._plain(tensor).requires_grad_()
        leaf.register_hook(partial(_warn_of_gradient, self._call.warn, change.name))
        return StoredTensor.of(leaf, None)

    def _check_loss(self, change: Change) -> None:
        """A function that reaches the module through a global has not seen the replica's value."""
        snapshot = self._call.request.snapshot
        names = getattr(getattr(snapshot.loss_fn, "__code__", None), "co_names", ())
        if self._with_loss and change.name.rpartition(".")[2] in names:
            marks = dict.fromkeys(map(id, snapshot.modules))
            if rebind(snapshot.loss_fn, marks) is snapshot.loss_fn:
                self.warnings["read", change.name] = _READ_BY_LOSS.format(name=change.name)

    def _warn_of_state(self, change: Change, kept: bool) -> None:
        what = "only the first piece's update is kept" if kept else "the update is lost"
        self.warnings["state", change.name] = _STATE.format(name=change.name, kept=what)


def without_graph(tensor: Tensor) -> Tensor:
    """The result still says whether it took a gradient."""
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def _question(slot: _Slot) -> Hashable:
    """An update that gains a write or a gradient is another update, and is probed again."""
    change = slot.change
    return change.subject, change.writes, any(t.requires_grad for t in change.tensors)


def _has_tensors(slot: _Slot) -> bool:
    return slot.change.table is None or bool(slot.change.tensors)


def _keeps_shape(change: Change) -> bool:
    old, new = change.old, change.new
    return type(old) is Tensor and isinstance(new, Tensor) and old.shape == new.shape


def _for_the_whole_batch(slot: _Slot) -> int | None:
    """This serves `seen += len(x)` and `rows = len(x)`, where each sample adds the same."""
    if any(type(value) is not int for _, value in slot.values):
        return None
    total = sum(size for size, _ in slot.values)
    for base in (slot.change.old, 0) if type(slot.change.old) is int else (0,):
        steps = {divmod(value - base, size) for size, value in slot.values}
        step, rest = steps.pop()
        if not steps and not rest:
            return int(base + step * total)
    return None


def _warn_of_gradient(warn: Warn, name: str, _: Tensor) -> None:
    warn(("no graph", name), _NO_GRAPH.format(name=name))
