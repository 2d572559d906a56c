"""This module makes one device wait for each group of parameters as it first touches it."""

import torch

from balancedp._torch_compat import current_stream_id
from balancedp.comm.side_streams import Broadcast
from balancedp.hardware.events import current_stream
from balancedp.hardware.timer import Timer


class Arrivals:
    """The arrivals are the broadcasts that one replica's streams have yet to wait for."""

    def __init__(self, device: torch.device, stalls: Timer) -> None:
        """`stalls` runs while the device waits."""
        self.groups: dict[int, Broadcast] = {}  # by the position of each parameter that they bring
        self._device, self._stalls, self._stream = device, stalls, current_stream(device)
        self._waited: set[tuple[Broadcast, int]] = set()
        self._closed = False

    def wait_for(self, position: int) -> None:
        self.wait(self.groups.get(position))

    def wait(self, broadcast: Broadcast | None) -> None:
        if self._closed or broadcast is None:
            return
        if (broadcast, current_stream_id(self._device)) in self._waited:
            return
        # The module may use a stream of its own.
        for stream in {self._stream, current_stream(self._device)}:
            if (broadcast, stream.stream_id) not in self._waited:
                event = broadcast.arrival(self._device)
                self._stalls.start(stream)
                stream.wait_event(event)
                self._stalls.stop(stream)
                self._waited.add((broadcast, stream.stream_id))

    def close(self) -> None:
        """The device has waited for everything."""
        self._closed, self.groups, self._waited = True, {}, set()
