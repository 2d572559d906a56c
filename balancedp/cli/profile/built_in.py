"""This module builds a few well-known models in plain torch, each with a batch and its loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from balancedp.cli.demo.model import ACCELERATOR_SIZE, Transformer, next_byte_loss
from balancedp.cli.endings import CommandError
from balancedp.cli.profile.loading import Loaded
from balancedp.cli.profile.request import BUILT_IN, Shape
from balancedp.cli.profile.sizing import check_host_room

_CLASSES = 1000


def build(name: str, shape: Shape) -> Loaded:
    """The model comes with a batch of one sample, which the caller has found room for."""
    usual = BUILT_IN[name]
    if name != "mlp" and len(shape) != len(usual):
        raise CommandError(
            f"--input-shape is {shape}, but {name} takes samples like {usual}. Give "
            f"{'channels, height and width' if len(usual) == 3 else 'only the length'}, without "
            "the batch size."
        )
    with torch.device("meta"):
        params = sum(param.nbytes for param in _BUILDERS[name](shape).parameters())
    check_host_room(params, f"{name} for samples of shape {shape}", "Lower --input-shape.")
    module = _BUILDERS[name](shape)
    if isinstance(module, Transformer):
        tokens = torch.randint(module.tokens.num_embeddings, (2, 1, *shape))
        return Loaded(module, tokens.unbind(), next_byte_loss)
    return Loaded(module, (torch.randn(1, *shape), torch.randint(_CLASSES, (1,))), F.cross_entropy)


def _mlp(shape: Shape) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(math.prod(shape), 1024), nn.ReLU()),
        *(nn.Linear(1024, 1024), nn.ReLU()),
        nn.Linear(1024, _CLASSES),
    )


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Block(nn.Module):
    """A block is one of ResNet's residual blocks, plain or with a bottleneck."""

    def __init__(self, inputs: int, width: int, stride: int, *, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        narrowing = [_convolution(inputs, width, 1), nn.ReLU(inplace=True)] if bottleneck else []
        self.body = nn.Sequential(
            *narrowing,
            _convolution(width if bottleneck else inputs, width, 3, stride),
            nn.ReLU(inplace=True),
            _convolution(width, self.outputs, 1 if bottleneck else 3),
        )
        unchanged = stride == 1 and inputs == self.outputs
        self.skip = nn.Identity() if unchanged else _convolution(inputs, self.outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x), inplace=True)


def _resnet(channels: int, depths: Sequence[int], *, bottleneck: bool) -> nn.Module:
    layers = [_convolution(channels, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for stage, depth in enumerate(depths):
        for number in range(depth):
            stride = 2 if stage and not number else 1
            block = _Block(inputs, 64 << stage, stride, bottleneck=bottleneck)
            layers.append(block)
            inputs = block.outputs
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, _CLASSES)
    )


_BUILDERS: dict[str, Callable[[Shape], nn.Module]] = {
    "mlp": _mlp,
    "resnet18": lambda shape: _resnet(shape[0], (2, 2, 2, 2), bottleneck=False),
    "resnet50": lambda shape: _resnet(shape[0], (3, 4, 6, 3), bottleneck=True),
    "transformer": lambda shape: Transformer(replace(ACCELERATOR_SIZE, context=shape[0])),
}
