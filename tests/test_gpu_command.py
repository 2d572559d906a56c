"""`python bench/gpu` runs on simulated devices, and outlives whatever its checks do."""

import contextlib
import fcntl
import importlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

BENCH = Path(__file__).resolve().parents[1] / "bench"
AMPLE = 10_000  # seconds, so that no machine is too slow
RECORD = (
    f"import pathlib, sys; sys.path.append({str(BENCH)!r}); from gpu.figures import Recorder\n"
    "record = Recorder(pathlib.Path(sys.argv[1]), 'GPU')\n"
)


def command(*arguments):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    words = [sys.executable, BENCH / "gpu", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, env=environment)


def statuses(folder):
    """Each check's status and reason, from the report's first table."""
    rows = re.findall(
        r"^\| \d \| (\S+) \| (.+?) \| .*? \| (.*) \|$", (folder / "report.md").read_text(), re.M
    )
    return {name: (status, reason) for name, status, reason in rows}


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """The command's modules, and a way to run checks that are scripts."""
    with monkeypatch.context() as patch:  # bench/ has modules named like this folder's packages
        patch.syspath_prepend(BENCH)
        main, runner = map(importlib.import_module, ["gpu.command", "gpu.runner"])

    def check(name, script, weight=1):
        words = [sys.executable, "-c", RECORD + script, str(tmp_path / f"{name}.jsonl")]
        return runner.Check(1, name, "A script.", weight, words)

    def run(*checks):
        return main.run(check("machine", ""), checks, tmp_path, AMPLE, simulated=False)

    return SimpleNamespace(main=main, runner=runner, check=check, run=run)


def test_the_simulated_run_gives_every_check_a_verdict(tmp_path):
    done = command("--simulated", "--limit", AMPLE, "--output", tmp_path)
    found, report = statuses(tmp_path), (tmp_path / "report.md").read_text()
    assert set(re.findall(r"^\| (\d) \|", report, re.M)) == set("0123456789")
    assert done.returncode == any(status == "failed" for status, _ in found.values()), done.stderr

    for name in ("kernel", "green", "virtual-tests", "nccl-tests"):
        status, reason = found.pop(name)
        assert status == "skipped" and "CUDA" in reason
    # The roofline is held against a time on the wall. It may fail, but only after its last step.
    status, reason = found.pop("roofline")
    assert status == "passed" or reason.startswith("not as expected"), report
    assert "| gpt2" in report and "Traceback" not in (tmp_path / "roofline.log").read_text()
    assert {"indices", "syncs"} <= found.keys()
    assert {status for status, _ in found.values()} == {"passed"}, report

    assert all(f"| {name} | " in report for name in ("card", "torch", "Python"))
    assert "| simulated |" in report and "| GPU |" not in report


def test_checks_that_fail_or_crash_do_not_stop_the_rest(gpu, tmp_path):
    status = gpu.run(
        gpu.check("raises", "raise ValueError('the cause')"),
        gpu.check("crashes", "record.note('so far', 7); import os; os.kill(os.getpid(), 9)"),
        gpu.check("misses", "record.expect('error', 0.5, ok=False); record.note('later', 8)"),
        gpu.check("works", "record.expect('error', 0.0, ok=True)"),
    )
    assert status == 1
    assert statuses(tmp_path) == {
        "machine": ("passed", ""),
        "raises": ("failed", "exit status 1"),
        "crashes": ("failed", "ended by signal 9 (Killed)"),
        "misses": ("failed", "not as expected: error"),
        "works": ("passed", ""),
    }
    report = (tmp_path / "report.md").read_text()
    assert all(text in report for text in ("the cause", "| so far | 7 | GPU |", "| later | 8 |"))


def test_a_hung_check_ends_with_its_children_and_keeps_its_figures(gpu, tmp_path, monkeypatch):
    lock, ready = tmp_path / "lock", tmp_path / "ready"
    hangs = (
        "import fcntl, os, signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        f"held = open({str(lock)!r}, 'w'); fcntl.flock(held, fcntl.LOCK_EX)\n"
        "record.note('so far', 7); print('last words')\n"
        f"os.fork() and open({str(ready)!r}, 'w'); signal.pause()"
    )
    wait = subprocess.Popen.wait

    def wait_until_it_hangs(process, timeout=None):
        """Its time runs out once it has got that far, however slow the machine is."""
        if RECORD + hangs not in process.args:
            return wait(process, timeout)
        while not ready.exists() and process.poll() is None:
            time.sleep(0.01)
        return wait(process, min(timeout, 0.1))

    monkeypatch.setattr(subprocess.Popen, "wait", wait_until_it_hangs)
    assert gpu.run(gpu.check("hangs", hangs), gpu.check("works", "")) == 1
    assert [status for status, _ in statuses(tmp_path).values()] == [
        "passed",
        "timed out",
        "passed",
    ]
    report = (tmp_path / "report.md").read_text()
    assert "| so far | 7 |" in report and "last words" in report
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # it is held for as long as either process lives


def test_if_every_check_hangs_each_gets_its_part_of_nine_minutes(gpu, tmp_path, monkeypatch):
    clock, limits = SimpleNamespace(now=0.0), []

    def hang(command, log, seconds):
        log.touch()
        limits.append(seconds)
        clock.now += seconds + gpu.runner.STOPPING_SECONDS

    for module in (gpu.main, gpu.runner):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(gpu.runner, "run_command", hang)
    machine, *checks = gpu.main.all_checks(tmp_path, simulated=False)
    assert gpu.main.run(machine, checks, tmp_path, gpu.main.LIMIT, simulated=False) == 1
    assert clock.now < 9 * 60
    assert all(limit > 0.7 * c.weight for limit, c in zip(limits[1:], checks, strict=True))


def test_an_interrupted_run_leaves_its_report(gpu, tmp_path):
    interrupts = f"import os, signal; os.kill({os.getpid()}, signal.SIGUSR1); signal.pause()"
    with contextlib.ExitStack() as stack:
        before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGUSR1, before)
        stack.enter_context(pytest.raises(KeyboardInterrupt))
        gpu.run(gpu.check("works", ""), gpu.check("interrupts", interrupts))
    assert statuses(tmp_path)["works"] == ("passed", "")
    assert statuses(tmp_path)["interrupts"] == ("not finished", "")


def test_output_stays_text_in_the_report(gpu, tmp_path):
    script = r"print('```\n# \x1b[31mtitle'); record.note('a | b', '<b>\n[c](d)')"
    assert gpu.run(gpu.check("prints", script)) == 0
    report = (tmp_path / "report.md").read_text()
    assert "````text\n```\n# title\n````" in report
    assert r"| a \| b | \<b\> \[c\](d) | GPU |" in report


def test_checks_run_offline(gpu):
    assert gpu.run(gpu.check("asks", "import os; assert os.environ['HF_HUB_OFFLINE'] == '1'")) == 0


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["--limit", AMPLE], "torch sees no CUDA device. Use --simulated"),
        (["--items", "10"], "invalid choice"),
        (["--limit", "0"], "above 0, but is 0"),
        (["--output", __file__], "cannot write to --output"),
    ],
)
def test_what_cannot_start_gets_one_line(arguments, text, tmp_path):
    done = command("--output", tmp_path, *arguments)
    assert done.returncode == 2 and not done.stdout
    assert text in done.stderr and len(done.stderr.splitlines()) == 1
