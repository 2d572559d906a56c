"""A rig is a set of devices that the suite can run on."""

import os
from dataclasses import dataclass
from enum import Enum

import torch
from common import cards, virtual_devices


class Kind(Enum):
    """The kind says what a rig's devices are."""

    GPUS = "gpus"
    GREEN = "green"
    SIMULATED = "simulated"
    CPU = "cpu"


class UnavailableError(Exception):
    """This machine cannot provide a rig, or run a contender on it."""


@dataclass(frozen=True)
class Rig:
    """A rig has the name that --rigs takes."""

    name: str
    kind: Kind

    @property
    def evidence(self) -> str:
        return {Kind.SIMULATED: "simulated", Kind.CPU: "CPU"}.get(self.kind, "GPU")


RIGS = {
    rig.name: rig
    for rig in (
        Rig("gpus", Kind.GPUS),
        Rig("green", Kind.GREEN),
        *(Rig(name, Kind.SIMULATED) for name in cards.RIGS),
        Rig("cpu", Kind.CPU),
    )
}


def cores() -> list[int]:
    """Those that this process may use; none where it cannot be pinned."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def obstacle(rig: Rig) -> str | None:
    """Why this machine cannot provide `rig`, as far as that is known without starting it."""
    gpus, needed = torch.cuda.device_count(), {Kind.GPUS: 2, Kind.GREEN: 1}.get(rig.kind, 0)
    if gpus < needed:
        return f"the rig {rig.name!r} needs {needed} or more GPUs, but this machine has {gpus}"
    if rig.kind is Kind.GREEN:
        return virtual_devices.missing()
    if rig.kind is Kind.CPU and len(cores()) < 2:
        return f"the rig 'cpu' needs 2 cores to pin workers to, but has {len(cores())}"
    return None
