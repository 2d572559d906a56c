"""This module runs work that may hang inside a driver, where nothing can interrupt it."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_left_behind: list[tuple[Future[Any], Collection[torch.device]]] = []


class OverdueError(Exception):
    """This error says that the work was left behind, and may still be running."""


def within(seconds: float, devices: Collection[torch.device], job: Callable[[], T]) -> T:
    """This runs `job`, which uses `devices`, on a thread of its own, free of the caller's modes."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="balancedp-check", daemon=True)
    try:
        thread.start()
        finished = wait([outcome], seconds).done
    except KeyboardInterrupt:
        _left_behind.append((outcome, devices))
        raise
    if not finished:
        _left_behind.append((outcome, devices))
        raise OverdueError(f"did not finish in {seconds:g} s")
    thread.join()
    return outcome.result()


def stuck_devices() -> set[torch.device]:
    """A device is stuck while work that was left behind is still running on it."""
    return {device for work, devices in _left_behind if not work.done() for device in devices}


def exit_abruptly_if_stuck(code: int) -> None:
    """A command calls this before it ends.

    At exit, a driver's teardown would wait for stuck work or crash under it.
    """

    def leave() -> None:
        if stuck_devices():
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            finally:
                os._exit(code)

    if stuck_devices():
        atexit.register(leave)
