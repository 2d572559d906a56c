"""The command in a process of its own, as a user with no GPU starts it."""

import os
import signal
import subprocess
import sys


class Command(subprocess.Popen):
    def __init__(self, folder, *arguments, **options):
        super().__init__(
            [sys.executable, "-m", "balancedp", *arguments],
            cwd=folder,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts background jobs, perhaps these tests, with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )
