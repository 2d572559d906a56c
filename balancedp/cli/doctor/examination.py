"""This module runs the checks in turn, each with a time limit, and spares a device that failed."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from balancedp.cli.devices.survey import KERNEL_SECONDS, Machine
from balancedp.cli.doctor.trials import try_reduction, try_training
from balancedp.cli.progress import Progress
from balancedp.comm.peers import PATTERN_BYTES, VARIABLE, find_fault
from balancedp.hardware.deadline import stuck_devices, within
from balancedp.hardware.devices import CPU
from balancedp.hardware.fitness import first_line
from balancedp.hardware.memory import format_bytes, is_out_of_memory

_COPY_SIZES = (PATTERN_BYTES, 4 << 20)
_TRAINING_SECONDS = 4 * KERNEL_SECONDS
_BAD_COPIES = (
    "IOMMU or ACS in the BIOS is the usual cause of bad copies between cards. Until that is "
    f"mended, set {VARIABLE}=host, and the wrapper never tries a direct copy."
)

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Result:
    """A result is the outcome of one check. The field names are the keys of the JSON."""

    check: str
    devices: list[str]
    status: Status
    detail: str
    advice: str | None = None


def examine(machine: Machine, copy_seconds: float, *, skip_copies: bool) -> list[Result]:
    cards = [entry for entry in machine.devices if entry.device != str(CPU)]
    # The survey has tried a kernel on each.
    results = [
        Result("kernel", [c.device], "passed" if c.usable else "failed", c.why_unusable or "")
        for c in cards
    ]
    usable = [torch.device(card.device) for card in cards if card.usable]
    pairs = list(itertools.combinations(usable, 2))
    hung: set[torch.device] = set()

    with Progress("checking", len(usable) + len(pairs) + 2) as progress:

        def add(check: str, devices: Sequence[torch.device], job: Callable[[], Result]) -> None:
            if waiting := hung.intersection(devices):
                names = " and ".join(sorted(map(str, waiting)))
                results.append(_result(check, devices, "skipped", f"a check hung on {names}"))
            else:
                results.append(job())
            hung.update(stuck_devices() - {CPU})
            progress.advance(check)

        for device in [*usable, CPU]:
            trial = partial(try_reduction, device)
            add("reduction", [device], partial(_run, "reduction", [device], trial, KERNEL_SECONDS))
        for pair in pairs:
            add("copies", pair, partial(_copies, pair, copy_seconds, skip_copies))
        team = [device for device in usable if device not in hung] or [CPU]
        team *= 2 if len(team) == 1 else 1
        trial = partial(try_training, team)
        add("training", team, partial(_run, "training", team, trial, _TRAINING_SECONDS))
    return results


def _result(check: str, devices: Sequence[torch.device], status: Status, detail: str) -> Result:
    return Result(check, [str(device) for device in devices], status, detail)


def _run(
    check: str, devices: Sequence[torch.device], trial: Callable[[], str], seconds: float
) -> Result:
    try:
        return _result(check, devices, "passed", within(seconds, devices, trial))
    except Exception as error:
        status: Status = "skipped" if is_out_of_memory(error) else "failed"
        return _result(check, devices, status, first_line(error))


def _copies(pair: tuple[torch.device, torch.device], seconds: float, skip: bool) -> Result:
    if skip:
        return _result("copies", pair, "skipped", f"{VARIABLE}=host")
    for size in _COPY_SIZES:
        try:
            fault = find_fault(*pair, size=size, seconds=seconds)
        except torch.OutOfMemoryError:
            return _result("copies", pair, "skipped", f"no room for {format_bytes(size)}")
        if fault is not None:
            return replace(_result("copies", pair, "failed", fault), advice=_BAD_COPIES)
    sizes = " and ".join(map(format_bytes, _COPY_SIZES))
    return _result("copies", pair, "passed", f"{sizes}, both ways")
