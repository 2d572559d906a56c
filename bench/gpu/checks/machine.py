"""These checks say what the machine is, and whether `balancedp doctor` finds it sound."""

import os
import platform

import torch

from balancedp.cli import main
from gpu.checks import NO_GPU
from gpu.checks.backends import Backend
from gpu.figures import Recorder


def describe(backend: Backend, record: Recorder) -> None:
    record.note("Python", platform.python_version())
    record.note("torch", torch.__version__)
    record.note("cores", len(os.sched_getaffinity(0)))
    module = torch.get_device_module(backend.device)
    if not module.is_available():
        record.expect("card", NO_GPU, ok=False)
        return
    card = module.get_device_properties(backend.device)
    record.note("card", card.name)
    record.note("memory", f"{card.total_memory / 2**30:.1f} GiB")
    if not backend.simulated:
        record.note("compute capability", f"{card.major}.{card.minor}")
        record.note("CUDA", torch.version.cuda)
        record.note("cuDNN", torch.backends.cudnn.version())


def doctor(backend: Backend, record: Recorder) -> int:
    return main(["doctor"])
