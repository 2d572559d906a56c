"""This module prints tables for people and JSON for programs, on stdout.

Every string is plain text: a path or a name with brackets is never read as rich's markup.
"""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from balancedp.cli.endings import CommandError

_UNLIMITED = 10_000


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, not tables")


def print_json(value: Mapping[str, object]) -> None:
    """JSON has no infinity or NaN, so those become null."""
    print_line(json.dumps(_finite(value), indent=2))


def print_line(text: str = "") -> None:
    """A line is never wrapped, so that it can be pasted. What stdout cannot encode is escaped."""
    with writing():
        print(_encodable(text), flush=True)


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Python flushes again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise CommandError(f"cannot write to stdout: {error}. Send it elsewhere.") from None


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, right: Container[str] = ()
) -> None:
    """`right` names the columns that align right. Only a terminal's width makes cells wrap."""
    # Imported late, so that --help stays quick.
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in header:
        table.add_column(Text(name), justify="right" if name in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_encodable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED)
    # rich would exit by itself on a closed pipe.
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print_line(line.rstrip())


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
