"""This module writes the report, in Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gpu.figures import Figure
from gpu.runner import Check, Result

_TAIL_LINES, _LINE_LENGTH = 60, 300
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0e-\x1f\x7f]")
_MARKUP = re.compile(r"[\\`*_<>\[\]|&~$]")
_VERDICTS = {True: "as expected", False: "NOT as expected", None: ""}


def write_report(
    path: Path, checks: Sequence[Check], results: Mapping[str, Result], *, simulated: bool
) -> None:
    """A check with no result is listed as not finished, in case this report is the last."""
    lines = ["# GPU checks", ""]
    if simulated:
        lines += ["This run used simulated devices. It says nothing of CUDA or of any card.", ""]
    rows = []
    for check in checks:
        result = results.get(check.name)
        ending = ("not finished", "", "")
        if result is not None:
            ending = result.status, f"{result.seconds:.1f}", result.reason
        rows.append((str(check.item), check.name, *ending))
    lines += _table(("Item", "Check", "Status", "Seconds", "Reason"), rows)
    for check in checks:
        if check.name in results and not check.skip:
            lines += _section(check, results[check.name])
    draft = path.with_suffix(".tmp")
    draft.write_text("\n".join(lines), encoding="utf-8")
    draft.replace(path)  # a kill leaves a whole report


def _section(check: Check, result: Result) -> list[str]:
    lines = [f"## {check.item}. {check.name}: {result.status}", "", check.title, ""]
    if result.figures:
        lines += _table(("Figure", "Value", "Source", "Verdict"), map(_row, result.figures))
    if tail := _TERMINAL_CODES.sub("", result.output).rstrip().splitlines()[-_TAIL_LINES:]:
        text = "\n".join(line[:_LINE_LENGTH] for line in tail)
        fence = "`" * (1 + max(map(len, re.findall("`{3,}", text)), default=2))
        lines += [f"The end of `{check.name}.log`:", "", f"{fence}text", text, fence, ""]
    return lines


def _row(figure: Figure) -> tuple[str, ...]:
    return figure.name, figure.value, figure.source, _VERDICTS[figure.ok]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    table = [header, ["---"] * len(header), *rows]
    return [*(f"| {' | '.join(map(_cell, row))} |" for row in table), ""]


def _cell(text: str) -> str:
    line = " ".join(_TERMINAL_CODES.sub("", text).split())[:_LINE_LENGTH]
    return _MARKUP.sub(r"\\\g<0>", line)
