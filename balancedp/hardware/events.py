"""This module gives out the device module's own streams and events.

On CUDA a generic `torch.Event`, which a generic stream also uses to wait, starts a context on the
thread's current device. That takes memory on a card that the user may have left out.
"""

import functools
from typing import Any

import torch


def current_stream(device: torch.device) -> torch.Stream:
    module = _module_of(device.type)
    stream: torch.Stream = (module or torch.accelerator).current_stream(device)
    return stream


def new_stream(device: torch.device) -> torch.Stream:
    stream: torch.Stream = (_module_of(device.type) or torch).Stream(device)
    return stream


def timed_event(stream: torch.Stream) -> torch.Event:
    """An event belongs to the context of its first stream, so none is ever recorded again."""
    event: torch.Event = (_module_of(stream.device.type) or torch).Event(enable_timing=True)
    event.record(stream)
    return event


def synchronize(device: torch.device) -> None:
    with torch.accelerator.device_index(device.index):
        torch.accelerator.synchronize(device)


@functools.cache
def _module_of(kind: str) -> Any:
    """Some kinds of device, such as MPS, have only the generic streams."""
    module = torch.get_device_module(kind)
    return module if hasattr(module, "current_stream") else None
