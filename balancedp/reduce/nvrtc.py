"""This module compiles the CUDA kernel with the NVRTC that torch brings.

It needs no GPU and no toolkit.
"""

import ctypes
import functools
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import torch

from .errors import KernelError

SOURCE_NAME = "weighted_sum.cu"


def kernel_source() -> Path:
    here = Path(__file__).resolve().parent
    shipped = here / SOURCE_NAME
    return shipped if shipped.exists() else here.parents[1] / "csrc" / SOURCE_NAME


def architecture_for(major: int, minor: int) -> str:
    """This picks the newest architecture that NVRTC knows and a card of this capability can run."""
    count = c_int()
    _call("nvrtcGetNumSupportedArchs", byref(count))
    known = (c_int * count.value)()
    _call("nvrtcGetSupportedArchs", known)
    # A cubin runs on later minor versions of its own major version, and on no others.
    usable = [number for number in known if 10 * major <= number <= 10 * major + minor]
    if not usable:
        raise KernelError(
            f"NVRTC compiles for sm_{min(known)} to sm_{max(known)}, but not for sm_{major}{minor}"
        )
    return f"sm_{max(usable)}"


@functools.cache
def compile_kernel(architecture: str, output: str = "CUBIN") -> bytes:
    """The result is the "CUBIN" or the "PTX". Only a cubin loads on a driver older than NVRTC."""
    source, name = kernel_source().read_bytes(), SOURCE_NAME.encode()
    flags = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--fmad=false"]
    program = c_void_p()
    _call("nvrtcCreateProgram", byref(program), source, name, 0, None, None)
    try:
        try:
            _call("nvrtcCompileProgram", program, len(flags), (c_char_p * len(flags))(*flags))
        except KernelError as error:
            log = _fetch(program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
            raise KernelError(f"{error}: {log}") from None
        return _fetch(program, output)
    finally:
        _call("nvrtcDestroyProgram", byref(program))


@functools.cache
def load_library() -> ctypes.CDLL:
    if torch.version.cuda is None:
        raise KernelError("this build of torch has no CUDA, and so no NVRTC")
    major = torch.version.cuda.partition(".")[0]
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    try:
        library = ctypes.CDLL(name)  # torch has usually loaded it
    except OSError:
        library = ctypes.CDLL(str(next(iter(_beside_torch(name)), name)))
    # NVRTC opens this by name and has no search path of its own, so it must be loaded already.
    for builtins in _beside_torch(f"libnvrtc-builtins.so.{major}.*"):
        ctypes.CDLL(str(builtins))
    library.nvrtcGetErrorString.restype = c_char_p
    return library


def _beside_torch(pattern: str) -> list[Path]:
    return sorted(Path(torch.__file__).parents[1].glob(f"nvidia/*/lib/{pattern}"))


def _fetch(program: c_void_p, item: str) -> bytes:
    size = c_size_t()
    _call(f"nvrtcGet{item}Size", program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{item}", program, buffer)
    return buffer.raw


def _call(name: str, *arguments: object) -> None:
    library = load_library()
    status = getattr(library, name)(*arguments)
    if status != 0:
        raise KernelError(f"{name} returned {library.nvrtcGetErrorString(status).decode()}")
