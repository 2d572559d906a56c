"""The demo inside this process, with a smaller model."""

import copy
import os
import subprocess
import sys

import pytest
import simgpu
import torch
from reference import same

from balancedp.cli import demo, main
from balancedp.cli.demo import devices, model, summary, training
from cli.printed import check_demo, find

SMALL = model.Size(width=64, layers=1, context=16, samples_per_device=8, learning_rate=1e-2)
QUICK = ["demo", "--steps", "10"]

with_affinity = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs pinning")


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(model, "CPU_SIZE", SMALL)
    monkeypatch.setattr(model, "ACCELERATOR_SIZE", SMALL)


@pytest.fixture
def one_accelerator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)


@pytest.fixture
def children(monkeypatch):
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    return started


@pytest.fixture
def cores():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    return os.sched_getaffinity(0)


def test_several_accelerators_are_used_and_the_slow_one_gets_less(small, children, capsys):
    simgpu.repeatable_time(True)
    simgpu.configure(3, slowdown=100)
    assert main(["demo", "--steps", "12"]) == 0
    printed = capsys.readouterr()
    equal, balanced = check_demo(printed.out, "SIM")
    assert equal.split == (8, 8, 8, 8)
    assert balanced.split[3] < 8
    assert all(f"sim:{index}" in printed.out for index in range(4))
    assert "Reduction:   torch twin" in printed.out
    assert "12 in each run, of which the last 7 are timed" in printed.out
    assert "100%" in printed.err
    assert not children


def test_both_runs_follow_the_bare_module(rig):
    text = model.read_text()
    runs = training.start_runs(text, SMALL, [rig.device(0), rig.device(1)])
    bare = copy.deepcopy(runs[0].model.module).cpu()
    training.take_turns(runs, 7, 3, float("inf"))
    optimizer, expected = torch.optim.AdamW(bare.parameters()), []
    for step in range(7):
        optimizer.param_groups[0]["lr"] = SMALL.learning_rate * (0.1 + 0.09 * step)
        passages, target = model.draw_batch(text, 16, SMALL.context, step)
        loss = model.next_byte_loss(bare(passages), target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    for run in runs:
        same(torch.tensor(run.losses), torch.tensor(expected), 1e-4)


@pytest.mark.parametrize(("error", "printed"), [(0.25, "2.5e-01"), (float("nan"), "nan")])
def test_a_gap_anywhere_in_the_curves_is_shown(sim, error, printed):
    rig = devices.Rig([sim.device(0), sim.device(1)], "")
    runs = training.start_runs(model.read_text(), SMALL, rig.devices)
    training.take_turns(runs, 3, 1, float("inf"))
    runs[1].losses[1] += error
    assert f"differ by at most {printed}\n" in summary.results(rig, *runs, 3)


def test_the_model_cannot_see_the_byte_that_it_predicts():
    passages, target = model.draw_batch(model.read_text(), 4, SMALL.context, 0)
    assert torch.equal(passages[:, 1:], target[:, :-1])
    network, changed = model.Transformer(SMALL), passages.clone()
    changed[:, 9] = (changed[:, 9] + 1) % 256
    moved = (network(passages) - network(changed)).abs().amax(dim=(0, 2)) > 1e-6
    assert moved.tolist() == [False] * 9 + [True] * 7


@pytest.mark.parametrize(("arguments", "steps"), [([], 10), (["--steps", "15"], 15)])
def test_the_time_limit_holds_unless_steps_are_given(small, monkeypatch, capsys, arguments, steps):
    monkeypatch.setattr(demo, "_TIME_LIMIT", 0)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    assert main(["demo", *arguments]) == 0
    output = capsys.readouterr().out
    check_demo(output, "SIM")
    assert find(r"(\d+) in each run", output) == (str(steps),)
    assert ("Time ran out" in output) == (not arguments)


@with_affinity
def test_a_failure_ends_the_load_and_restores_the_process(one_accelerator, children, cores):
    threads = torch.get_num_threads()
    with pytest.raises(KeyError), devices.arranged() as rig:
        assert "only one accelerator" in rig.description
        assert [child.poll() for child in children] == [None, None]
        raise KeyError
    assert all(child.returncode is not None for child in children)
    assert (os.sched_getaffinity(0), torch.get_num_threads()) == (cores, threads)


@with_affinity
@pytest.mark.parametrize("obstacle", ["one core", "no such call", "forbidden", "only for children"])
def test_it_says_when_it_cannot_slow_a_worker(
    small, one_accelerator, children, cores, monkeypatch, capsys, obstacle
):
    pin = os.sched_setaffinity

    def refuse(pid, wanted):
        if pid or obstacle == "forbidden":
            raise PermissionError("not permitted")
        pin(pid, wanted)

    if obstacle == "one core":
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {min(cores)})
    elif obstacle == "no such call":
        monkeypatch.delattr(os, "sched_setaffinity")
    else:
        monkeypatch.setattr(os, "sched_setaffinity", refuse)
    assert main(QUICK) == 0
    output = capsys.readouterr().out
    check_demo(output, "CPU")
    assert ("only one core" if obstacle == "one core" else "cannot pin") in output
    assert "Neither worker is slowed" in output
    assert "real load" not in output
    assert all(child.returncode is not None for child in children)


def test_a_python_without_the_text(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pydoc_data.topics", None)
    assert main(QUICK) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "pydoc_data.topics" in line


@pytest.mark.gpu
def test_at_full_size_on_real_gpus(capsys):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert main(QUICK) == 0
    check_demo(capsys.readouterr().out, "GPU")
