"""This module finds out whether what a pass leaves on the module depends on its samples.

Following the operations shows it even where these samples happen to change nothing, as with a
running maximum. Comparing two passes shows what went through Python, such as a batch's length.
"""

import contextlib
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from balancedp._torch_compat import DispatchMode, schema_of, storage_id
from balancedp.batch.rules import Piece
from balancedp.batch.split import Span
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.probe.sandbox import Sandbox
from balancedp.probe.side_effects import Dependence, SideEffects
from balancedp.replica.changes import Change, ChangeTracker, leaves_of
from balancedp.replica.replica import Replica
from balancedp.replica.stored import StoredTensor
from balancedp.request.request import Request


@dataclass(frozen=True)
class _Seen:
    """This is what one pass left under one subject."""

    leaves: list[Any]
    dependence: Dependence


class StateProbe:
    """A state probe repeats some of one piece on throwaway replicas, on that piece's worker."""

    def __init__(self, request: Request, piece: Piece, *, with_loss: bool) -> None:
        self._request, self._piece, self._with_loss = request, piece, with_loss

    def look(self, subjects: Collection[Hashable]) -> dict[Hashable, Dependence]:
        """The result lacks the subjects that no pass would change again."""
        request, piece, found = self._request, self._piece, dict[Hashable, Dependence]()
        unit, total = request.settings.multiple_of, request.batch.size
        few = min(3 * unit, piece.size)
        for sizes in dict.fromkeys([(few, few - unit if few > unit else few), (piece.size,) * 2]):
            other = 0 if piece.start else total - sizes[1]
            with contextlib.suppress(Exception):  # the module may need more samples, or more room
                found = self._compare((piece.start, sizes[0]), (other, sizes[1])) | found
            if all(subject in found for subject in subjects):
                break
        return found

    def _compare(self, first: Span, second: Span) -> dict[Hashable, Dependence]:
        device = self._request.settings.devices[self._piece.device_index]
        with torch.inference_mode(False), torch.set_grad_enabled(self._request.caller.grad):
            sandbox = Sandbox(self._request, device, SideEffects())
            one, other = self._observe(sandbox, first, again=True), self._observe(sandbox, second)
            return {
                subject: replace(
                    seen.dependence,
                    differs=subject not in other or not alike(seen.leaves, other[subject].leaves),
                )
                for subject, seen in one.items()
            }

    def _observe(self, sandbox: Sandbox, span: Span, *, again: bool = False) -> dict[Any, _Seen]:
        """With `again`, a second pass on the same replica shows what forward reads later."""
        snapshot, replica, flow = self._request.snapshot, sandbox.replica(), _DataFlow()
        tracker = ChangeTracker(snapshot, replica)
        with contextlib.ExitStack() as stack:
            stack.callback(replica.release)
            monitor = stack.enter_context(sandbox.watched(still=True))
            with tracker.watch:
                self._run(sandbox, replica, span, flow)
            written = [k for k, t in enumerate(replica.buffers) if storage_id(t) in monitor.written]
            changes = [Change(snapshot.buffer_names[k], None, k) for k in written]
            values: dict[tuple[str, type | None], list[Any]] = {}
            for change in [*changes, *tracker.changes()]:
                if change.table is None:
                    values[change.subject] = [replica.buffers[change.key]]
                else:
                    values.setdefault(change.subject, []).extend(leaves_of(change.new))
            # Holding the tensors keeps their storages' ids from being used again.
            storages = {subject: _storages(leaves) for subject, leaves in values.items()}
            seen = {
                subject: _Seen(
                    [leaf.detach().clone() if type(leaf) is Tensor else leaf for leaf in leaves],
                    Dependence(on_values=bool(storages[subject] & flow.from_samples)),
                )
                for subject, leaves in values.items()
            }
            if not again or all(kind is None or not storages[name, kind] for name, kind in values):
                return seen
            later = _DataFlow()
            with contextlib.suppress(Exception):
                self._run(sandbox, replica, span, later)
        return {
            subject: replace(each, dependence=replace(each.dependence, read_later=True))
            if storages[subject] & later.read
            else each
            for subject, each in seen.items()
        }

    def _run(self, sandbox: Sandbox, replica: Replica, span: Span, flow: "_DataFlow") -> None:
        request, batch = self._request, self._request.batch
        given = batch.shard(self._piece.device_index, *span)
        leaves = map_tensors(sandbox.inputs(given), Tensor.clone)
        for leaf, part, whole in zip(leaves, given, batch.leaves, strict=True):
            if part is not whole or request.whole is not None:  # a window's batch is all samples
                flow.from_samples |= _storages(tensors_in(leaf))
        with request.caller.autocast(), flow:
            output, target = request.forward(replica.module, leaves)
            if self._with_loss:
                replica.loss_fn(output, *target)


class _DataFlow(DispatchMode):
    """This mode follows the samples' values from storage to storage."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.from_samples: set[int] = set()
        self.read: set[int] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, schema = kwargs or {}, schema_of(func)
        inputs = _storages(tensors_in([args, kwargs]))
        result = func(*args, **kwargs)
        outputs = _storages(tensors_in(result))
        name = "" if schema is None else schema.name
        if "lift_fresh" in name:  # `torch.tensor` has made its input, unseen by any mode
            inputs = set()
        only_form = name.startswith("aten::new_") or name.endswith("_like")
        self.read |= inputs
        if only_form or not inputs & self.from_samples:
            self.from_samples -= outputs - inputs  # a freed storage's id comes back
            return result
        self.from_samples |= outputs - inputs
        for k, each in enumerate(() if schema is None else schema.arguments):
            if each.alias_info is not None and each.alias_info.is_write:
                value = args[k] if k < len(args) else kwargs.get(each.name)
                self.from_samples |= _storages(tensors_in(value))
        return result


def _storages(leaves: Sequence[Any]) -> set[int]:
    tensors = (t for t in leaves if isinstance(t, Tensor) and not isinstance(t, StoredTensor))
    return set(map(storage_id, tensors)) - {0}


def alike(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """This is true if two passes' leaves are the same, to rounding."""
    return len(first) == len(second) and all(map(_alike, first, second))


def _alike(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    if not isinstance(one, Tensor):
        return callable(one) or bool(one == other)
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    rounding = 16 * torch.finfo(one.dtype).eps if one.is_floating_point() else 0.0
    return torch.allclose(one.to_dense(), other.to_dense(), rounding, 0.0, equal_nan=True)
