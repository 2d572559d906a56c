"""This package is `balancedp doctor`, and this module is its command line and its report."""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from balancedp.cli.endings import CommandError, dying_on_ctrl_c
from balancedp.cli.output import add_json_option, print_json, print_line, print_table

if TYPE_CHECKING:
    from balancedp.cli.doctor.examination import Result

SUMMARY = "Check that this machine computes, copies and trains correctly."

_USUAL_SECONDS, _MOST_SECONDS = 10.0, 3600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=_USUAL_SECONDS,
        metavar="SECONDS",
        help=f"how long a copy between two cards may take (default: {_USUAL_SECONDS:g})",
    )
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    with dying_on_ctrl_c():
        from balancedp.cli.devices import survey, tables
        from balancedp.cli.devices.guard import guarded
        from balancedp.cli.doctor.examination import examine
        from balancedp.comm.peers import policy

    try:
        skip_copies = policy() == "host"
    except ValueError as error:
        raise CommandError(str(error)) from None

    def body() -> int:
        machine = survey.survey_machine()
        results = examine(machine, arguments.timeout, skip_copies=skip_copies)
        ok = all(result.status != "failed" for result in results)
        if arguments.json:
            print_json({"ok": ok, "checks": [asdict(r) for r in results], **asdict(machine)})
        else:
            tables.print_machine(machine)
            _print_results(results)
        return 0 if ok else 1

    return guarded(body)


def _print_results(results: list["Result"]) -> None:
    print_line()
    print_table(
        ("check", "devices", "result", "detail"),
        [
            (
                r.check,
                ", ".join(r.devices),
                "FAILED" if r.status == "failed" else r.status,
                r.detail,
            )
            for r in results
        ],
    )
    print_line()
    for advice in dict.fromkeys(result.advice for result in results if result.advice):
        print_line(advice)
    statuses = [result.status for result in results]
    print_line(", ".join(f"{statuses.count(s)} {s}" for s in ("passed", "failed", "skipped")) + ".")


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= _MOST_SECONDS:
        raise argparse.ArgumentTypeError(
            f"got {text!r}; give a number of seconds above 0 and up to {_MOST_SECONDS:g}"
        )
    return seconds
