"""Each rig runs in a process of its own, since the simulator cannot be uninstalled."""

import contextlib
import multiprocessing
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from common import cards
from common.virtual_devices import virtual_devices

from suite.cases import Case
from suite.machines import Machine, all_gpus, contended_processor
from suite.race import Race
from suite.ranks import Ranks
from suite.results import Result
from suite.rigs import Kind, Rig, UnavailableError


def race_on(rig: Rig, cases: Sequence[Case]) -> Iterator[Result]:
    """Each result as it comes. Raises UnavailableError if the rig does not finish."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(rig, cases, theirs))
    with virtual_devices(2) if rig.kind is Kind.GREEN else contextlib.nullcontext():
        process.start()
        theirs.close()
        yield from _answers(process, ours, cases)


def _answers(process: BaseProcess, ours: Connection, cases: Sequence[Case]) -> Iterator[Result]:
    try:
        for case in cases:
            try:
                answer = ours.recv()
            except EOFError:
                raise UnavailableError(f"its process failed during {case.name}") from None
            if isinstance(answer, UnavailableError):
                raise answer
            yield answer
    finally:
        process.join(10)
        process.kill()


def _run(rig: Rig, cases: Sequence[Case], pipe: Connection) -> None:
    warnings.filterwarnings("ignore", r"\s*There is an imbalance between your GPUs")  # the point
    warnings.filterwarnings("ignore", "Was asked to gather along dimension 0")  # stock's losses
    try:
        with _machine(rig) as machine, contextlib.closing(Ranks(machine)) as ranks:
            for case in cases:
                pipe.send(Race(rig, machine, ranks, case).run())
    except UnavailableError as error:
        pipe.send(error)
    except KeyboardInterrupt:
        pass  # the parent has it too


def _machine(rig: Rig) -> contextlib.AbstractContextManager[Machine]:
    """The imports are late, so that one kind of rig does not depend on another's needs."""
    if rig.kind is Kind.SIMULATED:
        from suite.simulation import Simulation

        return contextlib.nullcontext(Simulation(cards.RIGS[rig.name]))
    if rig.kind is Kind.GREEN:
        from suite.green import GreenContexts

        return contextlib.nullcontext(GreenContexts())
    return contended_processor() if rig.kind is Kind.CPU else contextlib.nullcontext(all_gpus())
