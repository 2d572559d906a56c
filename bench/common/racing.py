"""This is the racing loop: contenders take turns, so that a machine's drift touches them alike."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

Name = TypeVar("Name")
T = TypeVar("T")
Step = Callable[[], object]


def race(turns: Mapping[Name, Callable[[], T]], rounds: int) -> dict[Name, list[T]]:
    """What each contender's turn returned, in each round. Every other round runs backwards."""
    results: dict[Name, list[T]] = {name: [] for name in turns}
    gc.collect()
    gc.freeze()  # or each contender's collections would search the others' modules too
    try:
        for index in range(rounds):
            for name in list(turns)[:: -1 if index % 2 else 1]:
                results[name].append(turns[name]())
    finally:
        gc.unfreeze()
    return results


def time_steps(
    step: Step,
    count: int = 1,
    wait: Step = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """The mean seconds of `count` steps in a row, from one `wait` to the next."""
    wait()
    start = clock()
    for _ in range(count):
        step()
    wait()
    return (clock() - start) / count


def race_steps(
    steps: Mapping[Name, Step],
    rounds: int,
    count: int = 1,
    wait: Step = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Name, list[float]]:
    """A step's seconds in each round, where a turn is `time_steps`."""
    turns = {name: partial(time_steps, step, count, wait, clock) for name, step in steps.items()}
    return race(turns, rounds)


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Round by round, so that a slow spell cancels."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))
