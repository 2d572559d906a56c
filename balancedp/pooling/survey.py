"""This module takes a quick measure of a device's speed and link, before any step has run."""

import functools
from collections.abc import Callable

import torch

from balancedp.hardware.devices import CPU
from balancedp.hardware.timer import Timer

_SIDE, _REPEATS = 2048, 4
SURVEY_BYTES = 256 << 20  # that a device must have free, with cuBLAS's workspace


def speed_and_link(device: torch.device) -> tuple[float, float]:
    """The results are operations a second in half precision, and bytes a second from the host."""
    with torch.no_grad(), torch.accelerator.device_index(device.index):
        matrix = torch.zeros(2 * _SIDE, _SIDE, dtype=torch.float16, device=device)
        product = _seconds(device, lambda: matrix @ matrix[:_SIDE])
        try:
            source = torch.empty_like(matrix, device=CPU, pin_memory=True)
        except RuntimeError:  # the host allows no more pinned memory
            source = torch.empty_like(matrix, device=CPU)
        copy = _seconds(device, functools.partial(matrix.copy_, source, non_blocking=True))
    return 4 * _SIDE**3 / product, matrix.nbytes / copy


def _seconds(device: torch.device, work: Callable[[], object]) -> float:
    timers = [Timer(device) for _ in range(_REPEATS)]
    work()
    for timer in timers:
        timer.start()
        for _ in range(_REPEATS):
            work()
        timer.stop()
    return max(min(timer.seconds() for timer in timers) / _REPEATS, 1e-9)
