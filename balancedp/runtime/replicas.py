"""This module does what all strategies with replicas have in common."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from balancedp._torch_compat import in_backward, profiler_label, recompile_limit_times
from balancedp.batch.join import Joiner
from balancedp.batch.merge import UnmergeableError
from balancedp.batch.rules import Piece
from balancedp.batch.tree import tensors_in, with_tensors
from balancedp.batchnorm.pooling import BatchNormStats
from balancedp.batchnorm.sync import BarrierAbandonedError
from balancedp.comm.broadcaster import Lookups, ParamBroadcaster
from balancedp.comm.buckets import Bucket
from balancedp.comm.copies import run_last, send_together
from balancedp.comm.grad_reducer import early_buckets
from balancedp.comm.param_groups import Wire
from balancedp.hardware.devices import CPU
from balancedp.planning.plan import Plan
from balancedp.replica.buffers import DeviceBuffers
from balancedp.replica.compiling import stance
from balancedp.replica.saved_state import ConstantVersions
from balancedp.replica.shared_state import SharedState
from balancedp.request.request import Goal
from balancedp.runtime.context import CallContext
from balancedp.runtime.dealt import dealt_shards, in_window_order, restorer, window_rules
from balancedp.runtime.device_step import DeviceStep, WorkerReport
from balancedp.runtime.module_state import PieceChanges, StateUpdate
from balancedp.runtime.pool import WeightPool
from balancedp.runtime.record import StepRecord
from balancedp.runtime.retry import ReplanError
from balancedp.runtime.shard import Shard
from balancedp.runtime.transaction import Transaction
from balancedp.runtime.workers import blame
from balancedp.scheduler.budget import room_for_early_gradients
from balancedp.scheduler.merging import CHANGES_MODULE
from balancedp.scheduler.schedule import Schedule, Strategy
from balancedp.scheduler.timing import StepTimer
from balancedp.scheduler.wire import can_stream, choose_wire

T = TypeVar("T")
_SHARED_LEVEL = (
    "forward uses forward-mode AD, whose state all threads share, and under sync_batchnorm=True "
    "the workers cannot take turns. Results may be wrong. Pass sync_batchnorm=False."
)


class ReplicaSet:
    """A replica set is one step's devices. It feeds them, runs them and joins their results."""

    def __init__(self, call: CallContext, schedule: Schedule, transaction: Transaction) -> None:
        request, indices = call.request, schedule.device_indices
        self._call, self._request, self._schedule = call, request, schedule
        self._transaction, self._stop = transaction, threading.Event()
        self.devices = {k: request.settings.devices[k] for k in indices}
        self.timer = StepTimer(
            request.settings.devices, schedule.plan.sizes, request.sample_size, indices
        )
        first, rate = request.settings.first_device, call.throughput.link_rate
        rate.update()
        self._broadcaster = ParamBroadcaster(
            request.snapshot.params, first, self.devices, self.timer, rate
        )
        self._stocked = len(call.memory.frozen_cache.stocked)
        self._reports = {k: WorkerReport() for k in indices}
        self._constants = ConstantVersions(request.snapshot, call.warn)
        self._warnings: dict[Hashable, str] = {}
        self._fetched = call.effects.fetchable(request.fetched)
        self.pool = WeightPool(request, schedule, self._fetched) if self._fetched else None
        # The compiler cannot follow the mode that synchronises BatchNorm, or a fetched weight.
        self._compiled = bool(request.snapshot.compiled) and not (
            schedule.recomputed or schedule.spec.eager or request.synchronised or self._fetched
        )

    def send(self) -> list[Shard]:
        """Inputs stay in autograd; parameters do not, and most leave while the devices compute."""
        request, schedule, sizes = self._request, self._schedule, self._schedule.plan.sizes
        self._transaction.on_rollback(self._constants.check)
        self._transaction.on_rollback(self._broadcaster.finish)
        self.timer.forward.whole.start()
        starts = [0, *itertools.accumulate(sizes)]
        packed, shards = DeviceBuffers.of(request.snapshot), []
        dealt = {} if schedule.deal is None else dealt_shards(request, schedule)
        for k, device in self.devices.items():
            buffers = packed.to(device, copy=k in schedule.recomputed)
            leaves, cuts = dealt[k] if dealt else (request.batch.shard(k, starts[k], sizes[k]), {})
            one_piece = len(schedule.plan.micro_batches[k]) == 1
            resident = one_piece or schedule.budgets[k].holds_io(sizes[k])
            shard = Shard(k, device, starts[k], sizes[k], [], buffers, leaves, resident, cuts=cuts)
            shards.append(shard)
        wire = self._wire = self._choose_wire()
        indices = self._lookups(wire, shards)
        for position in range(len(shards[0].leaves)):
            self._send_argument(shards, position)
        # Parameters go last, or the copies above would wait behind them and hold up their sender.
        cache, uses = self._call.memory.frozen_cache, self._call.uses
        private = bool(self._call.effects.written)
        found = self._broadcaster.send(wire, cache, indices, uses.whole, private=private)
        self.timer.staggered = self._broadcaster.staggered
        hidden = self._call.throughput.link_rate.worth_hiding(self._broadcaster.nbytes)
        if self._fetched or not (hidden and can_stream(request, uses)):
            self._broadcaster.wait_for_all()
        shards = [
            replace(shard, params=own.tensors, incoming=own)
            for shard, own in zip(shards, found.values(), strict=True)
        ]
        if self.pool is None:
            return shards
        self._transaction.on_rollback(self.pool.close)
        self.pool.open(with_backward=schedule.strategy is Strategy.FUSED)
        return list(map(self.pool.supply, shards))

    def device_step(self, shard: Shard) -> DeviceStep:
        report = self._reports[shard.device_index]
        return DeviceStep(self._call, self._schedule, shard, report, self._stop, self._compiled)

    def compute(self, jobs: Mapping[int, Callable[[], T]]) -> list[T]:
        """This runs each job on its device's worker, and raises the error that matters most."""
        compiling = self._compiled and self._call.compiled_shapes.are_new(self._passes())
        timed = {k: partial(self._timed, k, job, compiling) for k, job in jobs.items()}
        shared = SharedState(self._request.snapshot)
        in_turn = len(jobs) > 1 and (compiling or self._must_take_turns())
        try:
            with stance("eager_on_recompile", self._compiled and not compiling):
                outcomes = self._run(timed, in_turn=in_turn)
        finally:
            self._broadcaster.finish()
            self._read_reports()
            if self.pool is not None:
                self.pool.stop_fetching()
        if self.pool is not None and (written := self.pool.written):
            self._call.effects.written |= written
            outcomes.clear()
            raise ReplanError
        failed = {k: type(each) for k, each in outcomes.items() if isinstance(each, BaseException)}
        if not failed:
            self._update_state(shared)
            return list(outcomes.values())  # type: ignore[arg-type]
        k = min(
            failed, key=lambda k: (failed[k] is BarrierAbandonedError, failed[k] is ReplanError)
        )
        try:
            raise blame(outcomes[k], f"{self.devices[k]}, device_ids[{k}]")  # type: ignore[arg-type]
        finally:
            outcomes.clear()  # the traceback holds this frame

    def join(
        self, pieces: Sequence[Piece], fetch: Callable[[Sequence[Tensor]], list[Tensor]]
    ) -> Any:
        """This takes the pieces' values, which `fetch` brings to the output device."""
        settings, schedule = self._request.settings, self._schedule
        entries = settings.scalar_entries if self._request.goal is Goal.OUTPUT else 1
        rules, ordered = schedule.spec.rules, pieces
        if self._request.window:
            rules, warnings = window_rules(schedule, pieces)
            ordered = in_window_order(schedule, pieces)
            self._warnings |= warnings
        if len(pieces) == entries == 1 and not rules:
            tensors = [fetch([tensor])[0] for tensor in tensors_in(pieces[0].value, result=True)]
            joined = with_tensors(pieces[0].value, tensors, result=True)
        else:
            order = restorer(self._request, schedule, self._call.warn)
            how = settings.dim, entries, schedule.as_stock, order
            with torch.autocast(settings.output_device.type, enabled=False):
                joined = Joiner(ordered, rules, fetch, *how).join()
        for piece in pieces:
            piece.value = None
        return joined

    def finish(self) -> StepRecord:
        """This allocates what the buffers' new values need, so that the commit cannot fail."""
        request, reports, pooled = self._request, self._reports, BatchNormStats()
        device = request.settings.first_device
        for report in reports.values():
            pooled.absorb(report.stats, device)
            if report.updates is not None:
                self._transaction.on_commit(report.updates.prepare())
        self._transaction.on_commit(pooled.prepare(request.snapshot.modules))
        self._constants.check()
        for key, text in self._warnings.items():
            self._call.warn(key, text)
        indices = range(len(request.settings.devices))
        plan = Plan(tuple(tuple(reports[k].sizes) if k in reports else () for k in indices))
        retried = any(report.ran_out_of_memory for report in reports.values())
        typical = not retried and len(self._call.memory.frozen_cache.stocked) == self._stocked
        traffic = {} if self.pool is None else self.pool.traffic
        schedule = replace(self._schedule, plan=plan)
        return StepRecord(schedule, self.timer, self._compiled, typical, traffic)

    def early_buckets(self, without: Collection[int] = ()) -> list[list[Bucket]]:
        """These are each group's gradients that have room to wait on their owner, once sent."""
        request, schedule, rate = self._request, self._schedule, self._call.throughput.link_rate
        groups, wire = self._broadcaster.groups, self._wire
        saved = wire.saved_bytes(request.snapshot.params)
        room = room_for_early_gradients(request, schedule.plan, schedule.budgets[0], rate, saved)
        rooms = {request.settings.first_device: room}
        return early_buckets(groups, rooms, wire.by_rows, without) if room > 0 else []

    def _run(
        self, jobs: Mapping[int, Callable[[], T]], *, in_turn: bool
    ) -> dict[int, T | BaseException]:
        workers, state = self._call.workers, (self._request.caller, self._stop)
        fused = self._schedule.strategy in (Strategy.FUSED, Strategy.FUSED_BUT_LAST)
        # glibc never serves another thread's large activations from freed memory, but maps them.
        if fused and len(self._request.settings.devices) == 1 and not in_backward():
            self._meanwhile()
            return {0: workers.run_here(0, jobs[0], *state)}
        return workers.run(jobs, *state, in_turn=in_turn, meanwhile=self._meanwhile)

    def _meanwhile(self) -> None:
        self._broadcaster.stream()
        self._call.throughput.catch_up(wait=False)

    def _choose_wire(self) -> Wire:
        call, rate = self._call, self._call.throughput.link_rate
        # Each replica needs all of its own if it writes them. Beside fetched ones, they are few.
        if call.effects.written or self._request.fetched:
            call.memory.frozen_cache.clear()
            return Wire(self._request.snapshot.params.nbytes, fetched=self._fetched)
        return choose_wire(self._request, self._schedule, call.uses, rate, call.memory.frozen_cache)

    def _lookups(self, wire: Wire, shards: Sequence[Shard]) -> dict[int, Lookups]:
        """The result has what each other device will look up, before that leaves for it."""
        leaves = {k: self._call.uses.lookups[k] for k in sorted(wire.by_rows)}
        return {
            shard.device_index: {k: (leaf, shard.leaves[leaf]) for k, leaf in leaves.items()}
            for shard in shards
            if shard.device != self._request.settings.first_device
        }

    def _send_argument(self, shards: Sequence[Shard], position: int) -> None:
        """Each has a node of its own, so that backward leaves an unused one's graph alone."""
        tensors, targets = [], []
        for shard in shards:
            one_piece = len(self._schedule.plan.micro_batches[shard.device_index]) == 1
            for tensor in tensors_in(shard.leaves[position]):
                # An upload holds up no other device, so it can wait for its piece.
                now = one_piece or (shard.resident and tensor.device != CPU)
                tensors.append(tensor)
                targets.append(shard.device if now else tensor.device)
        returning = partial(_before_input_gradients, self.timer, self._transaction)
        tensors = list(map(self._broadcaster.send_input, tensors, targets))
        copies = send_together(tensors, targets, before_backward=returning)
        run_last([copy for copy in copies if copy.requires_grad and self._request.caller.grad])
        moved = iter(copies)
        for shard in shards if tensors else ():
            shard.leaves[position] = with_tensors(shard.leaves[position], moved)

    def _timed(self, device_index: int, job: Callable[[], T], compiling: bool) -> T:
        """This runs on the worker."""
        busy, count = self.timer.forward.busy[device_index], len(self._request.settings.devices)
        # Each device takes its own entries in the compiler's cache.
        limit = recompile_limit_times(count) if compiling else contextlib.nullcontext()
        with limit, profiler_label(f"balancedp::worker {device_index}"):
            wall, cpu = time.perf_counter(), time.thread_time()
            self.timer.leads[device_index].stop()
            busy.start()
            result = job()
            busy.stop()
            seconds = time.perf_counter() - wall, time.thread_time() - cpu
        self._reports[device_index].host_seconds = seconds
        return result

    def _read_reports(self) -> None:
        for k, report in self._reports.items():
            self.timer.host[k], self.timer.launch[k] = report.host_seconds, report.launch_seconds
            self.timer.pieces[k] = report.timers
            self._call.uses.hidden |= report.compiled_read
            if report.effects is not None:
                self._call.effects.merge(report.effects)
            if report.ran_out_of_memory and self.pool is not None:
                self._call.memory.refresh()  # it may have been an owner's that ran out
            for piece, added in report.allocated:
                fit = self._call.prober.memory_fit(k, loss_inside=self._schedule.spec.loss_inside)
                fit.observe(piece.size, piece.length, added)
            if report.restarted:
                self._call.restarted.add(k)
            if report.failed_piece is not None:
                self._call.memory.note_dealt_failure(self._request, k, report.failed_piece)
            if report.shrunk_budget is not None:
                self._call.memory.note_failure(self._request, k, report.shrunk_budget)

    def _update_state(self, shared: SharedState) -> None:
        seen, sizes = PieceChanges(), list[int]()
        for report in self._reports.values():
            seen.absorb(report.changes)
            report.changes = PieceChanges()
            sizes += report.sizes
        self._call.effects.shared.update(shared.written())
        if seen.slots and self._request.merge is not None:
            raise UnmergeableError(CHANGES_MODULE)
        if seen.slots:
            update = StateUpdate(self._call, seen, sizes, with_loss=self._schedule.spec.loss_inside)
            update.apply(self._transaction)
            self._warnings |= update.warnings

    def _passes(self) -> set[Hashable]:
        kind = self._request.batch.sample_shape(), self._request.scale_loss is None
        pieces: Sequence[Sequence[Hashable]] = self._schedule.plan.micro_batches
        if self._schedule.deal is not None:
            pieces = [[(piece.size, piece.length) for piece in own] for own in self._schedule.deal]
            kind = (), kind[1]
        return {(kind, device, size) for k, device in self.devices.items() for size in pieces[k]}

    def _must_take_turns(self) -> bool:
        """Workers that share a generator would otherwise draw in an order that cannot recur."""
        effects, settings = self._call.effects, self._request.settings
        if self._request.synchronised:
            if effects.forward_ad:
                self._call.warn("forward AD", _SHARED_LEVEL)
            return False  # they wait for each other at each layer
        sharing = len(set(self.devices.values())) < len(self.devices)
        if "cpu" in effects.draws_in_checkpoint or (effects.draws_in_checkpoint and sharing):
            return True
        shares_state = effects.forward_ad or effects.caches_weights
        if shares_state or effects.race_in_backward(self.devices.values()):
            return True
        if self._schedule.recomputed:
            return effects.draws_on_host or sharing
        draws = effects.draws_on_host or (effects.draws_on_device and sharing)
        return settings.repeatable and draws


def _before_input_gradients(timer: StepTimer, transaction: Transaction) -> None:
    timer.end_backward()
    transaction.gradients_leave()
