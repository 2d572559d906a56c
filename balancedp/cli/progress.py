"""This module draws a progress bar on stderr."""

import os
import sys
from typing import Self

_BAR = 24
_LOG_LINES = 5


class Progress:
    """A progress bar redraws one line on a terminal.

    A log or a pipe gets a few whole lines instead.
    """

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._stream = sys.stderr
        self._redraws = self._stream.isatty()
        self._drawn = 0

    def __enter__(self) -> Self:
        if self._redraws:
            self._redraw(self._line(""))
        return self

    def __exit__(self, *_: object) -> None:
        if self._redraws:
            print(file=self._stream, flush=True)

    def advance(self, note: str) -> None:
        before = _LOG_LINES * self._done // self._total
        self._done += 1
        if self._redraws:
            self._redraw(self._line(note))
        elif _LOG_LINES * self._done // self._total > before:
            print(self._line(note), file=self._stream, flush=True)

    def _line(self, note: str) -> str:
        bar = ("#" * (_BAR * self._done // self._total)).ljust(_BAR, ".")
        return f"{self._label} [{bar}] {self._done / self._total:4.0%}  {note}".rstrip()

    def _redraw(self, line: str) -> None:
        # A line that wraps cannot be overwritten.
        room = self._columns() - 1
        print("\r" + line.ljust(self._drawn)[:room], end="", file=self._stream, flush=True)
        self._drawn = len(line)

    def _columns(self) -> int:
        try:
            return os.get_terminal_size(self._stream.fileno()).columns or 80
        except OSError:
            return 80
