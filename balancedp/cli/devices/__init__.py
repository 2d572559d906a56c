"""This package is `balancedp devices`, and this module is its command line."""

import argparse
from dataclasses import asdict

from balancedp.cli.endings import dying_on_ctrl_c
from balancedp.cli.output import add_json_option, print_json

SUMMARY = "List the devices, and what is wrong with them."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    with dying_on_ctrl_c():
        from balancedp.cli.devices import survey, tables
        from balancedp.cli.devices.guard import guarded

    def body() -> int:
        machine = survey.survey_machine()
        if arguments.json:
            print_json(asdict(machine))
        else:
            tables.print_machine(machine)
        return 0

    return guarded(body)
