"""A workload is a model, its batches and its optimizer, on whatever device it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

Batch = dict[str, Any]
Device = torch.device | str

_ADAMW = partial(torch.optim.AdamW, fused=True)


@dataclass(frozen=True)
class Workload:
    """The module takes a batch as keywords and returns its loss."""

    module: Callable[[], nn.Module]
    draw: Callable[["Workload", int, Device], Batch]  # from the step's number
    samples: int  # in a batch, over all devices
    length: int | None = None  # of a sequence, in tokens; the limit, if lengths vary
    optimizer: Callable[..., torch.optim.Optimizer] = _ADAMW
    precision: torch.dtype = torch.bfloat16  # of autocast, which float32 turns off
    padded: bool = False  # to each batch's longest sample, so shapes change from step to step
    # Simulated cards and links run this many times slower than life, so that a small machine
    # launches kernels as fast, beside them, as a desktop does. Long kernels need less of that.
    dilation: float = 3

    def build(self, device: Device) -> tuple[nn.Module, torch.optim.Optimizer]:
        with torch.device(device):
            net = self.module().train()
        return net, self.optimizer([p for p in net.parameters() if p.requires_grad])

    def batch(self, step: int, device: Device) -> Batch:
        return self.draw(self, step, device)

    def autocast(self, device: Device) -> torch.autocast:
        enabled = self.precision != torch.float32
        return torch.autocast(torch.device(device).type, self.precision, enabled)
