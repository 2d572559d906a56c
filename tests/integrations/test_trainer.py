"""The real Trainer, against the same Trainer on the CPU alone."""

import copy
import gc

import pytest
import simgpu
import torch
from models.available import library
from reference import same
from torch import nn
from torch.nn import functional as F

transformers = library("transformers")
accelerate = library("accelerate")
BalancedTrainer = library("balancedp.integrations.transformers").BalancedTrainer
pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a fallback

TOLERANCE = 2e-5
BATCH = 8
CHECKPOINTING = next(  # by version
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(transformers.TrainingArguments, name)
)


def gpt2(kind=transformers.GPT2LMHeadModel):
    config = transformers.GPT2Config(
        **{"vocab_size": 23, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2},
        **{"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
        **{"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0},
    )
    return kind(config)


def texts(count=26):
    """The last batch has two: as many as there are devices, and rows in num_items_in_batch."""
    generator = torch.Generator().manual_seed(1)
    mask = torch.arange(8) < torch.randint(2, 9, (count, 1), generator=generator)
    ids = torch.randint(1, 23, mask.shape, generator=generator) * mask
    return [
        {"input_ids": row, "attention_mask": kept.long(), "labels": row.masked_fill(~kept, -100)}
        for row, kept in zip(ids, mask, strict=True)
    ]


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """accelerate keeps its device in global state, so a Trainer must finish before the next."""

    def build(device="cpu", devices=1, kind=transformers.TrainingArguments, **changes):
        device = torch.device(device)
        if device.type == "sim":
            monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))
        else:
            monkeypatch.delenv("ACCELERATE_TORCH_DEVICE", raising=False)
        settings = {
            "use_cpu": device.type == "cpu",
            "per_device_train_batch_size": BATCH // devices,
            "per_device_eval_batch_size": BATCH // devices,
            "max_steps": 10,
            "optim": "sgd",  # Adam, or clipping, would hide a gradient of the wrong scale
            "max_grad_norm": 0.0,
            "learning_rate": 0.05,
            "save_strategy": "no",
            "logging_steps": 1,
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
        }
        return kind(str(tmp_path), **{**settings, **changes})

    yield build
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def balanced(rig, arguments):
    def build(net, changes=(), **options):
        args = arguments(rig.device(0), 2, **dict(changes))
        options = {"train_dataset": texts(), "shares": [3, 1], **options}
        return BalancedTrainer(net, args, device_ids=[rig.device(0), rig.device(1)], **options)

    return build


def alone(net, arguments, changes=(), **options):
    options = {"train_dataset": texts(), **options}
    trainer = transformers.Trainer(copy.deepcopy(net), arguments(**dict(changes)), **options)
    trainer.train()
    return trainer


def same_weights(net, twin, start, tolerance=TOLERANCE):
    """Compares what training added, since the starting weights would swamp it."""
    *sides, start = (
        torch.cat([p.detach().cpu().flatten() for p in each.parameters() if p.requires_grad])
        for each in (net, twin, start)
    )
    error = float((sides[0] - sides[1]).norm() / (sides[1] - start).norm())
    print(f" update error {error:.1e}")
    assert error < 5 * tolerance
    same(*sides, tolerance)


def logged(trainer, key):
    return torch.tensor([entry[key] for entry in trainer.state.log_history if key in entry])


def check_training(net, balanced, arguments, changes=(), **options):
    start, reference = copy.deepcopy(net), alone(net, arguments, changes, **options)
    plans = []

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            plans.append(trainer.wrapper.plan.sizes)

    trainer = balanced(net, changes, callbacks=[Watch()], **options)
    trainer.train()
    assert len(plans) == 10
    assert (6, 2) in plans
    assert any(sum(sizes) == 2 for sizes in plans)
    same_weights(net, reference.model, start)
    same(logged(trainer, "loss"), logged(reference, "loss"), TOLERANCE)
    return trainer, reference


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("num_items_in_batch", [True, False])
def test_ten_steps_end_at_the_same_weights(balanced, arguments, num_items_in_batch, accumulation):
    net = gpt2()
    net.accepts_loss_kwargs = num_items_in_batch
    changes = {"gradient_accumulation_steps": accumulation}
    trainer, _ = check_training(net, balanced, arguments, changes)
    assert trainer.model_accepts_loss_kwargs is num_items_in_batch


