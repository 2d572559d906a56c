"""This module works out each device's memory budget for a call."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from balancedp._torch_compat import version_of
from balancedp.batch.tree import tensors_in
from balancedp.comm.frozen_cache import FrozenParamCache
from balancedp.comm.tensor_list import bytes_of
from balancedp.hardware.memory import free_memory
from balancedp.planning.deal import DealtPiece
from balancedp.planning.footprint import UNLIMITED, Footprint
from balancedp.planning.pieces import cut_shard
from balancedp.planning.plan import Granularity
from balancedp.replica.buffers import constant_positions
from balancedp.request.request import Request
from balancedp.request.settings import Settings
from balancedp.scheduler.budget import DeviceBudget
from balancedp.scheduler.by_length import CEILING_CALLS, TokenCeilings
from balancedp.scheduler.pooled import PoolBudget, pool_budget

_MARGIN = 0.12  # of the memory that passes could use, for workspaces and fragmentation
_REFRESH = 16  # calls between looks at the free memory
_LESS = 0.8  # of the tokens of a whole batch that did not fit
_OPTIMIZER_CALLS = 64  # by then its state exists, even if its steps cannot be seen


@dataclass(frozen=True)
class _Failure:
    """A failure records a piece that ran out of memory, and limits the device's later pieces."""

    call: int
    size: int
    work: float  # the samples that may still run, times their size, so that it follows the shape
    out: bool  # not even the smallest piece fitted; `work` is then that piece's


