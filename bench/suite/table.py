"""A race's result, as a Markdown table that also reads well in a terminal."""

from collections.abc import Sequence

from suite.results import OK, Result, Score

_HEADER = ("", "samples/s", "x stock", "of ideal", "spread", "split", "idle", "peak MiB")


def table(result: Result) -> str:
    rows = [_HEADER, *((name, *_cells(score)) for name, score in result.contenders.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ("-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])))
    cells = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
    speeds = " + ".join(f"{speed:,.0f}" for speed in result.device_speeds)
    lines = [
        f"## {result.workload}, {result.label}",
        "",
        f"Batches of {result.batch}. The ideal is {speeds} samples/s, stock is {result.stock}, "
        f"and idle time is {result.idle_is}.",
        "",
        *(f"| {' | '.join(row)} |" for row in cells),
    ]
    notes = [f"- {n}, {s.status}: {s.reason}" for n, s in result.contenders.items() if s.reason]
    return "\n".join([*lines, *([""] if notes else []), *notes, ""])


def _cells(score: Score) -> list[str]:
    if score.status != OK:
        return [score.status, *["-"] * (len(_HEADER) - 2)]
    return [
        _figure(score.samples_per_second, ",.0f"),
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
