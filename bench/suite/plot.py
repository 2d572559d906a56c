"""The plot shows every race: a panel for each rig, and a bar for each contender."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from suite.results import CONTENDERS, NOT_RUN, Result

# Told apart with any colour vision; the balanced contenders are the blue ones.
_PALETTE = "#bbbbbb", "#e69f00", "#d55e00", "#009e73", "#56b4e9", "#0072b2", "#332288", "#aa4499"
_COLOURS = dict(zip(CONTENDERS, _PALETTE, strict=True))
_WIDTH = 0.12


def plot(results: Sequence[Result], note: str, path: Path) -> None:
    rigs = list(dict.fromkeys(result.rig for result in results))
    figure = Figure((12, 1 + 2.6 * len(rigs)), layout="constrained")
    for rig, axes in zip(rigs, figure.subplots(len(rigs), squeeze=False).flat, strict=True):
        _panel(axes, [result for result in results if result.rig == rig])
    figure.suptitle(
        f"Bars: share of the ideal. Whiskers: range of the rounds. Numbers: times stock.\n{note}"
    )
    handles = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=110)


def _panel(axes: Axes, results: Sequence[Result]) -> None:
    top = 1.0
    for group, result in enumerate(results):
        raced = {name: s for name, s in result.contenders.items() if s.status != NOT_RUN}
        for index, (name, score) in enumerate(raced.items()):
            x, share = group + (index - (len(raced) - 1) / 2) * _WIDTH, score.share_of_ideal
            if share is None:
                axes.text(x, 0.03, score.status, rotation=90, ha="center", color=_COLOURS[name])
                continue
            shares = [result.batch / own / sum(result.device_speeds) for own in score.seconds]
            shares = [share] if result.padded else shares  # its rounds differ in their batches
            top = max(top, *shares)
            axes.bar(x, share, 0.9 * _WIDTH, color=_COLOURS[name])
            axes.vlines(x, min(shares), max(shares), color="black", linewidth=1)
            if score.over_stock is not None:
                axes.text(x, max(shares) + 0.02, f"{score.over_stock:.2f}", ha="center", size=8)
    axes.axhline(1, color="grey", linestyle=":", linewidth=1)
    axes.set_title(f"{results[0].label} (stock is {results[0].stock})", loc="left", size=11)
    axes.set_xticks(range(len(results)), [f"{r.workload}\n{r.batch_label}" for r in results])
    axes.set(xlim=(-0.5, len(results) - 0.5), ylim=(0, top + 0.12))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
