"""A rig, set up in this process: how to reach its devices, wait for them and read their memory."""

import contextlib
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from balancedp.cli.load import competing_load
from suite.rigs import UnavailableError, cores
from suite.workloads import Job, Size, Workload


class Machine:
    """Every GPU there is. The other kinds of rig override what differs."""

    steps_in_turn = 5
    lead_in = True  # an untimed step starts each turn, to wake the clocks and refill the cache
    no_ddp: str | None = None  # why DDP is not raced
    cores: tuple[int, ...] = ()  # of each device, if it is a CPU worker

    def __init__(self, devices: list[torch.device], names: list[str]) -> None:
        self.devices, self.names = devices, names
        self.pools = [d for d in dict.fromkeys(devices) if d.type != "cpu"]  # of memory

    def size_of(self, workload: Workload, quick: bool) -> Size:
        return workload.cpu if quick else workload.full

    def prepare(self, job: Job, quick: bool) -> dict[str, float]:
        """Fits the devices to a job, and returns the settings."""
        return {}

    def alone_on(self, place: int) -> contextlib.AbstractContextManager[object]:
        """What runs inside uses only that device."""
        return contextlib.nullcontext()

    def stock(self, module: nn.Module) -> nn.Module:
        return nn.DataParallel(module, [device.index for device in self.devices])

    def wait(self) -> None:
        for device in self.pools:
            torch.accelerator.synchronize(device)

    def busy_seconds(self) -> list[float] | None:
        """Each device's running total, where devices keep one."""
        return None


def all_gpus() -> Machine:
    indices = range(torch.cuda.device_count())
    names = [torch.cuda.get_device_name(index) for index in indices]
    return Machine([torch.device("cuda", index) for index in indices], names)


class Processor(Machine):
    """Two CPU workers with a core each."""

    steps_in_turn, lead_in = 2, False

    def __init__(self, pair: tuple[int, int]) -> None:
        self.cores, name = pair, _processor_name()
        names = [f"{name} core {pair[0]}", f"core {pair[1]} shared with a busy process"]
        super().__init__([torch.device("cpu")] * 2, names)

    def size_of(self, workload: Workload, quick: bool) -> Size:
        return workload.simulated if quick else workload.cpu

    @contextlib.contextmanager
    def alone_on(self, place: int) -> Iterator[None]:
        os.sched_setaffinity(0, [self.cores[place]])
        try:
            yield
        finally:
            os.sched_setaffinity(0, self.cores)

    def stock(self, module: nn.Module) -> nn.Module:
        raise UnavailableError("it cannot use CPU workers")


@contextlib.contextmanager
def contended_processor() -> Iterator[Machine]:
    pair = cores()[0], cores()[-1]  # the least likely to be hyperthread twins
    os.sched_setaffinity(0, pair)
    torch.set_num_threads(1)
    with competing_load(pair[1:], 1):
        yield Processor(pair)


def _processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
