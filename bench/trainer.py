"""This script times BalancedTrainer against the stock Trainer, on two gloo ranks with a core each.

    python bench/trainer.py [loaded] [equal]

loaded  One busy process shares the second rank's core.
equal   No load: what balancing costs.

The trainers take turns, a few steps at a time, and each ratio is the median over the rounds. Use a
quiet machine. The exit status is 1 if a target is missed.
"""

import os
import statistics
import sys
import tempfile
import time
from functools import partial
from multiprocessing.sharedctypes import Synchronized

import torch
import torch.distributed as dist
from common.racing import median_ratio, race
from common.script import Findings, parse_parts, show

from balancedp.cli.load import competing_load

BATCH, ACCUMULATION, LENGTH, WIDTH, VOCABULARY = 6, 8, 48, 128, 256  # 96 samples in a step
TURN = 4  # steps, of which the first is not timed
PARTS = {"loaded": (1, 1.25), "equal": (0, 0.97)}  # busy processes, and the target


def findings(target: float, rounds: int, folder: str) -> Findings:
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


def on_rank(
    rank: int, target: float, rounds: int, cores: list[int], folder: str, missed: Synchronized
) -> None:
    os.sched_setaffinity(0, [cores[rank]])
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    found = list(findings(target, rounds, folder))
    if rank == 0:
        missed.value |= show(found)
    dist.destroy_process_group()


def main() -> int:
    parts, rounds = parse_parts(__doc__, PARTS, 10)
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit(f"The ranks need 2 cores, but this process has {len(cores)}.")

    missed = torch.multiprocessing.get_context("spawn").Value("b", 0)
    for part in parts:
        print(f"{part} (CPU, torch {torch.__version__})", flush=True)
        busy, target = PARTS[part]
        with tempfile.TemporaryDirectory() as folder, competing_load(cores[1:2], busy):
            torch.multiprocessing.spawn(on_rank, (target, rounds, cores, folder, missed), nprocs=2)
    return missed.value


if __name__ == "__main__":
    sys.exit(main())
