"""This module holds Ctrl-C back until a call reaches a point from which it can be undone."""

import contextlib
import inspect
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

_PATIENCE = 5.0  # seconds, after which another Ctrl-C gets through to code that hangs
_thread = threading.local()


class DeferredInterrupt:
    """In this context SIGINT's handler runs only where it is invited, or at the end.

    Python runs handlers on the main thread, so on any other there is nothing to do.
    """

    def __init__(self) -> None:
        self._handler: Any = None
        self._since: float | None = None  # when the signal that is waiting came
        self.open = False

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if callable(handler := signal.getsignal(signal.SIGINT)):
            self._handler, self._outer = handler, _current()
            signal.signal(signal.SIGINT, self)
            _thread.deferred = self

    def __exit__(self, *_: object) -> None:
        if self._handler is None:
            return
        _thread.deferred = self._outer
        if (last := signal.signal(signal.SIGINT, self._handler)) is not self:
            signal.signal(signal.SIGINT, last)  # the module has installed one of its own
        self.deliver()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        self._since = now if self._since is None else self._since
        if self.open or now - self._since > _PATIENCE:
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        if self._since is not None:
            # If the handler raises, what cleans up must not be interrupted in its turn.
            was_open, self.open, self._since = self.open, False, None
            self._handler(signal.SIGINT, frame or inspect.currentframe())
            self.open = was_open


def _current() -> DeferredInterrupt | None:
    return getattr(_thread, "deferred", None)


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """This defers Ctrl-C, unless the call that is running does so already."""
    return DeferredInterrupt() if _current() is None else contextlib.nullcontext()


def check_interrupt() -> None:
    """A Ctrl-C that has been waiting arrives here."""
    if (deferred := _current()) is not None:
        deferred.deliver()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C arrives at once in this context, which is for long waits and the user's own code."""
    deferred = _current() or DeferredInterrupt()
    try:
        deferred.open = True
        deferred.deliver()
        yield
    finally:
        deferred.open = False
