"""Fine-tunes distilgpt2 on padded paragraphs of Python's own help. Needs transformers.

python examples/finetune_gpt2.py                     # every GPU, or the CPU
python examples/finetune_gpt2.py --devices cpu cpu   # two CPU workers
"""

import argparse
import random
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from balancedp import BalancedDataParallel


def paragraphs():
    found = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    return sorted(text for text in found if text[:1].isupper() and text.endswith("."))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", nargs="+", help="such as cuda:0 cuda:1; default: every GPU")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=64, help="the most tokens in a paragraph")
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    # Hub kernels are chosen for one device, and training has no use for a cache.
    net = AutoModelForCausalLM.from_pretrained(args.model, use_kernels=False, use_cache=False)
    model = BalancedDataParallel(net, args.devices)
    model.to(model.src_device_obj)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def encode(texts):
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=args.length, return_tensors="pt"
        )
        batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        return batch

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
        # The model's own loss. Each shard counts for its tokens, not for its rows.
        loss = model.forward_backward(**encode(rng.sample(texts, args.batch)))
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}, shards {model.plan.sizes}")
    print(model.report())
    print(f"held-out loss after: {held_out_loss():.3f}")


if __name__ == "__main__":
    main()
