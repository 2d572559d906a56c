"""Races balancedp against stock PyTorch on unequal devices.

By default it uses every GPU; with one GPU, two green contexts of it; with none, simulated rigs and
two CPU workers, one of which shares its core. The contenders take turns in one run, all in float32.
Use a quiet machine. It writes results.json, results.md and results.png, and its exit status is 1
if a rig did not finish.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

from suite.isolation import race_on
from suite.race import Effort
from suite.results import Result, write_json
from suite.rigs import RIGS, UnavailableError, default_rigs, obstacle
from suite.table import table
from suite.workloads import WORKLOADS

_ROUNDS = 5
_OUTPUT = Path(__file__).resolve().parents[1] / "results"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _parse() -> argparse.Namespace:
    parser = _Parser("bench/suite", description=__doc__)
    for option, known in (("--rigs", RIGS), ("--workloads", WORKLOADS)):
        text = f"any of {', '.join(known)}"
        parser.add_argument(option, nargs="+", choices=known, metavar="NAME", help=text)
    parser.add_argument("--rounds", type=int, help=f"timed turns of each (default {_ROUNDS})")
    parser.add_argument("--output", type=Path, default=_OUTPUT, help="default bench/results")
    parser.add_argument("--quick", action="store_true", help="only check that the suite works")
    options = parser.parse_args()
    if options.rounds is None:
        options.rounds = 2 if options.quick else _ROUNDS
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {options.rounds}")
    options.rigs = [RIGS[name] for name in dict.fromkeys(options.rigs or ())]
    options.workloads = [WORKLOADS[name] for name in dict.fromkeys(options.workloads or WORKLOADS)]
    for reason in filter(None, map(obstacle, options.rigs)):
        parser.error(reason)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "results.json").touch()  # better to fail now than after the race
    except OSError as error:
        parser.error(f"cannot write to --output {options.output}: {error.strerror}")
    return options


def main() -> int:
    options = _parse()
    note = f"torch {torch.__version__}, float32, rounds: {options.rounds}."
    if options.quick:
        note += " A quick run: its figures mean nothing."
    print(note, end="\n\n", flush=True)
    results: list[Result] = []
    failures: dict[str, str] = {}
    for rig in options.rigs or default_rigs(options.quick):
        try:
            if reason := obstacle(rig):
                raise UnavailableError(reason)
            for result in race_on(rig, options.workloads, Effort(options.rounds, options.quick)):
                results.append(result)
                print(table(result), flush=True)
        except UnavailableError as error:
            failures[rig.name] = str(error)
            print(f"{rig.name} did not finish: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            failures[rig.name] = "interrupted"
            break
    write_json(results, failures, options.quick, options.output / "results.json")
    (options.output / "results.md").write_text("\n".join([f"{note}\n", *map(table, results)]))
    _draw(results, note, options.output / "results.png")
    print(f"Results are in {options.output}.")
    return int(bool(failures))


def _draw(results: Sequence[Result], note: str, path: Path) -> None:
    path.unlink(missing_ok=True)  # an earlier run's would pass for this one's
    try:
        from suite.plot import plot
    except ImportError as error:
        print(f"No plot, since it needs matplotlib ({error}).", file=sys.stderr)
        return
    if results:
        plot(results, note, path)
