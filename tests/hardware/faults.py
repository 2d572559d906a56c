"""Faults of real machines that the simulator has no setting for."""

import threading
import time

import pytest
import torch

from balancedp.comm import peers
from balancedp.hardware.deadline import stuck_devices

NO_KERNEL = (
    "CUDA error: no kernel image is available for execution on the device\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1"
)


def before_each(monkeypatch, method, hook):
    """Calls `hook(tensor, *arguments)` ahead of a tensor method, on every thread."""
    original = getattr(torch.Tensor, method)

    def patched(tensor, *arguments, **options):
        hook(tensor, *arguments)
        return original(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, method, patched)


def before_direct_copies(monkeypatch, hook):
    """Calls `hook(source index, target index)`."""

    def watch(tensor, target=None, *_):
        if isinstance(target, torch.device) and target != tensor.device:
            indices = tensor.device.index, target.index
            if None not in indices:
                hook(*indices)

    before_each(monkeypatch, "to", watch)


def lack_kernels(monkeypatch, index):
    """As on a card that the build of torch does not cover, copies work and arithmetic does not."""

    def refuse(tensor, *_):
        if tensor.device.index == index:
            raise RuntimeError(NO_KERNEL)

    before_each(monkeypatch, "__mul__", refuse)


@pytest.fixture
def gate():
    """What waits for it hangs until the test ends."""
    event = threading.Event()
    yield event
    event.set()
    while stuck_devices():
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def fresh_routes(monkeypatch):
    monkeypatch.delenv(peers.VARIABLE, raising=False)
    peers.THROUGH_HOST.clear()
    yield
    peers.THROUGH_HOST.clear()
