"""Pretrained transformers on padded text, in float32."""

import pytest
from reference import both_routes, twins

from .available import library, pretrained
from .compare import check_step

transformers = library("transformers")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a fallback

GPT2, BERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
# The first shard has most of the samples and few of the tokens.
TEXTS = [
    "Cards differ.",
    "The old one is slow.",
    "It waits.",
    "A mean over tokens has its own denominator, and padding is no part of it.",
]


def encode(name, texts=TEXTS, **options):
    tokenizer = pretrained(transformers.AutoTokenizer, name, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(texts, padding=True, return_tensors="pt")


def with_labels(batch):
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return batch


def gpt2():
    off = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    return pretrained(transformers.AutoModelForCausalLM, GPT2, **off).train()


def check_own_loss(rig, route, net, batch):
    net, twin = twins(net)
    model = rig.wrap(net)
    if route == "forward_backward":
        loss = model.forward_backward(**batch)
    else:
        loss = model(**batch).loss.mean()
        loss.backward()
    assert model.plan.sizes == (3, 1)
    check_step(net, twin, loss, twin(**batch).loss)


@both_routes
def test_distilgpt2(sim, route):
    check_own_loss(sim, route, gpt2(), with_labels(encode(GPT2)))


@both_routes
def test_distilbert_with_masked_tokens(sim, route):
    off = {"dropout": 0.0, "attention_dropout": 0.0}
    net = pretrained(transformers.AutoModelForMaskedLM, BERT, **off).train()
    batch = with_labels(encode(BERT))
    batch.labels[:, ::2] = -100
    batch.input_ids[batch.labels != -100] = 103  # [MASK]
    check_own_loss(sim, route, net, batch)


@both_routes
def test_lora(sim, route):
    peft = library("peft")
    # With the usual zeros in B, A would have no gradient to compare.
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, fan_in_fan_out=True, init_lora_weights=False
    )
    check_own_loss(sim, route, peft.get_peft_model(gpt2(), config), with_labels(encode(GPT2)))
