"""Tiny models, data and trainers for the tests of windows, in one process and on ranks."""

import pytest
import torch
from models.available import library

transformers = library("transformers")
BalancedTrainer = library("balancedp.integrations.transformers").BalancedTrainer

library("huggingface_hub.constants").HF_HUB_DISABLE_TELEMETRY = True  # TRL would report its use

WORDS = 23
SETTINGS = {
    "optim": "sgd",  # Adam, or clipping, would hide a gradient of the wrong scale
    "max_grad_norm": 0.0,
    "learning_rate": 0.2,
    "max_steps": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "bf16": False,
}
SIZES = {"vocab_size": WORDS, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}


def balanced(kind):
    return (
        BalancedTrainer
        if kind is transformers.Trainer
        else type("Mine", (BalancedTrainer, kind), {})
    )


def with_penalty(since=0):
    """A trainer that pulls the last weight to where it began, from step `since` on."""

    class Penalised(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss, weight = super().compute_loss(model, inputs, **options), self.model.lm_head.weight
            if self.state.global_step < since:
                return loss
            return loss + (weight - start.to(weight.device)).square().sum()

    start = llama().lm_head.weight.detach()
    return Penalised


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, pad_token_id=0))


def mixtral():
    torch.manual_seed(0)
    router = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.1}
    config = transformers.MixtralConfig(**SIZES, **router, experts_implementation="eager")
    return transformers.MixtralForCausalLM(config)


def tokenizer():
    tokenizers = library("tokenizers")
    words = ["<pad>", "<s>", "</s>", *(f"w{k}" for k in range(3, WORDS))]
    model = tokenizers.models.WordLevel({word: k for k, word in enumerate(words)}, "<pad>")
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **names)


def ids(count, seed=1):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (count,), generator=generator)
    return [torch.randint(3, WORDS, (n,), generator=generator).tolist() for n in lengths]


def sentences(count, seed=1):
    return [" ".join(f"w{k}" for k in row) for row in ids(count, seed)]


def padded(count=21):
    """At 8 samples a step, an epoch ends with a short window."""
    rows = [torch.tensor(row + [0] * (8 - len(row))) for row in ids(count)]
    return [
        {"input_ids": x, "attention_mask": (x > 0).long(), "labels": x.masked_fill(x == 0, -100)}
        for x in rows
    ]


def job(name):
    """The class of a trainer and of its arguments, a model, their settings, and its keywords."""
    if name in ("plain", "experts"):
        model = llama() if name == "plain" else mixtral()
        kinds = transformers.Trainer, transformers.TrainingArguments
        return *kinds, model, {}, {"train_dataset": padded()}
    trl, peft, datasets = map(library, ("trl", "peft", "datasets"))
    options = {"processing_class": tokenizer()}
    if "lora" in name:
        options["peft_config"] = peft.LoraConfig(
            r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
        )
    model = mixtral() if "experts" in name else llama()
    if "dpo" in name:
        columns = {key: sentences(21, k) for k, key in enumerate(("prompt", "chosen", "rejected"))}
        columns["prompt"] = [f"{text} " for text in columns["prompt"]]
        options["train_dataset"] = datasets.Dataset.from_dict(columns)
        options |= {} if "lora" in name else {"ref_model": llama()}
        return trl.DPOTrainer, trl.DPOConfig, model, {}, options
    settings = {"packing": True, "max_length": 12} if "packed" in name else {}
    settings |= {"padding_free": True, "max_length": None} if "free" in name else {}
    count = 40 if "packed" in name else 21
    options["train_dataset"] = datasets.Dataset.from_dict({"input_ids": ids(count)})
    return trl.SFTTrainer, trl.SFTConfig, model, settings, options


def build(name, folder, batch, steps, *, stock=False, kind=None, changes=(), **options):
    usual, arguments, model, settings, keywords = job(name)
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": steps}
    args = arguments(
        str(folder), **{"use_cpu": True, **SETTINGS, **settings, **sizes, **dict(changes)}
    )
    kind = kind or (usual if stock else balanced(usual))
    torch.manual_seed(0)  # for the adapter's weights
    return kind(model=model, args=args, **{**keywords, **options})


def weights(trainer):
    trained = [p for p in trainer.model.parameters() if p.requires_grad]
    return torch.cat([p.detach().cpu().flatten() for p in trained])


def outcome(trainer, checkpoint=None):
    """What training added to the weights, and the log."""
    start = weights(trainer)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    log = [entry for entry in trainer.state.log_history if "loss" in entry]
    return (weights(trainer) - start).numpy(), log


def same_outcome(found, expected, keys=("loss",), tolerance=2e-4):
    scale = float(abs(expected[0]).max())
    assert scale > 1e-3
    assert found[0] == pytest.approx(expected[0], abs=tolerance * scale)
    for key in keys:
        values = [[entry[key] for entry in log] for _, log in (found, expected)]
        assert values[0] == pytest.approx(values[1], rel=tolerance), key


def encoder(loss, folder, batch, steps, *, stock=False, changes=(), **options):
    """A trainer of sentence-transformers, with the loss of that name."""
    st, datasets = library("sentence_transformers"), library("datasets")
    losses = library("sentence_transformers.sentence_transformer.losses")
    torch.manual_seed(0)
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**SIZES, **still, max_position_embeddings=16)
    for each in (transformers.BertModel(config), tokenizer()):
        each.save_pretrained(folder / "bert")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # only the first rank has saved them
    loading = {"local_files_only": True, "model_kwargs": {"use_kernels": False}}
    model = st.SentenceTransformer(str(folder / "bert"), device="cpu", **loading)
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": steps}
    settings = {"use_cpu": True, **SETTINGS, "learning_rate": 0.01, "max_steps": 2}
    args = st.SentenceTransformerTrainingArguments(
        str(folder), **{**settings, **sizes, **dict(changes)}
    )
    data = datasets.Dataset.from_dict({"anchor": sentences(16), "positive": sentences(16, 2)})
    criterion = getattr(losses, loss)(model, **({"mini_batch_size": 4} if "Cached" in loss else {}))
    kind = st.SentenceTransformerTrainer
    kind = kind if stock else balanced(kind)
    return kind(model, args, train_dataset=data, loss=criterion, **options)
