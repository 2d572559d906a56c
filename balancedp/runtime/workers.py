"""This module keeps one long-lived thread for each device, which takes on the caller's state."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

from balancedp.hardware.cores import divide_cores, pin_thread
from balancedp.hardware.devices import CPU
from balancedp.request.caller import CallerState

T = TypeVar("T")
_thread = threading.local()


class Workers:
    """The workers are one thread for each device.

    The threads start on first use, and end when this object is collected.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._process = os.getpid()
        self._name = object()

    @property
    def is_current(self) -> bool:
        """This is true if the calling thread is one of the workers."""
        return getattr(_thread, "owner", None) is self._name

    def run(
        self,
        jobs: Mapping[int, Callable[[], T]],
        state: CallerState,
        stop: threading.Event,
        *,
        in_turn: bool = False,
    ) -> dict[int, T | BaseException]:
        """This returns each job's result or exception, by its position in the device list.

        A failure or Ctrl-C sets `stop`. No job is running when this returns or raises.
        """
        futures: dict[int, Future[None]] = {}
        boxes: dict[int, list[Any]] = {k: [job] for k, job in jobs.items()}
        try:
            for k, box in boxes.items():
                device, pool = self._devices[k], self._pool(k)
                futures[k] = pool.submit(_attempt, box, state, device, stop)
                if in_turn:
                    futures[k].result()
            for future in futures.values():
                future.result()
            return {k: box.pop() for k, box in boxes.items()}
        except BaseException:
            stop.set()
            wait(futures.values())
            raise

    def _pool(self, device_index: int) -> ThreadPoolExecutor:
        if self._process != os.getpid():  # threads do not survive a fork
            self._pools, self._process = {}, os.getpid()
        if device_index not in self._pools:
            pool = ThreadPoolExecutor(1, f"balancedp-{device_index}", _adopt, (self._name,))
            sharing = [k for k, device in enumerate(self._devices) if device == CPU]
            if device_index in sharing and len(sharing) > 1:
                threads = torch.get_num_threads()
                cores = divide_cores(len(sharing))[sharing.index(device_index)]
                try:
                    pool.submit(pin_thread, cores, threads // len(sharing)).result()
                finally:
                    torch.set_num_threads(threads)
            self._pools[device_index] = pool
        return self._pools[device_index]


def _adopt(name: object) -> None:
    _thread.owner = name


def _attempt(
    box: list[Any], state: CallerState, device: torch.device, stop: threading.Event
) -> None:
    """This replaces the job in `box` with its result or its error.

    The pool holds arguments and results after the caller has gone on, and so would hold tensors.
    """
    try:
        with state.entered(device):
            box.append(box.pop()())
    except BaseException as error:
        stop.set()
        box.append(error)


def blame(error: BaseException, where: str) -> BaseException:
    """This names the device in the same exception object, so that its type and traceback stay."""
    note = f"raised on {where}"
    if len(error.args) == 1 and isinstance(error.args[0], str) and note not in error.args[0]:
        error.args = (f"{error.args[0]} ({note})",)
    with contextlib.suppress(Exception):  # a broken __str__ must not hide the error
        if note not in str(error) and note not in getattr(error, "__notes__", ()):
            error.add_note(note)
    return error
