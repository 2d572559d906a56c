"""This command runs the checks that only a real GPU can settle, in under nine minutes.

It needs no network. Each check has a process and a time limit of its own, and the rest go on if it
fails or hangs. The report is report.md, beside each check's whole output. The exit status is 1 if a
check failed or timed out.
"""

import argparse
import math
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from gpu.checks import NO_GPU
from gpu.items import ITEMS, all_checks
from gpu.process import ROOT
from gpu.report import write_report
from gpu.runner import Check, Result, run_check, run_checks

LIMIT = 525.0  # seconds
_OUTPUT = ROOT / "bench/results/gpu"


class _Parser(argparse.ArgumentParser):
    """This parser reports a mistake in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _parse() -> argparse.Namespace:
    parser = _Parser("bench/gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=_OUTPUT, help="default bench/results/gpu")
    parser.add_argument(
        "--items", nargs="+", type=int, choices=ITEMS, default=ITEMS, help="default all"
    )
    parser.add_argument(
        "--simulated", action="store_true", help="run the checks that apply on tests/simgpu"
    )
    parser.add_argument(
        "--limit", type=float, default=LIMIT, metavar="SECONDS", help=f"in all (default {LIMIT:g})"
    )
    options = parser.parse_args()
    if not 0 < options.limit < math.inf:
        parser.error(f"--limit must be a number of seconds above 0, but is {options.limit:g}")
    options.output = options.output.resolve()  # the checks run in another folder
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "machine.log").touch()
    except OSError as error:
        parser.error(f"cannot write to --output {options.output}: {error.strerror}")
    return options


def main() -> int:
    options = _parse()
    machine, *checks = all_checks(options.output, simulated=options.simulated)
    checks = [check for check in checks if check.item in options.items]
    # The checks are out of the terminal's reach, so this process must live to end them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        return run(machine, checks, options.output, options.limit, simulated=options.simulated)
    except KeyboardInterrupt:
        print("bench/gpu: interrupted", file=sys.stderr)
        return 130


def run(
    machine: Check, checks: Sequence[Check], folder: Path, limit: float, *, simulated: bool
) -> int:
    """Returns the exit status. This process never starts CUDA, so no driver can hang it."""
    deadline, report = time.monotonic() + limit, folder / "report.md"
    # The first process pays for a cold disk, or for building the simulator.
    described = run_check(machine, folder, limit / (2 if simulated else 6))
    if any(figure.value == NO_GPU for figure in described.figures):
        print(f"bench/gpu: {NO_GPU}. Use --simulated to run what needs none.", file=sys.stderr)
        return 2
    results: dict[str, Result] = {}

    def add(check: Check, result: Result) -> None:
        results[check.name] = result
        write_report(report, [machine, *checks], results, simulated=simulated)
        line = f"{check.item} {check.name:14} {result.status:9} {result.seconds:4.0f} s"
        print(f"{line}  {result.reason}".rstrip(), flush=True)

    add(machine, described)
    for check, result in run_checks(checks, folder, deadline):
        add(check, result)
    print(f"The report is {report}.")
    return int(not all(result.ok for result in results.values()))
