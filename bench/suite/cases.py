"""A case is a workload on a rig. This module says which ones run, and for how many steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from common import fullscale, small
from common.workload import Workload

from suite.rigs import RIGS, Kind, Rig, UnavailableError

WORKLOADS = fullscale.WORKLOADS | small.WORKLOADS

_WITHOUT_GPUS = {
    "4090+3090": ("resnet50", "gpt2", "llama1b", "sft"),
    "3090+5090": ("gpt2",),
    "four": ("vit",),
    "3090+3060": ("lora8b",),
    "4060ti+3060": ("llama1b", "lora8b"),
    "3090+3090": ("resnet50", "gpt2"),
    "cpu": tuple(small.WORKLOADS),
}
_QUICK_RIGS, _QUICK_SIMULATED = ("5090+3090", "cpu"), ("resnet50", "gpt2")
_QUICK_SAMPLES = 4  # for each device
_QUICK_DILATION = 0.1


@dataclass(frozen=True)
class Effort:
    """An effort is how long a case runs."""

    warm_up: int = 8  # untimed steps, in which the wrapper balances and probes the module
    rounds: int = 5
    splits: int = 5  # that the sweep for the best fixed split tries
    quick: bool = False
    pooled: bool = False  # whether pool_memory takes part


# A step of the first two takes seconds, and the last has a new length in each.
_EFFORTS = {"llama1b": Effort(5, 3, 0, pooled=True), "lora8b": Effort(4, 3, 0, pooled=True)}
_EFFORTS["sft"] = Effort(16, 12, 0)
_EFFORTS |= dict.fromkeys(small.WORKLOADS, Effort(warm_up=10))
_QUICK_EFFORT = Effort(1, 2, 2, quick=True)


@dataclass(frozen=True)
class Case:
    """A case names its workload, so that it can be sent to another process."""

    name: str
    effort: Effort

    def workload(self, devices: int) -> Workload:
        workload = WORKLOADS[self.name]
        if self.effort.quick:
            return replace(workload, samples=_QUICK_SAMPLES * devices, dilation=_QUICK_DILATION)
        return workload


def case_for(name: str, quick: bool, rounds: int | None, sweep: bool) -> Case:
    effort = _EFFORTS.get(name, Effort())
    effort = replace(_QUICK_EFFORT, pooled=effort.pooled) if quick else effort
    splits = effort.splits or (Effort.splits if sweep else 0)
    return Case(name, replace(effort, rounds=rounds or effort.rounds, splits=splits))


def select(rigs: Sequence[str], workloads: Sequence[str], quick: bool) -> dict[Rig, list[str]]:
    """The workloads for each rig. With no rig named, `workloads` narrows the default run."""
    if not rigs and (gpus := torch.cuda.device_count()):
        rigs = ["gpus" if gpus > 1 else "green"]
    if rigs:
        chosen = {RIGS[name]: list(workloads or _usual(RIGS[name], quick)) for name in rigs}
    elif quick and not workloads:
        chosen = {RIGS[name]: list(_usual(RIGS[name], quick)) for name in _QUICK_RIGS}
    else:
        wanted = workloads or WORKLOADS
        chosen = {RIGS[r]: [n for n in own if n in wanted] for r, own in _WITHOUT_GPUS.items()}
    if large := [name for name in chosen.get(RIGS["cpu"], ()) if name not in small.WORKLOADS]:
        known = ", ".join(small.WORKLOADS)
        raise UnavailableError(f"{large[0]!r} is too large for the rig 'cpu', which runs {known}")
    return {rig: list(dict.fromkeys(names)) for rig, names in chosen.items() if names}


def _usual(rig: Rig, quick: bool) -> Sequence[str]:
    if quick and rig.kind is Kind.SIMULATED:
        return _QUICK_SIMULATED
    return list(small.WORKLOADS if quick or rig.kind is Kind.CPU else fullscale.WORKLOADS)
