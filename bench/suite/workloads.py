"""The five workloads, each in three sizes.

The simulator charges for elements, not arithmetic, so its models are narrow. It has one link speed
for all traffic, so their inputs and outputs keep roughly the full size's proportion to the weights.
The CPU's models are wider, so that arithmetic outweighs the interpreter.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from suite import models

Batch = tuple[Tensor, Tensor]
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Size:
    network: Callable[[], nn.Module]
    draw: Callable[[int], Batch]
    samples: int  # in a batch, for each device


@dataclass(frozen=True)
class Workload:
    name: str
    loss: Loss
    full: Size
    cpu: Size
    simulated: Size
    launch_bound: bool = False


@dataclass(frozen=True)
class Job:
    """A workload at one size."""

    workload: Workload
    size: Size
    batch: int

    def build(self, device: torch.device) -> tuple[nn.Module, Batch]:
        torch.manual_seed(0)
        x, y = self.size.draw(self.batch)
        return self.size.network().to(device), (x.to(device), y.to(device))


def cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(output.flatten(0, -2), target.flatten())


def _labelled(shape: tuple[int, ...], classes: int, count: int) -> Batch:
    return torch.randn(count, *shape), torch.randint(classes, (count,))


def _heatmaps(image: tuple[int, ...], maps: tuple[int, ...], count: int) -> Batch:
    return torch.randn(count, *image), torch.rand(count, *maps)


def _text(vocabulary: int, length: int, classes: int, predicted: int, count: int) -> Batch:
    dtype = torch.uint8 if vocabulary <= 2**8 else torch.int32
    tokens = torch.randint(vocabulary, (count, length), dtype=dtype)
    return tokens, torch.randint(classes, (count, predicted))


def _resnet(
    width: int, depths: tuple[int, ...], classes: int, side: int, zoom: int, samples: int
) -> Size:
    network = partial(models.resnet, width, depths, classes, zoom)
    return Size(network, partial(_labelled, (3, side, side), classes), samples)


def _pose(
    width: int,
    depths: tuple[int, ...],
    joints: int,
    image: tuple[int, int],
    zoom: int,
    samples: int,
) -> Size:
    maps = [side // 4 for side in image] if zoom == 1 else image
    network = partial(models.pose, width, depths, joints, zoom)
    return Size(network, partial(_heatmaps, (3, *image), (joints, *maps)), samples)


def _language(
    width: int, depth: int, vocabulary: int, length: int, predicted: int, samples: int
) -> Size:
    shape = vocabulary, length, vocabulary, predicted
    return Size(partial(models.Transformer, width, depth, *shape), partial(_text, *shape), samples)


def _lora(width: int, depth: int, vocabulary: int, length: int, rank: int, samples: int) -> Size:
    network = partial(models.lora, width, depth, vocabulary, length, rank)
    return Size(network, partial(_text, vocabulary, length, 2, 1), samples)


_TINY = Size(partial(models.mlp, 64, 6, 10), partial(_labelled, (64,), 10), 32)
_RESNET_50 = 64, (3, 4, 6, 3)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "resnet",
            cross_entropy,
            full=_resnet(*_RESNET_50, classes=1000, side=224, zoom=1, samples=64),
            cpu=_resnet(32, (1, 1, 1), classes=100, side=64, zoom=1, samples=16),
            simulated=_resnet(8, (1, 1), classes=100, side=6, zoom=2, samples=26),
        ),
        Workload(
            "transformer",
            cross_entropy,
            full=_language(768, 12, vocabulary=50304, length=256, predicted=256, samples=16),
            cpu=_language(128, 2, vocabulary=4096, length=24, predicted=24, samples=16),
            simulated=_language(16, 2, vocabulary=2048, length=24, predicted=1, samples=40),
        ),
        Workload(
            "pose",
            F.mse_loss,
            full=_pose(*_RESNET_50, joints=17, image=(256, 192), zoom=1, samples=48),
            cpu=_pose(16, (1, 1, 1), joints=17, image=(64, 48), zoom=1, samples=16),
            simulated=_pose(8, (1, 1), joints=8, image=(6, 6), zoom=2, samples=20),
        ),
        Workload(
            "lora",
            cross_entropy,
            full=_lora(1024, 24, vocabulary=50304, length=128, rank=8, samples=16),
            cpu=_lora(192, 3, vocabulary=4096, length=32, rank=4, samples=16),
            simulated=_lora(16, 2, vocabulary=256, length=32, rank=1, samples=32),
        ),
        Workload("tiny", cross_entropy, _TINY, _TINY, _TINY, launch_bound=True),
    )
}
