"""This module collects what is known of the machine. The field names are the keys of the JSON."""

import os
import platform
from dataclasses import dataclass, field

import torch

from balancedp.cli.version import own_version
from balancedp.hardware import nvml
from balancedp.hardware.cores import divide_cores
from balancedp.hardware.deadline import OverdueError, within
from balancedp.hardware.devices import CPU, all_accelerators, card_of, properties_of
from balancedp.hardware.fitness import has_native_bfloat16, try_kernel
from balancedp.hardware.memory import format_bytes, free_memory
from balancedp.hardware.symptoms import symptoms, throttle_causes

KERNEL_SECONDS = 30.0  # it includes starting a context
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "BALANCEDP_PEER_COPIES")


@dataclass
class Device:
    """This record holds what is known of one device.

    None stands for unknown; memory is in bytes.
    """

    device: str
    name: str | None = None
    uuid: str | None = None
    capability: str | None = None
    mig: bool | None = None
    usable: bool | None = None
    why_unusable: str | None = None
    native_bf16: bool | None = None
    total_memory: int | None = None
    free_memory: int | None = None
    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    throttled_by: list[str] | None = None
    pcie_width: int | None = None
    max_pcie_width: int | None = None
    pcie_generation: int | None = None
    max_pcie_generation: int | None = None
    other_processes: list[nvml.Process] | None = None
    problems: list[str] = field(default_factory=list)


@dataclass
class Machine:
    """This record is the whole survey: versions, environment, devices and notes."""

    versions: dict[str, str | None]
    environment: dict[str, str]
    devices: list[Device]
    notes: list[str]


def survey_machine() -> Machine:
    accelerators = all_accelerators()
    # NVML comes first: a kernel would wake the cards, and list this process among the others.
    found = [_describe(device) for device in accelerators]
    for device, entry in zip(accelerators, found, strict=True):
        _try_out(device, entry)
    cores = len(divide_cores(1)[0])
    host = Device(str(CPU), f"{cores} core{'s' * (cores > 1)}", usable=True)
    host.free_memory = _whole(free_memory(CPU))
    return Machine(
        versions=_versions(),
        environment={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        devices=[*found, host],
        notes=_notes(accelerators),
    )


def _describe(device: torch.device) -> Device:
    properties = properties_of(device)
    entry = Device(str(device), getattr(properties, "name", None))
    entry.total_memory = getattr(properties, "total_memory", None)
    if hasattr(properties, "uuid"):
        entry.uuid = str(properties.uuid)
    if hasattr(properties, "major"):
        entry.capability = f"{properties.major}.{properties.minor}"
    entry.native_bf16 = has_native_bfloat16(device)
    if entry.native_bf16 is False:
        entry.problems.append("has no native bfloat16, so float16 is the faster choice")
    card = card_of(device)
    if card is not None:
        _add_reading(entry, card)
    return entry


def _add_reading(entry: Device, card: nvml.Card) -> None:
    reading = card.read()
    entry.mig, entry.free_memory = card.is_slice, card.free_memory()
    entry.clock_mhz, entry.max_clock_mhz = reading.clock_mhz, reading.max_clock_mhz
    entry.throttled_by = None if reading.throttle_bits is None else throttle_causes(reading)
    entry.pcie_width, entry.max_pcie_width = reading.pcie_width, reading.max_pcie_width
    entry.pcie_generation = reading.pcie_generation
    entry.max_pcie_generation = reading.max_pcie_generation
    entry.problems += symptoms(reading)
    entry.other_processes = card.other_processes()
    for process in entry.other_processes or ():
        held = "" if process.memory is None else f", which holds {format_bytes(process.memory)}"
        entry.problems.append(f"is shared with process {process.pid}{held}")


def _try_out(device: torch.device, entry: Device) -> None:
    def job() -> tuple[str | None, int | None]:
        why = try_kernel(device)
        return why, entry.free_memory if why else _whole(free_memory(device))

    try:
        entry.why_unusable, entry.free_memory = within(KERNEL_SECONDS, [device], job)
    except torch.OutOfMemoryError:
        entry.why_unusable, entry.free_memory = "it has no room for a kernel", 0
    except OverdueError as error:
        entry.why_unusable = f"a kernel {error}"
    entry.usable = entry.why_unusable is None
    if not entry.usable:
        entry.problems.insert(0, f"is unusable, because {entry.why_unusable}")


def _notes(accelerators: list[torch.device]) -> list[str]:
    notes = []
    if not accelerators:
        notes.append('torch finds no accelerator. device_ids=["cpu", "cpu"] gives CPU workers.')
    if (why := nvml.why_absent()) is not None:
        return [*notes, f"NVML is not available ({why}), so all figures are torch's own."]
    unmatched = [str(device) for device in accelerators if card_of(device) is None]
    if unmatched:
        notes.append(f"NVML does not know {', '.join(unmatched)}, so only torch's figures show.")
    names = nvml.listed_names()
    if len(names) > len(accelerators):
        if torch.version.cuda is None:
            cause = "This build of torch has no CUDA."
        elif "CUDA_VISIBLE_DEVICES" in os.environ:
            cause = "CUDA_VISIBLE_DEVICES may hide the rest."
        else:
            cause = f"The driver may be too old for CUDA {torch.version.cuda}."
        notes.append(f"NVML lists {', '.join(names)}, but torch sees {len(accelerators)}. {cause}")
    return notes


def _versions() -> dict[str, str | None]:
    return {
        "balancedp": own_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "driver": nvml.driver_version(),
        "python": platform.python_version(),
        "system": platform.platform(),
    }


def _whole(size: float) -> int | None:
    return None if size == float("inf") else int(size)