class MemoryPlanner:
    """A planner makes budgets. It remembers the free memory and the failures, from call to call."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.frozen_cache = FrozenParamCache()
        # As if there were no gradients and no cached frozen parameters, since those come and go.
        self._free: dict[torch.device, float] = {}
        self._failures: dict[tuple[bool, int], _Failure] = {}
        self._ceilings = TokenCeilings()
        self._calls = 0
        self._outset: tuple[int, dict[torch.device, float]] | None = None  # version, and free bytes
        self._stepped = False

    def begin_call(self) -> None:
        self._calls += 1
        if self._calls <= 3 or self._calls % _REFRESH == 0:  # gradients and optimizer come early
            self.refresh()

    @property
    def watches_passes(self) -> bool:
        """The allocator's count is too slow to read around the passes of every call."""
        return self._calls <= _REFRESH or self._calls % _REFRESH == 0

    def refresh(self) -> None:
        self._free.clear()

    def forget_failures(self) -> None:
        self._failures.clear()
        self.forget_ceilings()
        self.frozen_cache.clear()
        self.refresh()

    def forget_ceilings(self) -> None:
        self._ceilings.clear()

    def forgive(self, request: Request, device_index: int) -> None:
        self._failures.pop((request.caller.grad, device_index), None)

    def budgets(
        self,
        request: Request,
        footprint: Footprint | None,
        granularity: Granularity,
        *,
        measured: bool = True,
    ) -> list[DeviceBudget]:
        settings, snapshot, batch = self._settings, request.snapshot, request.batch
        trainable = request.copied.part(request.copied.trainable if request.caller.grad else ())
        params, grads = request.copied.nbytes, trainable.nbytes
        constants = snapshot.buffers.part(constant_positions(snapshot)).nbytes
        copied = 2 * (snapshot.buffers.nbytes - constants)  # for the call, and for each pass
        held = _by_device([p for p in snapshot.params if p.is_leaf and p.grad is not None])
        sums = trainable.wide_bytes
        inputs = tensors_in(batch.leaves)
        tracked = [tensor for tensor in inputs if tensor.requires_grad and request.caller.grad]
        sample = batch.sample_bytes()
        shared = max(0.0, bytes_of(inputs) - sample * batch.size)
        result = footprint.result if footprint else 0.0
        # The gathered outputs, their parts, their gradient and the loss's work on them.
        gathered = batch.size * result * (4 if request.caller.grad else 2)
        # An input has a gradient from each piece, as large as the shard, and the sum of those.
        io_bytes = sample + result + 2 * min(sample, bytes_of(tracked) / max(batch.size, 1))
        optimizer = self._optimizer_to_come(request, held) if measured else {}
        # Another call's gradients may arrive before a plain call's backward runs.
        arriving = max(0, grads - held[settings.first_device]) if request.scale_loss is None else 0
        found = []
        for device_index, device in enumerate(settings.devices):
            is_first, sharers = device == settings.first_device, settings.devices.count(device)
            free = (self._free_on(device, held[device]) if measured else math.inf) / sharers
            reserve = settings.reserve_memory[device_index]
            fixed = copied + (0 if is_first else params + constants + shared)
            fixed += (reserve or 0) / sharers
            spare = 2.0 * bytes_of(tensor for tensor in tracked if tensor.device == device)
            spare += gathered if device == settings.output_device else 0
            margin = _MARGIN if reserve is None and math.isfinite(free) else 0
            later = optimizer.get(device, 0) if reserve is None else 0
            pool = PoolBudget()
            if request.fetched:
                left = (free - fixed - later / sharers) * (1 - margin)
                pool = pool_budget(request, device, footprint, left)
                fixed += pool.window + pool.work + pool.sums
                spare += (pool.ahead + pool.backlog) * sharers
            # What is only kept for later gives way, if it would leave no room for micro-batches.
            for kept in (later + arriving * is_first, later, 0):
                aside = (spare + kept) / sharers
                aside += margin * max(0, free - fixed - aside) if margin else 0
                room = free - fixed - aside - sums
                if not footprint or footprint.most(room) >= 2 * granularity.least:
                    break
            limit = settings.max_micro_batch[device_index] or UNLIMITED
            ceiling = self._ceiling(request, device_index, granularity)
            sizes = free, fixed, aside, sums, io_bytes
            arrivals = grads * (len(settings.devices) - sharers) * is_first
            limits = limit, ceiling, granularity
            found.append(DeviceBudget(*sizes, footprint, *limits, arrivals, pool=pool))
        return found

    def shrunk(
        self, request: Request, device_index: int, size: int, budget: DeviceBudget
    ) -> DeviceBudget:
        """This is the budget after `size` samples ran out of memory. A worker may ask for it."""
        device, granularity = self._settings.devices[device_index], budget.granularity
        least, step = granularity.least, granularity.step
        last = self._failures.get((request.caller.grad, device_index))
        earlier = last.size if last is not None and last.call == self._calls else None
        # An odd piece may not occur again when the whole shard is cut more finely.
        again = size == (budget.failed_size or earlier)
        whole = len(cut_shard(size, least, granularity)) == 1
        out = whole and (size <= least or again)
        cap = 0 if out else max(least, -(-size // 2) // step * step)
        # In mid-step the device holds the parameters, sums and inputs that the budget deducts.
        free = free_memory(device) / self._settings.devices.count(device)
        free += budget.fixed + budget.sums + size * budget.io_bytes
        return replace(budget, free=min(budget.free, free), ceiling=cap, failed_size=size)

    def note_failure(self, request: Request, device_index: int, shrunk: DeviceBudget) -> None:
        """Later budgets keep to the ceiling of `shrunk`, for a while."""
        size, out = shrunk.failed_size, not shrunk.ceiling
        work = (shrunk.ceiling or size) * request.sample_size
        self._failures[request.caller.grad, device_index] = _Failure(self._calls, size, work, out)
        for other, failure in list(self._failures.items()) if out else ():
            if failure.out and failure.call < self._calls:  # it may have room by now
                del self._failures[other]
        self._free.pop(self._settings.devices[device_index], None)

    def token_ceiling(self, request: Request, device_index: int) -> float:
        return self._ceilings.get(request.caller.grad, device_index, self._calls)

    def note_dealt_failure(self, request: Request, device_index: int, piece: DealtPiece) -> None:
        """For a while the device takes half as much or, of what cannot be halved, a little less."""
        halves = piece.samples is not None and piece.size >= 2 * request.settings.multiple_of
        tokens = (piece.size + 1) // 2 * piece.length if halves else piece.tokens * _LESS
        self._ceilings.lower(request.caller.grad, device_index, self._calls, tokens)
        self._free.pop(self._settings.devices[device_index], None)

    def _ceiling(self, request: Request, device_index: int, granularity: Granularity) -> int:
        found = self._failures.get((request.caller.grad, device_index))
        if found is None or found.call + CEILING_CALLS <= self._calls:
            return UNLIMITED
        samples = int(found.work / request.sample_size + 1e-6)
        if found.out:
            return 0 if samples < 2 * granularity.least else granularity.least
        return max(samples, granularity.least)

    def _free_on(self, device: torch.device, held: int) -> float:
        """`held` are the bytes of the gradients that it has."""
        if device not in self._free:
            self._free[device] = free_memory(device) + held + self.frozen_cache.bytes_on(device)
        return self._free[device] - held

    def _optimizer_to_come(
        self, request: Request, held: Counter[torch.device]
    ) -> dict[torch.device, float]:
        """These are the bytes that a state like Adam's may yet take on each owner."""
        params = request.snapshot.params
        trainable = params.part(params.trainable if request.caller.grad else ())
        if not trainable or self._stepped or self._calls > _OPTIMIZER_CALLS:
            return {}
        version, owned = version_of(trainable[0]), _by_device(trainable)
        owners = owned.keys() & self._settings.devices
        free = {device: self._free_on(device, held[device]) + held[device] for device in owners}
        self._outset = self._outset or (version, free)
        if version != self._outset[0]:
            self._stepped = True
            self.refresh()  # its state has just taken the room that was kept
            return {}
        # A fused optimizer leaves the versions alone, so only the memory that it took shows it.
        before = {device: self._outset[1].get(device, now) for device, now in free.items()}
        taken = {d: before[d] - now if before[d] > now else 0.0 for d, now in free.items()}
        return {device: max(0.0, 2 * owned[device] - taken[device]) for device in owners}


def _by_device(tensors: Sequence[Tensor]) -> Counter[torch.device]:
    """The result has the tensors' bytes."""
    devices = {tensor.device for tensor in tensors}
    if len(devices) == 1:
        return Counter(dict.fromkeys(devices, bytes_of(tensors)))
    return Counter({d: bytes_of([t for t in tensors if t.device == d]) for d in devices})
