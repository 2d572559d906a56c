"""Results are shown as Markdown tables that also read well in a terminal."""

from collections.abc import Sequence

from suite.results import CONTENDERS, FUSED, NOT_RUN, OK, Result, Score

_HEADER = ("", "samples/s", "x stock", "of ideal", "spread", "split", "idle", "peak MiB")


def summary(results: Sequence[Result]) -> str:
    """One row for each result."""
    rows = [("level", "rig", "workload", "batch", *CONTENDERS, f"{FUSED} x stock")]
    for result in results:
        scores = result.contenders
        shares = [
            _figure(s.share_of_ideal, ".0%") if s.status in (OK, NOT_RUN) else s.status
            for s in scores.values()
        ]
        case = result.evidence, result.rig, result.workload, result.batch_label
        rows.append((*case, *shares, _figure(scores[FUSED].over_stock, ".2f")))
    return "\n".join(["## Shares of the ideal", "", *_markdown(rows), ""])


def table(result: Result) -> str:
    rows = [_HEADER, *((name, *_cells(score)) for name, score in result.contenders.items())]
    speeds = " + ".join(f"{speed:,.1f}" for speed in result.device_speeds)
    lines = [
        f"## {result.workload}, {result.label}",
        "",
        f"Batches of {result.batch_label} in {result.precision}. "
        f"The ideal is {speeds} samples/s, stock is {result.stock}, "
        f"and idle time is {result.idle_is}.",
        "",
        *_markdown(rows),
    ]
    notes = [f"- {n}, {s.status}: {s.reason}" for n, s in result.contenders.items() if s.reason]
    return "\n".join([*lines, *([""] if notes else []), *notes, ""])


def _markdown(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = "-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])
    return [
        f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])} |"
        for row in (rows[0], rule, *rows[1:])
    ]


def _cells(score: Score) -> list[str]:
    if score.status != OK:
        return [score.status, *["-"] * (len(_HEADER) - 2)]
    return [
        _figure(score.samples_per_second, ",.1f"),
        _figure(score.over_stock, ".2f"),
        _figure(score.share_of_ideal, ".0%"),
        _figure(score.spread, ".0%"),
        _each(score.sizes, "d"),
        _each(score.idle, ".0%"),
        _each(score.peak_bytes and [peak / 2**20 for peak in score.peak_bytes], ",.1f"),
    ]


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _each(values: Sequence[float] | None, form: str) -> str:
    return "-" if values is None else "/".join(format(value, form) for value in values)
