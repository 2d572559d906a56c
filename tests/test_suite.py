"""The benchmark suite works. Its figures are checked against each other, never for speed."""

import importlib
import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from models.available import library

SUITE = Path(__file__).resolve().parents[1] / "bench" / "suite"
WORKLOADS = ["resnet", "transformer", "pose", "lora", "tiny"]
QUICK = {"simulated": ["resnet50", "gpt2"], "CPU": WORKLOADS, "GPU": WORKLOADS}
ALONE, STOCK, DDP, FIXED = "best device alone", "nn.DataParallel", "DDP", "best fixed split"
POOLED, TRIMMED = "with pool_memory", "with trim_padding"
CONTENDERS = [ALONE, STOCK, DDP, FIXED, "one-line swap", "forward_backward", POOLED, TRIMMED]
LEFT_OUT = {"5090+3090": [DDP], "cpu": [STOCK], "green": [DDP], "gpus": []}


def run(*arguments, gpus=False):
    environment = os.environ if gpus else {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, SUITE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def check_race(result):
    scores = result["contenders"]
    assert list(scores) == CONTENDERS
    assert scores[FIXED]["sizes"] == min(result["sweep"], key=lambda entry: entry[1])[0]
    assert max(scores[ALONE]["sizes"]) == result["batch"]
    for name, score in scores.items():
        if name in (*LEFT_OUT[result["rig"]], POOLED, TRIMMED):
            assert score["status"] == "not run" and score["reason"]
            continue
        assert score["status"] == "ok"
        speed, stock = score["samples_per_second"], scores[result["stock"]]["samples_per_second"]
        assert speed == pytest.approx(result["batch"] / statistics.median(score["seconds"]))
        assert score["over_stock"] == pytest.approx(speed / stock)
        assert score["share_of_ideal"] == pytest.approx(speed / sum(result["device_speeds"]))
        assert score["spread"] >= 0
        assert sum(score["sizes"]) == result["batch"]
        assert len(score["idle"]) == len(score["sizes"]) == len(result["devices"])
        assert all(0 <= idle <= 1 for idle in score["idle"])
        if result["evidence"] == "CPU":
            assert score["peak_bytes"] is None
        else:
            assert max(score["peak_bytes"]) > 0 and min(score["peak_bytes"]) >= 0


@pytest.mark.parametrize(
    "labels",
    [
        pytest.param(["simulated", "CPU"], id="no-gpu"),
        pytest.param(["GPU"], id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_a_quick_run_reports_every_workload_and_contender(labels, tmp_path):
    if "CPU" in labels and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    if "simulated" in labels:
        library("transformers")
    done = run("--quick", "--output", tmp_path, gpus="GPU" in labels)
    assert done.returncode == 0, done.stderr
    document = json.loads((tmp_path / "results.json").read_text())
    assert document["quick"] and not document["failures"]
    races = [(result["evidence"], result["workload"]) for result in document["results"]]
    assert races == [(label, workload) for label in labels for workload in QUICK[label]]
    tables = (tmp_path / "results.md").read_text()
    for result in document["results"]:
        check_race(result)
        title = f"{result['workload']}, {result['evidence']}: {' + '.join(result['devices'])}"
        assert title in tables and title in done.stdout
    assert all(tables.count(f"| {name} ") == len(races) for name in CONTENDERS)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    summary = (tmp_path / "summary.md").read_text().splitlines()[-len(races) :]
    for result, row in zip(document["results"], summary, strict=True):
        length = {"gpt2": 512, "transformer": 24, "lora": 32}.get(result["workload"])
        assert result["sequence_length"] == length
        batch = f"{result['batch']} x {length} tokens" if length else str(result["batch"])
        precision = "bfloat16" if result["evidence"] == "simulated" else "float32"
        assert f"Batches of {batch} in {precision}" in tables
        cells = [cell.strip() for cell in row.strip("|").split("|")]
        assert cells[:4] == [result["evidence"], result["rig"], result["workload"], batch]
        share = result["contenders"]["forward_backward"]["share_of_ideal"]
        assert cells[4 + CONTENDERS.index("forward_backward")] == f"{share:.0%}"


def test_each_contender_has_exactly_a_cards_memory(tmp_path):
    """With AdamW, the 1B Llama takes most of a 4090, and more than a 4060 Ti has."""
    library("transformers")
    rigs = "--rigs", "4090+3090", "4060ti+3060"
    done = run("--quick", "--rounds", "1", *rigs, "--workloads", "llama1b", "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    large, small = json.loads((tmp_path / "results.json").read_text())["results"]
    (together,) = large["took_turns"]
    assert {ALONE, "forward_backward"} <= set(together)
    for name in (ALONE, "forward_backward"):
        assert 18 * 2**30 < large["contenders"][name]["peak_bytes"][0] <= 23 * 2**30
    statuses = {name: score["status"] for name, score in small["contenders"].items()}
    assert statuses == dict.fromkeys(CONTENDERS, "out of memory") | {
        DDP: "not run",
        POOLED: "ok",
        TRIMMED: "not run",
    }
    peaks = small["contenders"][POOLED]["peak_bytes"]
    assert sum(peaks) > 18 * 2**30 and peaks[0] <= 15 * 2**30 and peaks[1] <= 11 * 2**30
    # The ideal has no limit on memory, and follows from the cards' rates.
    speeds = large["device_speeds"] + small["device_speeds"]
    assert speeds == sorted(speeds, reverse=True) and speeds[-1] > 0


@pytest.fixture
def bench(monkeypatch):
    """Imports a module of bench/, on a machine with no GPU."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(SUITE.parent)])
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    return importlib.import_module


def test_contenders_take_turns_at_going_first(bench):
    clock = itertools.count()
    turns = dict.fromkeys("abc", clock.__next__)
    assert bench("common.racing").race(turns, 3) == {"a": [0, 5, 6], "b": [1, 4, 7], "c": [2, 3, 8]}


def test_the_options_narrow_or_replace_the_default_cases(bench):
    def cases(rigs=(), workloads=()):
        chosen = bench("suite.cases").select(rigs, workloads, quick=False)
        return {f"{name}@{rig.name}" for rig, names in chosen.items() for name in names}

    assert {case.split("@")[0] for case in cases()} == set(bench("suite.cases").WORKLOADS)
    assert cases(workloads=["lora8b", "tiny"]) == {
        "lora8b@3090+3060",
        "lora8b@4060ti+3060",
        "tiny@cpu",
    }
    assert cases(["four"], ["sft", "tiny"]) == {"sft@four", "tiny@four"}
    assert cases(["four"]) == {f"{name}@four" for name in bench("common.fullscale").WORKLOADS}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--workloads", "vgg"], "invalid choice: 'vgg'"),
        (["--rounds", "0"], "at least 1, but is 0"),
        (["--rigs", "green"], "needs 1 or more GPUs, but this machine has 0"),
        (["--rigs", "cpu", "--workloads", "gpt2"], "the rig 'cpu'"),
        (["--output", __file__], "cannot write to --output"),
    ],
)
def test_a_bad_argument_gets_one_line(arguments, text):
    done = run(*arguments)
    assert done.returncode == 2
    assert text in done.stderr and len(done.stderr.splitlines()) == 1
