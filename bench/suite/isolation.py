"""Runs each rig in a process of its own, since the simulator cannot be uninstalled."""

import contextlib
import gc
import multiprocessing
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

from suite.machines import Machine, all_gpus, contended_processor
from suite.race import Effort, Race
from suite.ranks import Ranks
from suite.results import Result
from suite.rigs import Kind, Rig, UnavailableError
from suite.workloads import Workload


def race_on(rig: Rig, workloads: Sequence[Workload], effort: Effort) -> Iterator[Result]:
    """Each result as it comes. Raises UnavailableError if the rig does not finish."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(rig, workloads, effort, theirs))
    process.start()
    theirs.close()
    try:
        for workload in workloads:
            try:
                answer = ours.recv()
            except EOFError:
                raise UnavailableError(f"its process failed during {workload.name}") from None
            if isinstance(answer, UnavailableError):
                raise answer
            yield answer
    finally:
        process.join(10)
        process.kill()


def _run(rig: Rig, workloads: Sequence[Workload], effort: Effort, pipe: Connection) -> None:
    warnings.filterwarnings("ignore", r"\s*There is an imbalance between your GPUs")  # the point
    try:
        with _machine(rig) as machine, contextlib.closing(Ranks(machine)) as ranks:
            for workload in workloads:
                pipe.send(Race(rig, machine, ranks, workload, effort).run())
                gc.collect()
    except UnavailableError as error:
        pipe.send(error)
    except KeyboardInterrupt:
        pass  # the parent has it too


def _machine(rig: Rig) -> contextlib.AbstractContextManager[Machine]:
    """The imports are late, so that one kind of rig does not depend on another's needs."""
    if rig.kind is Kind.SIMULATED:
        from suite.simulation import Simulation

        return contextlib.nullcontext(Simulation(rig.cards))
    if rig.kind is Kind.GREEN:
        from suite.green import green_streams
        from suite.partition import Partition

        return Partition(*zip(*green_streams(), strict=True)).installed()
    return contended_processor() if rig.kind is Kind.CPU else contextlib.nullcontext(all_gpus())
