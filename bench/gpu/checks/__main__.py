"""This is the entry point of one check's process: `python bench/gpu/checks NAME FIGURES`."""

import argparse
import faulthandler
import os
import pkgutil
import signal
import sys
from pathlib import Path

# Only the check that runs is imported, so none depends on another's libraries.
_CHECKS = {
    "machine": "machine:describe",
    "doctor": "machine:doctor",
    "kernel-tests": "tests:kernel_and_hardware",
    "wrapper-tests": "tests:wrapper_memory_and_verify",
    "virtual-tests": "tests:between_devices",
    "nccl-tests": "tests:ranks",
    "indices": "indices:positions_as_targets",
    "rnn-dropout": "dropout:rnn_is_probed_and_replayed",
    "fused-dropout": "dropout:backward_is_held_still",
    "tf32": "tf32:verify_resnet",
    "pinned": "pinned:copy_through_host",
    "memory": "memory:oversized_batch",
    "syncs": "syncs:steady_steps",
    "kernel": "kernel:against_chain",
    "steps": "steps:on_the_card",
    "roofline": "steps:by_the_roofline",
}


def main() -> None:
    parser = argparse.ArgumentParser("bench/gpu/checks", description=__doc__)
    parser.add_argument("name", choices=_CHECKS)
    parser.add_argument("figures", type=Path, help="the file to add the figures to")
    parser.add_argument("--simulated", action="store_true")
    options = parser.parse_args()
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where it hung

    from gpu.checks.backends import Cuda, Simulator
    from gpu.figures import Recorder

    backend = Simulator() if options.simulated or options.name == "roofline" else Cuda()
    record = Recorder(options.figures, backend.source)
    status = pkgutil.resolve_name(f"gpu.checks.{_CHECKS[options.name]}")(backend, record)
    # Soon after a backward pass, autograd's device thread can abort Python's orderly shutdown.
    sys.stdout.flush()
    os._exit(status or 0)


if __name__ == "__main__":
    # Python puts this folder on the path, but the package is imported from bench/.
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    main()
