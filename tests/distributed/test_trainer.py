"""BalancedTrainer on two ranks, against the stock class in one process."""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from integrations import trainers
from integrations.trainers import BalancedTrainer, build, outcome, same_outcome
from models.available import library

from balancedp.integrations._trainer.speeds import RankSpeeds

accelerate = library("accelerate")
CACHED = "CachedMultipleNegativesRankingLoss"
SAVING = {"save_strategy": "steps", "save_steps": 2}


@contextlib.contextmanager
def launched(rank):
    """The environment is torchrun's, and accelerate finds the process group ready."""
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    names |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    environment = {name: str(value) for name, value in names.items()}
    with mock.patch.dict(os.environ, environment), warnings.catch_warnings():
        warnings.filterwarnings("error", "BalancedTrainer")
        try:
            yield
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def train(rank, name, folder, batch, steps, changes=(), resumes=False, **options):
    options, results = {"shares": [3, 1], **options}, []
    # safetensors knows no simulated devices.
    with launched(rank), mock.patch("peft.peft_model.infer_device", lambda: "cpu"):
        for checkpoint in (None, folder / "checkpoint-2")[: 1 + resumes]:
            trainer = build(name, folder, batch, steps, changes=SAVING | dict(changes), **options)
            results.append(outcome(trainer, checkpoint))
            torch.distributed.barrier()
    return results


def first_step(found, key="share"):
    return [found[1][0][f"balance/rank{k}/{key}"] for k in (0, 1)]


@pytest.fixture
def alone(tmp_path):
    yield lambda name, *sizes, **kw: outcome(build(name, tmp_path / "1", *sizes, stock=True, **kw))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("name", "batch", "steps"), [("plain", 1, 4), ("sft lora", 4, 1), ("sft lora packed", 1, 4)]
)
def test_it_ends_at_one_devices_weights_and_resumes(pool, alone, tmp_path, name, batch, steps):
    changes = {"include_num_input_tokens_seen": "all"} if name == "plain" else {}
    expected = alone(name, 2 * batch, steps, changes=changes)
    sizes = {"batch": batch, "steps": steps, "changes": changes}
    for found, resumed in pool.run(2, train, name=name, folder=tmp_path, resumes=True, **sizes):
        # TRL counts the padding of packed rows, and starts from 0 on resuming.
        tokens = {"plain": ["num_input_tokens_seen"], "sft lora": ["num_tokens"]}.get(name, [])
        same_outcome(found, expected, ["loss", "epoch", *tokens])
        same_outcome(resumed, expected, ["loss", "epoch"])
        assert first_step(found) == [0.75, 0.25]


@pytest.mark.parametrize("name", ["dpo lora", "experts"])
def test_other_losses_keep_their_batches(pool, alone, tmp_path, name):
    changes = {"max_steps": 2}
    expected = alone(name, 2, 4, changes=changes)
    for [found] in pool.run(
        2, train, name=name, folder=tmp_path, batch=2, steps=2, changes=changes
    ):
        same_outcome(found, expected, ["loss", "logps/chosen"][: 1 + ("dpo" in name)])
        assert first_step(found, "passes") == [3, 1]


def train_with_penalty(rank, folder):
    with launched(rank):
        late = trainers.balanced(trainers.with_penalty(since=1))
        with pytest.warns(UserWarning, match="gained a second term"):
            build("plain", folder, 1, 4, kind=late, changes={"max_steps": 2}).train()
        kind = trainers.with_penalty()
        return [
            outcome(build("plain", folder, 2, 2, changes={"max_steps": 2}, **options))
            for options in ({"kind": trainers.balanced(kind), "shares": [3, 1]}, {"kind": kind})
        ]


def test_a_penalty_that_starts_at_zero_counts_as_under_ddp(pool, tmp_path):
    for found, expected in pool.run(2, train_with_penalty, folder=tmp_path):
        same_outcome(found, expected)


def train_without_averaging(rank, folder):
    def loss(output, labels, num_items_in_batch):
        return output.logits.square().mean()

    changes = {"average_tokens_across_devices": False, "max_steps": 2}
    with launched(rank):
        options = {"changes": changes, "compute_loss_func": loss}
        found = outcome(build("plain", folder, 2, 2, shares=[3, 1], **options))
        return found, outcome(build("plain", folder, 2, 2, stock=True, **options))


def test_a_script_that_does_not_average_tokens_keeps_its_scale(pool, alone, tmp_path):
    for found, expected in pool.run(2, train_without_averaging, folder=tmp_path):
        same_outcome(found, expected)
    changes = {"average_tokens_across_devices": False, "max_steps": 2}
    for [found] in pool.run(
        2, train, name="plain", folder=tmp_path, batch=1, steps=4, changes=changes
    ):
        same_outcome(found, alone("plain", 2, 4, changes=changes))


