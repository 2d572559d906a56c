"""Simulated devices for every test, or real ones under `pytest -m gpu`."""

import gc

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


def on_real_gpus(config):
    """A process has one kind of accelerator, so real and simulated runs are apart."""
    return config.getoption("markexpr") == "gpu" and torch.cuda.is_available()


def pytest_configure(config):
    if on_real_gpus(config):
        torch.backends.cudnn.allow_tf32 = False
    else:
        simgpu.install(4)


def pytest_ignore_collect(collection_path, config):
    return True if on_real_gpus(config) and collection_path.name == "simgpu" else None


def pytest_collection_finish():
    gc.freeze()  # many tests collect garbage, and need not search every library's objects


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not on_real_gpus(item.config):
        pytest.skip("needs a CUDA device and `pytest -m gpu`")


@pytest.fixture(autouse=True)
def fresh_devices(request):
    """Seeds torch, and fails a test in which simulated streams race."""
    torch.manual_seed(0)
    if on_real_gpus(request.config):
        yield
        return
    simgpu.check_races(True)
    yield
    races = simgpu.races()
    simgpu.repeatable_time(False)
    simgpu.reset()
    assert not races


@pytest.fixture(params=["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request):
    """One test body for simulated devices, CPU workers and real GPUs."""
    return Rig(request.param)


@pytest.fixture
def sim():
    """For what only the simulator can show or control."""
    return Rig("sim")
