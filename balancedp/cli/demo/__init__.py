"""This package is `balancedp demo`, and this module is its command line."""

import argparse
import math

from balancedp.cli.endings import dying_on_ctrl_c
from balancedp.cli.output import print_line

SUMMARY = "Train a small transformer with equal shards and with balanced ones, and compare them."

_BLOCK = 5  # steps in one run's turn; the first turn is not timed
_LEAST_STEPS, _USUAL_STEPS = 2 * _BLOCK, 100
_TIME_LIMIT = 75.0  # seconds of training, which leaves a slow machine time to start and finish


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps",
        type=_steps,
        metavar="N",
        help=f"training steps in each run, at least {_LEAST_STEPS} (default: {_USUAL_STEPS}, or "
        f"as many as fit in {_TIME_LIMIT:.0f} seconds)",
    )


def run(arguments: argparse.Namespace) -> int:
    with dying_on_ctrl_c():
        from balancedp.cli.demo import devices, model, summary, training

    steps = arguments.steps or _USUAL_STEPS
    limit = math.inf if arguments.steps else _TIME_LIMIT
    text = model.read_text()
    with devices.arranged() as rig:
        size = model.size_for(rig.devices)
        equal, balanced = training.start_runs(text, size, rig.devices)
        print_line(summary.introduction(text, size, rig, balanced))
        training.take_turns([equal, balanced], steps, _BLOCK, limit)
    print_line(summary.results(rig, equal, balanced, steps))
    return 0


def _steps(text: str) -> int:
    try:
        steps = int(text)
    except ValueError:
        steps = 0
    if steps < _LEAST_STEPS:
        raise argparse.ArgumentTypeError(
            f"got {text!r}; give a whole number of at least {_LEAST_STEPS}, since the first "
            f"{_BLOCK} steps are not timed"
        )
    return steps