def test_a_rank_without_samples_adds_nothing(pool, alone, tmp_path):
    expected = alone("sft", 2, 2)
    options = {"batch": 1, "steps": 2, "shares": [1, 0]}
    for [found] in pool.run(2, train, name="sft", folder=tmp_path, **options):
        same_outcome(found, expected, ("loss", "num_tokens"))
        assert first_step(found) == [1, 0]


def test_trimming_and_micro_batches_on_each_rank(pool, alone, tmp_path):
    expected = alone("plain", 8, 1, changes=(changes := {"max_steps": 2}))
    options = {"batch": 4, "steps": 1, "trim_padding": True, "max_micro_batch": [2, 1]}
    for [found] in pool.run(2, train, name="plain", folder=tmp_path, changes=changes, **options):
        same_outcome(found, expected)


def train_encoder(rank, folder):
    with launched(rank):
        return outcome(trainers.encoder(CACHED, folder, 4, 2, shares=[3, 1]))


def test_a_cached_loss_of_sentence_transformers(pool, alone, tmp_path):
    expected = outcome(trainers.encoder(CACHED, tmp_path, 4, 4, stock=True))
    for found in pool.run(2, train_encoder, folder=tmp_path):
        same_outcome(found, expected)
        assert first_step(found, "passes") == [3, 1]


def train_with_gathered_negatives(rank, folder):
    with launched(rank):
        trainer = trainers.encoder(CACHED, folder, 4, 1, shares=[3, 1])
        trainer.loss.gather_across_devices = True
        with pytest.warns(UserWarning, match="same work.*communicates with the other ranks"):
            return outcome(trainer)


def test_a_loss_that_calls_torch_distributed_gets_equal_work(pool, alone, tmp_path):
    expected = outcome(trainers.encoder(CACHED, tmp_path, 8, 1, stock=True))
    for found in pool.run(2, train_with_gathered_negatives, folder=tmp_path):
        same_outcome(found, expected)


def train_with_clock(rank, folder):
    """A pass takes three times as long on the second rank. The loader works ahead."""
    now = [0.0]

    class Timed(BalancedTrainer):
        def training_step(self, *args):
            now[0] += 1 + 2 * rank
            return super().training_step(*args)

    changes = {"max_steps": 9, "dataloader_num_workers": 1}
    with launched(rank), mock.patch("balancedp.hardware.timer.Timer._mark", lambda *_: now[0]):
        data = trainers.padded(80)
        trainer = build("plain", folder, 1, 4, kind=Timed, changes=changes, train_dataset=data)
        return outcome(trainer), trainer.wrapper.plan.sizes, trainer.wrapper.report()


def test_the_split_follows_the_ranks_speeds(pool, alone, tmp_path):
    expected = alone("plain", 2, 4, changes={"max_steps": 9}, train_dataset=trainers.padded(80))
    for found, sizes, report in pool.run(2, train_with_clock, folder=tmp_path):
        same_outcome(found, expected)
        assert (first_step(found), sizes) == ([0.5, 0.5], (6, 2))
        assert "75%" in report


def test_noise_moves_nothing_and_no_rank_goes_without():
    for seconds, sizes in ((1.05, [32, 32]), (1.5, [39, 25]), (1000, [63, 1])):
        speeds = RankSpeeds(2, None)
        for _ in range(5):
            speeds.observe([[32], [32]], [(32, 1.0), (32, seconds)])
        assert [len(speeds.part(rank, list(range(64)))) for rank in (0, 1)] == sizes


def refusals(rank, folder):
    def gathering(since, collective=None):
        class Mine(BalancedTrainer):
            def compute_loss(self, *args, **kwargs):
                loss = super().compute_loss(*args, **kwargs)
                if self.state.global_step >= since:
                    call = getattr(dist, collective) if collective else self.accelerator.gather
                    call(loss.detach())
                return loss

        return build("plain", folder, 1, 4, kind=Mine, changes={"max_steps": 2}, shares=[3, 1])

    with launched(rank):
        for options in ({"pool_memory": True}, {"shares": [1, 2, 3]}, {"device_ids": ["cpu"]}):
            with pytest.raises((ValueError, TypeError), match=next(iter(options))):
                build("plain", folder, 1, 1, **options)
        with pytest.warns(UserWarning, match="Raise gradient_accumulation_steps from 1"):
            build("plain", folder, 1, 1, changes={"max_steps": 1}).train()
        with pytest.raises(
            RuntimeError, match=r"accelerator\.gather was called in a training step"
        ):
            gathering(1).train()
        with pytest.raises(RuntimeError, match=r"torch\.distributed\.all_reduce was called in"):
            gathering(1, "all_reduce").train()
        with pytest.warns(UserWarning, match="same work.*communicates with the other ranks"):
            return outcome(gathering(0))


def test_what_cannot_be_balanced_is_refused_or_warned_of(pool, alone, tmp_path):
    expected = alone("plain", 2, 4, changes={"max_steps": 2})
    for found in pool.run(2, refusals, folder=tmp_path):
        same_outcome(found, expected)
