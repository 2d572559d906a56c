"""This module gives each CPU worker its own cores."""

import contextlib
import os

import torch


def divide_cores(workers: int) -> list[list[int]]:
    """The result has the cores of each worker. Workers share cores only when there are too few."""
    if hasattr(os, "sched_getaffinity"):
        cores = sorted(os.sched_getaffinity(0))
    else:
        cores = list(range(os.cpu_count() or 1))
    starts = [len(cores) * k // workers for k in range(workers + 1)]
    return [cores[starts[k] : max(starts[k + 1], starts[k] + 1)] for k in range(workers)]


def pin_thread(cores: list[int], threads: int) -> None:
    """This confines the calling thread.

    Its thread count also becomes the default for later threads.
    """
    if hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(0, cores)
    torch.get_num_threads()  # a thread's first query would overwrite what is set before it
    torch.set_num_threads(max(1, min(len(cores), threads)))
