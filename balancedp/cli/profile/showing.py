"""This module shows a profile as tables for people, and as JSON."""

import json

from balancedp.cli.output import print_line, print_table
from balancedp.cli.profile.results import Contender, DeviceProfile, Fit, Profile, Summary
from balancedp.hardware.memory import format_bytes

_LOSSES = {
    "given": "the one that MODEL returned",
    "built-in": "cross-entropy",
    "the module's own": "the module's own",
    "stand-in": "the outputs' mean square, since MODEL returned none",
}
_MEASURED_KEYS = (
    *("batch_size", "loss", "measured_on", "devices", "owned_bytes", "best", "equal", "alone"),
    *("gain_over_equal", "gain_over_alone", "advised", "constructor", "notes"),
)


def show(summary: Summary) -> None:
    precision = f"autocast to {summary.amp}" if summary.amp else "no autocast"
    print_line(f"Model:       {summary.model}, {summary.parameters:,} parameters, {precision}")
    if summary.details is not None:
        print_line(f"Built as:    {summary.details}")
    _show_fit(summary.fit, with_table=summary.pool_memory or summary.fit.verdict != "first_device")
    if isinstance(summary, Profile):
        _show_profile(summary)


def _show_fit(fit: Fit, *, with_table: bool) -> None:
    first, short = fit.holders[0], fit.shortfall
    print_line(
        f"Needs:       {format_bytes(fit.needed_bytes)} for {format_bytes(fit.weight_bytes)} of "
        "weights, their gradients and Adam's state, and room for passes"
    )
    has = f"has {format_bytes(first.free_bytes)} free"
    if short is not None:
        print_line(
            f"Fits:        no, even with --pool-memory: {_place(short.id)} needs "
            f"{format_bytes(short.needed_bytes)} for {short.what}, and has "
            f"{format_bytes(short.free_bytes)} free for that"
        )
    elif fit.verdict == "pooled":
        print_line(f"Fits:        only with --pool-memory, since {first.id} {has}")
    else:
        print_line(f"Fits:        as it is on {first.id}, which {has}")
    if with_table:
        header = ["memory of", "free", "weights", "with gradients and Adam's state"]
        header = header if short is None else header[:2]
        rows = [
            [_place(h.id), *map(format_bytes, (h.free_bytes, h.weight_bytes, h.needed_bytes))]
            for h in fit.holders
        ]
        print_line()
        print_table(header, [row[: len(header)] for row in rows], right=header[1:])
        print_line()


def _place(name: str) -> str:
    return "the host" if name == "cpu" else name


def _show_profile(profile: Profile) -> None:
    sample = format_bytes(profile.sample_bytes)
    count = f"{profile.batch_size:,} sample{'s' * (profile.batch_size > 1)}"
    print_line(f"Batch:       {count} of {sample}")
    print_line(f"Loss:        {_LOSSES[profile.loss]}")
    print_line(f"Measured on: {profile.measured_on}")
    for table in (_show_devices, _show_curves, _show_contenders):
        print_line()
        table(profile)
    print_line()
    if profile.owned is not None:
        parts = (f"{format_bytes(size)} on {_place(name)}" for name, size in profile.owned.items())
        print_line(f"Weights in this run: {', '.join(parts)}")
    for line in (*_verdict(profile), *(f"Note: {note}" for note in profile.notes)):
        print_line(line)
    names = "your module as net" + " and its loss as loss_fn" * (profile.loss == "given")
    print_line(f"\nTo use it, with {names}:\n")
    print_line("from balancedp import BalancedDataParallel")
    print_line(constructor(profile))
    if profile.advised.only is None and not profile.pool_memory:
        print_line("\nWithout shares=, the wrapper finds the split itself, and follows changes.")


def constructor(profile: Profile) -> str:
    best, ids = profile.advised, [device.id for device in profile.devices]
    ids = ids if best.only is None else [ids[best.only]]
    pooled = profile.pool_memory and best.only is None
    arguments = ["net" if pooled else f'net.to("{ids[0]}")', f"device_ids={json.dumps(ids)}"]
    if profile.loss == "given":
        arguments.append("loss_fn=loss_fn")
    if best.only is None and not (pooled and best is profile.best):
        arguments.append(f"shares={list(best.step.plan.sizes)}")
    if pooled:
        arguments.append("pool_memory=True")
    return f"model = BalancedDataParallel({', '.join(arguments)})"


def as_json(summary: Summary) -> dict[str, object]:
    """What was not measured is null."""
    return {
        "model": summary.model,
        "built_as": summary.details,
        "parameters": summary.parameters,
        "amp": summary.amp,
        "pool_memory": summary.pool_memory,
        "fit": _fit_json(summary.fit),
        **(
            _profile_json(summary)
            if isinstance(summary, Profile)
            else dict.fromkeys(_MEASURED_KEYS)
        ),
    }


def _fit_json(fit: Fit) -> dict[str, object]:
    def named(fields: dict[str, object]) -> dict[str, object]:
        return {"device" if key == "id" else key: value for key, value in fields.items()}

    return {
        "verdict": fit.verdict,
        "weight_bytes": fit.weight_bytes,
        "needed_bytes": fit.needed_bytes,
        "devices": [named(vars(holder)) for holder in fit.holders],
        "shortfall": fit.shortfall and named(vars(fit.shortfall)),
    }


