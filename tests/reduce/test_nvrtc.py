"""The real NVRTC compiles the kernel for every architecture in torch's wheel."""

import re

import pytest
import torch

from balancedp.reduce import launch, nvrtc
from balancedp.reduce.errors import KernelError

from . import toolchain


def wheel_architectures():
    # torch.cuda.get_arch_list() is this list, but is empty without a GPU.
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)() or ""
    return sorted({flag.replace("compute_", "sm_") for flag in flags.split()})


@pytest.fixture(autouse=True)
def nvrtc_is_present():
    toolchain.require_nvrtc()


@pytest.mark.parametrize("architecture", wheel_architectures() or ["none listed"])
def test_it_compiles_for_every_architecture_in_the_wheel(architecture):
    cubin = nvrtc.compile_kernel(architecture)
    assert cubin.startswith(b"\x7fELF")
    assert f"-arch {architecture} ".encode() in cubin
    for name in launch.KERNEL_NAMES.values():
        assert f".text.{name}\0".encode() in cubin


@pytest.mark.parametrize(("dtype", "name"), launch.KERNEL_NAMES.items())
def test_the_generated_code(dtype, name):
    ptx = nvrtc.compile_kernel("sm_80", "PTX").decode()
    (code,) = [entry for entry in ptx.split(".entry ") if entry.startswith(f"{name}(")]
    for access in ("ld", "st"):
        assert re.search(rf"{access}\.global\.(v4\.[fub]32|v2\.[fub]64)", code), "16-byte moves"
    assert not re.search(r"\b(fma|atom|red)\.|\.local|\.ftz|\.nc\b", code)

    tensor = torch.ones(1, dtype=dtype)
    (size,) = re.findall(rf"\.b8 {name}_param_\d+\[(\d+)\]", code)
    assert len(launch.pack_argument([tensor], [1.0], tensor)) == int(size) < 4096


def test_a_card_gets_the_newest_architecture_of_its_own_major_version():
    assert nvrtc.architecture_for(8, 6) == "sm_86"
    assert nvrtc.architecture_for(9, 7) == "sm_90"
    for major in (2, 99):
        with pytest.raises(KernelError, match=f"not for sm_{major}0"):
            nvrtc.architecture_for(major, 0)


def test_a_compile_error_carries_the_log(tmp_path, monkeypatch):
    source = tmp_path / "broken.cu"
    source.write_text("__global__ void kernel() { undeclared_name(); }")
    monkeypatch.setattr(nvrtc, "kernel_source", lambda: source)
    with pytest.raises(KernelError, match=r"NVRTC_ERROR_COMPILATION.*undeclared_name"):
        nvrtc.compile_kernel.__wrapped__("sm_80")
