"""A tiny Llama, loaded, trained, sampled and saved as its users do."""

import copy

import pytest
import simgpu
import torch
from reference import both_routes, same, same_gradients, twins

from .towers import limit, owners, pooled, slow_links

hf, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
bnb, ao = pytest.importorskip("bitsandbytes"), pytest.importorskip("torchao.quantization")


def llama(*, tied=True):
    shape = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=200, num_hidden_layers=2, tie_word_embeddings=tied, **shape)
    return hf.LlamaForCausalLM(config)


def batch(device="cpu"):
    ids = torch.randint(3, 200, (6, 7), device=device)
    labels = ids.where(torch.arange(7, device=device) <= ids[:, :1] % 6 + 1, -100)
    return {"input_ids": ids, "labels": labels, "use_cache": False}


def check_step(model, twin, route, tolerance=1e-5):
    inputs = batch(twin.device)
    if route == "call":
        model(**inputs).loss.mean().backward()
    else:
        model.forward_backward(**inputs)
    twin(**inputs).loss.backward()
    same_gradients(model.module, twin, tolerance)


def check_generation(model, twin):
    ids = torch.randint(3, 200, (2, 4))
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    found = model.generate(input_ids=ids.to("sim:0"), **options)
    expected = twin.generate(input_ids=ids.to(twin.device), **options)
    same(torch.stack(found.scores), torch.stack(expected.scores), 1e-4)


@both_routes
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_then_generating_and_saving(route, reentrant, tmp_path):
    net = llama()
    if reentrant is not None:
        net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    net, twin = twins(net)
    slow_links()
    model = pooled(net, max_micro_batch=(None, 1))
    check_step(model, twin, route)
    assert owners(net) == {"sim:0", "sim:1"} and net.device == torch.device("sim:0")
    check_generation(model.eval(), twin.eval())
    model.save_pretrained(tmp_path)
    loaded = hf.LlamaForCausalLM.from_pretrained(tmp_path)
    assert all(map(torch.equal, loaded.parameters(), twin.parameters()))


def test_generation_sends_rows_and_no_weights():
    net, twin = twins(llama().eval())
    model = pooled(net)
    simgpu.reset_stats()
    check_generation(model, twin)
    remote = sum(p.nbytes for p in net.parameters() if p.device.index == 1)
    assert 0 < simgpu.stats(0).bytes_in < remote / 2


def test_an_encoder_that_generate_calls_by_itself():
    shape = {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=200, decoder_start_token_id=0, **shape)
    net, twin = twins(hf.T5ForConditionalGeneration(config).eval())
    model = pooled(net)
    assert owners(net.encoder) == {"sim:0", "sim:1"}
    check_generation(model, twin)


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize(
    ("ends", "middle"), [("sim:0", "sim:1"), ("sim:1", "cpu"), ("cpu", "sim:0"), ("disk", "sim:0")]
)
def test_a_model_that_was_loaded_with_a_device_map(tmp_path, ends, middle, used):
    (twin := llama()).save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "lm_head"], ends)
    places |= dict.fromkeys(["model.layers.1", "model.norm", "model.rotary_emb"], middle)
    net = hf.LlamaForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload", use_kernels=False
    ).train()
    assert any(hasattr(layer, "_hf_hook") for layer in net.modules())
    if used and ends != "disk":  # safetensors cannot load onto a simulated device
        with torch.no_grad():
            net(**batch("sim:0"))
    model = pooled(net)
    assert net.lm_head.weight is net.model.embed_tokens.weight
    assert owners(net) == {"sim:0", "sim:1"}
    check_step(model, twin, "forward_backward")
    check_generation(model.eval(), twin.eval())


def with_layers(net, make):
    for block in net.model.layers:
        for parent in (block.self_attn, block.mlp):
            for name, old in list(parent.named_children()):
                if isinstance(old, torch.nn.Linear):
                    new = make(old.in_features, old.out_features, bias=False)
                    new.load_state_dict(old.state_dict())
                    setattr(parent, name, new)
    return net


def quantized(kind):
    """bitsandbytes quantizes as a weight moves, so these are still whole, on the CPU."""
    torch.manual_seed(0)
    net = llama(tied=False)
    if kind == "torchao":
        ao.quantize_(net.model.layers, ao.Int8WeightOnlyConfig())
    elif kind == "4-bit":
        with_layers(net, lambda *a, **k: bnb.nn.Linear4bit(*a, quant_type="nf4", **k))
    else:
        with_layers(net, lambda *a, **k: bnb.nn.Linear8bitLt(*a, has_fp16_weights=False, **k))
    targets = ["lm_head"] if kind == "torchao" else ["q_proj", "down_proj"]
    net.is_loaded_in_4bit, net.is_loaded_in_8bit = kind == "4-bit", kind == "8-bit"
    net = peft.get_peft_model(net, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    net.base_model.model.model.layers[0].input_layernorm.requires_grad_(True)
    return net


@both_routes
@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("start", ["cpu", "sim:0"])
@pytest.mark.parametrize("kind", ["4-bit", "8-bit", "torchao"])
def test_a_quantized_base_with_a_lora(kind, start, route):
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes compiles its CPU kernels
        net, twin = quantized(kind), quantized(kind).to("sim:2")
        model = pooled(net if start == "cpu" else net.to(start), max_micro_batch=(None, 1))
        layers = net.base_model.model.model.layers
        assert owners(layers) == {"sim:0", "sim:1"}
        for _ in range(2):
            check_step(model, twin, route, 2e-3 if kind == "8-bit" else 1e-5)
        check_generation(model.eval(), twin.eval())
        with torch.inference_mode():
            inputs = batch("sim:2")
            same(model(**inputs).logits, twin(**inputs).logits, 1e-4)
        assert model.verify(**batch()).ok
        check_generation(copy.deepcopy(net), twin)


def test_a_four_bit_base_on_the_host():
    with torch.compiler.set_stance("force_eager"):
        net, twin = quantized("4-bit").to("sim:0").cpu(), quantized("4-bit").to("sim:2")
        limit(190_000, 160_000, of=1)
        model = pooled(net)
        limit(10, 10)
        assert "cpu" in owners(net.base_model.model.model.layers)
        check_step(model, twin, "forward_backward")
        check_generation(model.eval(), twin.eval())
