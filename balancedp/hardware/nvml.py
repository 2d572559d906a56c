"""This module asks NVIDIA's management library about a card.

Any answer may be None, at any time.
"""

import functools
import importlib
import os
from dataclasses import dataclass
from types import ModuleType
from typing import Any

_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_MEMORY_V2 = 0x02000028  # nvmlMemory_v2, which old bindings lack


def query(name: str, *arguments: object) -> Any:
    """This returns the answer of `pynvml.<name>`, or None for any failure.

    Every query goes through here.
    """
    bindings, _ = _start()
    try:
        answer = None if bindings is None else getattr(bindings, name)(*arguments)
        return answer.decode() if isinstance(answer, bytes) else answer
    except Exception:  # not only NVMLError: a name may not decode, and old bindings lack functions
        return None


def why_absent() -> str | None:
    """The answer is None if NVML has started."""
    return _start()[1]


def driver_version() -> str | None:
    version: str | None = query("nvmlSystemGetDriverVersion")
    return version


def listed_names() -> list[str]:
    """The result has the model of every card, including those that torch does not see."""
    count = query("nvmlDeviceGetCount") or 0
    handles = [query("nvmlDeviceGetHandleByIndex", index) for index in range(count)]
    return [(handle and query("nvmlDeviceGetName", handle)) or "unknown" for handle in handles]


@dataclass(frozen=True)
class Reading:
    """A reading is the state of a card's clocks and link at one moment."""

    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    max_memory_clock_mhz: int | None = None
    throttle_bits: int | None = None
    pcie_width: int | None = None
    max_pcie_width: int | None = None  # of the card and the slot together
    pcie_generation: int | None = None
    max_pcie_generation: int | None = None  # likewise
    card_pcie_generation: int | None = None


@dataclass(frozen=True)
class Process:
    """A process is one that computes on a card, with the memory that it holds there."""

    pid: int
    memory: int | None


class Card:
    """A card is a whole GPU, or a MIG slice of one, as NVML sees it."""

    def __init__(self, handle: object) -> None:
        parent = query("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", handle)
        self._board = parent or handle  # has the clocks and the link
        # The memory and the processes of a partitioned card are not those of our slice.
        partitioned = not parent and (query("nvmlDeviceGetMigMode", handle) or [0])[0]
        self._own = None if partitioned else handle
        self.is_slice = bool(parent or partitioned)

    def free_memory(self) -> int | None:
        """torch's idle cache counts as used."""
        if self._own is None:
            return None
        memory = query("nvmlDeviceGetMemoryInfo", self._own, _MEMORY_V2)
        memory = memory or query("nvmlDeviceGetMemoryInfo", self._own)
        return int(memory.free) if memory and memory.total else None

    def other_processes(self) -> list[Process] | None:
        """These compute on the card. In a container, this one is among them under another id."""
        found = self._processes()
        if found is None:
            return None
        return [Process(p.pid, p.usedGpuMemory) for p in found if p.pid != os.getpid()]

    def count_rivals(self) -> int:
        """The caller must compute on the card itself, and so be listed under some id."""
        return max(len(self._processes() or ()) - 1, 0)

    def _processes(self) -> Any:
        return self._own and query("nvmlDeviceGetComputeRunningProcesses", self._own)

    def read(self) -> Reading:
        def number(name: str, *arguments: int) -> int | None:
            return query(name, self._board, *arguments) or None  # 0 stands for unknown

        bits = query("nvmlDeviceGetCurrentClocksEventReasons", self._board)
        if bits is None:
            bits = query("nvmlDeviceGetCurrentClocksThrottleReasons", self._board)
        return Reading(
            clock_mhz=number("nvmlDeviceGetClockInfo", _SM_CLOCK),
            max_clock_mhz=number("nvmlDeviceGetMaxClockInfo", _SM_CLOCK),
            max_memory_clock_mhz=number("nvmlDeviceGetMaxClockInfo", _MEMORY_CLOCK),
            throttle_bits=bits,
            pcie_width=number("nvmlDeviceGetCurrPcieLinkWidth"),
            max_pcie_width=number("nvmlDeviceGetMaxPcieLinkWidth"),
            pcie_generation=number("nvmlDeviceGetCurrPcieLinkGeneration"),
            max_pcie_generation=number("nvmlDeviceGetMaxPcieLinkGeneration"),
            card_pcie_generation=number("nvmlDeviceGetGpuMaxPcieLinkGeneration"),
        )


def find_card(properties: object) -> Card | None:
    """This finds the card with torch's `properties`.

    It never goes by index, since NVML and CUDA number cards differently.
    """
    uuid = getattr(properties, "uuid", None)
    if uuid is None:
        return None
    parts = [getattr(properties, f"pci_{part}_id", -1) for part in ("domain", "bus", "device")]
    return _find(str(uuid), None if -1 in parts else "{:08X}:{:02X}:{:02X}.0".format(*parts))


@functools.cache
def _find(uuid: str, address: str | None) -> Card | None:
    bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
    handle = (
        query("nvmlDeviceGetHandleByUUID", f"GPU-{bare}".encode())
        or query("nvmlDeviceGetHandleByUUID", f"MIG-{bare}".encode())
        or (address and query("nvmlDeviceGetHandleByPciBusId", address.encode()))
    )
    return Card(handle) if handle else None


@functools.cache
def _start() -> tuple[ModuleType | None, str | None]:
    """NVML is never shut down, since torch and others in this process may be using it."""
    try:
        bindings = importlib.import_module("pynvml")
        bindings.nvmlInit()
    except Exception as error:
        return None, str(error) or type(error).__name__
    return bindings, None
