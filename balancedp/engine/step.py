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

from balancedp.batch.join import Joiner
from balancedp.batch.rules import Piece
from balancedp.batch.tree import map_tensors, tensors_in, with_tensors
from balancedp.batchnorm.pooling import Statistics
from balancedp.batchnorm.sync import AbandonedError
from balancedp.engine.budget import Budget
from balancedp.engine.compiling import room_for, stance
from balancedp.engine.pace import Stopwatch
from balancedp.engine.replica import Replica
from balancedp.engine.schedule import Schedule
from balancedp.engine.shard import Shard
from balancedp.engine.study import Knowledge
from balancedp.engine.supply import Supply
from balancedp.engine.task import Goal, Recipe, Task
from balancedp.engine.updates import Updates
from balancedp.engine.workers import Workers, blame
from balancedp.hardware.devices import CPU
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.plan import Plan
from balancedp.transport.copies import run_last, send, send_together
from balancedp.transport.parcel import Parcel

T = TypeVar("T")


class ReplanError(Exception):
    """The step must start again, and the budget or the habits have been told why."""


def run_pass(
    task: Task,
    recipe: Recipe,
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

    leaves = map_tensors(task.batch.piece(shard.leaves, start, size), own_copy)
    state = shard.state.to(shard.device, copy=True).unpack()
    replica = Replica(task.blueprint, shard.weights, state, compiled=compiled)
    piece = Piece(shard.place, shard.start + start, size, None)
    try:
        with around(replica):
            task.run(recipe, replica, leaves, piece)
    except BaseException:
        replica.dissolve()
        raise
    return piece, replica


class Step:
    """Nothing of the user's changes before `commit`."""

    def __init__(
        self, task: Task, schedule: Schedule, known: Knowledge, workers: Workers, budget: Budget
    ) -> None:
        self.task, self.schedule, self.habits = task, schedule, known.habits
        self.compiled = False  # whether the replicas run the module's compiled code
        self._shapes = known.shapes
        self.recipe, self.devices = schedule.recipe, task.settings.devices
        self.places = [k for k, pieces in enumerate(schedule.plan.micro_batches) if pieces]
        self.watch = Stopwatch(self.devices, schedule.plan.sizes, self.places, task.sample_size)
        used = {place: self.devices[place] for place in self.places}
        self.supply = Supply(
            task.settings.home, used, self.watch.links, budget.residents, budget.rate
        )
        self._workers, self._budget = workers, budget
        self._ran = [list[int]() for _ in self.devices]
        self._stop = threading.Event()
        self._statistics = {place: Statistics() for place in self.places}
        self._updates: Updates | None = None

    @property
    def plan(self) -> Plan:
        """What really ran."""
        return Plan(tuple(map(tuple, self._ran)))

    def distribute(self, *, replayed: Sequence[int] = ()) -> list[Shard]:
        """Queues every copy before any compute. The inputs stay in autograd; the weights do not."""
        task, blueprint, sizes = self.task, self.task.blueprint, self.schedule.plan.sizes
        starts = [0, *itertools.accumulate(sizes)]
        state, shards = Parcel.pack(blueprint.state), []
        for place in self.places:
            device, size = self.devices[place], sizes[place]
            own_state = state.to(device, copy=place in replayed)
            leaves = task.batch.shard(place, starts[place], size)
            one_piece = len(self.schedule.plan.micro_batches[place]) == 1
            resident = one_piece or self.schedule.allowances[place].holds_cargo(size)
            shards.append(
                Shard(place, device, starts[place], size, [], own_state, leaves, resident)
            )
        for position in range(len(task.batch.leaves)):
            self._send_argument(shards, position)
        # The weights go last, or the copies above would wait behind them and hold up their sender.
        stocked = len(self._budget.residents.stocked)
        weights = self.supply.weights(blueprint.weights, private=bool(self.habits.written))
        self.watch.spoiled |= len(self._budget.residents.stocked) > stocked
        self.watch.staggered = self.supply.staggered
        return [replace(shard, weights=weights[shard.place]) for shard in shards]

    def room_for_convoys(self) -> float:
        """The bytes of each device's gradients that may wait on the first device for the others."""
        devices, home = [self.devices[place] for place in self.places], self.devices[0]
        visitors = sum(device != home for device in devices)
        if not visitors or CPU in (home, *devices):
            return 0
        weights = self.task.blueprint.weights
        grads = weights.part(weights.trainable).nbytes
        slack, need = {}, {}
        for place in {0, *self.places}:
            allowance, size = self.schedule.allowances[place], self.schedule.plan.sizes[place]
            if allowance.footprint is None or not self._budget.rate.worth_streams(grads):
                return 0
            need[place] = allowance.footprint.need(size) + size * allowance.cargo
            slack[place] = allowance.room - need[place] - grads
        # They arrive as the first device's activations go, so its peak should rise by little.
        return min(min(slack.values()) / 2, max(grads, need[0] / 2)) / visitors

    def _send_argument(self, shards: Sequence[Shard], position: int) -> None:
        """Each has a node of its own, so that backward leaves an unused one's graph alone."""
        tensors, targets = [], []
        for shard in shards:
            one_piece = len(self.schedule.plan.micro_batches[shard.place]) == 1
            for tensor in tensors_in(shard.leaves[position]):
                # An upload holds up no other device, so it can wait for its piece.
                now = one_piece or (shard.resident and tensor.device != CPU)
                tensors.append(tensor)
                targets.append(shard.device if now else tensor.device)
        copies = send_together(tensors, targets, before_backward=self.watch.begin_delivery)
        run_last([copy for copy in copies if copy.requires_grad and self.task.caller.grad])
        moved = iter(copies)
        for shard in shards if tensors else ():
            shard.leaves[position] = with_tensors(shard.leaves[position], moved)

    def run(self, jobs: Mapping[int, Callable[[], T]], *, replaying: bool = False) -> list[T]:
        """Runs each job on its device's worker, and raises the error that matters most."""
        task = self.task
        # The compiler cannot follow the modes that count labels and synchronise BatchNorm.
        counting = self.recipe.needs_labels and self.recipe.labels_in_module
        self.compiled = bool(task.blueprint.compiled) and not (
            replaying or counting or task.synchronised
        )
        compiling = self.compiled and self._shapes.are_new(self._passes())
        timed = {k: partial(self._timed, k, job, compiling) for k, job in jobs.items()}
        in_turn = len(jobs) > 1 and (compiling or self._must_take_turns(replaying))
        frozen = self.compiled and not compiling
        try:
            with stance("eager_on_recompile", frozen):
                outcomes = self._workers.run(timed, task.caller, self._stop, in_turn=in_turn)
        finally:
            self.supply.finish()
        failed = [k for k, outcome in outcomes.items() if isinstance(outcome, BaseException)]
        if not failed:
            return list(outcomes.values())  # type: ignore[arg-type]
        kinds = {k: type(outcomes[k]) for k in failed}
        place = min(failed, key=lambda k: (kinds[k] is AbandonedError, kinds[k] is ReplanError))
        try:
            where = f"{self.devices[place]}, device_ids[{place}]"
            raise blame(outcomes[place], where)  # type: ignore[arg-type]
        finally:
            outcomes.clear()  # the traceback holds this frame

    def _timed(self, place: int, job: Callable[[], T], compiling: bool) -> T:
        room = room_for(len(self.devices)) if compiling else contextlib.nullcontext()
        with room, self.watch.working(place):
            return job()

    def _passes(self) -> set[Hashable]:
        kind = self.task.batch.sample_shape(), self.task.scale_loss is None
        pieces = zip(self.devices, self.schedule.plan.micro_batches, strict=True)
        return {(kind, device, size) for device, sizes in pieces for size in sizes}

    def _must_take_turns(self, replaying: bool) -> bool:
        """Workers that share a generator would otherwise draw in an order that cannot recur."""
        habits, settings = self.habits, self.task.settings
        if self.task.synchronised:
            return False  # they wait for each other at each layer
        devices = [self.devices[place] for place in self.places]
        sharing = len(set(devices)) < len(devices)
        if "cpu" in habits.draws_in_checkpoint or (habits.draws_in_checkpoint and sharing):
            return True
        if replaying:
            return habits.draws_on_host or sharing
        repeatable = settings.shares is not None and any(settings.max_micro_batch)
        return repeatable and (habits.draws_on_host or (habits.draws_on_device and sharing))

    def each_piece(self, shard: Shard, run: Callable[[int, int], T], *, elastic: bool) -> list[T]:
        """Calls `run(start, size)` over the shard. If `elastic`, pieces shrink until they fit."""
        place, allowance = shard.place, self.schedule.allowances[shard.place]
        queue, results = deque(self.schedule.plan.micro_batches[place]), []
        start, second_chance = 0, True
        while queue and not self._stop.is_set():
            size = queue[0]
            try:
                results.append(run(start, size))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            else:
                self._ran[place].append(queue.popleft())
                start, second_chance = start + size, True
                continue
            # Only here, past the handler, are the failed pass's tensors free.
            self.watch.spoiled = True
            if size <= allowance.grain.least and second_chance and not self.schedule.whole_shards:
                second_chance = False
                continue
            allowance = self._budget.failed(self.task, place, size, allowance)
            if not (elastic and self.schedule.whole_shards is None and allowance.ceiling):
                raise ReplanError
            queue = deque(allowance.pieces(shard.size - start))
        return results

    def forward(
        self,
        shard: Shard,
        start: int,
        size: int,
        around: Callable[[Replica], contextlib.AbstractContextManager[Any]] | None = None,
    ) -> tuple[Piece, Replica, Callable[[], None]]:
        """One pass, and what to call once the piece can no longer fail."""
        statistics = Statistics()
        pooled = self.task.blueprint.batch_norm and size < self.task.batch.size and around is None

        def listen(replica: Replica) -> contextlib.AbstractContextManager[Any]:
            layers = self.task.blueprint.tracking if pooled else ()
            return statistics.listening(replica.modules, layers)

        piece, replica = run_pass(
            self.task, self.recipe, shard, start, size, around or listen, compiled=self.compiled
        )
        updates, blueprint = None, self.task.blueprint
        if shard.place == self.places[0] and start == 0:
            updates = Updates(
                blueprint,
                replica,
                self.habits.written,
                statistics.layers,
                with_loss=self.recipe.loss_inside,
            )
        return piece, replica, partial(self._accept, shard, statistics, updates)

    def _accept(self, shard: Shard, statistics: Statistics, updates: Updates | None) -> None:
        self._statistics[shard.place].absorb(statistics, shard.device)
        self._updates = updates or self._updates

    def set_down(self, shard: Shard, value: Any) -> Any:
        """A piece's result without its graph, and off the device if that has no room for it."""
        device = None if shard.resident else self.task.settings.output_device
        return map_tensors(value, lambda t: send(t.detach(), device or t.device), result=True)

    def join(
        self, pieces: Sequence[Piece], fetch: Callable[[Sequence[Tensor]], list[Tensor]]
    ) -> Any:
        task = self.task
        entries = len(self.devices) if task.goal is Goal.OUTPUT else 1
        if len(pieces) == entries == 1 and not self.recipe.rules:
            value = pieces[0].value
            tensors = [fetch([tensor])[0] for tensor in tensors_in(value, result=True)]
            return with_tensors(value, tensors, result=True)
        as_stock = self.schedule.as_stock
        with torch.autocast(task.settings.output_device.type, enabled=False):
            return Joiner(
                pieces, self.recipe.rules, fetch, task.settings.dim, entries, as_stock
            ).join()

    def commit(self) -> None:
        home, pooled = self.task.settings.home, Statistics()
        for statistics in self._statistics.values():
            pooled.absorb(statistics, home)
        if self._updates is not None:
            self._updates.apply(home)
        pooled.update(self.task.blueprint.modules)
