"""`report_dict()` has the report's numbers, and torch.profiler sees each phase."""

import json
import math

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import both_routes, mlp, rand, train

from balancedp import BalancedDataParallel
from balancedp.hardware.memory import format_bytes

PHASES = [f"balancedp::{name}" for name in ("split", "send", "compute", "reduce", "commit")]


def wait():
    for index in range(torch.accelerator.device_count()):
        torch.accelerator.synchronize(index)


@both_routes
def test_the_numbers_are_those_of_the_report(sim, route):
    model = sim.wrap(mlp(), loss_fn=F.mse_loss, max_micro_batch=[4, None])
    assert model.report_dict() == {}
    train(model, route, rand(16, 6), target=rand(16, 5))
    rows, found = model.report().splitlines()[1:3], model.report_dict()
    assert all(type(value) in (int, float) and math.isfinite(value) for value in found.values())
    assert json.loads(json.dumps(found)) == found
    for name, row, (samples, passes) in zip(
        ("sim:0", "sim:1"), rows, [(12, 3), (4, 1)], strict=True
    ):
        own = {key.removeprefix(f"{name}/"): v for key, v in found.items() if key.startswith(name)}
        assert (own["samples"], own["share"], own["passes"]) == (samples, samples / 16, passes)
        shown = [f"{own['idle']:.0%}", format_bytes(own["pass_bytes"])]
        assert " ".join(shown) in " ".join(row.split())
        assert own["free_bytes"] == pytest.approx(4 << 30, rel=0.01)


def test_it_never_waits_and_gives_the_latest_finished_speeds(sim):
    simgpu.repeatable_time(True)
    model = sim.wrap(mlp(), loss_fn=F.mse_loss)
    x, y = rand(16, 6).to(sim.device(0)), rand(16, 5).to(sim.device(0))
    for index in (0, 1):
        simgpu.configure(index, slowdown=10)
    for _ in range(5):  # a probe would wait
        model.forward_backward(x, target=y)
    wait()
    finished = model.report_dict()
    assert f"{finished['sim:1/samples_per_second']:,.0f}" in model.report()
    simgpu.configure(1, slowdown=10_000)  # a step now lasts a second or two
    model.forward_backward(x[:8], target=y[:8])
    simgpu.reset_stats()
    found = model.report_dict()
    assert [simgpu.stats(index).host_syncs for index in (0, 1)] == [0, 0]
    assert found["sim:1/samples"] == 2
    assert found["sim:1/samples_per_second"] <= finished["sim:1/samples_per_second"]


def test_repeated_and_idle_devices_have_their_own_keys():
    model = BalancedDataParallel(mlp(), ["cpu"] * 3, shares=[3, 0, 1])
    model(rand(8, 6))
    found = model.report_dict()
    assert [found[f"cpu.{k}/samples"] for k in range(3)] == [6, 0, 2]
    assert found["cpu.1/idle"] == 1 and "cpu.1/samples_per_second" not in found


def test_a_sole_device_is_reported_without_timings(sim):
    model = sim.wrap(mlp(), [0], None)
    model(rand(8, 6))
    assert model.report_dict()["sim:0/share"] == 1 and "sim:0/idle" not in model.report_dict()


def profiled(route, **options):
    model = BalancedDataParallel(mlp(), ["cpu", "cpu"], shares=[3, 1], loss_fn=F.mse_loss)
    for _ in range(4):  # the workers exist already, and the next call has no probe
        train(model, route, rand(8, 6), target=rand(8, 5))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options) as run:
        train(model, route, rand(8, 6), target=rand(8, 5))
    return sorted(run.events(), key=lambda event: event.time_range.start)


@both_routes
def test_a_default_trace_has_the_phases_in_order(route):
    labels = [event.name for event in profiled(route) if event.name in PHASES]
    assert labels == PHASES + ["balancedp::reduce"] * (route == "call")  # again in backward


@both_routes
def test_a_trace_of_all_threads_has_each_workers_operations(route):
    config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    events = profiled(route, experimental_config=config)
    for index in (0, 1):
        [label] = [event for event in events if event.name == f"balancedp::worker {index}"]
        assert "aten::linear" in [child.name for child in label.cpu_children]
