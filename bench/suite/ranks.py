"""Stock DDP runs in a process for each device. They sleep while others have their turns."""

import gc
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist
from common.workload import Batch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from suite.cases import Case
from suite.contenders import Contender, shard
from suite.machines import Machine
from suite.results import Turn


class Ranks:
    """The ranks are one contender, which this process drives through pipes."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []

    def load(self, case: Case) -> "Ranks":
        if not self._processes:
            self._start()
        self._ask("load", case)
        return self

    def unload(self) -> None:
        self._ask("load", None)

    def warm_up(self, steps: int) -> None:
        self._ask("warm_up", steps)

    def turn(self, steps: int, lead_in: bool = False) -> Turn:
        turns = self._ask("turn", steps, lead_in)
        return Turn(
            seconds=max(turn.seconds for turn in turns),
            sizes=[size for turn in turns for size in turn.sizes],
            peak_bytes=[peak for turn in turns for peak in turn.peak_bytes],
        )

    def close(self) -> None:
        for process in self._processes:
            process.kill()  # one may be waiting for a rank that has failed
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._pipes, self._processes = [], []

    def _start(self) -> None:
        context, machine = multiprocessing.get_context("spawn"), self._machine
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(len(machine.devices)):
            ours, theirs = context.Pipe()
            arguments = rank, machine.devices, machine.cores, f"{self._folder.name}/store", theirs
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def _ask(self, *request: Any) -> list[Any]:
        answers = {}
        try:
            for pipe in self._pipes:
                pipe.send(request)
            while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
                for pipe in wait(waiting):
                    answers[pipe] = pipe.recv()
                    if isinstance(answers[pipe], torch.OutOfMemoryError):
                        raise answers[pipe]
        except BaseException:
            self.close()
            raise
        return [answers[pipe] for pipe in self._pipes]


class _Rank(Contender):
    """A rank trains on its part of each batch."""

    def wrap(self, module: nn.Module) -> nn.Module:
        return DistributedDataParallel(module)

    def batch(self, number: int) -> Batch:
        own = shard(super().batch(number), dist.get_rank(), dist.get_world_size())
        return {k: v.clone() if isinstance(v, Tensor) else v for k, v in own.items()}

    def sizes(self) -> list[int]:
        return [len(range(dist.get_rank(), self.workload.samples, dist.get_world_size()))]


def _serve(
    rank: int, devices: Sequence[torch.device], cores: Sequence[int], store: str, pipe: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    device = devices[rank]
    if cores:
        os.sched_setaffinity(0, [cores[rank]])
        torch.set_num_threads(1)
    else:
        torch.accelerator.set_device_index(device.index)
    backend = "nccl" if not cores and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=len(devices))
    machine, contender = Machine([device], [str(device)]), None
    while True:
        try:
            method, *arguments = pipe.recv()
        except EOFError:
            return
        try:
            if method == "load":
                contender = None
                gc.collect()
                machine.release_cache()
                if case := arguments[0]:
                    contender = _Rank(machine, case.workload(len(devices)))
                pipe.send(None)
            else:
                dist.barrier()
                pipe.send(getattr(contender, method)(*arguments))
        except torch.OutOfMemoryError as error:
            pipe.send(torch.OutOfMemoryError(str(error)))
