"""This module measures each device, predicts, and only then runs the splits that it predicted."""

import gc
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from balancedp.cli.endings import CommandError
from balancedp.cli.profile.failures import explained
from balancedp.cli.profile.measuring import (
    Runner,
    ladder,
    measure_device,
    measure_first_device,
    typical,
)
from balancedp.cli.profile.predicting import Forecast
from balancedp.cli.profile.request import ProfileRequest
from balancedp.cli.profile.results import (
    Contender,
    DeviceProfile,
    Profile,
    Summary,
    TimedStep,
    labels_of,
)
from balancedp.cli.profile.workload import Workload, prepared, summarise
from balancedp.cli.progress import Progress
from balancedp.hardware.devices import CPU, all_accelerators, parse_device
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.plan import Plan, Sizes
from balancedp.pooling.bare import fetch_in_forward
from balancedp.pooling.owners import owned_bytes

_WARM_UP = 2  # steps, for the probes and for autotuning
_SETTLING = 6  # steps, in which the wrapper finds its own split
_FAR_OFF = 0.15  # of a measured step


def take_summary(request: ProfileRequest) -> Summary:
    return summarise(request, _devices(request))


def take_profile(request: ProfileRequest) -> Profile:
    devices = _devices(request)
    with prepared(request, devices) as workload:
        summary, owned = workload.summary, None
        if summary.pool_memory:
            owned = {str(device): size for device, size in owned_bytes(workload.module).items()}
        measured = _measure(workload, devices, request.steps)
        compare = _compare_pooled if summary.pool_memory else _compare
        # The wrapper's warnings about the splits that count belong with the results.
        with warnings.catch_warnings(record=True) as caught, explained("comparing the splits"):
            warnings.simplefilter("always", UserWarning)
            best, equal, alone = compare(workload, devices, measured, request.steps)
    notes = [*_notes(request, devices, measured), *(str(each.message) for each in caught)]
    predicted = [(c.predicted, c.step) for c in (best, equal, alone) if c and c.predicted]
    error = max((abs(seconds / step.seconds - 1) for seconds, step in predicted), default=0)
    if error > _FAR_OFF:
        notes.append(
            f"A prediction is {error:.0%} off. Other work on the machine does that, and so do "
            "devices that wait for Python or slow each other down. Trust the measured figures."
        )
    return Profile(
        **vars(summary),
        batch_size=workload.size,
        sample_bytes=workload.sample_bytes,
        loss=workload.loss,
        devices=tuple(measured),
        best=best,
        equal=equal,
        alone=alone,
        notes=tuple(dict.fromkeys(notes)),
        owned=owned,
    )


def _devices(request: ProfileRequest) -> list[torch.device]:
    if request.devices is None:
        return all_accelerators() or [CPU]
    try:
        return [parse_device(name, "--devices") for name in request.devices]
    except ValueError as error:
        raise CommandError(str(error)) from None


def _measure(
    workload: Workload, devices: Sequence[torch.device], steps: int
) -> list[DeviceProfile]:
    measured, summary = [], workload.summary
    tight = summary.fit.verdict == "pooled" and not summary.pool_memory
    advice = "With Adam's state, the model fits only with --pool-memory." * tight
    progress = Progress("measuring", len(devices) * len(ladder(workload.size)))
    with progress, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # nobody is advised to run these splits
        for k, device in enumerate(devices):
            with explained(f"training on {device}", advice):
                measured.append(measure_device(workload, devices, k, steps, progress.advance))
    if not any(device.curve for device in measured):
        raise CommandError(
            f"no device has room for one piece. Free memory, or shrink a sample. {advice}".rstrip()
        )
    return measured


def _compare(
    workload: Workload,
    devices: Sequence[torch.device],
    measured: Sequence[DeviceProfile],
    steps: int,
) -> tuple[Contender, Contender | None, Contender | None]:
    """The contenders are the best way, equal shards, and the fastest device alone."""
    granularity = next(device.granularity for device in measured if device.curve)
    curves = [device.curve for device in measured]
    staggered = any(point.staggered for curve in curves for point in curve)
    first_costs = measure_first_device(workload, devices, measured, steps) if staggered else None
    forecast = Forecast(curves, workload.size, granularity, first_costs)
    fastest, equal, best = forecast.fastest(), forecast.equal(), forecast.best()
    only = tuple(workload.size * (k == fastest) for k in range(len(devices)))
    moves = devices[fastest] != devices[0]
    splits = list(dict.fromkeys([equal, best or equal, *([] if moves else [only])]))
    with Progress("comparing", (len(splits) + moves) * (_WARM_UP + steps)) as progress:
        timed = _take_turns(workload, devices, splits, steps, progress)
        if moves:
            workload.module.to(devices[fastest])
            whole = (workload.size,)
            step = _take_turns(workload, [devices[fastest]], [whole], steps, progress)[whole]
            lone = _in_place(step, fastest, len(devices))
        else:
            lone = timed[only]
    alone = Contender(
        f"{labels_of(devices)[fastest]} alone", forecast.alone(fastest), lone, fastest
    )
    if len(devices) == 1:
        return alone, None, None
    winner = alone if best is None else Contender("balanced", forecast.seconds(best), timed[best])
    return winner, Contender("equal shards", forecast.seconds(equal), timed[equal]), alone


def _compare_pooled(
    workload: Workload,
    devices: Sequence[torch.device],
    measured: Sequence[DeviceProfile],
    steps: int,
) -> tuple[Contender, Contender | None, Contender | None]:
    """The wrapper finds its own split. The contenders run one after another, for lack of room."""
    granularity = next(device.granularity for device in measured if device.curve)
    forecast = Forecast([device.curve for device in measured], workload.size, granularity)
    roomy = {holder.id for holder in workload.summary.fit.holders if holder.fits_alone}
    able = [k for k, device in enumerate(measured) if device.curve and device.id in roomy]
    several = len(devices) > 1
    progress = Progress("comparing", (1 + several * (1 + bool(able))) * (_SETTLING + steps))

    def timed(name: str, on: Sequence[torch.device], shares: Sizes | None) -> Contender:
        gc.collect()  # the last wrapper's copies
        runner, taken = Runner(workload, on, shares), []
        for _ in range(_SETTLING + steps):
            taken.append(runner.step(workload.size))
            progress.advance(name)
        return Contender(name, None, typical(taken[_SETTLING:]))

    with progress:
        if not several:
            return timed("pooled", devices, None), None, None
        best, equal = (
            timed("balanced", devices, None),
            timed("equal shards", devices, forecast.equal()),
        )
        if not able:
            return best, equal, None
        k = min(able, key=lambda k: measured[k].curve[-1].seconds)
        workload.pool = None
        fetch_in_forward(workload.module, None)
        try:
            lone = timed(f"{labels_of(devices)[k]} alone", [devices[k]], None)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return best, equal, None
    return best, equal, replace(lone, step=_in_place(lone.step, k, len(devices)), only=k)


def _take_turns(
    workload: Workload,
    devices: Sequence[torch.device],
    splits: Sequence[Sizes],
    steps: int,
    progress: Progress,
) -> dict[Sizes, TimedStep]:
    """The splits alternate step by step, so that a drift in machine speed affects all alike."""
    runners = {sizes: Runner(workload, devices, sizes) for sizes in splits}
    taken: dict[Sizes, list[TimedStep]] = {sizes: [] for sizes in splits}
    for _ in range(_WARM_UP + steps):
        for sizes, runner in runners.items():
            taken[sizes].append(runner.step(workload.size))
            progress.advance(" + ".join(map(str, sizes)))
    return {sizes: typical(own[_WARM_UP:]) for sizes, own in taken.items()}


def _in_place(step: TimedStep, device_index: int, count: int) -> TimedStep:
    """This gives a step of one device entries for the idle ones too."""
    pieces = tuple(step.plan.micro_batches[0] if k == device_index else () for k in range(count))
    busy = tuple(step.busy[0] if k == device_index else 0.0 for k in range(count))
    return replace(step, plan=Plan(pieces), link=(0.0,) * count, busy=busy)


def _notes(
    request: ProfileRequest, devices: Sequence[torch.device], measured: Sequence[DeviceProfile]
) -> list[str]:
    notes = [f"{each.id} has no room for one piece." for each in measured if not each.curve]
    if request.devices is None and devices[0] == CPU:
        notes.append("This machine has no usable accelerator. --devices cpu,cpu tries two workers.")
    if request.pool_memory and set(devices) == {CPU}:
        notes.append("--pool-memory changes nothing on the CPU, which has only one memory.")
    if devices.count(CPU) > 1:
        notes.append("Each CPU worker has its own part of the cores, also when it works alone.")
    return notes
