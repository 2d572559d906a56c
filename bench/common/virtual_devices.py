"""This module shows one card to new processes as several devices.

`device_ids=[0, 0]` never copies between devices. These do, on real streams.
"""

import contextlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch


def missing() -> str | None:
    """Why this machine cannot have virtual devices, if it cannot."""
    usual = platform.machine() == "x86_64" and (torch.version.cuda or "").startswith("13.")
    if usual and shutil.which("gcc"):
        return None
    return "virtual devices need gcc, Linux on x86-64 and a CUDA 13 build of torch"


@contextlib.contextmanager
def virtual_devices(count: int) -> Iterator[None]:
    """Processes that start inside see `count` devices."""
    if lack := missing():
        raise RuntimeError(lack)
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/virtual_devices.so"
        flags = "-O2", "-shared", "-fPIC", f"-DDEVICES={count}"
        subprocess.run(["gcc", *flags, source, "-o", library, "-ldl"], check=True)
        with patch.dict(os.environ, LD_PRELOAD=f"{library} {os.environ.get('LD_PRELOAD', '')}"):
            yield
