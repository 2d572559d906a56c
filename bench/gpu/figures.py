"""This module carries figures from a check to the report, in a file that outlasts a kill."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    """A figure is one thing that a check saw."""

    name: str
    value: str
    source: str  # "GPU" or "simulated"
    ok: bool | None = None  # None if nothing was expected of it


def figures_path(folder: Path, check: str) -> Path:
    return folder / f"{check}.jsonl"


def read_figures(path: Path) -> dict[str, Figure]:
    """The last figure of each name."""
    figures = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):  # a kill may cut the last line
            figure = Figure(**json.loads(line))
            figures[figure.name] = figure
    return figures


class Recorder:
    """A recorder writes each of a check's figures as soon as it is known."""

    def __init__(self, path: Path, source: str) -> None:
        self.path, self._source = path, source

    def note(self, name: str, value: object) -> None:
        self._write(Figure(name, str(value), self._source))

    def expect(self, name: str, value: object, ok: bool) -> None:
        """Unless `ok`, the check has failed. It still goes on to its other figures."""
        self._write(Figure(name, str(value), self._source, bool(ok)))

    def _write(self, figure: Figure) -> None:
        with self.path.open("a") as file:
            print(json.dumps(asdict(figure)), file=file)
