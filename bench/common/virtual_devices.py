"""This module shows one card to new processes as several devices.

`device_ids=[0, 0]` never copies between devices. These do, on real streams.
"""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch


@contextlib.contextmanager
def virtual_devices(count: int) -> Iterator[None]:
    """Processes that start inside see `count` devices. It needs gcc and a CUDA 13 torch."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/virtual_devices.so"
        flags = "-O2", "-shared", "-fPIC", f"-DDEVICES={count}"
        subprocess.run(["gcc", *flags, source, "-o", library, "-ldl"], check=True)
        with patch.dict(os.environ, LD_PRELOAD=library):
            yield