def _profile_json(profile: Profile) -> dict[str, object]:
    def gain(rival: Contender | None) -> dict[str, float | None] | None:
        if rival is None:
            return None
        return {
            "predicted": profile.predicted_gain(rival),
            "measured": profile.measured_gain(rival),
        }

    return {
        "batch_size": profile.batch_size,
        "loss": profile.loss,
        "measured_on": profile.measured_on,
        "devices": [_device_json(device) for device in profile.devices],
        "owned_bytes": profile.owned,
        "best": _contender_json(profile.best),
        "equal": profile.equal and _contender_json(profile.equal),
        "alone": profile.alone and _contender_json(profile.alone),
        "gain_over_equal": gain(profile.equal),
        "gain_over_alone": gain(profile.alone),
        "advised": _contender_json(profile.advised),
        "constructor": constructor(profile),
        "notes": profile.notes,
    }


def _device_json(device: DeviceProfile) -> dict[str, object]:
    return {
        "device": device.id,
        "name": device.name,
        "free_bytes": device.free_memory,
        "bytes_per_sample": device.sample_memory,
        "largest_batch": device.largest_batch,
        "host_link_bytes_per_s": device.upload_speed,
        "peer_link_bytes_per_s": device.peer_speed,
        "curve": [
            {"samples": point.samples, "passes": point.passes, "samples_per_s": point.speed}
            for point in device.curve
        ],
    }


def _contender_json(contender: Contender) -> dict[str, object]:
    step = contender.step
    return {
        "name": contender.name,
        "sizes": step.plan.sizes,
        "micro_batches": step.plan.micro_batches,
        "predicted_seconds": contender.predicted,
        "measured_seconds": step.seconds,
        "busy_seconds": step.busy,
    }


def _show_devices(profile: Profile) -> None:
    header = ["device", "free", "per sample", "largest batch", "from host"]
    peers = any(device.peer_speed for device in profile.devices)
    header += [f"from {profile.devices[0].id}"] * peers
    rows = [
        [
            label,
            format_bytes(device.free_memory),
            "-" if device.sample_memory is None else format_bytes(device.sample_memory),
            "unknown" if device.largest_batch is None else f"{device.largest_batch:,}",
            _rate(device.upload_speed),
            *[_rate(device.peer_speed)] * peers,
        ]
        for label, device in zip(profile.labels, profile.devices, strict=True)
    ]
    print_table(header, rows, right=header[1:])


def _show_curves(profile: Profile) -> None:
    sizes = sorted({point.samples for device in profile.devices for point in device.curve})
    header = ["samples/s at", *(f"{size:,}" for size in sizes)]
    rows = []
    for label, device in zip(profile.labels, profile.devices, strict=True):
        cells = {p.samples: _figure(p.speed) + "*" * (p.passes > 1) for p in device.curve}
        rows.append([label, *(cells.get(size, "-") for size in sizes)])
    print_table(header, rows, right=header[1:])
    if any(point.passes > 1 for device in profile.devices for point in device.curve):
        print_line("* in micro-batches")


def _show_contenders(profile: Profile) -> None:
    header = ["step", "split", *["predicted"] * (not profile.pool_memory), "measured", "samples/s"]
    contenders = {each.name: each for each in (*profile.rivals, profile.best)}
    rows = [
        [
            name,
            " + ".join(map(str, each.step.plan.sizes)),
            *([] if each.predicted is None else [f"{_figure(1000 * each.predicted)} ms"]),
            f"{_figure(1000 * each.step.seconds)} ms",
            _figure(profile.batch_size / each.step.seconds),
        ]
        for name, each in contenders.items()
    ]
    print_table(header, rows, right=header[1:])


def _verdict(profile: Profile) -> list[str]:
    best = profile.best
    if not profile.rivals:
        return ["There is one device, so there is nothing to split."]
    lines = [f"Best split: {' + '.join(map(str, best.step.plan.sizes))}"]
    if best.only is not None:
        lines[0] += f", since no split is predicted to be clearly faster than {best.name}"
    for rival in (rival for rival in profile.rivals if rival is not best):
        predicted, measured = profile.predicted_gain(rival), profile.measured_gain(rival)
        foreseen = "" if predicted is None else f"predicted {predicted:.2f}x, "
        lines.append(f"Gain over {rival.name}: {foreseen}measured {measured:.2f}x")
    if profile.alone is None:
        lines.append(
            "The bare module and nn.DataParallel do not fit: no device can train it alone."
        )
    if (advised := profile.advised) is not best:
        split = " + ".join(map(str, advised.step.plan.sizes))
        lines.append(f"Advised instead: {split} ({advised.name}), which measured faster")
    return lines


def _rate(speed: float | None) -> str:
    if speed is None:
        return "-"
    return f"{speed / 1e9:,.1f} GB/s" if speed >= 1e9 else f"{_figure(speed / 1e6)} MB/s"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"
