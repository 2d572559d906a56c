"""Stock DDP, in a process for each device. They sleep while another contender has its turn."""

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from suite.contenders import Contender, Trainee
from suite.machines import Machine
from suite.results import Turn
from suite.workloads import Job


class Ranks:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._pipes: list[Connection] = []
        self._processes: list[BaseProcess] = []

    def load(self, job: Job) -> "Ranks":
        if not self._processes:
            self._start()
        self._ask(replace(job, batch=job.batch // len(self._pipes)))
        return self

    def turn(self, steps: int, lead_in: bool = False) -> Turn:
        turns = self._ask((steps, lead_in))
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

    def _ask(self, request: Job | tuple[int, bool]) -> list[Any]:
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
            request = pipe.recv()
        except EOFError:
            return
        try:
            if isinstance(request, Job):
                contender = None  # makes room for the next model
                contender = _stock_ddp(machine, request)
                pipe.send(None)
            else:
                dist.barrier()
                pipe.send(contender.turn(*request))
        except torch.OutOfMemoryError as error:
            pipe.send(torch.OutOfMemoryError(str(error)))


def _stock_ddp(machine: Machine, job: Job) -> Contender:
    trainee = Trainee(job, machine.devices[0])
    before = sum(map(torch.accelerator.memory_allocated, machine.pools))
    model = DistributedDataParallel(trainee.module)
    trainee.nbytes += (
        sum(map(torch.accelerator.memory_allocated, machine.pools)) - before
    )  # buckets
    return Contender(machine, trainee, model)
