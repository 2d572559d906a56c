"""This module measures the memory of a pass by following its tensors.

The allocator's own peak would do, but resetting it would take it from the user.
"""

import contextlib
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import DispatchMode, storage_id
from balancedp.batch.graph import leaves_behind
from balancedp.batch.rules import find_loss
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.batchnorm.interception import BatchNormMode, NormCall
from balancedp.comm.fetched_weight import FetchedWeight
from balancedp.comm.param_uses import ParamUses
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.footprint import Footprint, Trace
from balancedp.planning.reads import NO_READS, PassReads, Read
from balancedp.probe.outputs import spread
from balancedp.probe.sandbox import Sandbox
from balancedp.probe.side_effects import SideEffects
from balancedp.probe.uses import UseTracker
from balancedp.request.request import Request


class MemoryTracker(DispatchMode):
    """A tracker records how many bytes a pass holds on one device, after each allocation."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.levels = [0]
        self._device, self._level = device, 0
        self._alive: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def has_made(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._alive

    def close(self) -> None:
        self._alive.clear()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {0, *map(storage_id, tensors_in([args, kwargs]))}
        before = self._level
        for tensor in tensors_in(result):
            key = storage_id(tensor)
            new = key not in given and key not in self._alive
            if new and not isinstance(tensor, FetchedWeight) and tensor.device == self._device:
                self._follow(key, tensor.untyped_storage())
        if self._level != before:
            self.levels.append(self._level)
        return result

    def _follow(self, key: int, storage: torch.UntypedStorage) -> None:
        size = storage.nbytes()

        def freed(_: object) -> None:
            self._level -= size
            self._alive.pop(key, None)

        self._level += size
        self._alive[key] = weakref.ref(storage, freed)


def measure(
    request: Request,
    device: torch.device,
    effects: SideEffects,
    counts: Sequence[int],
    *,
    loss_inside: bool,
    uses: ParamUses,
) -> Footprint:
    """The footprint comes from passes over each of `counts` units, as far as they fit.

    A unit is `multiple_of` samples. What the passes show is added to `uses`.
    """
    unit = min(request.settings.multiple_of, request.batch.size)
    traces, result, reads = list[Trace](), 0.0, NO_READS
    with torch.inference_mode(False), torch.set_grad_enabled(request.caller.grad):
        sandbox = Sandbox(request, device, effects)
        for count in counts:
            starts = spread(range(request.batch.size), unit, count)
            try:
                found = _trace(request, sandbox, effects, starts, unit, loss_inside, uses)
            except Exception as error:
                if not traces or not is_out_of_memory(error):
                    raise
                break
            trace, returned, reads = found
            result = returned / trace.samples
            traces.append(trace)
    return replace(Footprint.fit(traces, result), reads=reads)


def measure_batches(
    sized: Sequence[tuple[Request, int]],
    device: torch.device,
    effects: SideEffects,
    *,
    loss_inside: bool,
    uses: ParamUses,
) -> Footprint:
    """Each request is one batch that cannot be cut, and counts as so many samples."""
    traces, reads = list[Trace](), NO_READS
    with torch.inference_mode(False), torch.enable_grad():
        sandbox = Sandbox(sized[0][0], device, effects)
        for request, size in sized:
            try:
                trace, _, reads = _trace(request, sandbox, effects, [0], 1, loss_inside, uses)
            except Exception as error:
                if not traces or not is_out_of_memory(error):
                    raise
                break
            traces.append(replace(trace, samples=size))
    return replace(Footprint.fit(traces, 0.0), reads=reads)


def _trace(
    request: Request,
    sandbox: Sandbox,
    effects: SideEffects,
    starts: list[int],
    unit: int,
    loss_inside: bool,
    uses: ParamUses,
) -> tuple[Trace, int, PassReads]:
    with torch.no_grad():
        leaves = sandbox.inputs(request.batch.select([(start, unit) for start in starts]))
    replica, tracker = sandbox.replica(discarding=True), MemoryTracker(sandbox.device)
    reads, moments = list[Read](), list[int]()

    def note(read: Read, _: int) -> None:
        if reads[-1:] != [read]:
            reads.append(read)
            moments.append(len(tracker.levels))

    sandbox.fetcher.on_read = note
    norms = BatchNormMode(NormCall.moments) if request.synchronised else contextlib.nullcontext()
    try:
        with sandbox.watched(still=False), tracker, contextlib.ExitStack() as stack:
            given = map_tensors(leaves, Tensor.clone)
            used = stack.enter_context(UseTracker(uses, replica.params, given, sandbox.device))
            with request.caller.autocast(), norms:
                value, target = request.forward(replica.module, given)
                del given
                if loss_inside:
                    value = replica.loss_fn(value, *target)
            forward, turn = list(tracker.levels), len(reads)
            results = tensors_in(value, result=True)
            returned = sum(tensor.numel() * tensor.itemsize for tensor in results)
            roots = [tensor for tensor in results if tensor.requires_grad]
            used.note_graph(roots)
            own = {id(tensor) for tensor in (*replica.params, *tensors_in(leaves))}
            # A tensor that the pass made, such as peft's embeddings, is nobody else's either.
            external = any(
                id(leaf) not in own and not tracker.has_made(leaf)
                for leaf in leaves_behind(roots)
                if leaf.numel() and not isinstance(leaf, FetchedWeight)
            )
            effects.external |= external
            if loss_inside and roots:
                with contextlib.suppress(ValueError):
                    roots = [find_loss(value, "loss_fn")[1]]
            # A backward pass would leave gradients in the external tensors.
            if roots and (external or not _backward(roots)):
                grads = sum(p.numel() * p.itemsize for p in request.copied if p.requires_grad)
                tracker.levels.append(max(forward) * 3 // 2 + grads)
        trace = Trace(len(starts) * unit, forward, tracker.levels[len(forward) :], moments)
        return trace, returned, PassReads(tuple(reads[:turn]), tuple(reads[turn:]))
    finally:
        tracker.close()
        replica.release()


def _backward(roots: list[Tensor]) -> bool:
    """This is false where some output has no derivative, which the user's loss may never need."""
    try:
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False
    return True
