"""This module describes the last call, in words and in numbers."""

import itertools
import math
from collections.abc import Mapping, Sequence

from torch import nn

from balancedp.comm.peers import THROUGH_HOST
from balancedp.hardware.devices import CPU, card_of, device_name
from balancedp.hardware.memory import format_bytes, free_memory
from balancedp.hardware.symptoms import symptoms
from balancedp.planning.history import Timing
from balancedp.planning.plan import Plan
from balancedp.pooling.owners import owned_bytes
from balancedp.reduce import reduction_path
from balancedp.request.settings import Settings
from balancedp.runtime.record import RecentSteps, StepRecord
from balancedp.scheduler.schedule import Schedule

Figures = dict[str, float]  # of one device or rank; what is not known is left out
COLUMNS = ("samples", "share", "passes", "samples/s", "idle")


def describe_call(settings: Settings, last: StepRecord | None, module: nn.Module) -> str:
    pooled = _describe_pool(settings, last, module) if settings.pool_memory else []
    if last is None:
        devices = ", ".join(map(device_name, settings.devices))
        return "\n".join([f"No call yet, so nothing is measured. Devices: {devices}.", *pooled])
    schedule = last.schedule
    figures = _device_figures(schedule, None if last.timer is None else last.timer.timing())
    rows: list[Sequence[str]] = [("device", *COLUMNS, "pass needs", "free")]
    for device, own, pieces in zip(
        settings.devices, figures, schedule.plan.micro_batches, strict=True
    ):
        sizes = own.get("pass_bytes", math.inf), free_memory(device)
        memory = (format_bytes(size) if math.isfinite(size) else "-" for size in sizes)
        rows.append((device_name(device), *cells(own, pieces), *memory))
    lines = table(rows)
    lines.append(f"Split: {schedule.reason.rstrip('.')}.")
    warnings = dict(schedule.warnings)
    for k, device in enumerate(settings.devices):
        pieces, budget = schedule.plan.micro_batches[k], schedule.budgets[k]
        if ("unfit", k) in warnings:
            lines.append(warnings["unfit", k])
        elif not budget.serves and not pieces:
            lines.append(f"{device} is left out: it has no room for one piece.")
        elif len(pieces) > 1:
            by_user = len(pieces) <= -(-sum(pieces) // budget.limit)
            unforced = "its memory" if schedule.deal is None else "their lengths, or its memory"
            cause = "max_micro_batch" if by_user else unforced
            lines.append(f"{device} runs micro-batches because of {cause}.")
    lines += pooled + hindrances(settings)
    lines.append(f"Reduction: {reduction_path(settings.first_device)}.")
    return "\n".join(lines)


def call_figures(settings: Settings, steps: RecentSteps) -> Figures:
    """These are the numbers of `describe_call`, as far as they are known without a wait."""
    last, devices = steps.last, settings.devices
    if last is None:
        return {}
    names = [f"{d}.{k}" if devices.count(d) > 1 else str(d) for k, d in enumerate(devices)]
    figures = _device_figures(last.schedule, steps.finished_timing())
    for device, own, budget in zip(devices, figures, last.schedule.budgets, strict=True):
        if math.isfinite(budget.free):  # asking the driver again is too slow for every step
            own["free_bytes"] = budget.free * devices.count(device)
    for k, size in last.fetched.items():
        figures[k]["fetched_bytes"] = size
    return flattened(dict(zip(names, figures, strict=True)))


def split_figures(plan: Plan) -> list[Figures]:
    total = max(sum(plan.sizes), 1)
    return [
        {"samples": sum(pieces), "share": sum(pieces) / total, "passes": len(pieces)}
        for pieces in plan.micro_batches
    ]


def flattened(figures: Mapping[str, Figures]) -> Figures:
    return {f"{name}/{key}": value for name, own in figures.items() for key, value in own.items()}


def cells(figures: Figures, pieces: Sequence[int]) -> list[str]:
    """There is a cell for each of `COLUMNS`."""
    speed, idle = figures.get("samples_per_second"), figures.get("idle")
    return [
        str(figures["samples"]),
        f"{figures['share']:.0%}",
        f"{len(pieces)} of up to {max(pieces)}" if len(pieces) > 1 else str(len(pieces)),
        "-" if speed is None else f"{speed:,.0f}",
        "-" if idle is None else f"{idle:.0%}",
    ]


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def hindrances(settings: Settings) -> list[str]:
    """The lines say what slows the cards down, as things stand now."""
    devices, lines = list(dict.fromkeys(settings.devices)), []
    for device in devices:
        card = card_of(device)
        if card is None:
            continue
        lines += [f"{device} {symptom}." for symptom in symptoms(card.read())]
        if rivals := card.count_rivals():
            lines.append(f"{device} is shared with {rivals} other process{'es' * (rivals > 1)}.")
    for first, second in itertools.combinations(devices, 2):
        if (first, second) in THROUGH_HOST:
            lines.append(f"Copies between {first} and {second} go through the host.")
    return lines


def _describe_pool(settings: Settings, last: StepRecord | None, module: nn.Module) -> list[str]:
    owned, lines = owned_bytes(module), []
    for device in dict.fromkeys([*settings.devices, *owned]):
        name = "The host" if device == CPU else str(device)
        part = owned[device] / max(owned.total(), 1)
        line = f"{name} owns {format_bytes(owned[device])} of parameters ({part:.0%})"
        fetched = {} if last is None else last.fetched
        if sizes := [size for k, size in fetched.items() if settings.devices[k] == device]:
            line += f", and fetched {format_bytes(max(sizes))} in each pass"
        lines.append(f"{line}.")
    return lines


def _device_figures(schedule: Schedule, timing: Timing | None) -> list[Figures]:
    figures = split_figures(schedule.plan)
    for k, (own, pieces) in enumerate(zip(figures, schedule.plan.micro_batches, strict=True)):
        if timing is not None:
            if timing.busy[k]:
                own["samples_per_second"] = timing.sizes[k] / timing.busy[k]
            own["idle"] = 1 - timing.busy[k] / max(timing.whole, *timing.busy, 1e-12)
        footprint = schedule.budgets[k].footprint
        if pieces and footprint is not None:
            own["pass_bytes"] = footprint.need(max(pieces))
    return figures
