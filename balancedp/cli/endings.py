"""This module lets a command end early without a traceback."""

import contextlib
import signal
import threading
from collections.abc import Iterator

# Exit codes, as a shell reports a death by SIGINT and by SIGPIPE.
INTERRUPTED, NO_READER = 130, 141


class CommandError(Exception):
    """This error is a failure that one line explains. The line names the cause and the fix."""


@contextlib.contextmanager
def dying_on_ctrl_c() -> Iterator[None]:
    """This context is for importing torch, whose native code mishandles a KeyboardInterrupt.

    It can abort on one, or swallow it.
    """
    ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
