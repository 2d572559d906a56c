"""Fine-tunes a LoRA on a 4-bit base that is spread over the devices. Needs peft and bitsandbytes.

python examples/qlora.py                     # every GPU, or the CPU
python examples/qlora.py --devices cpu cpu   # two CPU workers
python examples/qlora.py --model NAME --targets q_proj v_proj
"""

import argparse
import random

import torch
from finetune_gpt2 import paragraphs
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from balancedp import BalancedDataParallel


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", nargs="+", help="such as cuda:0 cuda:1; default: every GPU")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--targets", nargs="+", default=["c_attn"], help="layers that get a LoRA")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=64, help="the most tokens in a paragraph")
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(
        args.model,
        quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        device_map="cpu",  # any device_map will do, since the wrapper places the weights anew
        use_kernels=False,  # hub kernels are chosen for one device
    )
    net = get_peft_model(base, LoraConfig(target_modules=args.targets, task_type="CAUSAL_LM"))
    model = BalancedDataParallel(net, args.devices, pool_memory=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    def encode(texts):
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=args.length, return_tensors="pt"
        )
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        return {**batch, "labels": labels, "use_cache": False}

    texts, rng = paragraphs(), random.Random(0)
    rng.shuffle(texts)
    held_out, texts = encode(texts[: args.batch]), texts[args.batch :]

    @torch.no_grad()
    def held_out_loss():
        return model.eval()(**held_out).loss.mean().item()

    print(f"held-out loss before: {held_out_loss():.3f}")
    model.train()
    for step in range(args.steps):
        optimizer.zero_grad()
        loss = model.forward_backward(**encode(rng.sample(texts, args.batch)))
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}, shards {model.plan.sizes}")
    print(model.report())
    print(f"held-out loss after: {held_out_loss():.3f}")

    prompt = tokenizer("A class definition", return_tensors="pt").to(model.src_device_obj)
    tokens = model.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
    print(repr(tokenizer.decode(tokens[0])))


if __name__ == "__main__":
    main()
