"""What lasts from call to call: the workers, the balancers, and what was learnt of the module."""

import copy
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.batch.roles import Reader
from balancedp.batch.split import Batch, positional_names
from balancedp.batch.traits import Blur
from balancedp.batch.tree import tensors_in
from balancedp.engine.blueprint import Blueprint
from balancedp.engine.budget import Budget
from balancedp.engine.call import Call, Outcome, Warn
from balancedp.engine.compiling import refuse_cuda_graphs, stance
from balancedp.engine.pace import Pace
from balancedp.engine.replica import Replica
from balancedp.engine.settings import Settings
from balancedp.engine.study import Knowledge, Study
from balancedp.engine.task import Goal, Task
from balancedp.engine.verify import Verdict, compare, held_still
from balancedp.engine.workers import CallerState, Workers
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.plan import Grain, Plan
from balancedp.transport.peers import Routes

_MOST_SIGNATURES = 64
_OURS = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))


class Engine:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.last: Outcome | None = None
        self._workers = Workers(settings.devices)
        self._budget, self._pace = Budget(settings), Pace(settings.devices)
        self._reader = Reader(len(settings.devices), settings.dim)
        self._known: dict[Hashable, Knowledge] = {}
        self._blur = Blur()
        self._blueprint: Blueprint | None = None
        self._new_blueprint = False  # it was made for the latest call
        self._names: tuple[Any, list[str]] = None, []
        self._warned: set[Hashable] = set()
        self._routes = Routes()
        self._lock = threading.RLock()

    def run(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scale_loss: Callable[[Tensor], Tensor] | None = None,
    ) -> Any:
        """A plain call or, with `scale_loss`, forward_backward."""
        if self._workers.is_current:
            raise RuntimeError(
                "the wrapper was called from inside its own module or loss_fn, which would wait "
                "for itself. Call the module there instead."
            )
        with self._lock:
            task = self._task(module, args, kwargs, scale_loss)
            return self._see_through(Call(*self._parts_of_call(task)))

    def _parts_of_call(self, task: Task) -> tuple[Task, Knowledge, Workers, Budget, Pace, Warn]:
        return task, self._knowledge(task), self._workers, self._budget, self._pace, self.warn

    def _see_through(self, call: Call) -> Any:
        self._budget.begin_call()
        try:
            value, self.last = call.run()
        except torch.OutOfMemoryError:
            self._budget.forget_failures()  # the next batch deserves a fresh start
            raise
        finally:
            # A module that stashes activations changes in every call, and both sets would stay.
            if self._new_blueprint and self._blueprint is not None:
                self._drop_stale_blueprint(self._blueprint.module)
        return value

    def verify(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        with self._lock, torch.inference_mode(False), torch.enable_grad(), stance("force_eager"):
            task = self._task(module, args, kwargs, None)
            known = self._known.get(self._key(task)) or Knowledge.start(task)
            step = self.settings.multiple_of
            size = min(task.batch.size, max(2 * step, self._most_for_verify(task) // step * step))
            while True:
                try:
                    return compare(task, size, partial(self._run_stand_in, known))
                except Exception as error:
                    if not is_out_of_memory(error) or size <= 2 * step or task.batch.reading.doubt:
                        raise
                size = max(2 * step, size // 2 // step * step)

    def _most_for_verify(self, task: Task) -> int:
        """Half of what fits, since its graphs outlive their backward passes."""
        if not task.batch.size or task.batch.reading.doubt:
            return task.batch.size
        study = Study(task, Knowledge.start(task), self._workers)
        footprint = study.footprint(2, loss_inside=task.goal is Goal.LOSS, enough=lambda _: False)
        room = Budget(self.settings).allowances(task, footprint, Grain())[0].room
        return task.batch.size if footprint is None else footprint.most(room) // 2

    def _run_stand_in(
        self,
        known: Knowledge,
        stand_in: Replica,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Any, Plan, list[str]]:
        """With what this engine has learnt, right or wrong, and on unequal shards."""
        count = len(self.settings.devices)
        shares = self.settings.shares or tuple(range(2 * count - 1, 0, -2))
        settings = replace(self.settings, shares=shares, loss_fn=stand_in.loss_fn)
        engine, notes = Engine(settings), list[str]()
        engine._reader, engine._warned = self._reader, self._warned
        engine._routes = self._routes
        own = replace(engine._task(stand_in.module, args, kwargs, None), ambient=held_still)
        learnt = Knowledge(known.findings, copy.copy(known.habits))
        value, outcome = Call(
            own, learnt, self._workers, engine._budget, engine._pace, lambda _, t: notes.append(t)
        ).run()
        return value, outcome.schedule.plan, notes

    def let_go(self, module: nn.Module) -> None:
        """Of tensors that `module` no longer has, and of the copies that other devices keep."""
        if not self._lock.acquire(blocking=False):
            return  # a call is running, and may be waiting for this very thread
        try:
            self._drop_stale_blueprint(module)
            if self._blueprint is None:
                self._budget.residents.clear()
        finally:
            self._lock.release()

    def _drop_stale_blueprint(self, module: nn.Module) -> None:
        blueprint = self._blueprint
        if blueprint is not None and not blueprint.describes(module, blueprint.loss_fn):
            self._blueprint = None

    def warn(self, key: Hashable, text: str) -> None:
        """Once for each key, at the line of the user's that led here."""
        if key in self._warned:
            return
        level, frame = 1, inspect.currentframe()
        while frame is not None and frame.f_code.co_filename.startswith(_OURS):
            level, frame = level + 1, frame.f_back
        del frame
        warnings.warn(text, stacklevel=level)
        self._warned.add(key)

    def _task(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scale_loss: Callable[[Tensor], Tensor] | None,
    ) -> Task:
        settings, goal = self.settings, Goal.OUTPUT
        if settings.loss_fn is not None and ("target" in kwargs or scale_loss is not None):
            goal = Goal.LOSS
        elif scale_loss is not None:
            goal = Goal.OWN_LOSS
        blueprint = self._read_module(module, settings.loss_fn if goal is Goal.LOSS else None)
        if not settings.in_place:
            blueprint.check_device()
        if blueprint.lazy and (len(settings.devices) > 1 or scale_loss is not None):
            raise RuntimeError(
                "the module has lazy parameters, which each replica would initialise differently. "
                "Run one batch through the bare module first, as in model.module(x)."
            )
        synchronised = settings.sync_batchnorm and len(settings.devices) > 1
        if synchronised and blueprint.scripted_batch_norm:
            raise ValueError(
                "sync_batchnorm=True cannot reach a BatchNorm layer inside TorchScript. Use the "
                "module without torch.jit, freeze the layer with eval(), or drop sync_batchnorm."
            )
        for compiled in blueprint.compiled if len(settings.devices) > 1 else ():
            refuse_cuda_graphs(compiled)
        batch = Batch(args, kwargs, self._positional_names(module), settings.batch_dims)
        self._read(batch)
        # The CPU needs no stream, and a meta tensor has none.
        inputs = {t.device for t in tensors_in(batch.leaves) if t.device.index is not None}
        used = {*settings.devices, settings.output_device, *inputs}
        self._routes.prepare(used, self.warn)
        caller = CallerState(used)
        return Task(settings, blueprint, batch, caller, goal, scale_loss)

    def _read_module(self, module: nn.Module, loss_fn: Callable[..., Any] | None) -> Blueprint:
        blueprint = self._blueprint
        if blueprint is None or not blueprint.describes(module, loss_fn):
            blueprint = Blueprint(module, loss_fn, self.settings.home)
        self._new_blueprint = blueprint is not self._blueprint
        self._blueprint = blueprint if blueprint.lasting else None
        return blueprint

    def _read(self, batch: Batch) -> None:
        settings = self.settings
        must_split = len(settings.devices) > 1 or any(settings.max_micro_batch)
        try:
            batch.read(self._reader)
        except ValueError:
            if must_split:
                raise
        suspect = batch.suspect() if must_split else None
        if suspect is not None:
            name, fix = suspect
            self.warn(
                ("suspect", name),
                f"Argument {name!r} has {batch.size} entries, as many as the batch has samples, "
                f"but every piece gets all of it. To split it, {fix}; to share it, pass "
                f"batch_dims={{{name!r}: None}}.",
            )

    def _positional_names(self, module: nn.Module) -> list[str]:
        forward = module.forward
        key = id(getattr(forward, "__func__", forward)), type(module)
        if self._names[0] != key:
            self._names = key, positional_names(forward)
        return self._names[1]

    def _key(self, task: Task) -> Hashable:
        key = None if task.blueprint.lazy else task.signature()
        return key if key in self._known else self._blur.apply(key)

    def _knowledge(self, task: Task) -> Knowledge:
        key = self._key(task)
        known = self._known.pop(key, None) or Knowledge.start(task)
        self._known[key] = known  # the most recent is last
        if len(self._known) > _MOST_SIGNATURES:
            del self._known[next(iter(self._known))]
        return known
