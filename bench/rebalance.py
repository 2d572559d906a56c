"""This script races the distributed wrapper against transformers' batch_rebalance on stock DDP.

    python bench/rebalance.py [loaded] [equal] [distilgpt2]

Two gloo ranks, with a core each, train a GPT-2 of 1M parameters on the paragraphs of Python's help.

loaded      One busy process shares the second rank's core.
equal       No load.
distilgpt2  No load, and that pretrained model, which is downloaded. It takes half an hour.

batch_rebalance runs with 2 and with 4 micro-batches for each rank, and the target is against the
faster. All contenders see the same global batches, and take turns, a few steps at a time. Use a
quiet machine. The exit status is 1 if a target is missed.
"""

import contextlib
import copy
import itertools
import re
import statistics
import sys
import zlib
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from common.racing import Step, median_ratio, race_steps
from common.script import Findings
from common.two_ranks import run_parts
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Sampler
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel
from transformers.trainer_pt_utils import BatchRebalanceSampler

from balancedp import BalancedDistributedDataParallel

BATCH, LONGEST, VOCABULARY = 64, 256, 2048
WARM_UP, TURN = 8, 2  # steps
OURS = "balancedp"
STILL = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0) | {"use_cache": False}
Batch = dict[str, Tensor]
Job = tuple[nn.Module, list[Tensor]]


def paragraphs() -> list[str]:
    found = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    return sorted(text for text in found if text[:1].isupper() and text.endswith("."))


def tiny() -> Job:
    """Each word or sign is a token, so that no tokenizer need be downloaded."""
    shape = {"n_positions": LONGEST, "n_embd": 128, "n_layer": 3, "n_head": 4}
    config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **shape, **STILL)
    words = (re.findall(r"\w+|\S", text)[:LONGEST] for text in paragraphs())
    ids = ([zlib.crc32(word.encode()) % VOCABULARY for word in own] for own in words)
    return GPT2LMHeadModel(config), list(map(torch.tensor, ids))


def distilgpt2() -> Job:
    name = "distilbert/distilgpt2"
    ids = AutoTokenizer.from_pretrained(name)(paragraphs(), truncation=True, max_length=LONGEST)
    net = GPT2LMHeadModel.from_pretrained(name, **STILL).train()
    return net, list(map(torch.tensor, ids.input_ids))


def padded(rows: list[Tensor]) -> Batch:
    labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {
        "input_ids": labels.clamp(min=0),
        "attention_mask": labels.ge(0).long(),
        "labels": labels,
    }


def endless(data: list[Tensor], sampler: Sampler[list[int]]) -> Iterator[Batch]:
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from DataLoader(data, batch_sampler=sampler, collate_fn=padded)


def rebalanced(net: nn.Module, data: list[Tensor], micro_batches: int) -> Step:
    """This is Trainer's step, with average_tokens_across_devices."""
    model, lengths = DistributedDataParallel(net), list(map(len, data))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    sampler = BatchRebalanceSampler(lengths, BATCH, 2, micro_batches, seed=0, rank=dist.get_rank())
    batches = endless(data, sampler)

    def step() -> None:
        window = list(itertools.islice(batches, micro_batches))
        labels = sum(batch["labels"][:, 1:].ge(0).sum() for batch in window)
        dist.all_reduce(labels)
        for batch in window:
            with contextlib.nullcontext() if batch is window[-1] else model.no_sync():
                (2 * model(**batch, num_items_in_batch=labels).loss).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def balanced(model: BalancedDistributedDataParallel, data: list[Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    batches = endless(
        data, model.batch_sampler(data, BATCH, drop_last=True, lengths=map(len, data))
    )

    def step() -> None:
        model.forward_backward(**next(batches))
        optimizer.step()
        optimizer.zero_grad()

    return step


def race(rounds: int, target: float, job: Callable[[], Job]) -> Findings:
    torch.manual_seed(0)
    net, data = job()
    peers = {f"batch_rebalance, {n}": rebalanced(copy.deepcopy(net), data, n) for n in (2, 4)}
    model = BalancedDistributedDataParallel(net, trim_padding=True)
    steps = peers | {OURS: balanced(model, data)}
    for step in steps.values():
        for _ in range(WARM_UP):
            step()
    seconds = race_steps(steps, rounds, TURN, dist.barrier)
    for name, times in seconds.items():
        yield f"{name:20}{1e3 * statistics.median(times):6.0f} ms", None
    yield f"the last step's pieces: {model.plan.micro_batches}", None
    gain, best = min((median_ratio(seconds[name], seconds[OURS]), name) for name in peers)
    ratios = (f"{a / b:.2f}" for a, b in zip(seconds[best], seconds[OURS], strict=True))
    yield f"by round, from step {WARM_UP + 1}, of {TURN} steps each: {' '.join(ratios)}", None
    yield f"{gain:.3f}x {best} (target {target}x)", gain >= target


# Each part has its busy processes, its target and its job.
PARTS = {
    "loaded": (1, 1.2, tiny),
    "equal": (0, 0.97, tiny),
    "distilgpt2": (0, 0.97, distilgpt2),
}

if __name__ == "__main__":
    sys.exit(run_parts(__doc__, PARTS, race, 10))