@pytest.mark.parametrize(
    "changes",
    [
        {"average_tokens_across_devices": False},
        {"label_smoothing_factor": 0.1},
        {CHECKPOINTING: True},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_options_that_change_the_loss(balanced, arguments, changes):
    check_training(gpt2(), balanced, arguments, changes)


def test_compute_loss_func(balanced, arguments):
    def loss(output, labels, num_items_in_batch):
        scores = output.logits[:, :-1].transpose(1, 2)
        return F.cross_entropy(scores, labels[:, 1:], reduction="sum") / num_items_in_batch

    check_training(gpt2(), balanced, arguments, compute_loss_func=loss)


class Regressor(nn.Module):
    """It is offered num_items_in_batch and returns a mean all the same, in a tuple."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def forward(self, x, target, labels, **kwargs):
        output = self.linear(x)[:, 0]
        return F.mse_loss(output, target + labels), output


def test_a_plain_module_that_ignores_num_items_in_batch(balanced, arguments):
    rows = [{"x": row[:3], "target": row[3], "labels": row[4]} for row in torch.randn(26, 5)]
    check_training(Regressor(), balanced, arguments, train_dataset=rows)


class Penalised(transformers.GPT2LMHeadModel):
    """A sum over tokens plus a term that is no sum, as a mixture of experts has."""

    def forward(self, input_ids, attention_mask, labels, **kwargs):
        output = super().forward(input_ids, attention_mask=attention_mask, labels=labels, **kwargs)
        output["loss"] = output.loss + output.logits.std()
        return output


def test_a_loss_that_does_not_decompose(balanced):
    net, batch = gpt2(Penalised), transformers.default_data_collator(texts(8))
    count = (batch["labels"][:, 1:] != -100).sum()
    whole, *shards = (
        net(**{key: value[rows] for key, value in batch.items()}, num_items_in_batch=count).loss
        for rows in (slice(8), slice(6), slice(6, 8))
    )
    trainer = balanced(net)
    with pytest.warns(UserWarning, match="first device takes the whole batch"):
        loss = trainer.compute_loss(trainer.model_wrapped, batch, num_items_in_batch=count)
    same(loss, whole, TOLERANCE)
    trainer = balanced(net, reduction={"loss": "sum"})
    loss = trainer.compute_loss(trainer.model_wrapped, batch, num_items_in_batch=count)
    same(loss, sum(shards), TOLERANCE)


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize("return_dict", [True, False])
def test_a_gathered_loss_is_still_one_number(balanced, summed, return_dict):
    net, batch = gpt2(), transformers.default_data_collator(texts(8))
    count = (batch["labels"][:, 1:] != -100).sum() if summed else None
    batch["return_dict"] = return_dict
    expected = net(**batch, num_items_in_batch=count)[0]
    trainer = balanced(net, reduction="gather")
    for return_outputs in (False, True):
        result = trainer.compute_loss(trainer.model_wrapped, batch, return_outputs, count)
        same(result[0] if return_outputs else result, expected, TOLERANCE)


def test_logits_stay_on_their_devices_in_training(balanced):
    trainer, results = balanced(gpt2(), {"max_steps": 1}), []
    trainer.wrapper.register_forward_hook(lambda module, args, output: results.append(list(output)))
    trainer.train()
    assert results == [["loss"]]


def test_evaluation_and_prediction_use_the_one_wrapper(balanced, arguments):
    net, changes = gpt2(), {"eval_strategy": "steps", "eval_steps": 5}
    reference = alone(net, arguments, changes, eval_dataset=texts(10))
    expected = reference.predict(texts(8))
    trainer = balanced(net, changes, eval_dataset=texts(10))
    wrapper = trainer.wrapper
    trainer.evaluate()
    trainer.train()
    found = trainer.predict(texts(8))
    assert trainer.wrapper is wrapper
    assert wrapper.plan.sizes == (6, 2)
    same(logged(trainer, "eval_loss"), logged(reference, "eval_loss"), TOLERANCE)
    same(torch.tensor(found.predictions), torch.tensor(expected.predictions), TOLERANCE)


def test_a_checkpoint_loads_into_the_bare_model_and_resumes(balanced, arguments, tmp_path):
    net = gpt2()
    start, reference = copy.deepcopy(net), alone(net, arguments)
    balanced(net, {"save_strategy": "steps", "save_steps": 5}).train()
    loaded, problems = type(net).from_pretrained(
        tmp_path / "checkpoint-10", output_loading_info=True
    )
    assert not any(problems.values())
    same_weights(loaded, reference.model, start)
    resumed = gpt2()
    balanced(resumed).train(resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    same_weights(resumed, reference.model, start)


def test_bf16_reaches_the_replicas(rig, balanced, arguments, monkeypatch):
    net, seen = gpt2(), set()
    start, reference = copy.deepcopy(net), alone(net, arguments, {"bf16": True})
    if rig.kind == "sim":  # both libraries ask CUDA
        monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
        monkeypatch.setattr("accelerate.accelerator.is_bf16_available", lambda *_: True)
    trainer = balanced(net, {"bf16": True})
    trainer.train()
    same_weights(net, reference.model, start, tolerance=4e-3)
    trainer.evaluate(texts(8))  # probes run in float32, so they go before the hook
    net.lm_head.register_forward_hook(lambda _, args, out: seen.add((len(out), out.dtype)))
    assert trainer.predict(texts(8)).predictions.dtype == "float32"
    assert {(6, torch.bfloat16), (2, torch.bfloat16)} <= seen


def test_a_loaded_model_trains_with_hub_kernels_off(arguments, tmp_path):
    start = gpt2()
    start.save_pretrained(tmp_path)
    reference = alone(start, arguments, {"max_steps": 2})
    net = type(start).from_pretrained(tmp_path, use_kernels=True)
    args, options = arguments("cpu", 2, max_steps=2), {"device_ids": ["cpu"] * 2, "shares": [3, 1]}
    BalancedTrainer(net, args, train_dataset=texts(), **options).train()
    assert not net.use_kernels
    same_weights(net, reference.model, start)


def test_model_init_gets_a_new_wrapper(balanced):
    trainer = balanced(None, {"max_steps": 1}, model_init=lambda: gpt2())
    trainer.train()
    assert trainer.wrapper.module is trainer.model
    assert trainer.wrapper.plan.sizes == (6, 2)


def test_it_mixes_with_seq2seq_trainer(rig, arguments):
    class Both(BalancedTrainer, transformers.Seq2SeqTrainer):
        pass

    config = transformers.T5Config(
        vocab_size=23, d_model=8, d_kv=4, d_ff=8, num_layers=1, dropout_rate=0.0
    )
    config.decoder_start_token_id = 0
    net = transformers.T5ForConditionalGeneration(config)
    start, reference = copy.deepcopy(net), alone(net, arguments, {"max_steps": 3})
    args = arguments(rig.device(0), 2, transformers.Seq2SeqTrainingArguments, max_steps=3)
    devices = [rig.device(0), rig.device(1)]
    trainer = Both(net, args, train_dataset=texts(), device_ids=devices, shares=[3, 1])
    trainer.train()
    assert trainer.wrapper.plan.sizes == (6, 2)
    same_weights(net, reference.model, start)


def test_by_default_it_takes_every_accelerator_unless_use_cpu(sim, arguments):
    args = arguments(sim.device(0), 4)
    trainer = BalancedTrainer(gpt2(), args)
    assert trainer.wrapper.device_ids == [0, 1, 2, 3]
    assert trainer.args.train_batch_size == BATCH
    assert args.train_batch_size == BATCH // 4
    assert BalancedTrainer(gpt2(), arguments()).wrapper.device_ids == [torch.device("cpu")]


def test_bad_setups_are_refused(sim, arguments):
    args = arguments(sim.device(0))
    with pytest.raises(ValueError, match=r"starts with sim:1.*sim:0"):
        BalancedTrainer(gpt2(), args, device_ids=[1, 0])
    with pytest.raises(TypeError, match=r"loss_fn.*compute_loss_func"):
        BalancedTrainer(gpt2(), args, loss_fn=F.cross_entropy)
    with pytest.raises(ValueError, match="shares has 1 entries"):
        BalancedTrainer(gpt2(), args, device_ids=[0, 1], shares=[1])
    with pytest.raises(TypeError, match=r"model\.module"):
        BalancedTrainer(sim.wrap(gpt2()), args)
    spread = gpt2()
    spread.hf_device_map = {"transformer": "sim:0", "lm_head": "sim:1"}
    with pytest.raises(ValueError, match=r"device_map.*pool_memory=True"):
        BalancedTrainer(spread, args)
    with pytest.raises(ValueError, match=r"fp16_full_eval=True.*pool_memory=True"):
        BalancedTrainer(gpt2(), arguments(sim.device(0), fp16_full_eval=True), pool_memory=True)


@pytest.mark.parametrize("num_items_in_batch", [True, False])
@pytest.mark.parametrize("gpus", [2, 1])
def test_the_plain_wrapper_in_the_plain_trainer(rig, arguments, num_items_in_batch, gpus):
    """It is right if Trainer counts the same devices, and fails aloud if it counts one."""
    net = gpt2()
    net.accepts_loss_kwargs = num_items_in_batch
    changes = {"gradient_accumulation_steps": 3, "remove_unused_columns": False}
    start, reference = copy.deepcopy(net), alone(net, arguments, changes)
    args = arguments(rig.device(0), gpus, **changes)
    args._n_gpu = gpus  # what it reads from torch.cuda.device_count()
    model = rig.wrap(net)
    trainer = transformers.Trainer(model, args, train_dataset=texts())
    if gpus == 1:
        with pytest.raises(RuntimeError, match="scalar outputs"):
            trainer.train()
        return
    trainer.train()
    same_weights(net, reference.model, start)


def llama():
    """Its matrices are large enough to have owners."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=23, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def leave_free(index, kibibytes):
    gc.collect()  # a pooled module refers to itself
    simgpu.configure(index, memory=(kibibytes << 10) + torch.accelerator.memory_allocated(index))


def owners(net):
    return [parameter.device for parameter in net.parameters()]


@pytest.fixture
def on_two(sim, arguments):
    def build(net, changes, **options):
        options = {"train_dataset": texts(), "shares": [3, 1], "pool_memory": True, **options}
        args = arguments(sim.device(0), 2, **changes)
        return BalancedTrainer(net, args, device_ids=[0, 1], **options)

    return build


def test_a_pooled_model_trains_evaluates_and_resumes(sim, on_two, arguments, tmp_path):
    changes = {"max_steps": 3, "optim": "adamw_torch", "adam_epsilon": 0.1, "max_grad_norm": 0.5}
    reference = alone(llama(), arguments, changes)
    expected = reference.evaluate(texts(8))["eval_loss"]
    leave_free(0, 800)  # with gradients and Adam's state, it takes 0.9 MiB
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        trainer = net = None
        gc.collect()
        trainer = on_two(net := llama(), {**changes, "save_strategy": "steps", "save_steps": 2})
        placed = owners(net)
        assert set(placed) == {sim.device(0), sim.device(1)}
        trainer.train(resume_from_checkpoint=checkpoint)
        assert trainer.evaluate(texts(8))["eval_loss"] == pytest.approx(expected, abs=TOLERANCE)
        assert trainer.wrapper.plan.sizes == (6, 2)
        assert owners(net) == placed
        assert [trainer.optimizer.state[p]["exp_avg"].device for p in net.parameters()] == placed
        same_weights(net, reference.model, llama())


def test_a_pooled_model_init_has_the_last_models_memory(on_two):
    for index in (0, 1):
        leave_free(index, 700)
    trainer = on_two(None, {"max_steps": 1}, model_init=llama)
    placed = owners(trainer.model)
    trainer.train()
    assert len(set(placed)) > 1
    assert owners(trainer.model) == placed


def test_a_device_map_is_pooled(sim, on_two, arguments, tmp_path):
    start, changes = llama(), {"max_steps": 2}
    start.save_pretrained(tmp_path)
    reference = alone(start, arguments, changes)
    places = {"model": "sim:1", "lm_head": "sim:0"}
    net = type(start).from_pretrained(tmp_path, device_map=places, use_kernels=False)
    trainer = on_two(net, changes)
    trainer.train()
    assert trainer.wrapper.plan.sizes == (6, 2)
    assert set(owners(net.model)) == {sim.device(0), sim.device(1)}
    same_weights(net, reference.model, start)


@pytest.mark.parametrize("pool_memory", [False, True])
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels
def test_a_4_bit_model_with_a_lora(sim, on_two, arguments, tmp_path, monkeypatch, pool_memory):
    peft, _ = library("peft"), library("bitsandbytes")
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cpu")  # safetensors knows no sim

    def load(device):
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        options = {"quantization_config": bits, "device_map": {"": device}, "use_kernels": False}
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base", **options)
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(base, lora)

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=23, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    changes = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    twin = load("sim:0")
    transformers.Trainer(twin, arguments("sim:0", max_steps=3), train_dataset=texts()).train()
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        trainer = on_two(net := load("sim:0"), changes, pool_memory=pool_memory)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert trainer.wrapper.plan.sizes == (6, 2)
        packed = {p.device for p in net.parameters() if p.dtype == torch.uint8}
        assert (sim.device(1) in packed) is pool_memory
        same_weights(net, twin, load("sim:0"))
