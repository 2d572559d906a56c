"""One attempt at a call: what both ways of running it have in common."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from balancedp._torch_compat import recompile_limit_times
from balancedp.batch.join import Joiner
from balancedp.batch.rules import Piece
from balancedp.batch.tree import map_tensors, tensors_in, with_tensors
from balancedp.batchnorm.pooling import BatchNormStats
from balancedp.batchnorm.sync import BarrierAbandonedError
from balancedp.comm.broadcaster import ParamBroadcaster
from balancedp.comm.copies import run_last, send, send_together
from balancedp.comm.flat_buffers import FlatBuffers
from balancedp.hardware.devices import CPU
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.plan import Plan
from balancedp.probe.prober import ProbeCacheEntry
from balancedp.replica.buffers import BufferUpdates
from balancedp.replica.compiling import stance
from balancedp.replica.replica import Replica
from balancedp.request.request import Goal, OutputSpec, Request
from balancedp.runtime.shard import Shard
from balancedp.runtime.workers import Workers, blame
from balancedp.scheduler.memory import MemoryPlanner
from balancedp.scheduler.scheduler import Schedule
from balancedp.scheduler.timing import StepTimer

T = TypeVar("T")


class ReplanError(Exception):
    """The step must start again, and the budget or the habits have been told why."""


def run_pass(
    request: Request,
    spec: OutputSpec,
    shard: Shard,
    start: int,
    size: int,
    around: Callable[[Replica], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    *,
    compiled: bool = False,
) -> tuple[Piece, Replica]:
    """One forward pass, from the buffers and inputs as the call found them."""

    def own_copy(tensor: Tensor) -> Tensor:
        return tensor.clone() if tensor.device == shard.device else send(tensor, shard.device)

    leaves = map_tensors(request.batch.piece(shard.leaves, start, size), own_copy)
    state = shard.buffers.to(shard.device, copy=True).unpack()
    replica = Replica(request.snapshot, shard.params, state, compiled=compiled)
    piece = Piece(shard.device_index, shard.start + start, size, None)
    try:
        with around(replica):
            request.run(spec, replica, leaves, piece)
    except BaseException:
        replica.release()
        raise
    return piece, replica


class Step:
    """Nothing of the user's changes before `commit`."""

    def __init__(
        self,
        request: Request,
        schedule: Schedule,
        known: ProbeCacheEntry,
        workers: Workers,
        memory: MemoryPlanner,
    ) -> None:
        self.request, self.schedule, self.effects = request, schedule, known.effects
        self.compiled = False  # whether the replicas run the module's compiled code
        self._shapes = known.shapes
        self.spec, self.devices = schedule.spec, request.settings.devices
        self.device_indices = [k for k, pieces in enumerate(schedule.plan.micro_batches) if pieces]
        self.timer = StepTimer(
            self.devices, schedule.plan.sizes, self.device_indices, request.sample_size
        )
        used = {device_index: self.devices[device_index] for device_index in self.device_indices}
        self.supply = ParamBroadcaster(
            request.settings.first_device, used, self.timer.links, memory.frozen_cache, memory.rate
        )
        self._workers, self._memory = workers, memory
        self._ran = [list[int]() for _ in self.devices]
        self._stop = threading.Event()
        self._statistics = {device_index: BatchNormStats() for device_index in self.device_indices}
        self._updates: BufferUpdates | None = None

    @property
    def plan(self) -> Plan:
        """What really ran."""
        return Plan(tuple(map(tuple, self._ran)))

    def distribute(self, *, replayed: Sequence[int] = ()) -> list[Shard]:
        """Queues every copy before any compute. The inputs stay in autograd; the weights do not."""
        request, snapshot, sizes = self.request, self.request.snapshot, self.schedule.plan.sizes
        starts = [0, *itertools.accumulate(sizes)]
        state, shards = FlatBuffers.pack(snapshot.buffers), []
        for device_index in self.device_indices:
            device, size = self.devices[device_index], sizes[device_index]
            own_buffers = state.to(device, copy=device_index in replayed)
            leaves = request.batch.shard(device_index, starts[device_index], size)
            one_piece = len(self.schedule.plan.micro_batches[device_index]) == 1
            resident = one_piece or self.schedule.budgets[device_index].holds_io(size)
            shards.append(
                Shard(
                    device_index,
                    device,
                    starts[device_index],
                    size,
                    [],
                    own_buffers,
                    leaves,
                    resident,
                )
            )
        for position in range(len(request.batch.leaves)):
            self._send_argument(shards, position)
        # The weights go last, or the copies above would wait behind them and hold up their sender.
        stocked = len(self._memory.frozen_cache.stocked)
        params = self.supply.params(snapshot.params, private=bool(self.effects.written))
        self.timer.spoiled |= len(self._memory.frozen_cache.stocked) > stocked
        self.timer.staggered = self.supply.staggered
        return [replace(shard, params=params[shard.device_index]) for shard in shards]

    def room_for_convoys(self) -> float:
        """The bytes of each device's gradients that may wait on the first device for the others."""
        devices, first_device = (
            [self.devices[device_index] for device_index in self.device_indices],
            self.devices[0],
        )
        visitors = sum(device != first_device for device in devices)
        if not visitors or CPU in (first_device, *devices):
            return 0
        params = self.request.snapshot.params
        grads = params.part(params.trainable).nbytes
        slack, need = {}, {}
        for device_index in {0, *self.device_indices}:
            budget, size = (
                self.schedule.budgets[device_index],
                self.schedule.plan.sizes[device_index],
            )
            if budget.footprint is None or not self._memory.rate.worth_streams(grads):
                return 0
            need[device_index] = budget.footprint.need(size) + size * budget.io_bytes
            slack[device_index] = budget.room - need[device_index] - grads
        # They arrive as the first device's activations go, so its peak should rise by little.
        return min(min(slack.values()) / 2, max(grads, need[0] / 2)) / visitors

    def _send_argument(self, shards: Sequence[Shard], position: int) -> None:
        """Each has a node of its own, so that backward leaves an unused one's graph alone."""
        tensors, targets = [], []
        for shard in shards:
            one_piece = len(self.schedule.plan.micro_batches[shard.device_index]) == 1
            for tensor in tensors_in(shard.leaves[position]):
                # An upload holds up no other device, so it can wait for its piece.
                now = one_piece or (shard.resident and tensor.device != CPU)
                tensors.append(tensor)
                targets.append(shard.device if now else tensor.device)
        copies = send_together(tensors, targets, before_backward=self.timer.begin_delivery)
        run_last([copy for copy in copies if copy.requires_grad and self.request.caller.grad])
        moved = iter(copies)
        for shard in shards if tensors else ():
            shard.leaves[position] = with_tensors(shard.leaves[position], moved)

    def run(self, jobs: Mapping[int, Callable[[], T]], *, replaying: bool = False) -> list[T]:
        """Runs each job on its device's worker, and raises the error that matters most."""
        request = self.request
        # The compiler cannot follow the modes that count labels and synchronise BatchNorm.
        counting = self.spec.needs_labels and self.spec.labels_in_module
        self.compiled = bool(request.snapshot.compiled) and not (
            replaying or counting or request.synchronised
        )
        compiling = self.compiled and self._shapes.are_new(self._passes())
        timed = {k: partial(self._timed, k, job, compiling) for k, job in jobs.items()}
        in_turn = len(jobs) > 1 and (compiling or self._must_take_turns(replaying))
        frozen = self.compiled and not compiling
        try:
            with stance("eager_on_recompile", frozen):
                outcomes = self._workers.run(timed, request.caller, self._stop, in_turn=in_turn)
        finally:
            self.supply.finish()
        failed = [k for k, outcome in outcomes.items() if isinstance(outcome, BaseException)]
        if not failed:
            return list(outcomes.values())  # type: ignore[arg-type]
        kinds = {k: type(outcomes[k]) for k in failed}
        device_index = min(
            failed, key=lambda k: (kinds[k] is BarrierAbandonedError, kinds[k] is ReplanError)
        )
        try:
            where = f"{self.devices[device_index]}, device_ids[{device_index}]"
            raise blame(outcomes[device_index], where)  # type: ignore[arg-type]
        finally:
            outcomes.clear()  # the traceback holds this frame

    def _timed(self, device_index: int, job: Callable[[], T], compiling: bool) -> T:
        room = recompile_limit_times(len(self.devices)) if compiling else contextlib.nullcontext()
        with room, self.timer.working(device_index):
            return job()

    def _passes(self) -> set[Hashable]:
        kind = self.request.batch.sample_shape(), self.request.scale_loss is None
        pieces = zip(self.devices, self.schedule.plan.micro_batches, strict=True)
        return {(kind, device, size) for device, sizes in pieces for size in sizes}

    def _must_take_turns(self, replaying: bool) -> bool:
        """Workers that share a generator would otherwise draw in an order that cannot recur."""
        effects, settings = self.effects, self.request.settings
        if self.request.synchronised:
            return False  # they wait for each other at each layer
        devices = [self.devices[device_index] for device_index in self.device_indices]
        sharing = len(set(devices)) < len(devices)
        if "cpu" in effects.draws_in_checkpoint or (effects.draws_in_checkpoint and sharing):
            return True
        if replaying:
            return effects.draws_on_host or sharing
        repeatable = settings.shares is not None and any(settings.max_micro_batch)
        return repeatable and (effects.draws_on_host or (effects.draws_on_device and sharing))

    def each_piece(self, shard: Shard, run: Callable[[int, int], T], *, elastic: bool) -> list[T]:
        """Calls `run(start, size)` over the shard. If `elastic`, pieces shrink until they fit."""
        device_index, budget = shard.device_index, self.schedule.budgets[shard.device_index]
        queue, results = deque(self.schedule.plan.micro_batches[device_index]), []
        start, second_chance = 0, True
        while queue and not self._stop.is_set():
            size = queue[0]
            try:
                results.append(run(start, size))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            else:
                self._ran[device_index].append(queue.popleft())
                start, second_chance = start + size, True
                continue
            # Only here, past the handler, are the failed pass's tensors free.
            self.timer.spoiled = True
            if (
                size <= budget.granularity.least
                and second_chance
                and not self.schedule.whole_shards
            ):
                second_chance = False
                continue
            budget = self._memory.failed(self.request, device_index, size, budget)
            if not (elastic and self.schedule.whole_shards is None and budget.ceiling):
                raise ReplanError
            queue = deque(budget.pieces(shard.size - start))
        return results

    def forward(
        self,
        shard: Shard,
        start: int,
        size: int,
        around: Callable[[Replica], contextlib.AbstractContextManager[Any]] | None = None,
    ) -> tuple[Piece, Replica, Callable[[], None]]:
        """One pass, and what to call once the piece can no longer fail."""
        statistics = BatchNormStats()
        pooled = (
            self.request.snapshot.batch_norm and size < self.request.batch.size and around is None
        )

        def listen(replica: Replica) -> contextlib.AbstractContextManager[Any]:
            layers = self.request.snapshot.tracking if pooled else ()
            return statistics.listening(replica.modules, layers)

        piece, replica = run_pass(
            self.request, self.spec, shard, start, size, around or listen, compiled=self.compiled
        )
        updates, snapshot = None, self.request.snapshot
        if shard.device_index == self.device_indices[0] and start == 0:
            updates = BufferUpdates(
                snapshot,
                replica,
                self.effects.written,
                statistics.layers,
                with_loss=self.spec.loss_inside,
            )
        return piece, replica, partial(self._accept, shard, statistics, updates)

    def _accept(
        self, shard: Shard, statistics: BatchNormStats, updates: BufferUpdates | None
    ) -> None:
        self._statistics[shard.device_index].absorb(statistics, shard.device)
        self._updates = updates or self._updates

    def set_down(self, shard: Shard, value: Any) -> Any:
        """A piece's result without its graph, and off the device if that has no room for it."""
        device = None if shard.resident else self.request.settings.output_device
        return map_tensors(value, lambda t: send(t.detach(), device or t.device), result=True)

    def join(
        self, pieces: Sequence[Piece], fetch: Callable[[Sequence[Tensor]], list[Tensor]]
    ) -> Any:
        request = self.request
        entries = len(self.devices) if request.goal is Goal.OUTPUT else 1
        if len(pieces) == entries == 1 and not self.spec.rules:
            value = pieces[0].value
            tensors = [fetch([tensor])[0] for tensor in tensors_in(value, result=True)]
            return with_tensors(value, tensors, result=True)
        as_stock = self.schedule.as_stock
        with torch.autocast(request.settings.output_device.type, enabled=False):
            return Joiner(
                pieces, self.spec.rules, fetch, request.settings.dim, entries, as_stock
            ).join()

    def commit(self) -> None:
        first_device, pooled = self.request.settings.first_device, BatchNormStats()
        for statistics in self._statistics.values():
            pooled.absorb(statistics, first_device)
        if self._updates is not None:
            self._updates.apply(first_device)
        pooled.update(self.request.snapshot.modules)
