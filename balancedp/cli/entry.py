"""This module reads the command line, runs one command, and turns its ending into an exit code."""

import argparse
import sys
from collections.abc import Sequence

from balancedp.cli import demo, devices, doctor, profile
from balancedp.cli.endings import INTERRUPTED, NO_READER, CommandError
from balancedp.cli.output import writing
from balancedp.cli.version import own_version

# Each has SUMMARY, add_arguments(parser) and run(arguments), and imports torch only inside run.
_COMMANDS = {"demo": demo, "devices": devices, "doctor": doctor, "profile": profile}


def main(argv: Sequence[str] | None = None) -> int:
    """The result is the exit code."""
    try:
        if sys.stdout is None:
            raise CommandError("stdout is closed. Send it to a terminal, a pipe or a file.")
        code = _dispatch(argv)
        with writing():
            sys.stdout.flush()
    except CommandError as error:
        print(f"balancedp: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("balancedp: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        return NO_READER
    return code


def _dispatch(argv: Sequence[str] | None) -> int:
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as ending:  # --help, --version or a usage error, already printed
        return int(ending.code or 0)
    code: int = _COMMANDS[arguments.command].run(arguments)
    return code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="balancedp", description="Data-parallel training on devices of unequal speed."
    )
    version = f"balancedp {own_version() or '(not installed)'}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = command.SUMMARY
        command.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser
