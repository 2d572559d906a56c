"""This module carries the calling thread's state to the workers."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from balancedp.comm.streams import Streams
from balancedp.hardware.devices import CPU


class CallerState:
    """This is the state that torch keeps for each thread, as the calling thread has it."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        devices = {*devices, CPU}
        self.grad = torch.is_grad_enabled()
        self.inference = torch.is_inference_mode_enabled()
        self._default_device = torch.get_default_device()
        self.streams = Streams(devices)
        self._kinds = sorted({device.type for device in devices})
        self.precision = tuple(
            (kind, torch.get_autocast_dtype(kind))
            for kind in self._kinds
            if torch.is_autocast_enabled(kind)
        )

    @contextlib.contextmanager
    def entered(self, device: torch.device) -> Iterator[None]:
        """This applies all of the state but autocast, which must not cover a backward pass."""
        with (
            self.streams.entered(device),
            self.default_device(device),
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            # A worker's backward then runs on the worker, beside the others'.
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield

    def default_device(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """The caller's default holds for work on that device. Elsewhere it would be wrong."""
        return device if device == self._default_device != CPU else contextlib.nullcontext()

    @contextlib.contextmanager
    def autocast(self, *, enabled: bool = True) -> Iterator[None]:
        wanted = dict(self.precision) if enabled else {}
        with contextlib.ExitStack() as stack:
            # An autocast in forward fills the cache, and does not empty it inside the caller's.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            for kind in self._kinds:
                if kind in wanted or torch.is_autocast_enabled(kind):
                    # The cache is shared by all threads, and keyed by addresses that get reused.
                    on = kind in wanted
                    stack.enter_context(torch.autocast(kind, wanted.get(kind), on, False))
            yield
