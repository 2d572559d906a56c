"""`balancedp doctor` passes a sound machine, and catches each fault that it looks for."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import simgpu
import torch
from hardware.faults import before_direct_copies, before_each, fresh_routes, gate, lack_kernels
from hardware.stand_in import fresh_hardware, no_driver, nvml, nvml_path

from balancedp.cli import main
from balancedp.cli.doctor import trials
from balancedp.reduce import dispatch
from balancedp.reduce.cuda import CudaKernel

__all__ = ["fresh_hardware", "fresh_routes", "gate", "no_driver", "nvml", "nvml_path"]
pytestmark = pytest.mark.usefixtures("fresh_hardware")

# A driver's teardown would wait for the copy too, and the handler stands for that.
HANGING_MACHINE = """
import atexit, signal, sys, threading
import pytest, simgpu
from hardware.faults import before_direct_copies
from balancedp.cli import main

def hang(*_):
    print("hanging", file=sys.stderr, flush=True)
    threading.Event().wait()

signal.signal(signal.SIGINT, signal.default_int_handler)
simgpu.install(2)
atexit.register(threading.Event().wait)
before_direct_copies(pytest.MonkeyPatch(), hang)
sys.exit(main(["doctor", *sys.argv[1:]]))
"""


@pytest.fixture
def doctor(capsys):
    """The checks with a given status, as {"check devices": detail}."""

    def run(*options):
        code = main(["doctor", "--json", *options])
        report = json.loads(capsys.readouterr().out)
        found = {status: {} for status in ("passed", "failed", "skipped")}
        for check in report["checks"]:
            found[check["status"]][" ".join([check["check"], *check["devices"]])] = check["detail"]
        assert (code, report["ok"]) == ((1, False) if found["failed"] else (0, True))
        return found

    return run


@pytest.fixture
def three(nvml):
    nvml.show(nvml.add("a"), nvml.add("b", throttle=0x4), nvml.add("c"))


def test_a_sound_machine_passes_although_a_card_is_throttled(three, doctor):
    found = doctor()
    assert not found["failed"] and not found["skipped"]
    assert list(found["passed"]) == [
        *(f"kernel sim:{k}" for k in range(3)),
        *(f"reduction sim:{k}" for k in range(3)),
        "reduction cpu",
        *("copies sim:0 sim:1", "copies sim:0 sim:2", "copies sim:1 sim:2"),
        "training sim:0 sim:1 sim:2",
    ]


@pytest.mark.parametrize(("cards", "team"), [(0, "cpu cpu"), (1, "sim:0 sim:0")])
def test_with_few_cards_and_no_driver(no_driver, doctor, monkeypatch, cards, team):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: cards)
    found = doctor()
    assert not found["failed"]
    assert "shards of 7+3" in found["passed"][f"training {team}"]


@pytest.mark.gpu
def test_real_cards(doctor):
    found = doctor()
    assert not found["failed"]
    assert "CUDA kernel" in found["passed"]["reduction cuda:0"]


def test_corrupt_copies_fail_and_training_goes_round_them(three, doctor):
    simgpu.configure(2, corrupt_peer_copies=True)
    found = doctor()
    assert list(found["failed"]) == ["copies sim:0 sim:2", "copies sim:1 sim:2"]
    assert "training sim:0 sim:1 sim:2" in found["passed"]


def test_the_report_for_people(three, capsys):
    simgpu.configure(2, corrupt_peer_copies=True)
    assert main(["doctor"]) == 1
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert f"torch {torch.__version__}" in printed.out
    assert "sim:1 is throttled" in printed.out
    assert printed.out.count("FAILED") == printed.out.count("arrived corrupt") == 2
    assert printed.out.count("BALANCEDP_PEER_COPIES=host") == 1
    assert printed.out.endswith("9 passed, 2 failed, 0 skipped.\n")


def test_only_large_copies_are_corrupt(three, doctor, monkeypatch):
    def spoil(tensor, *_):
        simgpu.configure(2, corrupt_peer_copies=tensor.nbytes > 1 << 20)

    before_each(monkeypatch, "to", spoil)
    assert "of 4194304 bytes" in doctor()["failed"]["copies sim:0 sim:2"]


def test_training_on_untested_corrupt_copies_fails(three, doctor, monkeypatch):
    monkeypatch.setenv("BALANCEDP_PEER_COPIES", "direct")
    simgpu.configure(2, corrupt_peer_copies=True)
    assert "relative error" in doctor()["failed"]["training sim:0 sim:1 sim:2"]


def test_the_forced_host_route_tries_no_direct_copy(three, doctor, monkeypatch):
    monkeypatch.setenv("BALANCEDP_PEER_COPIES", "host")
    direct = []
    before_direct_copies(monkeypatch, lambda *pair: direct.append(pair))
    found = doctor()
    assert (direct, found["failed"], len(found["skipped"])) == ([], {}, 3)


def test_devices_on_which_a_copy_hangs_are_spared(three, doctor, monkeypatch, gate):
    before_direct_copies(monkeypatch, lambda *_: gate.wait())
    found = doctor("--timeout", "0.05")
    assert found["failed"] == {"copies sim:0 sim:1": "a direct copy did not finish in 0.05 s"}
    assert list(found["skipped"]) == ["copies sim:0 sim:2", "copies sim:1 sim:2"]
    assert "training sim:2 sim:2" in found["passed"]


def test_a_card_without_kernels(three, doctor, monkeypatch):
    lack_kernels(monkeypatch, 0)
    found = doctor()
    assert list(found["failed"]) == ["kernel sim:0"]
    assert "training sim:1 sim:2" in found["passed"]


def test_a_nearly_full_card_is_no_fault(three, doctor):
    simgpu.configure(2, memory=1 << 20)
    found = doctor()
    assert not found["failed"]
    assert found["skipped"]["copies sim:0 sim:2"] == "no room for 4.0 MiB"


def test_a_wrong_sum(three, doctor, monkeypatch):
    def drops_a_term_on_one_card(rows, weights):
        count = len(rows) - (rows[0].device.index == 1)
        return dispatch.weighted_sum(rows[:count], weights[:count])

    monkeypatch.setattr(trials, "weighted_sum", drops_a_term_on_one_card)
    assert list(doctor()["failed"]) == ["reduction sim:1"]


@pytest.mark.filterwarnings("ignore:balancedp uses the torch twin")
def test_a_kernel_that_gave_way_to_the_twin_fails(three, doctor, monkeypatch):
    class Card:
        device, capability = torch.device("sim:1"), (1, 0)

        def is_capturing(self):
            return False

    monkeypatch.setitem(dispatch._kernels, Card.device, CudaKernel(Card()))
    monkeypatch.setattr(dispatch, "kernel_can_sum", lambda rows, *_: rows[0].device == Card.device)
    assert "the CUDA kernel failed on sim:1" in doctor()["failed"]["reduction sim:1"]


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_timeout(seconds, capsys):
    assert main(["doctor", "--timeout", seconds]) == 2
    assert f"--timeout: got {seconds!r}" in capsys.readouterr().err


def test_a_bad_variable(monkeypatch, capsys):
    monkeypatch.setenv("BALANCEDP_PEER_COPIES", "1")
    assert main(["doctor"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "BALANCEDP_PEER_COPIES is '1'" in line


@pytest.mark.parametrize("interrupt", [False, True], ids=["time limit", "ctrl-c"])
def test_the_process_ends_although_a_copy_never_does(interrupt):
    path = os.pathsep.join(str(folder) for folder in Path(__file__).parents[1:3])
    with subprocess.Popen(
        [sys.executable, "-c", HANGING_MACHINE, "--timeout", "600" if interrupt else "0.2"],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            if interrupt:
                assert "hanging\n" in process.stderr
                process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert "Traceback" not in err
    if interrupt:
        assert (process.returncode, err) == (130, "balancedp: interrupted\n")
    else:
        assert process.returncode == 1
        assert "did not finish in 0.2 s" in out
