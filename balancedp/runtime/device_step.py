"""This module runs one device's pieces, on that device's worker."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from balancedp.batch.rules import Piece
from balancedp.batch.tree import map_tensors
from balancedp.batchnorm.pooling import BatchNormStats
from balancedp.comm.copies import send
from balancedp.comm.fetched_weight import for_one_pass, with_memory
from balancedp.comm.incoming import IncomingParams
from balancedp.comm.stand_ins import lacked_storage
from balancedp.hardware.memory import allocated_memory, is_out_of_memory, release_cache
from balancedp.hardware.timer import Timer
from balancedp.planning.deal import DealtPiece
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.arriving import CompiledRead
from balancedp.replica.buffers import BufferUpdates, mark_written
from balancedp.replica.changes import Change, ChangeTracker, was_rebuilt
from balancedp.replica.replica import Replica
from balancedp.request.interrupts import check_interrupt
from balancedp.request.request import OutputSpec, Request
from balancedp.runtime.context import CallContext
from balancedp.runtime.module_state import PieceChanges, without_graph
from balancedp.runtime.retry import ReplanError
from balancedp.runtime.shard import Shard
from balancedp.scheduler.budget import DeviceBudget
from balancedp.scheduler.schedule import Schedule, Strategy

T = TypeVar("T")
_MOST_TIMED = 32  # pieces on a device
Around = Callable[[Replica], contextlib.AbstractContextManager[Any]]


@dataclass
class WorkerReport:
    """A report is all that a worker writes. The calling thread reads it once the worker is done."""

    sizes: list[int] = field(default_factory=list)  # of the pieces that succeeded
    stats: BatchNormStats = field(default_factory=BatchNormStats)
    updates: BufferUpdates | None = None  # from the batch's first piece only
    changes: PieceChanges = field(default_factory=PieceChanges)
    effects: SideEffects | None = None  # that no probe had seen
    compiled_read: bool = False  # of a parameter that was still on its way, or lazy
    ran_out_of_memory: bool = False
    restarted: bool = False  # the step, to give its smallest piece a second chance
    failed_piece: DealtPiece | None = None
    shrunk_budget: DeviceBudget | None = None
    allocated: list[tuple[DealtPiece, int]] = field(default_factory=list)  # bytes, by forward
    timers: list[Timer] = field(default_factory=list)  # of the pieces
    host_seconds: tuple[float, float] = 0.0, 0.0  # wall and CPU
    launch_seconds: float = 0.0  # on the wall clock, for its first forward pass


def forward_piece(
    request: Request,
    spec: OutputSpec,
    shard: Shard,
    start: int,
    size: int,
    around: Around = contextlib.nullcontext,
    *,
    compiled: bool = False,
    reused: Replica | None = None,
) -> tuple[Piece, Replica]:
    """This is one forward pass of a replica, from buffers and inputs as the call found them."""

    def own_copy(tensor: Tensor) -> Tensor:
        return tensor.clone() if tensor.device == shard.device else send(tensor, shard.device)

    if shard.cuts:
        request, leaves = shard.cuts[start].take(
            request, shard.leaves, start, shard.device, own_copy
        )
    else:
        leaves = map_tensors(request.batch.piece(shard.leaves, start, size), own_copy)
    buffers = shard.buffers.for_one_pass(shard.device)
    params = shard.params
    if shard.access is not None:
        shard.access.fetcher.begin_pass()
        params = for_one_pass(params)
    replica = reused or Replica(request.snapshot, params, buffers, compiled=compiled)
    piece = Piece(shard.device_index, shard.start + start, size, None)
    try:
        shard.incoming.begin_pass(replica.params, leaves)
        if reused is None:
            _await_params(shard.incoming, replica)
        else:
            reused.reset_buffers(buffers)
        with around(replica):
            request.run(spec, replica, leaves, piece)
        if shard.access is not None:
            piece.value = map_tensors(piece.value, with_memory, result=True)
    except BaseException as error:
        replica.release()
        if request.whole is not None:
            error.add_note(f"in batches[{shard.cuts[start].piece.batch}]")
        raise
    finally:
        shard.incoming.end_pass()
    return piece, replica


def _await_params(incoming: IncomingParams, replica: Replica) -> None:
    if (arrivals := incoming.arrivals) is None:
        return
    if len(broadcasts := set(arrivals.groups.values())) > 1:
        replica.wait_on_use(arrivals.wait_for)
    elif broadcasts:
        arrivals.wait(*broadcasts)


@dataclass
class DeviceStep:
    """A device step is one device's part of a step. It only reads what other threads share."""

    call: CallContext
    schedule: Schedule
    shard: Shard
    report: WorkerReport
    stop: threading.Event  # another worker has failed
    compiled: bool
    _changed: bool = False  # the latest forward pass has left something on its replica
    _replica: Replica | None = None  # kept for the next piece

    def each_piece(
        self, run: Callable[[int, int], T], *, elastic: bool, spoilt: Callable[[], bool] = bool
    ) -> list[T]:
        """This calls `run(start, size)` over the shard. If `elastic`, pieces shrink to fit.

        A failed piece has `spoilt` the step if some of its gradients are in the owners' sums.
        """
        try:
            return self._each_piece(run, elastic, spoilt)
        finally:
            self._release_replica()

    def _each_piece(
        self, run: Callable[[int, int], T], elastic: bool, spoilt: Callable[[], bool]
    ) -> list[T]:
        index, schedule, report = self.shard.device_index, self.schedule, self.report
        queue, budget = deque(schedule.plan.micro_batches[index]), schedule.budgets[index]
        results, start, second_chance = [], 0, True
        timed = schedule.strategy is Strategy.FUSED and 1 < len(self.shard.cuts) <= _MOST_TIMED
        run = partial(self._timed, run) if timed else run
        while queue and not self.stop.is_set():
            check_interrupt()
            size = queue[0]
            try:
                results.append(run(start, size))
            except Exception as error:
                if self.shard.incoming.lazy and lacked_storage(error):
                    report.compiled_read = True
                    raise ReplanError from None
                if self.shard.access is not None and lacked_storage(error):
                    report.effects = SideEffects(needs_storage=True)
                    raise ReplanError from None
                if not is_out_of_memory(error):
                    raise
            else:
                report.sizes.append(queue.popleft())
                start, second_chance = start + size, True
                continue
            # Only here, past the handler, are the failed pass's tensors free.
            report.ran_out_of_memory = True
            if self.shard.access is not None:
                self.shard.access.fetcher.release()
            release_cache(self.shard.device)
            if self.shard.cuts:  # its pieces depend on the other devices' pieces
                piece = self.shard.cuts[start].piece
                small = piece.samples is None or size <= budget.granularity.least
                report.restarted = small and index not in self.call.restarted
                report.failed_piece = None if report.restarted else piece
                raise ReplanError
            if size <= budget.granularity.least and second_chance and not schedule.whole_shards:
                second_chance = False
                if not spoilt():
                    continue
                if index not in self.call.restarted:
                    report.restarted = True
                    raise ReplanError
            budget = self.call.memory.shrunk(self.call.request, index, size, budget)
            report.shrunk_budget = budget
            if spoilt() or not (elastic and schedule.whole_shards is None and budget.ceiling):
                raise ReplanError
            queue = deque(budget.pieces(self.shard.size - start))
        return results

    def forward(
        self, shard: Shard, start: int, size: int, around: Around | None = None
    ) -> tuple[Piece, Replica, Callable[[], None]]:
        """This runs one pass. The last result is to be called once the piece can no longer fail."""
        request, spec, stats = self.call.request, self.schedule.spec, BatchNormStats()
        snapshot, changes = request.snapshot, PieceChanges()
        pooled = snapshot.batch_norm and size < request.size and around is None

        def listen(replica: Replica) -> contextlib.AbstractContextManager[Any]:
            return stats.listening(replica.modules, snapshot.tracking if pooled else ())

        @contextlib.contextmanager
        def track(replica: Replica) -> Iterator[None]:
            tracker = ChangeTracker(
                snapshot, replica, shard.buffers.constants, self._refuse, compiled=self.compiled
            )
            with (around or listen)(replica), tracker.watch:
                yield
            piece = Piece(shard.device_index, shard.start + start, size, None)
            piece.batch = shard.cuts[start].piece.batch if shard.cuts else 0
            self._changed = bool(found := tracker.changes())
            changes.absorb(self._collect(replica, found, piece))

        if (kept := self._replica) and not (kept.params is shard.params and kept.can_run_again()):
            self._release_replica()
        counted = self._shows_memory(start)
        began, before = time.perf_counter(), allocated_memory(shard.device) if counted else 0
        try:
            piece, replica = forward_piece(
                request,
                spec,
                shard,
                start,
                size,
                track,
                compiled=self.compiled,
                reused=self._replica,
            )
        except _ConstantWritten:
            raise ReplanError from None
        except CompiledRead:
            self.report.compiled_read = True
            raise ReplanError from None
        if counted and (added := allocated_memory(shard.device) - before) > 0:
            self.report.allocated.append((shard.cuts[start].piece, added))
        if piece.eventful:
            self.report.effects = SideEffects(eventful=piece.eventful)
            if spec.eventful:  # other pieces may have skipped those modules
                replica.release()
                raise ReplanError
        self.report.launch_seconds = self.report.launch_seconds or time.perf_counter() - began
        updates = None
        if piece.start == 0:
            layers = stats.layers
            skip = {k for k, layer in snapshot.statistics.items() if layer in layers}
            skip.update(shard.buffers.constants)
            skip.update(
                () if spec.loss_inside else range(snapshot.own_buffers, len(snapshot.buffers))
            )
            updates = BufferUpdates(snapshot, replica, skip, self.call.effects.written)
        return piece, replica, partial(self._accept, stats, updates, changes)

    def keep_replica(self, replica: Replica) -> None:
        """The next piece may run on this replica, whose backward pass is over."""
        self._replica = replica
        if self._changed or self.shard.access is not None:
            self._release_replica()

    def detached(self, value: Any) -> Any:
        """The result has no graph, and leaves the device if that has no room for it."""
        device = None if self.shard.resident else self.call.request.settings.output_device
        return map_tensors(value, lambda t: send(t.detach(), device or t.device), result=True)

    def _release_replica(self) -> None:
        if self._replica is not None:
            self._replica.release()
            self._replica = None

    def _timed(self, run: Callable[[int, int], T], start: int, size: int) -> T:
        self.report.timers.append(timer := Timer(self.shard.device))
        timer.start()
        result = run(start, size)
        timer.stop()
        return result

    def _shows_memory(self, start: int) -> bool:
        """Weights arrive during a first pass, and all the time where they are fetched."""
        request, shard = self.call.request, self.shard
        if not (shard.cuts and start and shard.access is None and self.call.memory.watches_passes):
            return False
        has_graph = request.caller.grad and shard.device_index not in self.schedule.recomputed
        return has_graph and request.settings.devices.count(shard.device) == 1

    def _refuse(self, position: int) -> None:
        mark_written(self.call.request.snapshot.buffers[position])
        raise _ConstantWritten

    def _collect(self, replica: Replica, found: list[Change], piece: Piece) -> PieceChanges:
        request, changes = self.call.request, PieceChanges()
        if any(not (each.table is None or each.tensors or each.counts) for each in found):
            changes.rebuilt = was_rebuilt(request.snapshot, replica)
        if request.scale_loss is not None or piece.device_index in self.schedule.recomputed:
            found = [change.with_tensors(without_graph) for change in found]
        # Some kernels, such as batch_norm's, write without a trace that a real pass could see.
        unseen = self.call.effects.written_buffers - {change.name for change in found}
        names = request.snapshot.buffer_names if unseen and piece.start == 0 else ()
        found += [Change(name, None, k) for k, name in enumerate(names) if name in unseen]
        changes.add(piece, found)
        return changes

    def _accept(
        self, stats: BatchNormStats, updates: BufferUpdates | None, changes: PieceChanges
    ) -> None:
        self.report.stats.absorb(stats, self.shard.device)
        self.report.updates = updates or self.report.updates
        self.report.changes.absorb(changes)


class _ConstantWritten(BaseException):
    """This stops a pass before it writes shared memory. The user's `except` must not catch it."""
