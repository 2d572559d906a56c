"""This module makes real competing load: busy processes on chosen cores."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

# The pipe closes however the parent ends, SIGKILL included, so a child never outlives it.
_SPIN = """
import os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()
while True:
    pass
"""


@contextlib.contextmanager
def competing_load(cores: Sequence[int], processes: int) -> Iterator[None]:
    """This raises OSError, and leaves nothing running, where they cannot be started or pinned."""
    with contextlib.ExitStack() as stack:
        for _ in range(processes):
            # In our process group, so that Ctrl-Z stops them too. Ctrl-C ends them in silence.
            child = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _SPIN],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            os.sched_setaffinity(child.pid, cores)
        yield
