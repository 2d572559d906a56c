"""These workloads are small enough for CPU workers. They train in float32 with SGD."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import models
from common.workload import Batch, Device, Workload

Loss = Callable[[Tensor, Tensor], Tensor]


class WithLoss(nn.Module):
    """This module returns a network's loss, as the full-scale models do."""

    def __init__(self, network: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.loss(self.network(x), y)


def _workload(
    network: Callable[[], nn.Module],
    tensors: Callable[[int], tuple[Tensor, Tensor]],
    samples: int = 32,
    length: int | None = None,
    loss: Loss = models.cross_entropy,
) -> Workload:
    def draw(workload: Workload, step: int, device: Device) -> Batch:
        x, y = tensors(workload.samples)
        return {"x": x.to(device), "y": y.to(device)}

    sgd = partial(torch.optim.SGD, lr=1e-4)
    return Workload(lambda: WithLoss(network(), loss), draw, samples, length, sgd, torch.float32)


WORKLOADS: dict[str, Workload] = {
    "resnet": _workload(
        partial(models.resnet, 32, (1, 1, 1), classes=100),
        lambda n: (torch.randn(n, 3, 64, 64), torch.randint(100, (n,))),
    ),
    "transformer": _workload(
        partial(models.Transformer, 128, 2, vocabulary=4096, length=24, classes=4096, predicted=24),
        lambda n: (torch.randint(4096, (n, 24)), torch.randint(4096, (n, 24))),
        length=24,
    ),
    "pose": _workload(
        partial(models.pose, 16, (1, 1, 1), joints=17),
        lambda n: (torch.randn(n, 3, 64, 48), torch.rand(n, 17, 16, 12)),
        loss=F.mse_loss,
    ),
    "lora": _workload(
        partial(models.lora, 192, 3, vocabulary=4096, length=32, rank=4),
        lambda n: (torch.randint(4096, (n, 32)), torch.randint(2, (n, 1))),
        length=32,
    ),
    "tiny": _workload(  # launches bound it, not arithmetic
        partial(models.mlp, 64, 6, classes=10),
        lambda n: (torch.randn(n, 64), torch.randint(10, (n,))),
        samples=64,
    ),
}
