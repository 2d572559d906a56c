"""BalancedTrainer's windows and other libraries' trainers, against the stock class on the CPU."""

import warnings

import pytest
import torch
from models.available import library
from torch.nn import functional as F

from . import trainers
from .trainers import BalancedTrainer, build, outcome, same_outcome, transformers

accelerate = library("accelerate")
pytestmark = pytest.mark.filterwarnings("error:.*(Balanced|device|piece|trim):UserWarning")
SHORT = {"max_steps": 2}
SAVING = {"save_strategy": "steps", "save_steps": 2}


@pytest.fixture
def on_two(sim, monkeypatch, tmp_path):
    """accelerate keeps its device in global state, so the reference must be trained first."""

    def make(name, batch, steps, changes=(), builder=build, **options):
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "sim:0")
        monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
        monkeypatch.setattr("accelerate.accelerator.is_bf16_available", lambda *_: True)
        if "lora" in name:  # safetensors knows no sim
            monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cpu")
        changes = {"use_cpu": False, **dict(changes)}
        options = {"device_ids": [0, 1], "shares": [3, 1], **options}
        return builder(name, tmp_path, batch, steps, changes=changes, **options)

    yield make
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def alone(tmp_path):
    def train(name, batch, steps, **options):
        return outcome(build(name, tmp_path / "alone", batch, steps, stock=True, **options))

    return train


def first_step(found, key="samples"):
    return [found[1][0][f"balance/sim:{k}/{key}"] for k in (0, 1)]


def test_batch_size_1_is_dealt_and_resumes(on_two, alone, tmp_path):
    changes = {"include_num_input_tokens_seen": "non_padding"}
    expected = alone("plain", 2, 4, changes=changes)
    found = outcome(trainer := on_two("plain", 1, 4, SAVING | changes))
    same_outcome(found, expected, ("loss", "epoch", "num_input_tokens_seen"))
    assert first_step(found) == first_step(found, "passes") == [6, 2]
    assert trainer.state.total_flos == 6 * 8 * 29 * trainer.model.num_parameters(True, True)
    same_outcome(outcome(on_two("plain", 1, 4), tmp_path / "checkpoint-2"), expected)


@pytest.mark.parametrize("option", ["pool_memory", "trim_padding"])
def test_windows_take_the_wrappers_options(on_two, alone, option):
    expected, widths = alone("plain", 2, 4, changes=SHORT), set()
    trainer = on_two("plain", 1, 4, SHORT, **{option: True})
    trainer.model.lm_head.register_forward_hook(lambda _, args, out: widths.add(out.shape[1]))
    same_outcome(found := outcome(trainer), expected)
    assert min(first_step(found)) > 0
    assert (min(widths) < 8) is (option == "trim_padding")


def test_a_mean_for_each_batch_keeps_its_batches(on_two, alone):
    """Without num_items_in_batch, smaller batches would weight the tokens differently."""

    class Mean(transformers.Trainer):
        weight = None

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.weight = torch.linspace(1, 2, trainers.WORDS, device=self.args.device)
            self.calls = []

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")[:, 1:]
            self.calls.append(len(labels))
            return F.cross_entropy(model(**inputs).logits[:, :-1].mT, labels, self.weight)

    changes = {"learning_rate": 0.05}
    expected = alone("plain", 2, 4, kind=Mean, changes=changes)
    trainer = on_two("plain", 1, 4, changes, kind=trainers.balanced(Mean))
    same_outcome(found := outcome(trainer), expected)
    assert first_step(found, "passes") == [3, 1]
    assert sorted(trainer.calls) == [1] + [2] * 14


def test_a_loss_that_needs_the_first_device_is_split_by_rows(on_two, alone):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = model(**inputs, num_items_in_batch=num_items_in_batch).loss
        return (loss[None] * torch.full((1,), 0.5, device=self.args.device)).sum()

    stock, mine = (
        type("Mine", (base,), {"compute_loss": compute_loss})
        for base in (transformers.Trainer, BalancedTrainer)
    )
    expected = alone("plain", 2, 4, kind=stock, changes=SHORT)
    with pytest.warns(UserWarning, match="cannot deal whole batches.*failed on a replica"):
        warnings.filterwarnings("ignore", "Some devices sit idle")  # in that step
        found = outcome(on_two("plain", 1, 4, SHORT, kind=mine, shares=[1, 1]))
    same_outcome(found, expected)
    assert found[1][-1]["balance/sim:1/samples"] == 1


def test_a_penalty_that_starts_at_zero_keeps_its_batches(on_two, alone):
    kind = trainers.with_penalty()
    expected = alone("plain", 4, 2, kind=kind)
    same_outcome(outcome(on_two("plain", 2, 2, kind=trainers.balanced(kind))), expected)


