"""A race is one case: each device's own speed, the sweep, then the contenders in turns."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch
from common.racing import race

from suite.cases import Case
from suite.contenders import Alone, Contender, Fused, Pooled, Stock, Swap, Trimmed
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
    POOLED,
    STOCK,
    SWAP,
    TRIMMED,
    Result,
    Score,
    Turn,
)
from suite.rigs import Kind, Rig, UnavailableError

_TILT = 1.15  # how far the sweep strays from the devices' speeds


class Race:
    """A race fills in one result. A contender that cannot run gets a status, and the rest go on."""

    def __init__(self, rig: Rig, machine: Machine, ranks: Ranks, case: Case) -> None:
        self._machine, self._ranks, self._case, self._effort = machine, ranks, case, case.effort
        self._simulated = rig.kind is Kind.SIMULATED
        self._workload = workload = case.workload(len(machine.devices))
        self._entered: dict[str, Contender | Ranks] = {}
        machine.prepare(workload)
        self._result = Result(
            rig=rig.name,
            evidence=rig.evidence,
            devices=machine.names,
            workload=case.name,
            batch=workload.samples,
            sequence_length=workload.length,
            padded=workload.padded,
            precision=str(workload.precision).removeprefix("torch."),
            dilation=machine.dilation,
            warm_up=case.effort.warm_up,
            rounds=case.effort.rounds,
            stock=DDP if rig.kind is Kind.CPU else STOCK,
            idle_is="measured" if self._simulated else "estimated",
        )

    def run(self) -> Result:
        result, turns = self._result, {}
        for index in range(len(result.devices)):
            result.device_speeds.append(self._speed(index))
            self._machine.collect()
        best = int(np.argmax(result.device_speeds))
        for name in CONTENDERS:
            with self._excusing(name):
                self._entered[name] = self._enter(name, best)
            self._machine.collect()
            if self._machine.crowded():
                turns |= self._take_turns()
        turns |= self._take_turns()
        if ALONE in turns and not self._simulated:  # timed beside the others, so a better figure
            result.device_speeds[best] = result.batch / result.step_seconds(turns[ALONE])
        result.add(turns)
        return result

    def _take_turns(self) -> dict[str, list[Turn]]:
        """Races the contenders that have entered, then frees their memory."""
        names, failed = list(self._entered), self._result.contenders

        def turn(name: str) -> Turn | None:
            if name not in failed:
                with self._excusing(name):
                    return self._turn(self._entered[name])
                self._machine.collect()
            return None

        turns = race({name: partial(turn, name) for name in names}, self._effort.rounds)
        self._result.took_turns += [names] if names else []
        self._entered.clear()
        self._ranks.unload()
        self._machine.collect()
        return {name: own for name, own in turns.items() if name not in failed}

    @contextmanager
    def _excusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            self._result.contenders[name] = Score(NOT_RUN, str(error))
        except torch.OutOfMemoryError as error:
            # The rest gives a capacity that includes what other contenders keep.
            reason = ". ".join(str(error).partition("\n")[0].split(". ")[:2])
            self._result.contenders[name] = Score(OUT_OF_MEMORY, reason)

    def _enter(self, name: str, best: int) -> Contender | Ranks:
        """A contender that has warmed up."""
        machine, workload = self._machine, self._workload
        if name == DDP and machine.no_ddp:
            raise UnavailableError(machine.no_ddp)
        if name == POOLED and not self._effort.pooled:
            raise UnavailableError("each device has room for this workload")
        if name == TRIMMED and not workload.padded:
            raise UnavailableError("this workload has no padding")
        contender = {
            ALONE: lambda: Alone(machine, workload, best),
            STOCK: lambda: Stock(machine, workload),
            DDP: lambda: self._ranks.load(self._case),
            FIXED: lambda: Fused(machine, workload, self._sweep()),
            SWAP: lambda: Swap(machine, workload),
            FUSED: lambda: Fused(machine, workload),
            POOLED: lambda: Pooled(machine, workload),
            TRIMMED: lambda: Trimmed(machine, workload),
        }[name]()
        # DDP rebuilds its buckets in its second step.
        contender.warm_up({ALONE: 1, STOCK: 1, DDP: 2}.get(name, self._effort.warm_up))
        return contender

    def _turn(self, contender: Contender | Ranks) -> Turn:
        steps = 1 if self._effort.quick else self._machine.steps_in_turn
        return contender.turn(steps, self._machine.lead_in)

    def _solo_turns(self, contender: Contender, warm_up: int, rounds: int) -> list[Turn]:
        """The turns of one contender. Where batches differ, they are those of the race."""
        contender.warm_up(warm_up)
        rounds = self._effort.rounds if self._workload.padded else rounds
        return [self._turn(contender) for _ in range(rounds)]

    def _best(self, seconds: Sequence[float]) -> float:
        return (statistics.mean if self._workload.padded else min)(seconds)

    def _speed(self, index: int) -> float:
        """From the card's own clock or the best turn: a stall would flatter every contender."""
        rounds = 1 if self._simulated or self._effort.quick else 3
        with suppress(torch.OutOfMemoryError), self._machine.ideal():
            turns = self._solo_turns(Alone(self._machine, self._workload, index), 1, rounds)
            seconds = [t.busy_seconds[index] if t.busy_seconds else t.seconds for t in turns]
            return self._result.batch / self._best(seconds)
        return 0.0

    def _try_split(self, sizes: list[int], steps: int) -> tuple[list[int], float]:
        """The result has the sizes that ran, since BatchNorm cannot take a shard of one."""
        contender = Fused(self._machine, self._workload, sizes)
        turns = self._solo_turns(contender, steps, steps)
        return contender.sizes(), self._best([turn.seconds for turn in turns])

    def _sweep(self) -> list[int]:
        if not self._effort.splits:
            raise UnavailableError("its sweep is slow on this workload, so it needs --sweep")
        result, steps = self._result, 1 if self._effort.quick else 2
        for sizes in _splits(result.device_speeds, result.batch)[: self._effort.splits]:
            with suppress(torch.OutOfMemoryError):
                result.sweep.append(self._try_split(sizes, steps))
            self._machine.collect()
        if not result.sweep:
            raise torch.OutOfMemoryError("no split fits")
        return min(result.sweep, key=lambda entry: entry[1])[0]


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
