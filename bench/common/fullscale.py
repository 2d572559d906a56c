"""These workloads are real models at real sizes, with random weights and data.

They need transformers and peft, which are imported only when a model is built.
"""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from common.workload import Batch, Device, Workload


class LossOnly(nn.Module):
    """This is the usual way to keep logits off the first card. Every contender gets it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **batch: Any) -> Tensor:
        return self.model(**batch).loss


def _images(workload: Workload, step: int, device: Device) -> Batch:
    pixels = torch.randn(workload.samples, 3, 224, 224, device=device)
    return {"pixel_values": pixels, "labels": torch.randint(1000, (workload.samples,)).to(device)}


def _tokens(workload: Workload, step: int, device: Device) -> Batch:
    ids = torch.randint(1000, (workload.samples, workload.length)).to(device)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def _instructions(workload: Workload, step: int, device: Device) -> Batch:
    """Lengths like Alpaca's, padded to each batch's longest: about two thirds is padding."""
    chance = torch.Generator().manual_seed(step)
    lengths = (torch.randn(workload.samples, generator=chance) * 0.75 + 4.8).exp()
    lengths = lengths.clamp(16, workload.length).long()
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    ids = torch.randint(1000, mask.shape, generator=chance)
    made = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return {name: tensor.to(device) for name, tensor in made.items()} | {"use_cache": False}


def _transformers_model(architecture: str, **settings: Any) -> LossOnly:
    import transformers

    transformers.logging.set_verbosity_error()
    model = getattr(transformers, architecture)
    return LossOnly(model(model.config_class(**settings)))


def _llama(
    width: int, inner: int, layers: int, heads: int, groups: int, vocabulary: int, tied: bool
) -> LossOnly:
    return _transformers_model(
        "LlamaForCausalLM",
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=groups,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
    )


def _lora_8b() -> LossOnly:
    import peft

    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)  # in float32 it would not fit on a 24 GB card
    try:
        model = _llama(4096, 14336, 32, 32, 8, 128256, tied=False).model.bfloat16()
    finally:
        torch.set_default_dtype(default)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # renamed after 5.17
        model.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
    return LossOnly(peft.get_peft_model(model, adapters))


_resnet_50 = partial(_transformers_model, "ResNetForImageClassification", num_labels=1000)
_vit_b = partial(_transformers_model, "ViTForImageClassification", num_labels=1000)
_gpt_2 = partial(_transformers_model, "GPT2LMHeadModel", activation_function="gelu_pytorch_tanh")
_llama_1b = partial(_llama, 2048, 8192, 16, 32, 8, 128256, tied=True)
_llama_half_b = partial(_llama, 896, 4864, 24, 14, 2, 151936, tied=True)
_sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True)

WORKLOADS: dict[str, Workload] = {
    "resnet50": Workload(_resnet_50, _images, 256, optimizer=_sgd),
    "vit": Workload(_vit_b, _images, 128),
    "gpt2": Workload(_gpt_2, _tokens, 32, 512),
    "llama1b": Workload(_llama_1b, _tokens, 32, 512, dilation=2),
    "lora8b": Workload(_lora_8b, _tokens, 16, 512, dilation=1),
    "sft": Workload(_llama_half_b, _instructions, 32, 640, padded=True),
}
