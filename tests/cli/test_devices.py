"""`balancedp devices`, and the output that the commands share."""

import io
import json
import os
import subprocess
import sys

import pynvml
import pytest
import simgpu
import torch
from hardware.faults import before_each, gate, lack_kernels
from hardware.stand_in import GIB, UNKNOWN_MEMORY, fresh_hardware, no_driver, nvml, nvml_path

from balancedp.cli import main, output
from balancedp.cli.devices import survey

__all__ = ["fresh_hardware", "gate", "no_driver", "nvml", "nvml_path"]


@pytest.fixture
def devices(capsys):
    def run(*options):
        assert main(["devices", *options]) == 0
        printed = capsys.readouterr()
        assert not printed.err
        return json.loads(printed.out) if options else printed.out

    return run


def test_simulated_devices_with_no_driver(no_driver, devices):
    simgpu.configure(1, name="Old [/bold] card :smile:", memory=256 << 20)
    listed = devices("--json")["devices"]
    assert [entry["device"] for entry in listed] == ["sim:0", "sim:1", "sim:2", "sim:3", "cpu"]
    assert listed[1]["total_memory"] == listed[1]["free_memory"] == 256 << 20
    assert all(entry["usable"] and not entry["problems"] for entry in listed)
    text = devices()
    assert "Old [/bold] card :smile:" in text
    assert "256.0 MiB" in text
    assert "NVML is not available (NVML Shared Library Not Found)" in text


def test_a_sound_machine(nvml, devices):
    nvml.show(nvml.add("a", throttle=0x1, clock=210, generation=1))
    assert devices().endswith("\nNothing wrong was found.\n")


def test_each_problem_goes_with_its_card(nvml, devices, monkeypatch):
    old = nvml.add("old", width=4, throttle=0x20, clock=900, free=GIB)
    old.properties.major, old.properties.minor = 6, 1
    old.run({1 << 23: 2 * GIB, 1 << 24: UNKNOWN_MEMORY})
    nvml.add("hidden")
    nvml.show(nvml.add("new"), old)
    lack_kernels(monkeypatch, 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    found = devices("--json")
    first, second, _ = found["devices"]
    assert (first["name"], first["problems"], first["free_memory"]) == ("new", [], 3 * GIB)
    assert (second["usable"], second["native_bf16"], second["free_memory"]) == (False, False, GIB)
    assert (second["throttled_by"], second["pcie_width"]) == (["heat"], 4)
    assert second["other_processes"][1] == {"pid": 1 << 24, "memory": None}
    assert found["versions"]["driver"] == "580.65.06"
    assert found["environment"]["CUDA_VISIBLE_DEVICES"] == "2,0"
    assert "NVML lists old, hidden, new, but torch sees 2" in found["notes"][0]
    lines = [line for line in devices().splitlines() if line.startswith("sim:1")]
    expected = ["900/2000", "covers sm_61", "bfloat16", "heat", "x4 of x16", "2.0 GiB", "16777216."]
    assert all(part in line for part, line in zip(expected, lines, strict=True))


def test_a_mig_slice(nvml, devices):
    nvml.add("A100", partitioned=1)
    nvml.show(nvml.add("A100 MIG 1g.5gb", parent=0, free=GIB))
    entry = devices("--json")["devices"][0]
    assert (entry["mig"], entry["free_memory"], entry["pcie_width"]) == (True, GIB, 16)


@pytest.mark.parametrize("failing", ["DeviceGet", "Clock", "Pcie", "Memory", "Processes", "Init"])
def test_unsupported_queries(nvml, devices, failing):
    nvml.show(nvml.add("a"))
    nvml.fail(failing, pynvml.NVML_ERROR_NOT_SUPPORTED)
    entry = devices("--json")["devices"][0]
    assert (entry["name"], entry["usable"], entry["problems"]) == ("a", True, [])
    assert "None" not in devices()


def test_a_full_card(no_driver, devices):
    simgpu.configure(2, memory=0)
    assert "sim:2 is unusable, because it has no room for a kernel." in devices()


def test_a_kernel_that_hangs(no_driver, devices, monkeypatch, gate):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(survey, "KERNEL_SECONDS", 0.05)
    before_each(monkeypatch, "__mul__", lambda tensor, _: tensor.is_cpu or gate.wait())
    assert "sim:0 is unusable, because a kernel did not finish in 0.05 s." in devices()


@pytest.mark.parametrize("command", ["devices", "doctor"])
def test_a_broken_driver_gets_one_line(command, monkeypatch, capsys):
    def refuse(_):
        raise RuntimeError("CUDA unknown error\nand advice")

    monkeypatch.setattr(torch.sim, "get_device_properties", refuse)
    assert main([command]) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert "CUDA unknown error" in printed.err


def test_with_no_gpu_and_the_library_found_by_name(nvml_path):
    result = subprocess.run(
        [sys.executable, "-m", "balancedp", "devices", "--json"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "LD_LIBRARY_PATH": str(nvml_path.parent)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert [entry["device"] for entry in found["devices"]] == ["cpu"]
    assert found["versions"]["driver"] == "580.65.06"
    assert "no accelerator" in found["notes"][0]


def test_output_survives_an_ascii_terminal(monkeypatch):
    raw = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw, "ascii", write_through=True))
    output.print_table(["name"], [["é" + "x" * 300]])
    output.print_line("é")
    assert raw.getvalue().decode().splitlines()[2:] == ["\\xe9" + "x" * 300, "\\xe9"]


def test_json_has_no_infinity(capsys):
    output.print_json({"a": [{"b": float("inf")}, (float("nan"), 1.5)]})
    assert json.loads(capsys.readouterr().out) == {"a": [{"b": None}, [None, 1.5]]}
