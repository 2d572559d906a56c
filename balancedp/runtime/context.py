"""This module gathers what every attempt at one call works with."""

from balancedp.probe.by_length import LengthProber
from balancedp.probe.cache import ProbeCacheEntry
from balancedp.request.request import Request
from balancedp.request.warn import Warn
from balancedp.runtime.workers import Workers
from balancedp.scheduler.memory import MemoryPlanner
from balancedp.scheduler.scheduler import Scheduler
from balancedp.scheduler.throughput import ThroughputTracker


class CallContext:
    """A context has one call's request, prober and scheduler, and the wrapper's lasting parts."""

    def __init__(
        self,
        request: Request,
        cached: ProbeCacheEntry,
        workers: Workers,
        memory: MemoryPlanner,
        throughput: ThroughputTracker,
        warn: Warn,
    ) -> None:
        self.request, self.effects, self.compiled_shapes = request, cached.effects, cached.shapes
        self.uses = cached.uses
        self.restarted: set[int] = set()  # devices for whose sake the step has begun again
        self.workers, self.memory, self.throughput, self.warn = workers, memory, throughput, warn
        self.prober = LengthProber(request, cached, workers)
        self.scheduler = Scheduler(request, self.prober, self.effects, memory, throughput)
