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
        with torch.accelerator.device_index(self._streams[0].device_index):
            try:
                yield
            finally:
                for stream in self._streams:
                    torch.accelerator.set_stream(stream)

    @contextlib.contextmanager
    def entered(self, device: torch.device = CPU) -> Iterator[None]:
        """This makes them current in this thread, and `device` too if it is an accelerator."""
        pairs = [(s, torch.accelerator.current_stream(s.device)) for s in self._streams]
        changes = [(new, old) for new, old in pairs if new != old]
        try:
            for new, _ in changes:
                _select(new)
            with torch.accelerator.device_index(device.index):
                yield
        finally:
            for _, old in changes:
                _select(old)


def _select(stream: torch.Stream) -> None:
    """Setting a stream selects its device too.

    Only a guard can go back to the previous device without starting a context on it.
    """
    with torch.accelerator.device_index(stream.device_index):
        torch.accelerator.set_stream(stream)
