"""The C++ library: loading, the choice of instructions, odd addresses, threads and fork."""

import ctypes
import platform
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from balancedp.reduce import cpu, reduction_path, twin, weighted_sum

from . import toolchain
from .reference import DTYPES, assert_is_the_sum, make_inputs

CPU = torch.device("cpu")


@pytest.fixture
def kernel(serve_cpu_with):
    toolchain.require_cpu_library()
    loaded = cpu.CpuKernel()
    serve_cpu_with(loaded)
    return loaded


def test_it_picks_the_instructions_that_torch_picks(kernel):
    offered = {"AVX512": "AVX-512", "AVX2": "AVX2"}
    best = offered.get(torch.backends.cpu.get_cpu_capability(), "portable")
    assert reduction_path(CPU) == reduction_path("cpu") == f"compiled C++ kernel ({best})"


def test_the_installed_library_holds_real_avx512_code(kernel):
    toolchain.require(platform.machine() == "x86_64", "an x86-64 processor")
    listing = subprocess.check_output(["objdump", "-d", cpu.LIBRARY], text=True)
    wide = {line.split("\t")[2].split()[0] for line in listing.splitlines() if "%zmm" in line}
    assert {"vmulps", "vmulpd", "vcvtph2ps", "vcvtps2ph", "vpmovdw"} <= wide
    assert "vfmadd" not in listing


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_addresses_that_are_not_a_multiple_of_the_element_size(kernel, dtype):
    tensors, weights = make_inputs(3, 301, dtype)
    sources = []
    for offset, tensor in zip((1, 3, 5), tensors, strict=True):
        memory = bytearray(offset) + tensor.view(torch.uint8).numpy().tobytes()
        sources.append(torch.frombuffer(memory, dtype=dtype, offset=offset))
    weighted_sum(sources, weights, out=sources[1])
    assert_is_the_sum(sources[1].view(torch.uint8).clone().view(dtype), tensors, weights)


@pytest.mark.parametrize(
    ("allowed", "length", "used"), [(1, 1 << 22, 1), (3, 1 << 22, 3), (8, 1 << 20, 2), (8, 999, 1)]
)
def test_threads_follow_torch_and_the_size(kernel, threads, allowed, length, used):
    calls, real = [], kernel._sum
    kernel._sum = lambda *arguments: calls.append(arguments[-1]) or real(*arguments)
    ones = torch.ones(length)
    threads(allowed)
    assert (weighted_sum([ones, ones], [1, 2]) == 3).all()
    assert calls == [used]


def test_calls_from_several_threads_at_once(kernel):
    inputs = [make_inputs(k + 1, 50_001, DTYPES[k % 4], seed=k) for k in range(6)]
    expected = [twin.weighted_sum(*pair) for pair in inputs]

    def repeat(k):
        return all(torch.equal(weighted_sum(*inputs[k]), expected[k]) for _ in range(20))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(repeat, range(6)))


def test_import_is_lazy_and_threaded_sums_survive_a_fork(kernel):
    # NumPy makes and checks the values, since torch's own thread pool does not survive a fork.
    script = """
import os, signal, numpy, torch
from balancedp.reduce import dispatch, weighted_sum
assert not dispatch._kernels and not torch.cuda.is_initialized()
torch.set_num_threads(2)
ones = torch.from_numpy(numpy.ones(1 << 22, "float32"))
def works():
    return bool((weighted_sum([ones, ones], [1, 2]).numpy() == 3).all())
assert works()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if works() else 1)
assert os.wait()[1] == 0
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "change", [{"count": 0}, {"count": 17}, {"length": -1}, {"dtype": 4}, {"set": 3}, {"jobs": 0}]
)
def test_the_library_refuses_bad_arguments(kernel, change):
    values = torch.ones(4)
    pointers = (ctypes.c_void_p * 17)(*[values.data_ptr()] * 17)
    weights = (ctypes.c_double * 17)(*[2.0] * 17)
    good = {"count": 1, "length": 4, "dtype": 0, "set": 0, "jobs": 1}
    assert kernel._sum(values.data_ptr(), pointers, weights, *(good | change).values()) != 0
    assert kernel._sum(values.data_ptr(), pointers, weights, *good.values()) == 0
    assert values.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("state", "summary", "detail"),
    [
        ("missing", "no compiled library", r"no C\+\+ compiler"),
        ("corrupt", "unusable library", "library.so"),
        ("stale", "unusable library", "interface version"),
    ],
)
def test_without_a_usable_library_it_warns_once(
    state, summary, detail, tmp_path, monkeypatch, serve_cpu_with
):
    path = tmp_path / "library.so"
    if state == "corrupt":
        path.write_text("not a library")
    elif state == "stale":
        toolchain.require_cpu_library()
        path = cpu.LIBRARY
        monkeypatch.setattr(cpu, "INTERFACE_VERSION", cpu.INTERFACE_VERSION + 1)
    tensors, weights = make_inputs(2, 10, torch.float32)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        serve_cpu_with(cpu.CpuKernel(path))
        assert reduction_path(CPU) == f"torch twin ({summary})"
    with pytest.warns(RuntimeWarning, match=f"torch twin.*{detail}.*reinstall") as caught:
        for _ in range(3):
            assert_is_the_sum(weighted_sum(tensors, weights), tensors, weights)
    assert [warning.filename for warning in caught] == [__file__]