def test_a_term_that_comes_after_regrouping_warns(on_two):
    trainer = on_two("plain", 1, 4, SHORT, kind=trainers.balanced(trainers.with_penalty(since=1)))
    with pytest.raises(UserWarning, match="gained a second term"):
        trainer.train()
    assert trainer.state.global_step == 1


@pytest.mark.filterwarnings("ignore:BalancedTrainer cannot deal whole batches.*self.seen")
@pytest.mark.parametrize(("batch", "steps"), [(2, 2), (8, 1)])
def test_a_tensor_that_compute_loss_updates_counts_each_sample_once(on_two, batch, steps):
    class Counting(BalancedTrainer):
        def compute_loss(self, model, inputs, **options):
            self.seen += inputs["attention_mask"].sum(0)
            return super().compute_loss(model, inputs, **options)

    data = trainers.padded(16)
    changes = {"max_steps": 8 // (batch * steps)}
    trainer = on_two(
        "plain", batch, steps, changes, kind=Counting, train_dataset=data, shares=[1, 1]
    )
    trainer.seen = torch.zeros(8, device="sim:0")
    trainer.train()
    assert trainer.seen.tolist() == sum(row["attention_mask"] for row in data).tolist()


def test_a_training_step_of_ones_own_is_not_skipped(on_two, alone):
    rows = []

    class Mine(BalancedTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            rows.append(len(inputs["labels"]))
            return super().training_step(model, inputs, num_items_in_batch)

    changes = {"max_steps": 1}
    expected = alone("plain", 2, 4, changes=changes)
    with pytest.warns(UserWarning, match="Mine has its own training_step"):
        same_outcome(outcome(on_two("plain", 1, 4, changes, kind=Mine)), expected)
    assert rows == [2] * 4


@pytest.mark.parametrize("name", ["experts", "sft experts"])
def test_a_router_loss_is_taken_for_each_piece(on_two, alone, name):
    changes = {"max_steps": 2}
    expected = alone(name, 2, 4, changes=changes)
    with pytest.warns(UserWarning, match="router loss is taken for each piece, as under DDP"):
        found = outcome(on_two(name, 2, 2, changes))
    same_outcome(found, expected)
    assert min(first_step(found)) > 0


@pytest.mark.parametrize(
    ("name", "batch", "steps"),
    [("sft lora", 1, 4), ("sft lora", 4, 1), ("sft lora packed", 1, 4), ("sft free", 4, 1)],
)
def test_sft(on_two, alone, tmp_path, name, batch, steps):
    changes = SAVING if batch == 1 else SHORT
    expected = alone(name, 2 * batch, steps, changes=changes)
    trainer = on_two(name, batch, steps, changes)
    keys = ["loss"] if "packed" in name else ["loss", "num_tokens"]  # TRL counts their padding
    same_outcome(found := outcome(trainer), expected, keys)
    names = "is_activation_checkpointing", "is_gradient_checkpointing"  # by version
    assert any(getattr(trainer.model, name, False) for name in names)
    assert first_step(found)[0] > first_step(found)[1] > 0
    if batch == 1:
        same_outcome(outcome(on_two(name, batch, steps), tmp_path / "checkpoint-2"), expected)


def test_sft_takes_several_gpus_and_evaluates(on_two, tmp_path, monkeypatch):
    reference = build("sft free", tmp_path, 1, 1, stock=True)
    expected = reference.evaluate(reference.train_dataset)["eval_loss"]
    setup = transformers.TrainingArguments.__post_init__

    def with_two_gpus(args):
        setup(args)
        args._n_gpu = 2  # what it reads from torch.cuda.device_count()

    monkeypatch.setattr(transformers.TrainingArguments, "__post_init__", with_two_gpus)
    trainer = on_two("sft", 1, 1, {"per_device_eval_batch_size": 4})
    assert trainer.args.train_batch_size == 2
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("name", "batch", "steps", "bf16"),
    [
        ("dpo", 1, 4, False),
        ("dpo", 1, 4, True),
        ("dpo lora", 1, 4, False),
        ("dpo lora", 4, 1, False),
    ],
)
def test_dpo(on_two, alone, name, batch, steps, bf16):
    changes = {"max_steps": 2, "bf16": bf16, "learning_rate": 1.0}
    expected = alone(name, 2 * batch, steps, changes=changes)
    found = outcome(on_two(name, batch, steps, changes))
    keys = ["loss"] if bf16 else ["loss", "logps/chosen", "num_tokens"]
    same_outcome(found, expected, keys, 3e-2 if bf16 else 2e-4)
    assert first_step(found)[0] > first_step(found)[1] > 0


@pytest.mark.parametrize(
    "loss", ["MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"]
)
def test_sentence_transformers(on_two, tmp_path, loss):
    expected = outcome(trainers.encoder(loss, tmp_path, 8, 1, stock=True))
    found = outcome(on_two(loss, 4, 1, builder=trainers.encoder))
    same_outcome(found, expected)
    assert first_step(found, "share") == [0.75, 0.25]
