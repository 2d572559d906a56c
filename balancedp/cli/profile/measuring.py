"""This module times the wrapper's real steps, the links, and the first device's work for others."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from balancedp.cli.endings import CommandError
from balancedp.cli.profile.results import (
    DeviceProfile,
    FirstDeviceCosts,
    Point,
    TimedStep,
    labels_of,
)
from balancedp.cli.profile.workload import Workload
from balancedp.comm.buckets import BUCKET_BYTES
from balancedp.comm.copies import send
from balancedp.hardware.devices import CPU, device_name
from balancedp.hardware.events import synchronize
from balancedp.hardware.memory import free_memory
from balancedp.hardware.timer import Timer
from balancedp.parallel import BalancedDataParallel
from balancedp.scheduler.budget import DeviceBudget
from balancedp.scheduler.schedule import Schedule

_POINTS = 7  # on a curve, each with half the samples of the next
_ENOUGH = 3.0  # seconds of timed steps, after which a point needs no more
_LEAST_COPY = 1 << 18  # bytes
_LONG_COPY = 0.02  # seconds


class Runner:
    """A runner times a wrapper. The module must be pooled, or on the first of `devices`."""

    def __init__(
        self, workload: Workload, devices: Sequence[torch.device], shares: Sequence[int] | None
    ) -> None:
        self._workload, self._devices = workload, devices
        if workload.pool is None:
            self._model = BalancedDataParallel(workload.module, devices)
        else:  # a new wrapper would choose the owners again, by these shares
            self._model = copy.copy(workload.pool)
        self._model.loss_fn, self._model.shares = workload.loss_fn, shares

    @property
    def schedule(self) -> Schedule:
        """This is the last step's schedule."""
        last = self._model._running().steps.last
        assert last is not None
        return last.schedule

    def step(self, size: int) -> TimedStep:
        args, kwargs = self._workload.arguments(size)
        self._wait()
        start = time.perf_counter()
        with self._workload.autocast(self._devices):
            self._model.forward_backward(*args, **kwargs)
        self._wait()
        seconds = time.perf_counter() - start
        self._model.zero_grad()
        last = self._model._running().steps.last
        assert last is not None and last.timer is not None
        timing = last.timer.timing()
        times = seconds, timing.whole, timing.link, timing.busy
        launch = max((each for k, each in last.timer.launch.items() if k), default=0.0)
        return TimedStep(last.schedule.plan, *times, timing.staggered, timing.tail, launch)

    def _wait(self) -> None:
        for device in set(self._devices) - {CPU}:
            synchronize(device)


