"""Drives stand_in_nvml.c, and gives simulated devices the properties of its cards."""

import ctypes
import uuid
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch
from reduce.toolchain import SHARED, build

from balancedp.hardware import fitness
from balancedp.hardware import nvml as ours

GIB = 1 << 30
UNKNOWN_MEMORY = 2**64 - 1
_NUMBERS = {
    "clock": 1900,
    "max_clock": 2000,
    "memory_clock": 9000,
    "width": 16,
    "max_width": 16,
    "generation": 4,
    "max_generation": 4,
    "card_generation": 4,
    "partitioned": 0,
}


class Card(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 96),
        ("uuid", ctypes.c_char * 96),
        ("address", ctypes.c_char * 32),
        *((name, ctypes.c_uint64) for name in ("total", "free", "throttle")),
        ("held", ctypes.c_uint64 * 8),
        ("pids", ctypes.c_uint * 8),
        *((name, ctypes.c_uint) for name in ("processes", *_NUMBERS)),
        ("parent", ctypes.c_int),
    )

    def run(self, processes):
        """`processes` maps ids to the bytes that they hold."""
        self.processes = len(processes)
        self.pids[: len(processes)] = list(processes)
        self.held[: len(processes)] = list(processes.values())


class StandIn:
    def __init__(self, library, monkeypatch):
        self._library, self._monkeypatch = library, monkeypatch
        self._cards = (Card * 8).in_dll(library, "cards")
        self._count = ctypes.c_uint.in_dll(library, "count")
        library.reset()

    @property
    def calls(self):
        return ctypes.c_uint.in_dll(self._library, "calls").value

    def add(self, name, *, parent=-1, processors=80, bus_bits=384, **fields):
        """The next card in NVML's order, or a MIG slice of the card with the index `parent`."""
        index = self._count.value
        identity, bus = uuid.UUID(int=0xABC0 + index), 0x1A + (index if parent < 0 else parent)
        self._cards[index] = Card(
            name=name.encode(),
            uuid=f"{'GPU' if parent < 0 else 'MIG'}-{identity}".encode(),
            address=f"00000000:{bus:02X}:00.0".encode(),
            parent=parent,
            **{"total": 4 * GIB, "free": 3 * GIB, **_NUMBERS, **fields},
        )
        self._count.value += 1
        card = self._cards[index]
        # torch's uuid is an object that prints without NVML's prefix.
        card.properties = SimpleNamespace(
            name=name,
            uuid=identity,
            total_memory=card.total,
            multi_processor_count=processors,
            memory_bus_width=bus_bits,
            major=8,
            minor=6,
            pci_domain_id=0,
            pci_bus_id=bus,
            pci_device_id=0,
        )
        return card

    def show(self, *cards):
        """torch sees these cards in this order, as it does under CUDA_VISIBLE_DEVICES."""

        def properties(device):
            return cards[torch.device(device).index].properties

        self._monkeypatch.setattr(torch.sim, "get_device_properties", properties)
        self._monkeypatch.setattr(torch.accelerator, "device_count", lambda: len(cards))

    def fail(self, part, code):
        """From now on, in each function whose name holds `part`."""
        (ctypes.c_char * 96).in_dll(self._library, "failing").value = part.encode()
        ctypes.c_int.in_dll(self._library, "failure").value = code


def forget_hardware():
    ours._start.cache_clear()
    ours._find.cache_clear()
    fitness._verdicts.clear()


@pytest.fixture(scope="session")
def nvml_path(tmp_path_factory):
    """It has no soname, so loading it here does not hide the machine's own from other tests."""
    target = tmp_path_factory.getbasetemp() / "nvml" / "libnvidia-ml.so.1"
    if not target.exists():
        target.parent.mkdir()
        source = Path(__file__).with_name("stand_in_nvml.c")
        build(target, *SHARED, "-xc", "-std=c11", source)
    return target


@pytest.fixture
def fresh_hardware():
    forget_hardware()
    yield
    forget_hardware()


@pytest.fixture
def nvml(nvml_path, monkeypatch, fresh_hardware):
    """The real pynvml, on the stand-in library."""
    library = ctypes.CDLL(str(nvml_path))
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return StandIn(library, monkeypatch)


@pytest.fixture
def no_driver(nvml, monkeypatch, tmp_path):
    """pynvml looks for the library where there is none."""
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", lambda name: ctypes.CDLL(str(tmp_path / name)))
    return nvml
