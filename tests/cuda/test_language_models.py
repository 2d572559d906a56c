"""Language models on CUDA's own kernels: fused attention, half precision and bitsandbytes."""

import pytest
import torch
from models.available import library
from models.compare import relative_error
from reference import Rig

hf, peft, _ = library("transformers"), library("peft"), library("bitsandbytes")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:MatMul8bitLt")]

WORDS = 2000
SIZES = {"vocab_size": WORDS, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
BITS = {
    "4-bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    | {"bnb_4bit_compute_dtype": torch.bfloat16},
    "8-bit": {"load_in_8bit": True},
}


def build(kind, folder):
    torch.manual_seed(0)
    if kind == "t5":
        options = {"d_ff": 256, "dropout_rate": 0, "decoder_start_token_id": 0, "use_cache": False}
        return hf.T5ForConditionalGeneration(hf.T5Config(**SIZES, **options)).cuda()
    options = {"intermediate_size": 512, "num_key_value_heads": 2, "use_cache": False}
    net = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **options))
    if kind == "llama":
        return net.cuda()
    net.save_pretrained(folder)
    bits = hf.BitsAndBytesConfig(**BITS[kind])
    net = hf.LlamaForCausalLM.from_pretrained(folder, quantization_config=bits, device_map={"": 0})
    net = peft.prepare_model_for_kbit_training(net, True, {"use_reentrant": False})
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(net, lora).train()


def text():
    lengths = (torch.randn(24) * 0.75 + 3.8).exp().clamp(4, 200).long()
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).cuda()
    ids = torch.randint(5, WORDS, mask.shape).cuda()
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def gradients(net):
    found = [weight.grad for weight in net.parameters() if weight.requires_grad]
    net.zero_grad()
    return found


@pytest.mark.parametrize(
    ("route", "options"),
    [
        ("call", {"max_micro_batch": 5}),
        ("call", {"trim_padding": True}),
        ("forward_backward", {"pool_memory": True}),
        ("forward_backward_many", {"trim_padding": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["llama", "t5", *BITS])
def test_gradients_are_within_bfloat16s_rounding(kind, route, options, tmp_path):
    net, twin = build(kind, tmp_path), build(kind, tmp_path)
    model = Rig("cuda").wrap(net, shares=(2, 1), **options)
    for batch in text(), text():
        with torch.autocast("cuda", torch.bfloat16):
            losses = [twin(**batch).loss]
            if route == "call":
                losses.append(model(**batch).loss.mean())
            elif route == "forward_backward":
                model.forward_backward(**batch)
            else:
                parts = zip(*(value.split(3) for value in batch.values()), strict=True)
                model.forward_backward_many([dict(zip(batch, p, strict=True)) for p in parts])
        torch.autograd.backward(losses)
        assert all(model.plan.sizes)
        assert relative_error(gradients(net), gradients(twin)) < 2 * torch.finfo(torch.bfloat16).eps
