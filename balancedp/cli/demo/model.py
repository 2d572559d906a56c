"""This module has the demo's model, which predicts the next byte of Python's own documentation."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from balancedp.cli.endings import CommandError
from balancedp.hardware.devices import CPU

_BYTES = 256
_HEAD_WIDTH = 64


@dataclass(frozen=True)
class Size:
    """A size is the model's dimensions, with the batch and the learning rate that suit them."""

    width: int
    layers: int
    context: int
    samples_per_device: int
    learning_rate: float


# Each is large enough that a step's time goes to arithmetic, not to launching it from Python.
CPU_SIZE = Size(width=128, layers=2, context=64, samples_per_device=32, learning_rate=3e-3)
ACCELERATOR_SIZE = Size(width=512, layers=4, context=256, samples_per_device=64, learning_rate=5e-4)


def size_for(devices: Sequence[torch.device]) -> Size:
    return CPU_SIZE if devices[0] == CPU else ACCELERATOR_SIZE


def read_text() -> Tensor:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise CommandError(
            "the demo trains on pydoc_data.topics, which this Python lacks. Install its full "
            "standard library."
        ) from None
    text = "\n".join(topics[name] for name in sorted(topics))
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).long()


def draw_batch(text: Tensor, samples: int, context: int, step: int) -> tuple[Tensor, Tensor]:
    """A batch is passages, and the byte after each of their bytes.

    A step always gets the same ones.
    """
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - context, (samples, 1), generator=generator)
    positions = starts + torch.arange(context)
    return text[positions], text[positions + 1]


def next_byte_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


class Transformer(nn.Module):
    """This model is a small causal transformer over bytes.

    It has no dropout, whose masks would depend on the split.
    """

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_BYTES, size.width)
        self.positions = nn.Parameter(torch.empty(size.context, size.width))
        for table in (self.tokens.weight, self.positions):
            nn.init.normal_(table, std=0.1)
        self.layers = nn.Sequential(*(_Layer(size.width) for _ in range(size.layers)))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, _BYTES))

    def forward(self, passages: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.tokens(passages) + self.positions))
        return logits


class _Layer(nn.Module):
    """A layer is causal self-attention and then a feed-forward network, each with a residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project(x).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        query, key, value = heads.unbind()
        seen = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        result: Tensor = x + self.feed(x)
        return result
