"""Both kernels' sources under AddressSanitizer and UBSan, against the twin.

The .cu file runs over an emulated grid. UBSan stands in for a GPU's fault on a misaligned load.
"""

import itertools
import os
import random
import struct
import subprocess
from dataclasses import dataclass

import pytest
import torch

from balancedp.reduce import cpu, launch, limits

from . import toolchain
from .reference import DTYPES, assert_is_the_sum, make_inputs

LENGTHS = [0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 257, 1025, 4099]


@dataclass
class Case:
    """`Case` in native/sanitized.cpp."""

    tensors: list
    weights: list
    offsets: list
    out_source: int = -1
    overrun: int = 0
    blocks: int = 1
    threads: int = 1
    variant: int = 0

    def encode(self):
        first, count = self.tensors[0], len(self.tensors)
        header = struct.pack(
            "=25q16d",
            *(limits.DTYPES.index(first.dtype), count, first.numel(), self.out_source),
            *(self.overrun, self.blocks, self.threads, self.variant, *self.offsets),
            *self.weights + [0] * (16 - count),
        )
        return header + torch.cat(self.tensors).view(torch.uint8).numpy().tobytes()


def run(program, cases):
    # The leak checker needs ptrace, which containers often forbid, and no kernel allocates.
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    data = b"".join(case.encode() for case in cases)
    return subprocess.run([program], input=data, capture_output=True, env=environment)


def assert_all_right(program, cases):
    result = run(program, cases)
    assert result.returncode == 0, result.stderr.decode()
    found = torch.frombuffer(bytearray(result.stdout), dtype=cases[0].tensors[0].dtype)
    parts = found.split([case.tensors[0].numel() for case in cases])
    for part, case in zip(parts, cases, strict=True):
        assert_is_the_sum(part, case.tensors, case.weights)


def make_cases(dtype, offset_step):
    """Each length at each shared offset within 16 bytes, and at offsets that differ."""
    rng, cases = random.Random(0), []
    shared = [*range(0, 16, max(offset_step, 2)), None, None]
    for index, (length, offset) in enumerate(itertools.product(LENGTHS, shared)):
        count = index % 16 + 1
        offsets = [rng.randrange(0, 64, offset_step) for _ in range(17)]
        cases.append(
            Case(
                *make_inputs(count, length, dtype, seed=index, specials=True),
                offsets if offset is None else [offset] * 17,
                out_source=rng.choice([-1, rng.randrange(count)]),
            )
        )
    return cases


@pytest.fixture(scope="module")
def cuda_program(tmp_path_factory):
    target = tmp_path_factory.mktemp("sanitized") / "cuda"
    source = toolchain.NATIVE / "sanitized.cpp"
    return toolchain.build(target, *toolchain.SANITIZE, "-DEMULATED_GRID", source)


@pytest.fixture(scope="module")
def cpu_program(tmp_path_factory):
    target = tmp_path_factory.mktemp("sanitized") / "cpu"
    source = toolchain.NATIVE / "sanitized.cpp"
    return toolchain.build_with_emulated_avx512(target, *toolchain.SANITIZE, source)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("grid", ["as launched", (1, 1), (3, 5)], ids=str)
def test_cuda_source_on_an_emulated_grid(cuda_program, dtype, grid):
    rng, cases = random.Random(1), make_cases(dtype, dtype.itemsize)
    for case in cases:
        blocks = max(1, launch.block_count(case.tensors[0].nbytes, multiprocessors=1))
        launched = (blocks, launch.THREADS_PER_BLOCK)
        case.blocks, case.threads = launched if grid == "as launched" else grid
        case.variant = rng.randrange(2)
    assert_all_right(cuda_program, cases)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
def test_cpp_source_at_any_byte_offset(cpu_program, dtype, instruction_set):
    rng, cases = random.Random(1), make_cases(dtype, 1)
    for case in cases:
        case.variant = cpu.INSTRUCTION_SETS.index(instruction_set)
        case.threads = rng.choice([1, 1, 2, 5])
    assert_all_right(cpu_program, cases)


@pytest.mark.parametrize("program", ["cuda_program", "cpu_program"])
def test_the_sanitizer_catches_one_element_too_many(program, request):
    case = Case(*make_inputs(2, 33, torch.float16), [0] * 17, overrun=1)
    result = run(request.getfixturevalue(program), [case])
    assert result.returncode != 0
    assert b"AddressSanitizer: heap-buffer-overflow" in result.stderr


def test_the_sanitizer_catches_a_load_that_a_gpu_would_fault_on(cuda_program):
    result = run(cuda_program, [Case(*make_inputs(2, 33, torch.float32), [2] * 17)])
    assert result.returncode != 0
    assert b"misaligned address" in result.stderr
