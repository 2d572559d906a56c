"""This module makes one random sample for a Hugging Face model, with its labels."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.cli.endings import CommandError
from balancedp.cli.profile.request import USUAL_TOKENS, ProfileRequest
from balancedp.cli.profile.sizing import check_host_room

_IGNORED, _MASKED_EVERY = -100, 7
_USUAL_SIDE = 224


def sample_for(task: str, module: Any, request: ProfileRequest) -> dict[str, Tensor]:
    """The module may be on the meta device."""
    if task == "images":
        if request.seq_len is not None:
            raise CommandError(
                f"{request.model!r} takes images. Give --input-shape, not --seq-len."
            )
        return {"pixel_values": _image(module, request), "labels": _label(module.config)}
    if request.input_shape is not None:
        raise CommandError(f"{request.model!r} takes tokens. Give --seq-len, not --input-shape.")
    config, length = module.config.get_text_config(), _length(module, request)
    check_host_room(24.0 * length, f"a sample of {length:,} tokens", "Lower --seq-len.")
    tokens = torch.randint(config.vocab_size, (1, length))
    labels = tokens.clone()
    if task == "masked":
        labels[:, torch.arange(length) % _MASKED_EVERY > 0] = _IGNORED
    elif task == "texts":
        labels = _label(module.config)
        if module.config.is_encoder_decoder:  # it classifies the text at its end
            tokens[:, -1] = config.eos_token_id
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}


def _length(module: Any, request: ProfileRequest) -> int:
    """A position beyond the table would end a CUDA context."""
    most = getattr(module.config.get_text_config(), "max_position_embeddings", None)
    most = most if isinstance(most, int) and most > 0 else math.inf
    for name, layer in module.named_modules():
        is_table = name.endswith("position_embeddings") and isinstance(layer, nn.Embedding)
        if is_table and layer.padding_idx is not None:  # RoBERTa's positions start after it
            most = min(most, layer.num_embeddings - layer.padding_idx - 1)
    if request.seq_len is not None and request.seq_len > most:
        raise CommandError(
            f"--seq-len is {request.seq_len}, but {request.model!r} takes at most {most} tokens. "
            "Lower it."
        )
    return request.seq_len or int(min(USUAL_TOKENS, most))


def _image(module: Any, request: ProfileRequest) -> Tensor:
    config = getattr(module.config, "vision_config", module.config)
    side = getattr(config, "image_size", None) or _USUAL_SIDE
    sides = (side, side) if isinstance(side, int) else tuple(side)
    shape = request.input_shape or (getattr(config, "num_channels", 3), *sides)
    check_host_room(4.0 * math.prod(shape), f"an image of shape {shape}", "Lower --input-shape.")
    return torch.randn(1, *shape, dtype=module.dtype)


def _label(config: Any) -> Tensor:
    return torch.zeros(1, dtype=torch.long if config.num_labels > 1 else None)
