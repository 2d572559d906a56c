"""This module reads the names that people give devices, and looks up what is known of each."""

import math
import numbers
from typing import Any

import torch

from balancedp.hardware.nvml import Card, Reading, find_card
from balancedp.hardware.symptoms import working_clock

DeviceLike = int | str | torch.device
CPU = torch.device("cpu")
_CPU_GUESS = 1 / 20  # of an accelerator's speed, until it is measured
# A card of speed 1, about an RTX 3090. Only ratios matter.
_PROCESSORS, _CLOCK_MHZ, _MEMORY_CLOCK_MHZ, _BUS_BITS = 82, 2100, 9750, 384


class NoAcceleratorError(ValueError):
    """This error says that an accelerator was named on a machine that has none."""


def accelerator() -> str | None:
    """The result is the kind of accelerator that this process can use."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None else found.type


def all_accelerators() -> list[torch.device]:
    kind = accelerator()
    count = 0 if kind is None else torch.accelerator.device_count()
    return [torch.device(str(kind), index) for index in range(count)]


def parse_device(value: object, argument: str) -> torch.device:
    """The result is the device that `value` names, with its index. Errors blame `argument`."""
    kind: str | None
    index: int | None
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        kind, index = accelerator(), int(value)
    elif isinstance(value, str | torch.device):
        try:
            device = torch.device(value)
        except RuntimeError:
            raise ValueError(
                f"{argument} has {value!r}, which is no device. Write an index such as 0, or a "
                'name such as "cuda:0" or "cpu".'
            ) from None
        if device.type == "cpu":
            return CPU
        kind, index = device.type, device.index
    else:
        raise TypeError(
            f"{argument} has {value!r} of type {type(value).__name__}. Give an int, a string "
            'such as "cuda:0" or "cpu", or a torch.device.'
        )
    present = all_accelerators()
    if not present and (index or 0) >= 0 and kind != "meta":
        raise NoAcceleratorError(
            f'{argument} has {value!r}, but this machine has no usable accelerator. Use "cpu", '
            f"or leave {argument} out."
        )
    if present and index is None:
        index = torch.accelerator.current_device_index()
    for device in present:
        if (device.type, device.index) == (kind, index):
            return device
    names = ", ".join([*map(str, present), "cpu"])
    raise ValueError(f"{argument} has {value!r}, which is not here. Choose from {names}.")


def device_name(device: torch.device) -> str:
    """The name includes the device's model, where torch knows it."""
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(device) if name_of is None or device == CPU else f"{device} ({name_of(device)})"


def properties_of(device: torch.device) -> Any:
    """The result is torch's own properties, or None.

    Their attributes depend on the kind of device.
    """
    read = getattr(torch.get_device_module(device), "get_device_properties", None)
    return None if read is None or device == CPU else read(device)


def card_of(device: torch.device) -> Card | None:
    return find_card(properties_of(device))


def driver_free_memory(device: torch.device) -> float:
    """This is NVML's figure, in which torch's idle cache is not free; infinite if there is none."""
    card = card_of(device)
    free = None if card is None else card.free_memory()
    return math.inf if free is None else float(free)


def guess_speed(device: torch.device) -> float:
    """The guess comes from specifications, and serves the steps before any has been timed.

    Training is bound partly by arithmetic and partly by memory, so it is their geometric mean.
    """
    if device == CPU:
        return _CPU_GUESS
    properties = properties_of(device)
    processors = getattr(properties, "multi_processor_count", 0)
    if not processors or not hasattr(properties, "uuid"):
        return 1.0
    card = find_card(properties)
    reading = Reading() if card is None else card.read()
    arithmetic: float = processors / _PROCESSORS
    arithmetic *= (working_clock(reading) or _CLOCK_MHZ) / _CLOCK_MHZ
    bandwidth = (reading.max_memory_clock_mhz or 0) * getattr(properties, "memory_bus_width", 0)
    if not bandwidth:
        return arithmetic
    return math.sqrt(arithmetic * bandwidth / (_MEMORY_CLOCK_MHZ * _BUS_BITS))
