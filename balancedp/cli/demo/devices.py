"""This module chooses the demo's devices and, on the CPU, makes them unequal."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from balancedp.cli.load import competing_load
from balancedp.hardware.cores import divide_cores
from balancedp.hardware.devices import CPU, all_accelerators, device_name

_RIVALS = 2  # they leave the slowed worker a third of its core
_NO_GAIN = "Neither worker is slowed, so expect no gain from balancing."


@dataclass(frozen=True)
class Rig:
    """A rig is the devices that the demo trains on, with a description for people."""

    devices: list[torch.device]
    description: str

    @property
    def label(self) -> str:
        """The label says what the speeds were measured on."""
        kind = self.devices[0].type
        return "GPU" if kind in ("cuda", "xpu") else kind.upper()


@contextlib.contextmanager
def arranged() -> Iterator[Rig]:
    """This context leaves the process as it found it."""
    accelerators = all_accelerators()
    if len(accelerators) > 1:
        yield Rig(accelerators, ", ".join(map(device_name, accelerators)))
        return
    with contextlib.ExitStack() as stack:
        # An op on several threads waits for the one that lost its core, which would make the
        # slowed worker, and so the equal run, look far worse than the load explains.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        found = "only one accelerator" if accelerators else "no accelerator"
        slowing = _slow_second_worker(stack)
        yield Rig([CPU, CPU], f"two CPU workers, since this machine has {found}.\n{slowing}")


def _slow_second_worker(stack: contextlib.ExitStack) -> str:
    """The load lasts until `stack` closes. The result says in words what was done."""
    if not hasattr(os, "sched_setaffinity"):
        return f"This system cannot pin a process to a core.\n{_NO_GAIN}"
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        return f"There is only one core, and they share it.\n{_NO_GAIN}"
    try:
        # One core for each worker. The two ends are the least likely to be hyperthread twins.
        os.sched_setaffinity(0, {min(allowed), max(allowed)})
        stack.callback(os.sched_setaffinity, 0, allowed)
        cores = divide_cores(2)[1]
        stack.enter_context(competing_load(cores, _RIVALS))
    except OSError as error:
        return f"This system cannot pin a process to a core ({error}).\n{_NO_GAIN}"
    return f"The second is slowed by real load: {_RIVALS} busy processes share core {cores[0]}."
