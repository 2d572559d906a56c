"""This is the list of checks, in order of worth."""

import sys
from pathlib import Path

from gpu.figures import figures_path
from gpu.process import ROOT
from gpu.runner import Check

ITEMS = range(1, 10)

# The item, the check's name, its weight and what it shows. A weight is about the seconds that the
# check may take if all those before it took theirs.
_CHECKS = (
    (0, "machine", 0, "The card and the software."),
    (1, "doctor", 15, "`balancedp doctor`."),
    (1, "kernel-tests", 20, "The `gpu` tests of the kernel and the hardware."),
    (2, "wrapper-tests", 80, "The `gpu` tests of the wrapper, memory and `verify`, under TF32."),
    (3, "indices", 15, "Targets that are positions in the batch reach no kernel out of range."),
    (3, "rnn-dropout", 15, "An RNN with dropout can be probed, and its masks replayed."),
    (3, "fused-dropout", 15, "`verify` holds dropout still in fused kernels' backward too."),
    (3, "tf32", 15, "Under TF32, `verify` tells a sound ResNet-18 from a wrong one."),
    (4, "pinned", 15, "Copies through pinned memory wait for their producer, and pin little."),
    (5, "memory", 15, "An oversized batch trains in a tenth of the memory, as estimated."),
    (6, "syncs", 15, "A steady step never makes the host wait, wherever its inputs are."),
    (7, "kernel", 15, "The kernel equals torch's chain of `mul_` and `add_`, and is faster."),
    (7, "green", 45, "The benchmark suite runs on two green contexts of the card."),
    (8, "steps", 25, "A step of each full-scale workload, on the bare module."),
    (8, "roofline", 55, "The same steps by the simulator's roofline, for a card like this one."),
    (9, "virtual-tests", 90, "The `gpu` tests on four virtual devices, which copy to each other."),
    (9, "nccl-tests", 35, "The `gpu` tests of two ranks over NCCL."),
)
_NOT_SIMULATED = {
    "kernel": "the kernel runs only on CUDA",
    "green": "green contexts need the CUDA driver",
    "virtual-tests": "virtual devices need the CUDA runtime",
    "nccl-tests": "NCCL runs only on CUDA",
}


def all_checks(folder: Path, *, simulated: bool) -> list[Check]:
    """The first describes the machine, and belongs to no item."""
    skips = _NOT_SIMULATED if simulated else {}
    return [
        Check(item, name, title, weight, _command(name, folder, simulated), skips.get(name))
        for item, name, weight, title in _CHECKS
    ]


def _command(name: str, folder: Path, simulated: bool) -> list[str]:
    if name == "green":
        words = [ROOT / "bench/suite", "--quick", "--rigs", "green", "--output", folder / name]
    else:
        words = [ROOT / "bench/gpu/checks", name, figures_path(folder, name)]
        words += ["--simulated"] if simulated else []
    return [sys.executable, *map(str, words)]
