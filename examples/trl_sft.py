"""Fine-tunes a LoRA with TRL's SFTTrainer, on packed rows at batch size 1. Needs trl and peft.

python examples/trl_sft.py                        # every GPU, or the CPU
python examples/trl_sft.py --devices cpu cpu      # two CPU workers
torchrun --nproc-per-node 2 examples/trl_sft.py   # a rank for each GPU, or two on the CPU
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from finetune_gpt2 import paragraphs
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from balancedp.integrations.transformers import BalancedTrainer

MODEL = "distilbert/distilgpt2"


class BalancedSFTTrainer(BalancedTrainer, SFTTrainer):
    pass


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", nargs="+", help="such as cuda:0 cuda:1; default: every GPU")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--accumulation", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="the most tokens in a row")
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    texts = paragraphs()
    on_cpu = args.devices[0] == "cpu" if args.devices else not torch.accelerator.is_available()
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=args.accumulation,
            packing=True,
            eval_packing=False,
            max_length=args.length,
            max_steps=args.steps,
            learning_rate=2e-3,
            bf16=False,
            use_cpu=on_cpu,
            dataloader_pin_memory=False,
            save_strategy="no",
        )
        trainer = BalancedSFTTrainer(  # was: SFTTrainer(
            AutoModelForCausalLM.from_pretrained(MODEL),
            config,
            train_dataset=Dataset.from_dict({"text": texts[4:]}),
            eval_dataset=Dataset.from_dict({"text": texts[:4]}),
            processing_class=tokenizer,
            peft_config=LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
            device_ids=args.devices,
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        report, after = trainer.wrapper.report(), trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"{report}\nheld-out loss before: {before:.3f}\nheld-out loss after: {after:.3f}")


if __name__ == "__main__":
    main()
