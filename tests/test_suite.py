"""The benchmark suite works. Its figures are checked against each other, never for speed."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = Path(__file__).resolve().parents[1] / "bench" / "suite"
WORKLOADS = ["resnet", "transformer", "pose", "lora", "tiny"]
ALONE, STOCK, DDP, FIXED = "best device alone", "nn.DataParallel", "DDP", "best fixed split"
CONTENDERS = [ALONE, STOCK, DDP, FIXED, "one-line swap", "forward_backward"]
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
        if name in LEFT_OUT[result["rig"]]:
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
    done = run("--quick", "--output", tmp_path, gpus="GPU" in labels)
    assert done.returncode == 0, done.stderr
    document = json.loads((tmp_path / "results.json").read_text())
    assert document["quick"] and not document["failures"]
    races = [(result["evidence"], result["workload"]) for result in document["results"]]
    assert races == [(label, workload) for label in labels for workload in WORKLOADS]
    tables = (tmp_path / "results.md").read_text()
    for result in document["results"]:
        check_race(result)
        title = f"{result['workload']}, {result['evidence']}: {' + '.join(result['devices'])}"
        assert title in tables and title in done.stdout
    assert all(tables.count(f"| {name} ") == len(races) for name in CONTENDERS)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--workloads", "vgg"], "invalid choice: 'vgg'"),
        (["--rounds", "0"], "at least 1, but is 0"),
        (["--rigs", "green"], "needs 1 or more GPUs, but this machine has 0"),
        (["--output", __file__], "cannot write to --output"),
    ],
)
def test_a_bad_argument_gets_one_line(arguments, text):
    done = run(*arguments)
    assert done.returncode == 2
    assert text in done.stderr and len(done.stderr.splitlines()) == 1
