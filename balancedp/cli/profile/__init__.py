"""This package is `balancedp profile`, and this module is its command line."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator

from balancedp.cli.endings import dying_on_ctrl_c
from balancedp.cli.output import add_json_option, print_json
from balancedp.cli.profile.request import (
    BUILT_IN,
    FOUR_BIT,
    HUB_SHARD,
    USUAL_SHARD,
    USUAL_STEPS,
    USUAL_TOKENS,
    ProfileRequest,
)

SUMMARY = (
    "Say whether a model fits, measure it on each device, and time the best split against "
    "equal shards."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Values stay text here: argparse would put its usage in front of each one-line error.
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=f"a built-in model ({', '.join(BUILT_IN)}), a Hugging Face name or folder, "
        "package.module:callable or file.py:callable. The callable returns a module, "
        "(module, batch) or (module, batch, loss)",
    )
    parser.add_argument(
        "--input-shape",
        metavar="SHAPE",
        help="of one sample, such as 3,224,224; needed for a module that has no example batch",
    )
    parser.add_argument(
        "--batch-size",
        metavar="N",
        help=f"for all devices together (default: the example's, or {USUAL_SHARD} for each device; "
        f"{HUB_SHARD} for each with a Hugging Face model)",
    )
    parser.add_argument(
        "--devices", metavar="LIST", help="such as 0,1 or cpu,cpu (default: every accelerator)"
    )
    parser.add_argument("--amp", metavar="bf16|fp16", help="run under autocast")
    parser.add_argument(
        "--steps", metavar="N", help=f"timed steps for each figure (default: {USUAL_STEPS})"
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="draw the curves and a timeline, as .png, .svg or .pdf"
    )
    parser.add_argument(
        "--pool-memory",
        action="store_true",
        help="spread the weights over the devices and the host",
    )
    parser.add_argument(
        "--fit-only", action="store_true", help="say whether the model fits, and measure nothing"
    )
    add_json_option(parser)
    hub = parser.add_argument_group("options for a Hugging Face model")
    hub.add_argument(
        "--seq-len",
        metavar="N",
        help=f"tokens in a sample (default: {USUAL_TOKENS}, or the model's limit if that is lower)",
    )
    hub.add_argument(
        "--dtype",
        metavar=f"fp32|bf16|fp16|{FOUR_BIT}",
        help="of the weights (default: the config's)",
    )
    hub.add_argument("--lora", metavar="RANK", help="train only a LoRA on every linear layer")
    hub.add_argument(
        "--checkpointing", action="store_true", help="recompute activations in backward"
    )


def run(arguments: argparse.Namespace) -> int:
    request = ProfileRequest.read(arguments)
    with dying_on_ctrl_c():
        from balancedp.cli.profile import procedure, results, showing, workload

    def show(summary: results.Summary) -> None:
        if arguments.json:
            print_json(showing.as_json(summary))
        else:
            showing.show(summary)

    try:
        with _stdout_to_stderr():
            profile = (procedure.take_summary if request.fit_only else procedure.take_profile)(
                request
            )
    except workload.NoRoomError as error:
        show(error.summary)
        raise
    show(profile)
    # Last, so that a full disk does not cost the figures.
    if request.plot is not None and isinstance(profile, results.Profile):
        from balancedp.cli.profile import plotting

        plotting.draw(profile, request.plot)
        print(f"The plot is in {request.plot}.", file=sys.stderr)
    return 0


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """This keeps what the user's Python, C or subprocesses print out of the results."""
    stream, saved = sys.stdout, os.dup(1)
    stream.flush()
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stream.flush()
        os.dup2(saved, 1)
        os.close(saved)
