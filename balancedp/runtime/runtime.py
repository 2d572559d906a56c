"""This module holds what a wrapper keeps from call to call."""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from balancedp._torch_compat import in_backward
from balancedp.batch.merge import UnmergeableError
from balancedp.hardware.memory import free_memory
from balancedp.probe.cache import ProbeCache
from balancedp.request.builder import RequestBuilder
from balancedp.request.interrupts import DeferredInterrupt, check_interrupt
from balancedp.request.scaling import ScaleLoss
from balancedp.request.settings import Settings
from balancedp.request.warn import WarnOnce
from balancedp.runtime.context import CallContext
from balancedp.runtime.record import RecentSteps, StepRecord
from balancedp.runtime.repeats import RepeatedCalls
from balancedp.runtime.retry import ReplanError, RetryLoop
from balancedp.runtime.step import run_step
from balancedp.runtime.transaction import Transaction
from balancedp.runtime.workers import Workers
from balancedp.scheduler.budget import pooling_advice
from balancedp.scheduler.memory import MemoryPlanner
from balancedp.scheduler.merging import MergeBackoff
from balancedp.scheduler.throughput import ThroughputTracker
from balancedp.scheduler.trimming import padding_advice


class _CalledFromBackwardError(ReplanError, RuntimeError):
    """A worker's backward pass called the wrapper. A probe takes this for a missing derivative."""


class Runtime:
    """A runtime has a wrapper's workers, and all that it has learnt. It runs one call at a time."""

    def __init__(self, settings: Settings, main: "Runtime | None" = None) -> None:
        """A spare runtime is given the `main` one of its wrapper."""
        self.settings = settings
        self.warn: WarnOnce = main.warn if main else WarnOnce()
        self.requests = RequestBuilder(settings, self.warn)
        self.probes = ProbeCache()
        self.memory = MemoryPlanner(settings)
        self.throughput = ThroughputTracker(settings.devices)
        self.workers: Workers = Workers(settings.devices, main.workers if main else None)
        self.steps, self._merging = RecentSteps(), MergeBackoff()
        self.lock = threading.RLock()
        self._repeats: RepeatedCalls = main._repeats if main else RepeatedCalls()
        # Each attempt that is running comes with whether it began with external gradients known.
        self._attempts: list[tuple[CallContext, bool, Transaction]] = []
        self._spare: Runtime | None = None  # for calls from backward while this one is busy

    def run(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scale_loss: ScaleLoss | None = None,
    ) -> Any:
        """This is a plain call or, with `scale_loss`, forward_backward."""
        nested = in_backward()
        if self.workers.is_current:
            self._refuse_worker(nested=nested)
        for *_, transaction in self._attempts.copy() if nested else ():
            transaction.commit_before_nested_call()
        with DeferredInterrupt():
            # The call that holds the lock may be waiting for this thread of autograd's.
            while not self.lock.acquire(timeout=0 if nested else 0.1):
                if nested:
                    self._spare = self._spare or Runtime(self.settings, self)
                    return self._spare.run(module, args, kwargs, scale_loss)
                check_interrupt()
            try:
                return self._run(module, args, kwargs, scale_loss)
            finally:
                self.lock.release()

    def _refuse_worker(self, *, nested: bool) -> NoReturn:
        for call, was_external, _ in self._attempts[-1:] if nested else ():
            if not was_external:
                call.effects.external = True  # so backward is left to autograd's own threads
                raise _CalledFromBackwardError
        raise RuntimeError(
            "the wrapper was called from inside its own module or loss_fn, which would wait "
            "for itself. Call the module there instead."
        )

    def _run(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scale_loss: ScaleLoss | None,
    ) -> Any:
        calling = partial(self.calling, module, args, kwargs, scale_loss)
        with calling(why_whole=self._merging.why_waiting) as call:
            try:
                result = self._complete(call)
            except UnmergeableError as error:
                why = str(error)
                self.memory.forget_ceilings()  # they may be due to the added padding
            else:
                self._merging.passed(call.request)
                return result
        with calling(why_whole=why) as whole:
            result = self._complete(whole)
        call.prober.forget_results()
        self._merging.failed(why)
        return result

    def _complete(self, call: CallContext) -> Any:
        try:
            result, record = self._repeats.run(call, lambda: RetryLoop(call).run(self._attempt))
        except torch.OutOfMemoryError as error:
            advice = pooling_advice(call.request, free_memory(self.settings.first_device))
            error.args = (f"{error}{advice}",)
            raise
        self.steps.add(record)
        return result

    def _attempt(self, call: CallContext, transaction: Transaction) -> tuple[Any, StepRecord]:
        self._attempts.append((call, call.effects.external, transaction))
        try:
            return run_step(call, transaction)
        finally:
            self._attempts.pop()

    @contextlib.contextmanager
    def calling(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scale_loss: ScaleLoss | None,
        *,
        why_whole: str | None = None,
    ) -> Iterator[CallContext]:
        with self.lock:
            request = self._repeats.with_same_split(
                self.requests.build(module, args, kwargs, scale_loss, why_whole=why_whole)
            )
            cached = self.probes.entry(request)
            self.memory.begin_call()
            try:
                yield CallContext(
                    request, cached, self.workers, self.memory, self.throughput, self.warn
                )
            except torch.OutOfMemoryError as error:
                error.args = (f"{error}{padding_advice(request)}",)
                self.memory.forget_failures()  # the next batch deserves a fresh start
                raise
            finally:
                self.requests.end_call()

    def release(self, module: nn.Module) -> None:
        """This lets go of tensors that `module` no longer has, and of other devices' copies."""
        if self._spare is not None:
            self._spare.release(module)
        if not self.lock.acquire(blocking=False):
            return  # a call is running, and may be waiting for this very thread
        try:
            if self.requests.drop_stale_snapshot(module):
                self.memory.frozen_cache.clear()
        finally:
            self.lock.release()
