"""Fixtures that put each of weighted_sum's paths behind the public function."""

import pytest
import torch

from balancedp.reduce import cpu, cuda, dispatch, driver, reduction_path

from . import toolchain
from .stand_in import HostCard, open_controls

CPU = torch.device("cpu")
# Only what this processor offers, so that none of them skips.
NATIVE_SETS = cpu.INSTRUCTION_SETS[: cpu.CpuKernel().instruction_set + 1]
PATHS = [
    "twin",
    *NATIVE_SETS,
    "emulated AVX-512",
    "emulated CUDA",
    pytest.param("CUDA", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="session")
def emulated_avx512_library(tmp_path_factory):
    target = tmp_path_factory.mktemp("avx512") / "library.so"
    return toolchain.build_with_emulated_avx512(target, *toolchain.SHARED)


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    toolchain.require_nvrtc()
    return toolchain.build(
        tmp_path_factory.mktemp("driver") / "stand_in.so",
        *toolchain.SHARED,
        f"-I{toolchain.cuda_headers()}",
        toolchain.NATIVE / "stand_in_driver.cpp",
    )


@pytest.fixture
def stand_in(stand_in_library, monkeypatch):
    """The controls of a fresh stand-in driver, which the package now loads as libcuda."""
    monkeypatch.setattr(driver, "LIBRARY", str(stand_in_library))
    controls = open_controls(stand_in_library)
    controls.reset()
    return controls


@pytest.fixture
def serve_cpu_with(monkeypatch):
    return lambda kernel: monkeypatch.setitem(dispatch._kernels, CPU, kernel)


@pytest.fixture(params=PATHS)
def device(request, serve_cpu_with):
    """A device whose sums take one path. A kernel that gives way to the twin fails the test."""
    name, found, kernel = request.param, CPU, None
    if name == "CUDA":
        found = torch.device("cuda", torch.cuda.device_count() - 1)
    elif name == "emulated CUDA":
        request.getfixturevalue("stand_in")
        kernel = cuda.CudaKernel(HostCard())
    elif name == "emulated AVX-512":
        kernel = cpu.CpuKernel(request.getfixturevalue("emulated_avx512_library"))
    elif name != "twin":
        toolchain.require_cpu_library()
        kernel = cpu.CpuKernel()
        kernel.instruction_set = cpu.INSTRUCTION_SETS.index(name)
    serve_cpu_with(kernel)
    yield found
    assert name.removeprefix("emulated ") in reduction_path(found)
    assert reduction_path(found).startswith("compiled") == (name != "twin")


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
