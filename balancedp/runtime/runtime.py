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

from balancedp.batch.roles import BatchParser
from balancedp.batch.split import Batch, positional_names
from balancedp.batch.traits import StringFilter
from balancedp.batch.tree import tensors_in
from balancedp.comm.peers import PeerCopyChecker
from balancedp.diagnostics.verify import Verdict, compare, held_still
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.plan import Granularity, Plan
from balancedp.probe.prober import ProbeCacheEntry, Prober
from balancedp.replica.compiling import refuse_cuda_graphs, stance
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.request.request import Goal, Request
from balancedp.request.settings import Settings
from balancedp.runtime.retry import Call, StepRecord, Warn
from balancedp.runtime.workers import CallerState, Workers
from balancedp.scheduler.memory import MemoryPlanner
from balancedp.scheduler.timing import ThroughputTracker

_MOST_SIGNATURES = 64
_OURS = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))


class Runtime:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.last: StepRecord | None = None
        self._workers = Workers(settings.devices)
        self._memory, self._throughput = (
            MemoryPlanner(settings),
            ThroughputTracker(settings.devices),
        )
        self._parser = BatchParser(len(settings.devices), settings.dim)
        self._known: dict[Hashable, ProbeCacheEntry] = {}
        self._blur = StringFilter()
        self._snapshot: ModuleSnapshot | None = None
        self._new_snapshot = False  # it was made for the latest call
        self._names: tuple[Any, list[str]] = None, []
        self._warned: set[Hashable] = set()
        self._peers = PeerCopyChecker()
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
            request = self._request(module, args, kwargs, scale_loss)
            return self._see_through(Call(*self._parts_of_call(request)))

    def _parts_of_call(
        self, request: Request
    ) -> tuple[Request, ProbeCacheEntry, Workers, MemoryPlanner, ThroughputTracker, Warn]:
        return (
            request,
            self._knowledge(request),
            self._workers,
            self._memory,
            self._throughput,
            self.warn,
        )

    def _see_through(self, call: Call) -> Any:
        self._memory.begin_call()
        try:
            value, self.last = call.run()
        except torch.OutOfMemoryError:
            self._memory.forget_failures()  # the next batch deserves a fresh start
            raise
        finally:
            # A module that stashes activations changes in every call, and both sets would stay.
            if self._new_snapshot and self._snapshot is not None:
                self._drop_stale_snapshot(self._snapshot.module)
        return value

    def verify(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        with self._lock, torch.inference_mode(False), torch.enable_grad(), stance("force_eager"):
            request = self._request(module, args, kwargs, None)
            known = self._known.get(self._key(request)) or ProbeCacheEntry.start(request)
            step = self.settings.multiple_of
            size = min(
                request.batch.size, max(2 * step, self._most_for_verify(request) // step * step)
            )
            while True:
                try:
                    return compare(request, size, partial(self._run_stand_in, known))
                except Exception as error:
                    if (
                        not is_out_of_memory(error)
                        or size <= 2 * step
                        or request.batch.layout.doubt
                    ):
                        raise
                size = max(2 * step, size // 2 // step * step)

    def _most_for_verify(self, request: Request) -> int:
        """Half of what fits, since its graphs outlive their backward passes."""
        if not request.batch.size or request.batch.layout.doubt:
            return request.batch.size
        prober = Prober(request, ProbeCacheEntry.start(request), self._workers)
        footprint = prober.footprint(
            2, loss_inside=request.goal is Goal.LOSS, enough=lambda _: False
        )
        room = MemoryPlanner(self.settings).budgets(request, footprint, Granularity())[0].room
        return request.batch.size if footprint is None else footprint.most(room) // 2

    def _run_stand_in(
        self,
        known: ProbeCacheEntry,
        stand_in: Replica,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Any, Plan, list[str]]:
        """With what this engine has learnt, right or wrong, and on unequal shards."""
        count = len(self.settings.devices)
        shares = self.settings.shares or tuple(range(2 * count - 1, 0, -2))
        settings = replace(self.settings, shares=shares, loss_fn=stand_in.loss_fn)
        runtime, notes = Runtime(settings), list[str]()
        runtime._parser, runtime._warned = self._parser, self._warned
        runtime._peers = self._peers
        own = replace(runtime._request(stand_in.module, args, kwargs, None), ambient=held_still)
        learnt = ProbeCacheEntry(known.result, copy.copy(known.effects))
        value, outcome = Call(
            own,
            learnt,
            self._workers,
            runtime._memory,
            runtime._throughput,
            lambda _, t: notes.append(t),
        ).run()
        return value, outcome.schedule.plan, notes

    def let_go(self, module: nn.Module) -> None:
        """Of tensors that `module` no longer has, and of the copies that other devices keep."""
        if not self._lock.acquire(blocking=False):
            return  # a call is running, and may be waiting for this very thread
        try:
            self._drop_stale_snapshot(module)
            if self._snapshot is None:
                self._memory.frozen_cache.clear()
        finally:
            self._lock.release()

    def _drop_stale_snapshot(self, module: nn.Module) -> None:
        snapshot = self._snapshot
        if snapshot is not None and not snapshot.describes(module, snapshot.loss_fn):
            self._snapshot = None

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

    def _request(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scale_loss: Callable[[Tensor], Tensor] | None,
    ) -> Request:
        settings, goal = self.settings, Goal.OUTPUT
        if settings.loss_fn is not None and ("target" in kwargs or scale_loss is not None):
            goal = Goal.LOSS
        elif scale_loss is not None:
            goal = Goal.OWN_LOSS
        snapshot = self._read_module(module, settings.loss_fn if goal is Goal.LOSS else None)
        if not settings.in_place:
            snapshot.check_device()
        if snapshot.lazy and (len(settings.devices) > 1 or scale_loss is not None):
            raise RuntimeError(
                "the module has lazy parameters, which each replica would initialise differently. "
                "Run one batch through the bare module first, as in model.module(x)."
            )
        synchronised = settings.sync_batchnorm and len(settings.devices) > 1
        if synchronised and snapshot.scripted_batch_norm:
            raise ValueError(
                "sync_batchnorm=True cannot reach a BatchNorm layer inside TorchScript. Use the "
                "module without torch.jit, freeze the layer with eval(), or drop sync_batchnorm."
            )
        for compiled in snapshot.compiled if len(settings.devices) > 1 else ():
            refuse_cuda_graphs(compiled)
        batch = Batch(args, kwargs, self._positional_names(module), settings.batch_dims)
        self._read(batch)
        # The CPU needs no stream, and a meta tensor has none.
        inputs = {t.device for t in tensors_in(batch.leaves) if t.device.index is not None}
        used = {*settings.devices, settings.output_device, *inputs}
        self._peers.prepare(used, self.warn)
        caller = CallerState(used)
        return Request(settings, snapshot, batch, caller, goal, scale_loss)

    def _read_module(self, module: nn.Module, loss_fn: Callable[..., Any] | None) -> ModuleSnapshot:
        snapshot = self._snapshot
        if snapshot is None or not snapshot.describes(module, loss_fn):
            snapshot = ModuleSnapshot(module, loss_fn, self.settings.first_device)
        self._new_snapshot = snapshot is not self._snapshot
        self._snapshot = snapshot if snapshot.lasting else None
        return snapshot

    def _read(self, batch: Batch) -> None:
        settings = self.settings
        must_split = len(settings.devices) > 1 or any(settings.max_micro_batch)
        try:
            batch.read(self._parser)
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

    def _key(self, request: Request) -> Hashable:
        key = None if request.snapshot.lazy else request.signature()
        return key if key in self._known else self._blur.apply(key)

    def _knowledge(self, request: Request) -> ProbeCacheEntry:
        key = self._key(request)
        known = self._known.pop(key, None) or ProbeCacheEntry.start(request)
        self._known[key] = known  # the most recent is last
        if len(self._known) > _MOST_SIGNATURES:
            del self._known[next(iter(self._known))]
        return known
