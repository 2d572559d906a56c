"""This module runs a command in a process group of its own, offline and with a time limit."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_GRACE = 1.0  # seconds for each signal to take effect
STOPPING_SECONDS = 2 * _GRACE

_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",  # or a kill would lose the last output
    "PYTHONFAULTHANDLER": "1",
    "NO_COLOR": "1",
}


def run_command(command: Sequence[str], log: Path, seconds: float) -> int | None:
    """Its exit status, or None if it ran out of time. Its children end with it."""
    # The checkout is tested, whether or not the package is installed.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with log.open("wb") as output:  # a pipe would stay open while any child lived
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **_VARIABLES, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # SIGTERM makes a check print its stacks. One that is stuck in the driver survives both.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE)
