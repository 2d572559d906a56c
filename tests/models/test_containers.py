"""transformers' own argument and result types, on tiny models with random weights."""

import inspect

import pytest
import torch
from reference import Around, same, same_gradients, twins

from .available import library

transformers = library("transformers")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a fallback

SIZES = {"vocab_size": 23, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TOLERANCE = 1e-5
_ARGUMENTS = inspect.signature(transformers.GPT2Model.forward).parameters
CACHE = "cache" if "cache" in _ARGUMENTS else "past_key_values"  # by version


def gpt2():
    config = transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    config = transformers.LlamaConfig(**SIZES, intermediate_size=8)
    return transformers.LlamaForCausalLM(config).eval()


def mistral():
    """Its window is shorter than the text, so its cache is more than the tensors in it."""
    config = transformers.MistralConfig(
        **SIZES, intermediate_size=8, num_key_value_heads=2, sliding_window=4
    )
    return transformers.MistralForCausalLM(config).eval()


def padded():
    mask = (torch.arange(6) < torch.tensor([2, 3, 2, 6])[:, None]).long()
    ids = torch.randint(1, 23, mask.shape)
    labels = ids.masked_fill(mask == 0, -100)
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask, "labels": labels})


def test_a_batch_encoding_is_split_and_keeps_its_type(rig):
    net, twin = twins(Around(lambda self, batch: self.net(**batch.to(self.net.device)), gpt2()))
    model, batch = rig.wrap(net), padded()
    loss, expected = model(batch).loss.mean(), twin(batch).loss
    loss.backward()
    expected.backward()
    assert model.plan.sizes == (3, 1)
    assert batch.input_ids.shape == (4, 6)
    same(loss, expected, TOLERANCE)
    same_gradients(net, twin, TOLERANCE)


@pytest.mark.parametrize("max_micro_batch", [None, 2])
def test_a_model_output_is_whole(rig, max_micro_batch):
    net, twin = twins(gpt2())
    for each in (net, twin):
        each.set_attn_implementation("eager")
    model, batch = rig.wrap(net, max_micro_batch=max_micro_batch), padded()
    batch.update(output_hidden_states=True, output_attentions=True)
    output, expected = model(**batch), twin(**batch)
    assert model.plan.sizes == (3, 1)
    assert type(output) is type(expected)
    assert list(output) == list(expected)
    assert output.logits is output["logits"] is output[1]
    same(output.loss.mean(), expected.loss, TOLERANCE)
    same(output.logits, expected.logits, TOLERANCE)
    for key in ("hidden_states", "attentions"):
        for layer, reference in zip(output[key], expected[key], strict=True):
            same(layer, reference, TOLERANCE)


@pytest.mark.parametrize("build", [gpt2, llama, mistral])
def test_a_returned_cache_continues_the_whole_batch(rig, build):
    net, twin = twins(build())
    model, ids = rig.wrap(net), torch.randint(1, 23, (4, 7))
    with torch.no_grad():
        cache = model(ids[:, :6], use_cache=True).past_key_values
        following = net(ids[:, 6:].to(rig.device(0)), **{CACHE: cache}).logits
        expected = twin(ids).logits[:, 6:]
    assert model.plan.sizes == (3, 1)
    assert cache.get_seq_length() == 7
    same(following, expected, TOLERANCE)


def test_an_encoder_decoder_cache_continues_the_whole_batch(rig):
    config = transformers.T5Config(vocab_size=23, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    net, twin = twins(transformers.T5ForConditionalGeneration(config).eval())
    model, source, ids = rig.wrap(net), torch.randint(23, (4, 5)), torch.randint(23, (4, 3))
    with torch.no_grad():
        output = model(source, decoder_input_ids=ids[:, :2], use_cache=True)
        following = net(
            encoder_outputs=(output.encoder_last_hidden_state,),
            decoder_input_ids=ids[:, 2:].to(rig.device(0)),
            **{CACHE: output.past_key_values},
        ).logits
        expected = twin(source, decoder_input_ids=ids).logits[:, 2:]
    assert model.plan.sizes == (3, 1)
    same(following, expected, TOLERANCE)


@pytest.mark.parametrize("build", [gpt2, mistral])
def test_a_cache_as_an_argument_is_split_and_left_alone(rig, build):
    net, twin = twins(build())
    model, ids = rig.wrap(net), torch.randint(1, 23, (4, 8))
    with torch.no_grad():
        expected = twin(ids).logits
        first = cache = model(ids[:, :6], use_cache=True).past_key_values
        for position in (6, 7):
            output = model(ids[:, position, None], **{CACHE: cache})
            assert model.plan.sizes == (3, 1)
            same(output.logits[:, 0], expected[:, position], TOLERANCE)
            cache = output.past_key_values
    assert (first.get_seq_length(), cache.get_seq_length()) == (6, 8)


def test_an_empty_cache_is_refused(rig):
    """Every piece would append its own samples to the one object."""
    model, cache = rig.wrap(gpt2()), transformers.DynamicCache()
    with pytest.raises(ValueError, match=f"argument '{CACHE}'"):
        model(torch.randint(1, 23, (4, 7)), **{CACHE: cache})
    assert cache.get_seq_length() == 0
