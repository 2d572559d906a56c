"""Builds the native test programs. A missing tool skips a test, except in CI, where it fails it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from balancedp.reduce import cpu, nvrtc
from balancedp.reduce.errors import KernelError

CSRC = Path(__file__).parents[2] / "csrc"
NATIVE = Path(__file__).parent / "native"
COMPILER = os.environ.get("CXX", "g++")
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
SHARED = ["-shared", "-fPIC"]


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test needs {what}")


def require_nvrtc():
    try:
        nvrtc.load_library()
    except (KernelError, OSError) as error:
        require(False, f"the NVRTC of a CUDA build of torch ({error})")


def require_cpu_library():
    require(cpu.LIBRARY.exists(), "the compiled library: install a C++ compiler, then reinstall")


def cuda_headers():
    found = sorted(Path(torch.__file__).parents[1].glob("nvidia/*/include/cuda.h"))
    require(found, "the cuda.h that a CUDA build of torch brings")
    return found[-1].parent


def build(target, *arguments):
    require(shutil.which(COMPILER), "a C++ compiler")
    flags = ["-std=c++17", "-O1", "-pthread", "-ffp-contract=off", f"-I{CSRC}"]
    result = subprocess.run(
        [COMPILER, *flags, *arguments, "-o", target], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return target


def build_with_emulated_avx512(target, *arguments):
    """The CPU library, told that it has AVX-512, with SIMDe in place of those instructions."""
    require(cpu.CpuKernel().instruction_set >= 1, "the compiled library and an AVX2 processor")
    require(shutil.which(COMPILER), "a C++ compiler")
    probe = [COMPILER, "-E", "-xc++", "-include", "simde/simde-arch.h", os.devnull]
    found = subprocess.run(probe, capture_output=True).returncode == 0
    require(found, "SIMDe (Debian's libsimde-dev)")
    emulated = build(
        target.with_name("avx512.o"),
        *["-c", "-fPIC", "-mavx2", "-mf16c", "-include", NATIVE / "emulated_avx512.h"],
        *[flag for flag in arguments if flag in SANITIZE],
        CSRC / "avx512.cpp",
    )
    others = [path for path in CSRC.glob("*.cpp") if path.name != "avx512.cpp"]
    return build(target, "-D__builtin_cpu_supports(feature)=1", emulated, *others, *arguments)