def typical(steps: Sequence[TimedStep]) -> TimedStep:
    """The typical step is the real one whose time is the median."""
    return sorted(steps, key=lambda step: step.seconds)[(len(steps) - 1) // 2]


def ladder(batch_size: int) -> list[int]:
    """The sizes start from the largest, which teaches the wrapper most.

    They stop above 1, since BatchNorm cannot train on one sample.
    """
    halves = [batch_size >> k for k in range(1, _POINTS)]
    return [batch_size, *(size for size in halves if size > 1)]


def measure_device(
    workload: Workload,
    devices: Sequence[torch.device],
    device_index: int,
    steps: int,
    advance: Callable[[str], None],
) -> DeviceProfile:
    """The device gets whole batches, at its index among the others, so its copies are timed too."""
    device, first = devices[device_index], devices[0]
    found = DeviceProfile(
        id=str(device),
        name=device_name(device),
        free_memory=free_memory(device),
        upload_speed=_link_speed(CPU, device),
    )
    upload = workload.sample_bytes / (found.upload_speed or math.inf)
    runner = Runner(workload, devices, [int(k == device_index) for k in range(len(devices))])
    for size in ladder(workload.size):
        if found.curve or size == workload.size:
            warm_up = runner.step(size)
            if size == workload.size:
                _check_balanceable(runner.schedule, devices)
                found = _with_memory(found, runner.schedule.budgets[device_index])
            if warm_up.plan.sizes[device_index] == size:  # or else the wrapper has left it out
                point = _point(_repeat(runner, size, steps), device_index, upload * size)
                found = replace(found, curve=(point, *found.curve))
        advance(f"{labels_of(devices)[device_index]}, batches of {size}")
    if not found.curve:
        return replace(found, largest_batch=0)
    # Last, since by now the wrapper has tested the pair and chosen its route.
    return (
        found if CPU in (first, device) else replace(found, peer_speed=_link_speed(first, device))
    )


def _check_balanceable(schedule: Schedule, devices: Sequence[torch.device]) -> None:
    if schedule.as_stock and len(devices) > 1:
        why = " ".join(schedule.reason.removeprefix("as in stock, ").split()).rstrip(".")
        raise CommandError(
            f"the wrapper cannot choose the split for this model, because {why}. To profile it, "
            "make MODEL return a module that gives one output for each sample, a batch and a loss."
        )


def _with_memory(device: DeviceProfile, budget: DeviceBudget) -> DeviceProfile:
    """The figures come from the wrapper's own budget.

    That has tensors followed through two small passes, and headroom.
    """
    device, footprint = replace(device, granularity=budget.granularity), budget.footprint
    if footprint is None or footprint.rough:
        return replace(device, largest_batch=None)
    return replace(
        device,
        sample_memory=float(footprint.per_sample.max()) + budget.io_bytes,
        largest_batch=budget.one_pass if math.isfinite(budget.free) else None,
    )


def _repeat(runner: Runner, size: int, most: int) -> list[TimedStep]:
    steps = [runner.step(size)]
    while len(steps) < most and sum(step.seconds for step in steps) < _ENOUGH:
        steps.append(runner.step(size))
    return steps


def _point(steps: Sequence[TimedStep], k: int, upload: float) -> Point:
    pieces = steps[-1].plan.micro_batches[k]
    if len(pieces) > 1:
        upload = 0.0  # micro-batches are uploaded as they run, inside the busy time
    # Now and then the wrapper probes the model again, which lengthens all but the busy time.
    return Point(
        samples=sum(pieces),
        passes=len(pieces),
        seconds=max(1e-9, statistics.median(step.busy[k] for step in steps) + upload),
        before=min(step.link[k] for step in steps),
        after=max(0.0, min(s.whole - s.link[k] - s.busy[k] for s in steps) - upload),
        host=max(0.0, statistics.median_low(step.seconds - step.whole for step in steps)),
        staggered=steps[-1].staggered,
    )


def _link_speed(source: torch.device, target: torch.device) -> float | None:
    """The result is bytes a second, in copies that grow to the size that the wrapper sends."""
    most = min(BUCKET_BYTES, free_memory(source) / 4, free_memory(target) / 4)
    if source == target or most < 1024:
        return None
    size = int(min(_LEAST_COPY, most))
    while True:
        load = torch.empty(size, dtype=torch.uint8, device=source)
        if source == CPU:
            load.zero_()  # pages that were never written are quicker to read
        seconds = _quickest(partial(send, load, target), source, target)
        if seconds >= _LONG_COPY or 8 * size > most:
            return size / max(seconds, 1e-9)
        size *= 8


def measure_first_device(
    workload: Workload, devices: Sequence[torch.device], found: Sequence[DeviceProfile], steps: int
) -> FirstDeviceCosts:
    """The others get the fewest samples that they can take, so the first never waits for them."""
    sizes = [each.granularity.least * bool(k and each.curve) for k, each in enumerate(found)]
    others, sizes[0] = sum(map(bool, sizes)), workload.size - sum(sizes)
    if not (others and found[0].curve and sizes[0] > 0):
        return FirstDeviceCosts(0.0, 0.0)
    runner = Runner(workload, devices, sizes)
    runner.step(workload.size)
    taken = _repeat(runner, workload.size, steps)
    packing, sums, launch = np.median([(s.link[0], s.tail[0], s.launch) for s in taken], axis=0)
    return FirstDeviceCosts(packing, sums / others, launch / (others + 1))


def _quickest(work: Callable[[], object], source: torch.device, target: torch.device) -> float:
    """The result is seconds on `target`'s clock, for work that `source` must not delay."""
    times = []
    for _ in range(3):
        if source != CPU:
            synchronize(source)
        timer = Timer(target)
        timer.start()
        work()
        timer.stop()
        times.append(timer.seconds())
    return min(times)
