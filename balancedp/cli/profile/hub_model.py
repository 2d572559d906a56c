"""This module builds a Hugging Face model on the meta device, and later gives it random weights."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.cli.endings import CommandError
from balancedp.cli.profile.failures import explained
from balancedp.cli.profile.hub_batch import sample_for
from balancedp.cli.profile.hub_config import TASKS, library, read_config, task_of, transformers_for
from balancedp.cli.profile.loading import Loaded
from balancedp.cli.profile.request import FOUR_BIT, ProfileRequest
from balancedp.replica.quantized import move_in_place

_FOUR_BIT_BYTES = 1 / 2 + 1 / 64 + 4 / 64 / 256  # for an element, its scale and that scale's scale
_SPREAD = 0.02  # of a random weight


def outline(request: ProfileRequest) -> Loaded:
    """The module has no memory until the result's `allocate` is called."""
    config = read_config(request.model)
    task, dtype = task_of(request.model, config), _dtype(request, config)
    transformers = transformers_for(request.model)
    with explained(f"building {request.model!r}"):
        _set_for_training(config, task)
        with torch.device("meta"):
            base = getattr(transformers, TASKS[task][0]).from_config(
                config,
                dtype=torch.bfloat16 if dtype == FOUR_BIT else getattr(torch, dtype),
                trust_remote_code=False,
                # A config may name a kernel on the Hub, which is remote code too.
                attn_implementation=None,
                experts_implementation=None,
            )
        sample = sample_for(task, base, request)
    if request.checkpointing:
        with explained("--checkpointing", "Leave it out."):
            base.activation_checkpointing_enable({"use_reentrant": False})
    with torch.device("meta"):
        layers = _to_four_bit(base, request.model) if dtype == FOUR_BIT else []
        module = base if request.lora is None else _with_lora(base, request.lora)
        count = sum(param.numel() for param in module.parameters())
        for layer in layers:
            size = int(layer.weight.numel() * _FOUR_BIT_BYTES)
            layer.weight = nn.Parameter(torch.empty(size, dtype=torch.uint8), requires_grad=False)
    details = [f"{type(base).__name__} in {dtype}"]
    details += [f"a LoRA of rank {request.lora}"] * (request.lora is not None)
    details += ["checkpointing"] * request.checkpointing
    shape = next(iter(sample.values())).shape[1:]
    details.append(f"{'x'.join(map(str, shape))} {'pixels' if task == 'images' else 'tokens'}")
    allocate = functools.partial(_allocate, module, base, layers)
    return Loaded(module, sample, parameters=count, details=", ".join(details), allocate=allocate)


def _dtype(request: ProfileRequest, config: Any) -> str:
    dtype, quantized = request.dtype, getattr(config, "quantization_config", None)
    if dtype is None and quantized:
        if not (isinstance(quantized, dict) and quantized.get("load_in_4bit")):
            raise CommandError(
                f"{request.model!r} is quantized in a way that this command cannot build. Give "
                f"--dtype, such as {FOUR_BIT} or bf16, to profile it in that form."
            )
        dtype = FOUR_BIT
    if dtype == FOUR_BIT and request.lora is None:
        raise CommandError(f"weights in {FOUR_BIT} cannot train. Add --lora, as in --lora 16.")
    return dtype or str(config.dtype or torch.float32).removeprefix("torch.")


def _set_for_training(config: Any, task: str) -> None:
    text = config.get_text_config()
    config.use_cache = text.use_cache = False
    config.problem_type = None  # so that the labels choose the loss
    if task in ("seq2seq", "texts") and getattr(text, "pad_token_id", None) is None:
        text.pad_token_id = 0
    if task == "seq2seq" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0


def _to_four_bit(base: Any, model: str) -> list[Any]:
    """This replaces the layers that `from_pretrained` would, and returns the new ones."""
    bitsandbytes = library("bitsandbytes", f"--dtype {FOUR_BIT}")
    options = transformers_for(model).BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=FOUR_BIT,
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    with explained(f"--dtype {FOUR_BIT}", "Give another."):
        quantizer = transformers_for(model, "quantizers").HfQuantizer
        kept = quantizer.get_modules_to_not_convert(base, None, base._keep_in_fp32_modules)
        transformers_for(model, "integrations").replace_with_bnb_linear(base, kept, options)
    base.is_loaded_in_4bit = True  # peft chooses its layers by this
    layers = [layer for layer in base.modules() if isinstance(layer, bitsandbytes.nn.Linear4bit)]
    for layer in (layer for layer in layers if layer.bias is not None):
        layer.bias.data = layer.bias.data.to(torch.bfloat16)
    return layers


def _with_lora(base: Any, rank: int) -> Any:
    peft = library("peft", "--lora")
    with explained(f"--lora {rank}", "Leave it out."):
        return peft.get_peft_model(base, peft.LoraConfig(r=rank, target_modules="all-linear"))


def _allocate(
    module: nn.Module,
    base: Any,
    four_bit: Sequence[Any],
    owners: Sequence[torch.device],
    first: torch.device,
) -> None:
    """Each parameter is made on its owner, since the host may have no room for them all."""
    owner_of = dict(zip(module.parameters(), owners, strict=True))
    made: dict[Tensor, nn.Parameter] = {}  # tied ones stay tied
    for layer in four_bit:  # first, while there is room to quantize
        made[layer.weight] = _four_bit_weight(layer, first, owner_of[layer.weight])
    for param, owner in owner_of.items():
        if param not in made:
            made[param] = nn.Parameter(torch.zeros_like(param, device=owner), param.requires_grad)
    for layer in module.modules():
        for name, param in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(layer, name, made[param])
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, torch.zeros_like(buffer, device=first))
    base.initialize_weights()


def _four_bit_weight(layer: Any, first: torch.device, owner: torch.device) -> nn.Parameter:
    values = torch.empty(layer.out_features, layer.in_features, dtype=torch.bfloat16, device=first)
    kind = library("bitsandbytes", f"--dtype {FOUR_BIT}").nn.Params4bit
    weight = kind(values.normal_(std=_SPREAD), quant_type=FOUR_BIT, module=layer).to(first)
    move_in_place(weight, owner, layer)
    weight._is_hf_initialized = True  # transformers leaves it alone
    result: nn.Parameter = weight
    return result
