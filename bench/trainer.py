"""This script times BalancedTrainer against the stock Trainer, on two gloo ranks with a core each.

    python bench/trainer.py [loaded] [equal]

loaded  One busy process shares the second rank's core.
equal   No load: what balancing costs.

The trainers take turns, a few steps at a time, and each ratio is the median over the rounds. Use a
quiet machine. The exit status is 1 if a target is missed.
"""

import statistics
import sys
import time
from functools import partial

import torch
from common.racing import median_ratio, race
from common.script import Findings
from common.two_ranks import run_parts

BATCH, ACCUMULATION, LENGTH, WIDTH, VOCABULARY = 6, 8, 48, 128, 256  # 96 samples in a step
TURN = 4  # steps, of which the first is not timed
PARTS = {"loaded": (1, 1.25), "equal": (0, 0.97)}  # busy processes, and the target


def findings(rounds: int, target: float, folder: str = ".") -> Findings:
    # Only the ranks need these, and they are slow to import.
    import transformers

    from balancedp.integrations.transformers import BalancedTrainer

    ends: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            ends.append(time.perf_counter())

    def build(kind: type) -> transformers.Trainer:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            intermediate_size=4 * WIDTH,
            num_hidden_layers=3,
            num_attention_heads=4,
        )
        rows = torch.randint(VOCABULARY, (2 * BATCH * ACCUMULATION * TURN, LENGTH))
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            max_steps=TURN,
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        model = transformers.LlamaForCausalLM(config)
        trainer = kind(model, args, train_dataset=data, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def turn(trainer: transformers.Trainer) -> float:
        ends.clear()
        trainer.train()
        return (ends[-1] - ends[0]) / (TURN - 1)

    trainers = {kind.__name__: build(kind) for kind in (transformers.Trainer, BalancedTrainer)}
    for name in (*trainers, "BalancedTrainer"):  # the split settles
        turn(trainers[name])
    seconds = race({name: partial(turn, each) for name, each in trainers.items()}, rounds)
    for name, times in seconds.items():
        yield f"{name:18}{1e3 * statistics.median(times):6.0f} ms", None
    yield f"the last split: {trainers['BalancedTrainer'].wrapper.plan.sizes}", None
    ratio = median_ratio(seconds["Trainer"], seconds["BalancedTrainer"])
    yield f"{ratio:.3f}x the stock Trainer (target {target}x)", ratio >= target


if __name__ == "__main__":
    sys.exit(run_parts(__doc__, PARTS, findings, 10))
