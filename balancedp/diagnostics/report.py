"""The last call, in words."""

import itertools
import math
from collections.abc import Sequence

from balancedp.comm.peers import THROUGH_HOST
from balancedp.hardware.devices import card_of, device_name
from balancedp.hardware.memory import format_bytes, free_memory
from balancedp.hardware.symptoms import symptoms
from balancedp.reduce import reduction_path
from balancedp.request.settings import Settings
from balancedp.runtime.retry import StepRecord

_HEADER = ("device", "samples", "share", "passes", "samples/s", "idle", "pass needs", "free")


def describe_call(settings: Settings, last: StepRecord | None) -> str:
    if last is None:
        devices = ", ".join(map(device_name, settings.devices))
        return f"No call yet, so nothing is measured. Devices: {devices}."
    schedule = last.schedule
    timing = None if last.timer is None else last.timer.timing()
    total = sum(schedule.plan.sizes)
    rows = [_HEADER]
    for device_index, device in enumerate(settings.devices):
        pieces, budget = schedule.plan.micro_batches[device_index], schedule.budgets[device_index]
        speed = idle = need = "-"
        if timing is not None:
            busy = timing.busy[device_index]
            idle = f"{1 - busy / max(timing.whole, *timing.busy, 1e-12):.0%}"
            speed = f"{sum(pieces) / busy:,.0f}" if pieces and busy else "-"
        if pieces and budget.footprint is not None:
            need = format_bytes(budget.footprint.need(max(pieces)))
        free = free_memory(device)
        rows.append(
            (
                device_name(device),
                str(sum(pieces)),
                f"{sum(pieces) / max(total, 1):.0%}",
                f"{len(pieces)} of up to {max(pieces)}" if len(pieces) > 1 else str(len(pieces)),
                speed,
                idle,
                need,
                format_bytes(free) if math.isfinite(free) else "-",
            )
        )
    lines = table(rows)
    lines.append(f"Split: {schedule.reason.rstrip('.')}.")
    warnings = dict(schedule.warnings)
    for device_index, device in enumerate(settings.devices):
        pieces, budget = schedule.plan.micro_batches[device_index], schedule.budgets[device_index]
        if ("unfit", device_index) in warnings:
            lines.append(warnings["unfit", device_index])
        elif not budget.serves and not pieces:
            lines.append(f"{device} is left out: it has no room for one piece.")
        elif len(pieces) > 1:
            by_user = len(pieces) <= -(-sum(pieces) // budget.limit)
            cause = "max_micro_batch" if by_user else "its memory"
            lines.append(f"{device} runs micro-batches because of {cause}.")
    lines += hindrances(settings)
    lines.append(f"Reduction: {reduction_path(settings.first_device)}.")
    return "\n".join(lines)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def hindrances(settings: Settings) -> list[str]:
    """What slows the cards down, as things stand now."""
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
