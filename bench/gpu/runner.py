"""This module runs checks in turn, and shares the time that is left between them."""

import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from gpu.figures import Figure, figures_path, read_figures
from gpu.process import STOPPING_SECONDS, run_command


class Status(StrEnum):
    """A status says how a check ended."""

    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Check:
    """A check is one process. An item of the list has one or more."""

    item: int
    name: str
    title: str
    weight: float  # its part of the time, beside the other checks'
    command: Sequence[str]
    skip: str | None = None  # why it does not apply


@dataclass(frozen=True)
class Result:
    """A result is a check's verdict, and whatever it had found by its end."""

    status: Status
    reason: str = ""
    seconds: float = 0.0
    figures: Sequence[Figure] = ()
    output: str = ""

    @property
    def ok(self) -> bool:
        return self.status in (Status.PASSED, Status.SKIPPED)


def run_checks(
    checks: Sequence[Check], folder: Path, deadline: float
) -> Iterator[tuple[Check, Result]]:
    """A check may take its part of the time left, so one that hangs takes none of the others'."""
    for position, check in enumerate(checks):
        if check.skip:
            yield check, Result(Status.SKIPPED, check.skip)
            continue
        weights = sum(later.weight for later in checks[position:] if not later.skip)
        share = (deadline - time.monotonic()) * check.weight / weights
        yield check, run_check(check, folder, share - STOPPING_SECONDS)


def run_check(check: Check, folder: Path, limit: float) -> Result:
    log, recorded = folder / f"{check.name}.log", figures_path(folder, check.name)
    recorded.unlink(missing_ok=True)  # an earlier run's would pass for this one's
    if limit <= 0:
        return Result(Status.TIMED_OUT, "no time was left to start it")
    start = time.monotonic()
    code = run_command(check.command, log, limit)
    seconds = time.monotonic() - start
    figures = list(read_figures(recorded).values())
    status, reason = _verdict(code, figures, limit)
    return Result(status, reason, seconds, figures, log.read_text(errors="replace"))


def _verdict(code: int | None, figures: Sequence[Figure], limit: float) -> tuple[Status, str]:
    if code is None:
        return Status.TIMED_OUT, f"stopped after {limit:.0f} s"
    if code < 0:
        return Status.FAILED, f"ended by signal {-code} ({signal.strsignal(-code)})"
    if wrong := [figure.name for figure in figures if figure.ok is False]:
        more = f", and {len(wrong) - 1} more" if wrong[1:] else ""
        return Status.FAILED, f"not as expected: {wrong[0]}{more}"
    return (Status.FAILED, f"exit status {code}") if code else (Status.PASSED, "")
