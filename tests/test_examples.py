"""Each example runs, and its model learns."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models.available import library, pretrained

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a fallback


@pytest.fixture
def run(monkeypatch, capsys):
    def on(rig, name, *arguments):
        devices = [str(rig.device(index)) for index in (0, 1)]
        monkeypatch.setattr(sys, "argv", [name, *arguments, "--devices", *devices])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        printed = capsys.readouterr().out
        assert re.search(r"shards \([1-9]\d*, [1-9]\d*\)", printed)
        return printed

    return on


def figure(printed, label):
    return float(re.search(rf"{label}: ([\d.]+)", printed)[1])


def test_classifier(rig, run):
    assert figure(run(rig, "classifier.py"), "accuracy on new images") > 0.9


def test_segmentation(rig, run):
    assert figure(run(rig, "segmentation.py"), "overlap on new images") > 0.8


def test_finetune_gpt2(sim, run):
    transformers = library("transformers")
    for loader in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        pretrained(loader, "distilbert/distilgpt2")
    printed = run(sim, "finetune_gpt2.py", "--steps", "2", "--batch", "4", "--length", "24")
    assert figure(printed, "after") < figure(printed, "before")


def test_qlora(sim, run, monkeypatch):
    transformers = library("transformers")
    for loader in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        pretrained(loader, "distilbert/distilgpt2")
    monkeypatch.syspath_prepend(EXAMPLES)
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes compiles its CPU kernels
        printed = run(sim, "qlora.py", "--steps", "2", "--batch", "4", "--length", "16")
    assert figure(printed, "after") < figure(printed, "before")
    assert re.search(r"sim:1 owns [\d.]+ MiB", printed) and "'A class definition" in printed


def test_trl_sft(monkeypatch, capsys):
    transformers, accelerate, _ = map(library, ("transformers", "accelerate", "trl"))
    for loader in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        pretrained(loader, "distilbert/distilgpt2")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    main = runpy.run_path(str(EXAMPLES / "trl_sft.py"))["main"]
    try:
        main(["--devices", "cpu", "cpu", "--steps", "2", "--accumulation", "1", "--length", "16"])
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    printed = capsys.readouterr().out
    assert len(re.findall(r"^cpu\S* +1 +50%", printed, re.MULTILINE)) == 2
    assert figure(printed, "after") < figure(printed, "before")


def test_an_example_runs_as_it_is_on_this_machine():
    """A fresh process has no simulated devices."""
    command = [sys.executable, "-W", "error::UserWarning", EXAMPLES / "classifier.py"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert figure(printed, "accuracy on new images") > 0.9
