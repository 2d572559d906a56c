"""A machine is a rig, set up in this process: it reaches its devices and waits for them."""

import contextlib
import gc
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from common.workload import Workload
from torch import nn

from balancedp.cli.load import competing_load
from suite.rigs import UnavailableError, cores

_CROWDED = 0.1  # of a card's free memory


class Machine:
    """This machine is real GPUs. The other kinds of rig override what differs."""

    steps_in_turn = 5
    lead_in = True  # an untimed step starts each turn, to wake the clocks and refill the cache
    dilation: float = 1  # how many times slower than life the devices run
    no_ddp: str | None = None  # why DDP is not raced
    cores: tuple[int, ...] = ()  # of each device, if it is a CPU worker

    def __init__(self, devices: list[torch.device], names: list[str]) -> None:
        self.devices, self.names = devices, names
        self.pools = [d for d in dict.fromkeys(devices) if d.type != "cpu"]  # of memory

    def prepare(self, workload: Workload) -> None:
        """Starts a case."""
        self._free_at_start = self._free()

    def ideal(self) -> contextlib.AbstractContextManager[object]:
        """What runs inside has no limit but the device's own speed, as far as that can be."""
        return contextlib.nullcontext()

    def discount(self, others: Sequence[int]) -> None:
        """Makes up for the bytes that other contenders keep in each pool. A real card cannot."""

    def build_on_host(self, workload: Workload) -> tuple[nn.Module, torch.optim.Optimizer]:
        return workload.build("cpu")

    def crowded(self) -> bool:
        """Whether the contenders keep so much memory that one more would be at a disadvantage."""
        pairs = zip(self._free(), self._free_at_start, strict=True)
        return any(now < (1 - _CROWDED) * before for now, before in pairs)

    def _free(self) -> list[int]:
        self.release_cache()
        return [torch.accelerator.get_memory_info(device)[0] for device in self.pools]

    def sending_weights(
        self, model: nn.Module, sizes: Callable[[], list[int]]
    ) -> contextlib.AbstractContextManager[object]:
        """Checks that the steps inside send the weights, where the wrapper could be misled."""
        return contextlib.nullcontext()

    def alone_on(self, place: int) -> contextlib.AbstractContextManager[object]:
        """What runs inside uses only that device."""
        return contextlib.nullcontext()

    def stock(self, module: nn.Module) -> nn.Module:
        return nn.DataParallel(module, [device.index for device in self.devices])

    def wait(self) -> None:
        for device in self.pools:
            torch.accelerator.synchronize(device)

    def collect(self) -> None:
        """Frees what failed or finished contenders left, before it is credited to another."""
        for device in self.pools:
            # Autograd's thread drops a failed pass's tensors only after the caller has its error.
            nothing = torch.empty(0, device=device, requires_grad=True)
            nothing.clone().backward(nothing.detach())
            time.sleep(0.05)
        gc.collect()

    def release_cache(self) -> None:
        """Other processes take turns at the same cards."""
        if self.pools:
            self.wait()
            torch.accelerator.empty_cache()

    def busy_seconds(self) -> list[float] | None:
        """Each device's running total, where devices keep one."""
        return None


def all_gpus() -> Machine:
    indices = range(torch.cuda.device_count())
    names = [torch.cuda.get_device_name(index) for index in indices]
    return Machine([torch.device("cuda", index) for index in indices], names)


class Processor(Machine):
    """This machine is two CPU workers with a core each."""

    steps_in_turn, lead_in = 2, False

    def __init__(self, pair: tuple[int, int]) -> None:
        self.cores, name = pair, _processor_name()
        names = [f"{name} core {pair[0]}", f"core {pair[1]} shared with a busy process"]
        super().__init__([torch.device("cpu")] * 2, names)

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
