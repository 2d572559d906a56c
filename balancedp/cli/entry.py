"""Reads the command line, runs one command, and turns its ending into an exit code."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from balancedp.cli import demo, devices, doctor, profile
from balancedp.cli.endings import INTERRUPTED, NO_READER, CommandError

# Each has SUMMARY, add_arguments(parser) and run(arguments), and imports torch only inside run.
_COMMANDS = {"demo": demo, "devices": devices, "doctor": doctor, "profile": profile}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    try:
        code = _dispatch(argv)
        sys.stdout.flush()
    except CommandError as error:
        print(f"balancedp: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("balancedp: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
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
    parser.add_argument("--version", action="version", version=f"balancedp {_version()}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = command.SUMMARY
        command.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def _version() -> str:
    try:
        return metadata.version("balancedp")
    except metadata.PackageNotFoundError:
        return "(not installed)"
