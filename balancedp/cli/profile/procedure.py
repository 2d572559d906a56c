"""This module measures each device, predicts, and only then runs the splits that it predicted."""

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
from balancedp.cli.profile.results import Contender, DeviceProfile, Profile, TimedStep, labels_of
from balancedp.cli.profile.workload import Workload, prepared
from balancedp.cli.progress import Progress
from balancedp.hardware.devices import CPU, all_accelerators, parse_device
from balancedp.planning.plan import Plan, Sizes

_WARM_UP = 2  # steps, for the probes and for autotuning
_FAR_OFF = 0.15  # of a measured step


def take_profile(request: ProfileRequest) -> Profile:
    devices = _devices(request)
    with prepared(request, devices) as workload:
        measured = _measure(workload, devices, request.steps)
        # The wrapper's warnings about the splits that count belong with the results.
        with warnings.catch_warnings(record=True) as caught, explained("comparing the splits"):
            warnings.simplefilter("always", UserWarning)
            best, equal, alone = _compare(workload, devices, measured, request.steps)
    notes = [*_notes(request, devices, measured), *(str(each.message) for each in caught)]
    error = max(abs(c.predicted / c.step.seconds - 1) for c in (best, equal, alone) if c)
    if error > _FAR_OFF:
        notes.append(
            f"A prediction is {error:.0%} off. Other work on the machine does that, and so do "
            "devices that wait for Python or slow each other down. Trust the measured figures."
        )
    return Profile(
        model=request.model,
        parameters=sum(param.numel() for param in workload.module.parameters()),
        batch_size=workload.size,
        sample_bytes=workload.sample_bytes,
        amp=request.amp,
        loss=workload.loss,
        devices=tuple(measured),
        best=best,
        equal=equal,
        alone=alone,
        notes=tuple(dict.fromkeys(notes)),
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
    measured = []
    progress = Progress("measuring", len(devices) * len(ladder(workload.size)))
    with progress, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # nobody is advised to run these splits
        for k, device in enumerate(devices):
            with explained(f"training on {device}"):
                measured.append(measure_device(workload, devices, k, steps, progress.advance))
    if not any(device.curve for device in measured):
        raise CommandError("no device has room for one piece. Free memory, or shrink a sample.")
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
    if devices.count(CPU) > 1:
        notes.append("Each CPU worker has its own part of the cores, also when it works alone.")
    return notes
