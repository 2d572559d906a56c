"""The sets of devices that the suite can run on."""

import os
from dataclasses import dataclass
from enum import Enum

import torch


class Kind(Enum):
    GPUS = "gpus"
    GREEN = "green"
    SIMULATED = "simulated"
    CPU = "cpu"


class UnavailableError(Exception):
    """This machine cannot provide a rig, or run a contender on it."""


@dataclass(frozen=True)
class Card:
    name: str
    speed: float  # from published fp16 training rates, with an RTX 3090 as 1
    gigabytes: int
    link: float  # bytes a second


@dataclass(frozen=True)
class Rig:
    name: str
    kind: Kind
    cards: tuple[Card, ...] = ()

    @property
    def evidence(self) -> str:
        return {Kind.SIMULATED: "simulated", Kind.CPU: "CPU"}.get(self.kind, "GPU")


_PCIE_4, _PCIE_3 = 25e9, 12e9  # x16
_5090 = Card("RTX 5090", 2.44, 32, _PCIE_4)
_4090 = Card("RTX 4090", 1.44, 24, _PCIE_4)
_3090 = Card("RTX 3090", 1, 24, _PCIE_4)
_2080_TI = Card("RTX 2080 Ti", 2.29 / 3.48, 11, _PCIE_3)
_1080_TI = Card("GTX 1080 Ti", 1 / 3.48, 11, _PCIE_3)
_V100 = Card("V100", 1.1, 16, _PCIE_3)
_A100 = Card("A100", 1.95 * _V100.speed, 40, _PCIE_4)
_H100 = Card("H100", 3 * _V100.speed, 80, _PCIE_4)

RIGS = {
    rig.name: rig
    for rig in (
        Rig("gpus", Kind.GPUS),
        Rig("green", Kind.GREEN),
        Rig("4090+3090", Kind.SIMULATED, (_4090, _3090)),
        Rig("5090+3090", Kind.SIMULATED, (_5090, _3090)),
        Rig("3090+2x2080ti+1080ti", Kind.SIMULATED, (_3090, _2080_TI, _2080_TI, _1080_TI)),
        Rig("h100+a100+v100", Kind.SIMULATED, (_H100, _A100, _V100)),
        Rig("3090+5090", Kind.SIMULATED, (_3090, _5090)),
        Rig("3090+3090", Kind.SIMULATED, (_3090, _3090)),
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
    if rig.kind is Kind.CPU and len(cores()) < 2:
        return f"the rig 'cpu' needs 2 cores to pin workers to, but has {len(cores())}"
    return None


def default_rigs(quick: bool) -> list[Rig]:
    if gpus := torch.cuda.device_count():
        return [RIGS["gpus" if gpus > 1 else "green"]]
    if quick:
        return [RIGS["5090+3090"], RIGS["cpu"]]
    return [rig for rig in RIGS.values() if rig.kind in (Kind.SIMULATED, Kind.CPU)]
