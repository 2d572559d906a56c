"""`balancedp profile` takes a Hugging Face name or folder, and needs only its config."""

import json
import sys

import pytest
import torch
from models.available import library, pretrained
from reference import same

from balancedp.cli import main
from balancedp.cli.profile.request import ProfileRequest
from balancedp.cli.profile.workload import prepared
from balancedp.pooling.owners import owned_bytes

from .test_profile_pooled import cards, check_nothing_allocated
from .test_profile_request import refusal

transformers = library("transformers")
GIB, FIRST, SECOND = 1 << 30, torch.device(0), torch.device(1)
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SMALL |= {"num_hidden_layers": 1, "vocab_size": 32, "max_position_embeddings": 12}
LLAMA = {**SMALL, "model_type": "llama", "hidden_size": 128, "intermediate_size": 128}
T5 = {"model_type": "t5", "vocab_size": 32, "d_model": 64, "d_kv": 8, "d_ff": 64, "num_layers": 1}
VIT = {**SMALL, "model_type": "vit", "image_size": 8, "patch_size": 4}
EIGHT_BILLION = {
    **{"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "dtype": "bfloat16"},
    **{"intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8},
}


@pytest.fixture
def folder(tmp_path):
    def write(fields, **more):
        path = tmp_path / "my [b]model:v2"
        path.mkdir(exist_ok=True)
        (path / "config.json").write_text(json.dumps(fields | more))
        return str(path)

    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile its kernels
        yield write


def profile(capsys, *arguments, code=0):
    ended = main(["profile", *map(str, arguments), "--devices", "0,1", "--json"])
    printed = capsys.readouterr()
    assert ended == code, printed.err
    return json.loads(printed.out)


def test_a_name(capsys):
    name = "distilbert/distilgpt2"
    pretrained(transformers.AutoConfig, name)
    found = profile(capsys, name, "--fit-only")
    assert (found["parameters"], found["fit"]["verdict"]) == (81_912_576, "first_device")
    assert found["built_as"] == "GPT2LMHeadModel in float32, 512 tokens"


@pytest.mark.parametrize(
    ("options", "verdict", "gibibytes"),
    [
        ([], "none", 15.0),
        (["--lora", 16], "pooled", 15.1),
        (["--lora", 16, "--dtype", "nf4"], "first_device", 5.5),
    ],
)
def test_a_large_model_is_never_allocated(options, verdict, gibibytes, folder, capsys, monkeypatch):
    library("peft"), library("bitsandbytes")
    monkeypatch.setattr("balancedp.hardware.memory._free_host_memory", lambda: 16.0 * GIB)
    cards(12 << 20, 12 << 20)
    fits = verdict == "first_device"
    found = profile(capsys, folder(EIGHT_BILLION), *options, *["--fit-only"] * fits, code=1 - fits)
    assert found["parameters"] == 8_030_261_248 + 41_943_040 * bool(options)
    assert found["fit"]["verdict"] == verdict
    assert round(found["fit"]["weight_bytes"] / GIB, 1) == gibibytes
    check_nothing_allocated()


@pytest.mark.parametrize(
    ("fields", "kind", "shape"),
    [
        ({**SMALL, "model_type": "gpt2"}, "GPT2LMHeadModel", (12,)),
        ({**SMALL, "model_type": "roberta"}, "RobertaForMaskedLM", (10,)),
        ({**SMALL, "model_type": "bert", "architectures": ["BertModel"]}, "BertForMaskedLM", (12,)),
        (T5, "T5ForConditionalGeneration", (512,)),
        (VIT, "ViTForImageClassification", (3, 8, 8)),
        (
            {**LLAMA, "architectures": ["LlamaForSequenceClassification"]},
            "LlamaForSequenceClassification",
            (12,),
        ),
    ],
)
def test_each_task_gets_a_batch_and_the_librarys_own_model(fields, kind, shape, folder):
    with prepared(ProfileRequest(folder(fields), batch_size=2), [FIRST]) as workload:
        net, (_, batch) = workload.module.eval(), workload.arguments(2)
    assert (type(net).__name__, workload.loss) == (kind, "the module's own")
    assert next(iter(batch.values())).shape == (2, *shape)
    twin = type(net)(net.config).eval()
    assert len(list(net.parameters())) == len(list(twin.parameters()))  # the same are tied
    twin.load_state_dict(net.state_dict())
    for buffer, expected in zip(net.buffers(), twin.buffers(), strict=True):
        same(buffer, expected, 1e-6)
    output = net(**{name: value.to(FIRST) for name, value in batch.items()})
    assert output.logits.std() > 0
    same(output.loss, twin(**batch).loss, 1e-5)


@pytest.mark.parametrize("fields", [LLAMA, T5], ids=["llama", "t5"])
def test_the_weights_of_a_fine_tune_take_the_bytes_that_were_said(fields, folder):
    library("peft"), library("bitsandbytes")
    options = {"dtype": "nf4", "lora": 2, "checkpointing": True, "seq_len": 4, "pool_memory": True}
    with prepared(ProfileRequest(folder(fields), **options), [FIRST, SECOND]) as workload:
        net = workload.module
    packed = sum(param.dtype == torch.uint8 for param in net.parameters())
    said, tables = workload.summary.fit.weight_bytes, (256 + 16 + 2) * 4 * packed
    assert packed and abs(owned_bytes(net).total() - said) <= tables
    assert net.is_activation_checkpointing
    workload.pool.forward_backward(**workload.arguments(4)[1])
    for name, param in net.named_parameters():
        assert ("lora_" in name) == (param.grad is not None and bool(param.grad.isfinite().all()))


def test_a_model_that_fits_only_pooled_is_measured(folder, capsys):
    cards(1500, 1500)
    arguments = [folder(LLAMA), "--seq-len", 4, "--batch-size", 2, "--steps", 1]
    assert main(["profile", *map(str, arguments), "--devices", "0,1"]) == 1
    assert f"Model:       {arguments[0]}, " in capsys.readouterr().out
    found = profile(capsys, *arguments, "--pool-memory")
    assert (found["fit"]["verdict"], found["equal"]["sizes"]) == ("pooled", [1, 1])
    assert {"sim:0", "sim:1"} <= set(found["owned_bytes"])
    assert found["alone"] is None


@pytest.mark.parametrize(
    ("fields", "options", "named"),
    [
        ({"model_type": "whisper"}, [], "is a whisper, and a batch can be made only for"),
        ({"model_type": "bert", "architectures": ["BertForQuestionAnswering"]}, [], "Answering"),
        ({"model_type": "novel"}, [], "model_type 'novel', which transformers"),
        ({}, [], "model_type None"),
        (LLAMA, ["--seq-len", 13], "--seq-len is 13, but"),
        (LLAMA, ["--input-shape", 4], "Give --seq-len"),
        (VIT, ["--seq-len", 4], "Give --input-shape"),
        (LLAMA, ["--dtype", "nf4"], "Add --lora"),
        ({**LLAMA, "quantization_config": {"quant_method": "gptq"}}, [], "Give --dtype"),
        ({"model_type": "resnet"}, ["--checkpointing"], "--checkpointing failed"),
    ],
)
def test_what_cannot_be_built_gets_one_line(fields, options, named, folder, capsys):
    assert named in refusal(capsys, folder(fields), *options)


def test_a_folder_without_a_valid_config(tmp_path, capsys):
    assert f"{str(tmp_path)!r}, which has no config.json" in refusal(capsys, tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert "not a valid JSON" in refusal(capsys, tmp_path)


def test_the_models_own_code_never_runs(folder, tmp_path, capsys):
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    path, mark = folder(own, model_type="novel"), tmp_path / "ran"
    with open(f"{path}/own.py", "w") as file:
        file.write(f"open({str(mark)!r}, 'w').close()")
    assert "never runs" in refusal(capsys, path)
    folder(LLAMA | own, attn_implementation="no such attention")
    assert profile(capsys, path, "--fit-only")["built_as"].startswith("LlamaForCausalLM")
    assert not mark.exists()


@pytest.mark.parametrize(
    ("package", "advice"), [("transformers", "'balancedp[transformers]'"), ("peft", "peft")]
)
def test_a_missing_library_is_named(package, advice, folder, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {advice}" in refusal(capsys, folder(LLAMA), "--lora", 2)
