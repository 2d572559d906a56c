"""These small networks have random weights, and compute real values quickly on a CPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(output.flatten(0, -2), target.flatten())


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    """This is ResNet-50's residual block."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(_normed(inputs, width, 1), nn.ReLU(inplace=True)),
            *(_normed(width, width, 3, stride), nn.ReLU(inplace=True)),
            _normed(width, 4 * width, 1),
        )
        same = inputs == 4 * width and stride == 1
        self.skip = nn.Identity() if same else _normed(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x), inplace=True)


def _backbone(width: int, depths: Sequence[int]) -> tuple[list[nn.Module], int]:
    """The layers and their last width."""
    layers = [_normed(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, depth in enumerate(depths):
        for index in range(depth):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not index else 1))
            channels = 4 * width << stage
    return layers, channels


def resnet(width: int, depths: Sequence[int], classes: int) -> nn.Module:
    layers, channels = _backbone(width, depths)
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    )


def pose(width: int, depths: Sequence[int], joints: int) -> nn.Module:
    """A ResNet, then transposed convolutions back up to a heatmap for each joint."""
    layers, channels = _backbone(width, depths)
    for _ in depths[1:]:
        layers.append(nn.ConvTranspose2d(channels, 4 * width, 4, 2, 1, bias=False))
        channels = 4 * width
        layers += [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Conv2d(channels, joints, 1))


class Block(nn.Module):
    """A block is causal self-attention and an MLP, each after a LayerNorm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // 64)
        self.norm = nn.LayerNorm(width)
        self.qkv: nn.Module = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """This decoder gives `classes` logits at each of its last `predicted` positions."""

    def __init__(
        self, width: int, depth: int, vocabulary: int, length: int, classes: int, predicted: int
    ) -> None:
        super().__init__()
        self.predicted = predicted
        self.embedding = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.embedding(tokens.long()) + self.positions)
        return self.head(x[:, -self.predicted :])


class Adapted(nn.Module):
    """This is a layer with a low-rank adapter beside it."""

    def __init__(self, base: nn.Module, width: int, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(width, rank, bias=False)
        self.up = nn.Linear(rank, 3 * width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def lora(width: int, depth: int, vocabulary: int, length: int, rank: int) -> nn.Module:
    """A frozen decoder, with adapters on its attention and a new head for two classes."""
    model = Transformer(width, depth, vocabulary, length, 2, 1).requires_grad_(False)
    for block in model.blocks:
        block.qkv = Adapted(block.qkv, width, rank)
    model.head.requires_grad_(True)
    return model


def mlp(width: int, depth: int, classes: int) -> nn.Module:
    layers = (layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU()))
    return nn.Sequential(*layers, nn.Linear(width, classes))
