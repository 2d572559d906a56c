"""A race runs on two gloo ranks with a core each, the second of which may be under load."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import torch
import torch.distributed as dist

from balancedp.cli.load import competing_load
from common.script import Findings, parse_parts, show


def run_parts(
    docstring: str,
    parts: Mapping[str, tuple[Any, ...]],
    race: Callable[..., Findings],
    rounds: int,
) -> int:
    """A part is its busy processes, then the race's arguments. The result is the exit status."""
    names, rounds = parse_parts(docstring, parts, rounds)
    missed = False
    for name in names:
        print(f"{name} (CPU, torch {torch.__version__})", flush=True)
        busy, *arguments = parts[name]
        missed |= on_two_ranks(partial(race, rounds, *arguments), busy)
    return int(missed)


def on_two_ranks(race: Callable[[], Findings], busy: int) -> bool:
    """This prints the first rank's findings, and returns whether a target was missed."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit(f"The ranks need 2 cores, but this process has {len(cores)}.")
    missed = torch.multiprocessing.get_context("spawn").Value("b", 0)
    with tempfile.TemporaryDirectory() as folder, competing_load(cores[1:2], busy):
        torch.multiprocessing.spawn(_on_rank, (race, cores, folder, missed), nprocs=2)
    return bool(missed.value)


def _on_rank(
    rank: int, race: Callable[[], Findings], cores: list[int], folder: str, missed: Synchronized
) -> None:
    os.sched_setaffinity(0, [cores[rank]])
    os.chdir(folder)  # for whatever a framework writes
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    findings = list(race())
    if rank == 0:
        missed.value |= show(findings)
    dist.destroy_process_group()
