"""One workload on one rig: each device's own speed, the sweep, then the contenders in turns."""

import gc
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import torch

from suite.contenders import Alone, Contender, Fused, Swap, Trainee
from suite.machines import Machine
from suite.ranks import Ranks
from suite.results import (
    ALONE,
    CONTENDERS,
    DDP,
    FIXED,
    FUSED,
    NOT_RUN,
    OUT_OF_MEMORY,
    STOCK,
    SWAP,
    Result,
    Score,
    Turn,
)
from suite.rigs import Kind, Rig, UnavailableError
from suite.workloads import Job, Workload

_SETTLING = 10  # untimed steps, in which the wrapper balances and probes the module
_QUICK_SAMPLES = 4  # for each device
_TILT = 1.15  # how far the sweep strays from the devices' speeds
_CLOSE = 1.1  # a split within this factor of the best is timed again


@dataclass(frozen=True)
class Effort:
    rounds: int
    quick: bool


class Race:
    def __init__(
        self, rig: Rig, machine: Machine, ranks: Ranks, workload: Workload, effort: Effort
    ) -> None:
        self._machine, self._ranks, self._effort = machine, ranks, effort
        self._exact = rig.kind is Kind.SIMULATED  # device times repeat, and nothing warms up
        size = machine.size_of(workload, effort.quick)
        samples = _QUICK_SAMPLES if effort.quick else size.samples
        self._job = Job(workload, size, samples * len(machine.devices))
        self._trainees: dict[torch.device, Trainee] = {}
        self._result = Result(
            rig=rig.name,
            evidence=rig.evidence,
            devices=machine.names,
            workload=workload.name,
            batch=self._job.batch,
            device_speeds=[],
            stock=DDP if rig.kind is Kind.CPU else STOCK,
            idle_is="measured" if self._exact else "estimated",
            sweep=[],
            scaling=machine.prepare(self._job, effort.quick),
            contenders={},
        )

    def run(self) -> Result:
        result, entered = self._result, {}
        result.device_speeds = [self._speed(place) for place in range(len(result.devices))]
        best = int(np.argmax(result.device_speeds))
        kept = self._machine.devices[0], self._machine.devices[best]
        self._trainees = {d: own for d, own in self._trainees.items() if d in kept}
        for name in CONTENDERS:
            with self._excusing(name):
                entered[name] = self._enter(name, best)
            gc.collect()  # so that no later contender is credited with the memory
        turns: dict[str, list[Turn]] = {name: [] for name in entered}
        for index in range(self._effort.rounds):
            for name in list(turns)[:: -1 if index % 2 else 1]:
                with self._excusing(name):
                    turns[name].append(self._turn(entered[name]))
                if name in result.contenders:
                    del turns[name], entered[name]
                    gc.collect()
        if ALONE in turns:  # timed beside the others, so this is the better figure
            seconds = statistics.median(turn.seconds for turn in turns[ALONE])
            result.device_speeds[best] = result.batch / seconds
        result.add(turns)
        return result

    @contextmanager
    def _excusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            self._result.contenders[name] = Score(NOT_RUN, str(error))
        except torch.OutOfMemoryError as error:
            self._result.contenders[name] = Score(OUT_OF_MEMORY, str(error).partition("\n")[0])

    def _enter(self, name: str, best: int) -> Contender | Ranks:
        """A contender that has warmed up."""
        if name == ALONE:
            return self._alone(best)
        machine, home = self._machine, self._trainee(0)
        if name == DDP and machine.no_ddp:
            raise UnavailableError(machine.no_ddp)
        makers: dict[str, Callable[[], Contender | Ranks]] = {
            STOCK: lambda: Contender(machine, home, machine.stock(home.module)),
            DDP: lambda: self._ranks.load(self._job),
            FIXED: lambda: Fused(machine, home, self._sweep()),
            SWAP: lambda: Swap(machine, home),
            FUSED: lambda: Fused(machine, home),
        }
        contender = makers[name]()
        settles = name in (FIXED, SWAP, FUSED) and not self._effort.quick
        contender.turn(_SETTLING if settles else 1 if name == STOCK else 2, machine.lead_in)
        return contender

    def _trainee(self, place: int) -> Trainee:
        device = self._machine.devices[place]
        if device not in self._trainees:
            self._trainees[device] = Trainee(self._job, device)
        return self._trainees[device]

    def _turn(self, contender: Contender | Ranks) -> Turn:
        steps = 1 if self._effort.quick else self._machine.steps_in_turn
        return contender.turn(steps, self._machine.lead_in)

    def _alone(self, place: int) -> Alone:
        alone = Alone(self._machine, self._trainee(place), place)
        alone.warm_up()
        return alone

    def _speed(self, place: int) -> float:
        """From the best turn: a stall would lower the ideal, and so flatter every contender."""
        with suppress(torch.OutOfMemoryError):
            if self._exact and not self._job.workload.launch_bound:
                alone, repeats = Alone(self._machine, self._trainee(place), place), 1
            else:
                alone, repeats = self._alone(place), 1 if self._effort.quick else 3
            return self._job.batch / min(self._turn(alone).seconds for _ in range(repeats))
        return 0.0

    def _sweep(self) -> list[int]:
        found, splits = self._result.sweep, _splits(self._result.device_speeds, self._job.batch)
        for sizes in splits[: 2 if self._effort.quick else None]:
            with suppress(torch.OutOfMemoryError):
                found.append((sizes, self._time_split(sizes)))
        if not found:
            raise torch.OutOfMemoryError("no split fits")
        return min(found, key=lambda entry: entry[1])[0]

    def _time_split(self, sizes: list[int]) -> float:
        contender = Fused(self._machine, self._trainee(0), sizes)
        contender.turn(1 if self._effort.quick else 2)  # the first calls probe the module
        seconds = self._turn(contender).seconds
        best = min((own for _, own in self._result.sweep), default=math.inf)
        if seconds < _CLOSE * best and not (self._effort.quick or self._exact):
            seconds = min(seconds, self._turn(contender).seconds)
        return seconds


def _splits(speeds: Sequence[float], batch: int) -> list[list[int]]:
    """In proportion to the speeds; the first device's share tilted; and the best alone."""
    own, unit = np.array(speeds), np.eye(len(speeds))
    if not own.any():
        return []
    tilted = [own * _TILT ** (power * unit[0]) for power in (0, 1, -1, 2.5)]
    splits = []
    for shares in (*tilted, unit[own.argmax()]):
        ends = np.rint(np.cumsum(shares) / shares.sum() * batch).astype(int)
        splits.append(tuple(np.diff(ends, prepend=0).tolist()))
    return [list(sizes) for sizes in dict.fromkeys(splits)]
