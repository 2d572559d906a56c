"""The suite races balancedp against stock PyTorch on unequal devices.

By default it uses every GPU; with one GPU, two green contexts of it; with none, a list of cases on
simulated rigs, and two CPU workers, one of which shares its core. Cards train real models at real
sizes in bfloat16, and the CPU small ones in float32. Use a quiet machine. It writes results.json,
results.md, summary.md and results.png, and its exit status is 1 if a rig did not finish.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

from suite.cases import WORKLOADS, case_for, select
from suite.isolation import race_on
from suite.results import Result, write_json
from suite.rigs import RIGS, UnavailableError, obstacle
from suite.table import summary, table

_OUTPUT = Path(__file__).resolve().parents[1] / "results"


class _Parser(argparse.ArgumentParser):
    """This parser gives an error one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _parse() -> argparse.Namespace:
    parser = _Parser("bench/suite", description=__doc__)
    for option, known in (("--rigs", RIGS), ("--workloads", WORKLOADS)):
        text = f"any of {', '.join(known)}"
        parser.add_argument(option, nargs="+", choices=known, metavar="NAME", help=text)
    parser.add_argument("--rounds", type=int, help="timed turns of each (default: by workload)")
    parser.add_argument("--sweep", action="store_true", help="find every best fixed split")
    parser.add_argument("--output", type=Path, default=_OUTPUT, help="default bench/results")
    parser.add_argument("--quick", action="store_true", help="only check that the suite works")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {options.rounds}")
    for reason in filter(None, (obstacle(RIGS[name]) for name in options.rigs or ())):
        parser.error(reason)
    try:
        options.cases = select(options.rigs or (), options.workloads or (), options.quick)
    except UnavailableError as error:
        parser.error(str(error))
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "results.json").touch()  # better to fail now than after the race
    except OSError as error:
        parser.error(f"cannot write to --output {options.output}: {error.strerror}")
    return options


def main() -> int:
    options = _parse()
    note = f"torch {torch.__version__}."
    if options.quick:
        note += " A quick run: its figures mean nothing."
    print(note, end="\n\n", flush=True)
    results: list[Result] = []
    failures: dict[str, str] = {}
    for rig, names in options.cases.items():
        cases = [case_for(name, options.quick, options.rounds, options.sweep) for name in names]
        try:
            if reason := obstacle(rig):
                raise UnavailableError(reason)
            for result in race_on(rig, cases):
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
    (options.output / "summary.md").write_text(f"{note}\n\n{summary(results)}")
    print(summary(results))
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
