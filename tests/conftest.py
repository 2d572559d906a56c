"""Simulated devices for every test, or real ones under `pytest -m gpu`."""

import gc
import os

import pytest
import simgpu
import torch
from hypothesis import HealthCheck, settings
from reference import Rig

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
# A DataLoader's worker crashes if it is the one to collect an earlier test's process group.
os.register_at_fork(before=gc.collect)


def on_real_gpus(config):
    """A process has one kind of accelerator, so real and simulated runs are apart."""
    return config.getoption("markexpr") == "gpu" and torch.cuda.is_available()


def pytest_configure(config):
    if not on_real_gpus(config):
        simgpu.install(4)


def pytest_ignore_collect(collection_path, config):
    return True if on_real_gpus(config) and collection_path.name == "simgpu" else None


def pytest_collection_finish():
    gc.freeze()  # many tests collect garbage, and need not search every library's objects


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """Libraries import much of themselves only when they are used."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not on_real_gpus(item.config):
        pytest.skip("needs a CUDA device and `pytest -m gpu`")


def stop_if_the_context_has_ended(config):
    """After a device-side assert, every later test in this process would fail."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        if hasattr(config, "workerinput"):
            os._exit(1)  # xdist fails this test and starts another worker
        pytest.exit(f"the CUDA context has ended: {error}", returncode=1)


@pytest.fixture(autouse=True)
def fresh_devices(request):
    """Seeds torch, and fails a test in which simulated streams race or a kernel would assert."""
    torch.manual_seed(0)
    if on_real_gpus(request.config):
        yield
        stop_if_the_context_has_ended(request.config)
        return
    simgpu.check_races(True)
    yield
    races, asserts = simgpu.races(), simgpu.take_device_asserts()
    simgpu.repeatable_time(False)
    simgpu.reset()
    assert not races
    assert not asserts, "a kernel met an index out of range, which ends a CUDA context"


@pytest.fixture(params=["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request):
    """One test body for simulated devices, CPU workers and real GPUs."""
    return Rig(request.param)


@pytest.fixture
def float64_on_cuda(request):
    """cuDNN computes float32 as TF32, which is too coarse to compare with a twin on the CPU."""
    before = torch.get_default_dtype()
    if request.node.get_closest_marker("gpu"):
        torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


@pytest.fixture
def sim():
    """For what only the simulator can show or control."""
    return Rig("sim")
