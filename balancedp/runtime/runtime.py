"""This module holds what a wrapper keeps from call to call."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from balancedp.probe.cache import ProbeCache
from balancedp.request.builder import RequestBuilder
from balancedp.request.scaling import ScaleLoss
from balancedp.request.settings import Settings
from balancedp.request.warn import WarnOnce
from balancedp.runtime.context import CallContext
from balancedp.runtime.record import RecentSteps
from balancedp.runtime.retry import RetryLoop
from balancedp.runtime.step import run_step
from balancedp.runtime.workers import Workers
from balancedp.scheduler.memory import MemoryPlanner
from balancedp.scheduler.throughput import ThroughputTracker


class Runtime:
    """A runtime has a wrapper's workers, and all that it has learnt. It runs one call at a time."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.warn = settings, WarnOnce()
        self.requests = RequestBuilder(settings, self.warn)
        self.probes = ProbeCache()
        self.memory = MemoryPlanner(settings)
        self.throughput = ThroughputTracker(settings.devices)
        self.workers = Workers(settings.devices)
        self.steps = RecentSteps()
        self.lock = threading.RLock()

    def run(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scale_loss: ScaleLoss | None = None,
    ) -> Any:
        """This is a plain call or, with `scale_loss`, forward_backward."""
        if self.workers.is_current:
            raise RuntimeError(
                "the wrapper was called from inside its own module or loss_fn, which would wait "
                "for itself. Call the module there instead."
            )
        with self.calling(module, args, kwargs, scale_loss) as call:
            result, record = RetryLoop(call).run(run_step)
            self.steps.add(record)
        return result

    @contextlib.contextmanager
    def calling(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scale_loss: ScaleLoss | None,
    ) -> Iterator[CallContext]:
        with self.lock:
            request = self.requests.build(module, args, kwargs, scale_loss)
            cached = self.probes.entry(request)
            self.memory.begin_call()
            try:
                yield CallContext(
                    request, cached, self.workers, self.memory, self.throughput, self.warn
                )
            except torch.OutOfMemoryError:
                self.memory.forget_failures()  # the next batch deserves a fresh start
                raise
            finally:
                self.requests.end_call()

    def release(self, module: nn.Module) -> None:
        """This lets go of tensors that `module` no longer has, and of other devices' copies."""
        if not self.lock.acquire(blocking=False):
            return  # a call is running, and may be waiting for this very thread
        try:
            if self.requests.drop_stale_snapshot(module):
                self.memory.frozen_cache.clear()
        finally:
            self.lock.release()
