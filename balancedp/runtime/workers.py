"""This module keeps one long-lived thread for each device, which takes on the caller's state."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, TypeVar, cast

import torch

from balancedp._torch_compat import prepare_compiler_for_threads
from balancedp.hardware.cores import divide_cores, pin_thread
from balancedp.hardware.devices import CPU
from balancedp.request.caller import CallerState
from balancedp.request.interrupts import check_interrupt, interruptible

T = TypeVar("T")
_thread = threading.local()
_THREAD_COUNT = threading.Lock()  # torch's default for new threads, which pinning changes


class Workers:
    """The workers are one thread for each device.

    The threads start on first use, and end when this object is collected.
    """

    def __init__(self, devices: Sequence[torch.device], like: "Workers | None" = None) -> None:
        """`like` are other workers of the same wrapper."""
        self._devices = devices
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._process = os.getpid()
        self._name: object = object() if like is None else like._name

    @property
    def is_current(self) -> bool:
        """This is true if the calling thread is one of the workers, or one of them waits for it."""
        return self._name in getattr(_thread, "owners", ())

    def run(
        self,
        jobs: Mapping[int, Callable[[], T]],
        state: CallerState,
        stop: threading.Event,
        *,
        in_turn: bool = False,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> dict[int, T | BaseException]:
        """This returns each job's result or exception, by its position in the device list.

        This thread runs `meanwhile`, which the jobs may wait for. A failure or Ctrl-C sets
        `stop`. No job is running when this returns or raises.
        """
        prepare_compiler_for_threads()
        futures: dict[int, Future[None]] = {}
        boxes: dict[int, list[Any]] = {k: [job] for k, job in jobs.items()}
        owners = (*getattr(_thread, "owners", ()), self._name)
        # Ctrl-C inside a future's own wait could leave its lock held.
        done = queue.SimpleQueue[object]()
        tell = partial(done.put, None)
        try:
            for turn in [[k] for k in jobs] if in_turn else [list(jobs)]:
                try:
                    for k in turn:
                        job = _attempt, boxes[k], state, self._devices[k], stop, owners, tell
                        futures[k] = self._pool(k).submit(*job)
                finally:
                    meanwhile()
                _await(done, len(turn))
            return {k: box.pop() for k, box in boxes.items()}
        except BaseException:
            stop.set()
            wait(futures.values())
            raise

    def run_here(
        self, device_index: int, job: Callable[[], T], state: CallerState, stop: threading.Event
    ) -> T | BaseException:
        """This is `run` for one job, with the calling thread as its worker."""
        prepare_compiler_for_threads()
        box: list[Any] = [job]
        outer = getattr(_thread, "owners", ())
        try:
            with state.autocast(enabled=False):  # the caller's must not cover the backward pass
                _attempt(box, state, self._devices[device_index], stop, (*outer, self._name))
        finally:
            _thread.owners = outer
        check_interrupt()
        return cast("T | BaseException", box.pop())

    def _pool(self, device_index: int) -> ThreadPoolExecutor:
        if self._process != os.getpid():  # threads do not survive a fork
            self._pools, self._process = {}, os.getpid()
        if device_index not in self._pools:
            pool = ThreadPoolExecutor(1, f"balancedp-{device_index}")
            sharing = [k for k, device in enumerate(self._devices) if device == CPU]
            if device_index in sharing and len(sharing) > 1:
                cores = divide_cores(len(sharing))[sharing.index(device_index)]
                with _THREAD_COUNT:
                    threads = torch.get_num_threads()
                    try:
                        pool.submit(pin_thread, cores, threads // len(sharing)).result()
                    finally:
                        torch.set_num_threads(threads)
            self._pools[device_index] = pool
        return self._pools[device_index]


def _await(done: queue.SimpleQueue[object], count: int) -> None:
    with interruptible():
        for _ in range(count):
            done.get()


def _attempt(
    box: list[Any],
    state: CallerState,
    device: torch.device,
    stop: threading.Event,
    owners: tuple[object, ...],
    on_done: Callable[[], object] = lambda: None,
) -> None:
    """This replaces the job in `box` with its result or its error.

    The pool holds arguments and results after the caller has gone on, and so would hold tensors.
    """
    _thread.owners = owners
    try:
        with state.entered(device):
            box.append(box.pop()())
    except BaseException as error:
        stop.set()
        box.append(error)
    on_done()


def blame(error: BaseException, where: str) -> BaseException:
    """This names the device in the same exception object, so that its type and traceback stay."""
    note = f"raised on {where}"
    if len(error.args) == 1 and isinstance(error.args[0], str) and note not in error.args[0]:
        error.args = (f"{error.args[0]} ({note})",)
    with contextlib.suppress(Exception):  # a broken __str__ must not hide the error
        if note not in str(error) and note not in getattr(error, "__notes__", ()):
            error.add_note(note)
    return error
