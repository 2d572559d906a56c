"""This module makes two training runs that differ only in how they split a batch."""

import copy
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from balancedp.cli.demo.model import Size, Transformer, draw_batch, next_byte_loss
from balancedp.cli.progress import Progress
from balancedp.parallel import BalancedDataParallel

_RAMP = 10  # steps over which the learning rate rises


class TrainingRun:
    """A run trains one wrapped model, and records its losses and step times."""

    def __init__(
        self, name: str, model: BalancedDataParallel[Transformer], text: Tensor, size: Size
    ) -> None:
        self.name, self.model, self._text, self._context = name, model, text, size.context
        self.batch_size = size.samples_per_device * len(model.device_ids)
        self._optimizer = torch.optim.AdamW(model.parameters(), size.learning_rate)
        self._schedule = torch.optim.lr_scheduler.LinearLR(self._optimizer, 1 / _RAMP, 1, _RAMP)
        self.losses: list[float] = []
        self.seconds: list[float] = []  # of the steps that were timed

    @property
    def samples_per_second(self) -> float:
        return self.batch_size * len(self.seconds) / sum(self.seconds)

    def step(self, *, timed: bool) -> None:
        passages, target = draw_batch(self._text, self.batch_size, self._context, len(self.losses))
        start = time.perf_counter()
        loss = self.model.forward_backward(passages, target=target)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._schedule.step()
        self.losses.append(loss.item())  # waits for the first device, which waits for all
        if timed:
            self.seconds.append(time.perf_counter() - start)


def start_runs(
    text: Tensor, size: Size, devices: Sequence[torch.device]
) -> tuple[TrainingRun, TrainingRun]:
    """The run with equal shards and the balanced one start from the same parameters."""
    torch.manual_seed(0)
    network = Transformer(size)

    def start(name: str, shares: list[int] | None) -> TrainingRun:
        own = copy.deepcopy(network).to(devices[0])
        model = BalancedDataParallel(own, devices, loss_fn=next_byte_loss, shares=shares)
        return TrainingRun(name, model, text, size)

    return start("equal shards", [1] * len(devices)), start("balanced", None)


def take_turns(runs: Sequence[TrainingRun], steps: int, block: int, time_limit: float) -> None:
    """The runs alternate in blocks of steps, so that a drift in machine speed affects them alike.

    The first round warms up and is not timed. After the second, no round starts that would end
    past `time_limit` seconds.
    """
    deadline = time.monotonic() + time_limit
    with Progress("training", steps * len(runs)) as progress:
        for first in range(0, steps, block):
            start = time.monotonic()
            for run in runs:
                for _ in range(min(block, steps - first)):
                    run.step(timed=first > 0)
                    progress.advance(f"loss {run.losses[-1]:.3f}, {run.name}")
            now = time.monotonic()
            if first > 0 and now + (now - start) > deadline:
                return
