"""This module carries the caller's streams to other threads."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from balancedp.hardware.devices import CPU


class Streams:
    """This class records the streams that are current on some devices in the calling thread."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = [torch.accelerator.current_stream(d) for d in set(devices) - {CPU}]

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Whatever streams and device are selected inside, these are current again afterwards."""
        before = torch.accelerator.current_device_index()
        try:
            yield
        finally:
            for stream in self._streams:
                torch.accelerator.set_stream(stream)
            torch.accelerator.set_device_index(before)

    @contextlib.contextmanager
    def entered(self, device: torch.device = CPU, *, stay: bool = False) -> Iterator[None]:
        """This context makes them current in this thread, and `device` too if it is an accelerator.

        Selecting a card starts a context on it, so a worker should `stay` on its own afterwards.
        """
        if not self._streams:
            yield
            return
        pairs = [(s, torch.accelerator.current_stream(s.device)) for s in self._streams]
        changes = [(new, old) for new, old in pairs if new != old]
        before = torch.accelerator.current_device_index()
        try:
            for new, _ in changes:
                torch.accelerator.set_stream(new)  # this selects the stream's device as well
            if changes or device != CPU:
                torch.accelerator.set_device_index(before if device == CPU else device.index)
            yield
        finally:
            for _, old in changes:
                torch.accelerator.set_stream(old)
            if changes or device != CPU:
                kept = stay and device != CPU
                torch.accelerator.set_device_index(device.index if kept else before)
