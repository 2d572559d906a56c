"""Reads the names that people give devices."""

import numbers

import torch

DeviceLike = int | str | torch.device
CPU = torch.device("cpu")
_CPU_GUESS = 1 / 20  # of an accelerator's speed, until it is measured


class NoAcceleratorError(ValueError):
    """An accelerator was named on a machine that has none."""


def accelerator() -> str | None:
    """The kind of accelerator that this process can use."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None else found.type


def all_accelerators() -> list[torch.device]:
    kind = accelerator()
    count = 0 if kind is None else torch.accelerator.device_count()
    return [torch.device(str(kind), index) for index in range(count)]


def parse_device(value: object, argument: str) -> torch.device:
    """The device that `value` names, with its index. Errors blame `argument`."""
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
    """The device with its model, where torch knows it."""
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(device) if name_of is None or device == CPU else f"{device} ({name_of(device)})"


def guess_speed(device: torch.device) -> float:
    return _CPU_GUESS if device == CPU else 1.0
