"""This module draws the curves, and a timeline of one equal step and one balanced step."""

import textwrap
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator, StrMethodFormatter

from balancedp.cli.profile.predicting import start_times
from balancedp.cli.profile.request import unwritable
from balancedp.cli.profile.results import Contender, Profile

# Told apart with any colour vision. Red is kept for idle time.
_COLOURS = ("#0072b2", "#009e73", "#7b52ab", "#946200", "#2b8ca3", "#5c6b00", "#a8508a", "#333333")
_IDLE: dict[str, Any] = {
    "facecolor": "#fde3df",
    "edgecolor": "#e0756a",
    "hatch": "////",
    "linewidth": 0,
}
_COPIES: dict[str, Any] = {"facecolor": "#c4c8cc", "linewidth": 0}
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # for devices' and models' names
_WIDE_ENOUGH = 0.14  # of the axis, for a label inside a bar


def draw(profile: Profile, path: Path, title: str | None = None) -> None:
    """This needs no display, and leaves matplotlib's global state alone."""
    try:
        figure(profile, title).savefig(path, dpi=100)
    except OSError as error:
        raise unwritable(path, error) from None


def figure(profile: Profile, title: str | None = None) -> Figure:
    title = title or (
        f"{Path(profile.model).name}, batches of {profile.batch_size:,}, measured on "
        f"{profile.measured_on}"
    )
    height = max(4.4, 2.7 + 0.66 * len(profile.devices))
    sheet = Figure(figsize=(11.5, height), layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.1))
    sheet.suptitle(textwrap.fill(_printable(title), 110), fontweight="bold", **_PLAIN)
    contenders = [each for each in (profile.equal, profile.best) if each is not None]
    grid = sheet.add_gridspec(len(contenders), 2, width_ratios=(2, 3), wspace=0.05)
    _draw_curves(sheet.add_subplot(grid[:, 0]), profile)
    span = 1000 * max(each.step.whole for each in contenders)
    for row, contender in enumerate(contenders):
        axes = sheet.add_subplot(grid[row, 1])
        _draw_step(axes, profile, contender, span)
    axes.set_xlabel("milliseconds into the step")
    key = [
        Patch(label="computing (one colour for each device)", facecolor=_COLOURS[0]),
        Patch(label="idle", **_IDLE),
        Patch(label="copies and reduction", **_COPIES),
    ]
    sheet.legend(handles=key, loc="outside lower right", ncols=3, frameon=False)
    return sheet


def _draw_curves(axes: Axes, profile: Profile) -> None:
    for k, (label, device) in enumerate(zip(profile.labels, profile.devices, strict=True)):
        colour, name = _COLOURS[k % len(_COLOURS)], device.name.replace(device.id, label, 1)
        samples, speeds = [p.samples for p in device.curve], [p.speed for p in device.curve]
        # Twin cards have the same curve, so each line is thinner than the one under it.
        width = 1.4 + 2.2 * (1 - (k + 1) / len(profile.devices))
        axes.plot(
            samples, speeds, "o-", color=colour, label=_printable(name), lw=width, ms=2 + 2 * width
        )
        for point in device.curve:
            if point.passes > 1:
                axes.plot(point.samples, point.speed, "o", color="white", ms=2 * width - 0.5)
    points = [point for device in profile.devices for point in device.curve]
    axes.set_xscale("log", base=2)
    sizes = sorted({point.samples for point in points})
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.xaxis.set_minor_locator(NullLocator())
    top = max(point.speed for point in points)
    axes.set_ylim(0, top * (1.12 + 0.085 * len(profile.devices)))  # room for the legend
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}" if top >= 10 else "{x:g}"))
    hollow = " (hollow: in micro-batches)" if any(point.passes > 1 for point in points) else ""
    axes.set(xlabel=f"samples on the device{hollow}", ylabel="samples a second")
    axes.set_title("Throughput of each device", loc="left")
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(loc="upper left", frameon=False, fontsize="small").get_texts():
        text.set(**_PLAIN)


def _printable(text: str) -> str:
    """A control character would spoil an SVG file, and no font has an undecodable path's bytes."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _draw_step(axes: Axes, profile: Profile, contender: Contender, span: float) -> None:
    """Devices have no clock in common, so measured durations are laid in the order of the queue."""
    step, sizes = contender.step, contender.step.plan.sizes
    starts = start_times({k: 1000 * step.link[k] for k, n in enumerate(sizes) if n}, step.staggered)
    ends = {k: start + 1000 * step.busy[k] for k, start in starts.items()}
    last = max(ends.values())
    whole = max(1000 * step.whole, last)
    for k, size in enumerate(sizes):
        start, end = starts.get(k, 0.0), ends.get(k, 0.0)
        rest = last if size else whole
        colour = _COLOURS[k % len(_COLOURS)]
        axes.broken_barh([(0, start), (rest, whole - rest)], (k - 0.4, 0.8), **_COPIES)
        axes.broken_barh([(start, end - start)], (k - 0.4, 0.8), facecolor=colour)
        axes.broken_barh([(end, rest - end)], (k - 0.4, 0.8), label="idle", **_IDLE)
        if end - start > _WIDE_ENOUGH * span:
            text = f"{size:,} sample{'s' * (size > 1)}"
            axes.text((start + end) / 2, k, text, color="white", ha="center", va="center")
        if rest - end > _WIDE_ENOUGH * span:
            text, box = f"idle {(rest - end) / whole:.0%}", {"fc": "white", "lw": 0, "pad": 1.5}
            axes.text(
                (end + rest) / 2, k, text, color="#a52a1d", ha="center", va="center", bbox=box
            )
    heading = contender.name if contender.only is not None else contender.name.capitalize()
    heading += f": {1000 * step.seconds:,.{0 if step.seconds >= 0.1 else 1}f} ms a step"
    if profile.equal is not None and contender is not profile.equal:
        heading += f", {profile.measured_gain(profile.equal):.2f}x the speed of equal shards"
    axes.set_title(heading, loc="left")
    axes.set_yticks(range(len(sizes)), profile.labels)
    axes.set(xlim=(0, max(span, whole)), ylim=(len(sizes) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
