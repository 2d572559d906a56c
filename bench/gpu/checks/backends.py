"""A backend is what a check does in one way on a real card, and in another on the simulator."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch


class Cuda:
    """This backend is the first CUDA device."""

    source, simulated = "GPU", False

    def __init__(self) -> None:
        self.device = torch.device("cuda", 0)
        torch.manual_seed(0)

    def sleep(self, seconds: float) -> None:
        """Keeps the current stream busy, and returns at once."""
        torch.cuda._sleep(int(seconds * 2e9))  # cycles, at about 2 GHz

    def limit_memory(self, fraction: float) -> int:
        """Returns the bytes that are allowed."""
        torch.cuda.set_per_process_memory_fraction(fraction, self.device)
        return int(fraction * torch.cuda.mem_get_info(self.device)[1])

    def pinned_bytes(self) -> int | None:
        """All that torch holds, idle blocks included."""
        return torch.cuda.host_memory_stats()["allocated_bytes.current"]

    def host_syncs(self, action: Callable[[], object]) -> list[str]:
        """The line at which each wait happened. Waits for an event are not seen."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                action()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        syncs = [each for each in caught if "called a synchronizing" in str(each.message)]
        return [f"{Path(each.filename).name}:{each.lineno}" for each in syncs]

    def device_asserts(self) -> int:
        """Here one raises, and no later kernel can run."""
        torch.cuda.synchronize()
        return 0

    def races(self) -> list[str] | None:
        """Here one shows only in the values."""
        return None


class Simulator:
    """This backend is the first simulated device."""

    source, simulated = "simulated", True
    _SMALL_CARD = 320 << 20  # bytes; filling a real card's would take the CPU minutes

    def __init__(self) -> None:
        from common.simulator import simgpu

        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # no library may reach for a real card instead
        self.simgpu = simgpu
        self.simgpu.install(4)  # as many as the tests have
        self.simgpu.check_races(True)
        self.device = torch.device("sim", 0)
        torch.manual_seed(0)

    def sleep(self, seconds: float) -> None:
        self.simgpu.repeatable_time(True)
        self.simgpu.configure(0, slowdown=seconds / 2e-6)  # the least time of an op
        torch.zeros(1, device=self.device)
        self.simgpu.configure(0, slowdown=0)

    def limit_memory(self, fraction: float) -> int:
        allowed = int(fraction * self._SMALL_CARD)
        self.simgpu.configure(0, memory=allowed)
        return allowed

    def pinned_bytes(self) -> int | None:
        """The simulator does not count them."""
        return None

    def host_syncs(self, action: Callable[[], object]) -> list[str]:
        before = self.simgpu.stats(0).host_syncs
        action()
        return [str(self.device)] * (self.simgpu.stats(0).host_syncs - before)

    def device_asserts(self) -> int:
        return self.simgpu.take_device_asserts()

    def races(self) -> list[str] | None:
        return [str(race) for race in self.simgpu.races()]

    def full_scale(self, slowdown: float, rates: Sequence[float] | None = None) -> None:
        """From now on tensors have no values, and kernels take the roofline's time."""
        self.simgpu.check_races(False)
        self.simgpu.full_scale(True)
        card = None if rates is None else self.simgpu.Rates(*rates)
        self.simgpu.configure(0, slowdown=slowdown, memory=1 << 50, rates=card)

    def busy_seconds(self) -> float:
        return self.simgpu.stats(0).busy_seconds


Backend = Cuda | Simulator
