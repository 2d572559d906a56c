"""The CUDA launch code, against a stand-in driver that runs the .cu source on the host."""

import ctypes
import mmap
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from balancedp.reduce import (
    cuda,
    dispatch,
    driver,
    launch,
    limits,
    nvrtc,
    reduction_path,
    weighted_sum,
)

from . import toolchain
from .reference import assert_is_the_sum, make_inputs
from .stand_in import HostCard

pytestmark = pytest.mark.filterwarnings("error")

CPU = torch.device("cpu")
COMPILED = "compiled CUDA kernel (NVRTC, sm_90)"
FAILED = "torch twin (the CUDA kernel failed)"
INVALID_VALUE, OUT_OF_MEMORY = 1, 2


@pytest.fixture
def card(stand_in, serve_cpu_with):
    found = HostCard(ordinal=1)
    serve_cpu_with(cuda.CudaKernel(found))
    return found


def sum_in_place():
    tensors, weights = make_inputs(3, 100, torch.float32)
    sources = [tensor.clone() for tensor in tensors]
    weighted_sum(sources, weights, out=sources[0])
    assert_is_the_sum(sources[0], tensors, weights)


def assert_one_warning_then_the_twin(message):
    with pytest.warns(RuntimeWarning, match=f"torch twin.*{message}") as caught:
        for _ in range(3):
            sum_in_place()
    assert [warning.filename for warning in caught] == [__file__]
    assert reduction_path(CPU) == FAILED


def test_it_is_loaded_and_checked_once_and_leaves_the_random_state_alone(card, stand_in):
    random_state = torch.get_rng_state()
    assert reduction_path(CPU) == COMPILED
    checks = stand_in.launches()
    assert checks >= len(limits.DTYPES)
    sum_in_place()
    sum_in_place()
    assert (stand_in.launches(), stand_in.modules_loaded()) == (checks + 2, 1)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_new_threads_with_no_context_share_one_first_use(card, stand_in):
    def work(_):
        sum_in_place()
        return stand_in.current_context()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [None] * 8
    assert stand_in.last_context() == stand_in.primary_context(1)
    assert stand_in.modules_loaded() == 1


def test_another_current_device_is_guarded_and_restored(card, stand_in):
    stand_in.make_current(stand_in.primary_context(0))
    sum_in_place()
    assert stand_in.last_context() == stand_in.primary_context(1)
    assert stand_in.current_context() == stand_in.primary_context(0)


def test_it_launches_on_the_current_stream_in_that_streams_context(card, stand_in):
    sum_in_place()
    assert stand_in.last_stream() is None
    green = stand_in.new_context(1)
    for context in (stand_in.primary_context(1), green, green):
        card.stream = stand_in.new_stream(context)
        sum_in_place()
        assert (stand_in.last_stream(), stand_in.last_context()) == (card.stream, context)
    assert stand_in.modules_loaded() == 2


def test_a_new_context_at_an_old_address_gets_its_own_module(card, stand_in):
    green = stand_in.new_context(1)
    stand_in.make_current(green)
    sum_in_place()
    stand_in.recreate_at_same_address(green)
    sum_in_place()
    assert (stand_in.last_context(), stand_in.modules_loaded()) == (green, 2)


def test_weights_on_the_device_are_never_read_by_the_host(card, monkeypatch):
    assert reduction_path(CPU) == COMPILED
    tensors, weights = make_inputs(3, 100, torch.float16)
    with monkeypatch.context() as patch:
        for reader in ("item", "tolist", "cpu", "numpy", "__float__", "__bool__"):
            patch.setattr(torch.Tensor, reader, None)
        total = weighted_sum(tensors, torch.tensor(weights))
    assert_is_the_sum(total, tensors, weights)


@pytest.mark.parametrize(
    "call", sorted(driver._ARGUMENT_TYPES.keys() - {"cuGetErrorName", "cuCtxPopCurrent_v2"})
)
def test_every_return_code_is_checked(card, stand_in, call):
    stand_in.make_current(stand_in.primary_context(0))
    if call == "cuStreamGetCtx":
        card.stream = stand_in.new_stream(stand_in.primary_context(1))
    stand_in.fail(call.encode(), INVALID_VALUE)
    assert reduction_path(CPU) == FAILED
    assert_one_warning_then_the_twin(f"{call} returned CUDA_ERROR_INVALID_VALUE")
    assert stand_in.current_context() == stand_in.primary_context(0)


def test_a_launch_that_fails_after_the_check(card, stand_in):
    sum_in_place()
    stand_in.fail(b"cuLaunchKernel", 777)
    assert_one_warning_then_the_twin("cuLaunchKernel returned 777")


def test_a_failure_after_the_launch_is_raised_and_the_sum_not_repeated(card, stand_in):
    sum_in_place()
    stand_in.fail(b"cuCtxPopCurrent_v2", INVALID_VALUE)
    values = torch.ones(4)
    with pytest.raises(RuntimeError, match="cuCtxPopCurrent"):
        weighted_sum([values], [2], out=values)
    assert values.tolist() == [2] * 4


@pytest.mark.parametrize(("dtype", "name"), launch.KERNEL_NAMES.items())
def test_a_wrong_answer_on_first_use(card, stand_in, dtype, name):
    stand_in.ignore_launches_of(name.encode())
    assert_one_warning_then_the_twin(f"{dtype} tensors differs from the twin")


def test_a_card_that_nvrtc_does_not_know(card):
    card.capability = (3, 5)
    assert_one_warning_then_the_twin("not for sm_35")


def test_a_missing_driver(card, monkeypatch, tmp_path):
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "absent.so"))
    assert_one_warning_then_the_twin("absent.so")


def test_a_torch_with_no_nvrtc(card, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(nvrtc, "load_library", nvrtc.load_library.__wrapped__)
    assert_one_warning_then_the_twin("no NVRTC")


def test_a_warning_turned_into_an_error_leaves_out_untouched(card, stand_in):
    stand_in.fail(b"cuInit", INVALID_VALUE)
    values = torch.ones(4)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        weighted_sum([values], [2], out=values)
    assert values.tolist() == [1] * 4


def test_the_check_waits_for_a_graph_capture_to_end(card, stand_in):
    card.capturing = True
    sum_in_place()
    assert stand_in.launches() == 0
    assert reduction_path(CPU) == "torch twin (CUDA kernel not checked yet)"
    card.capturing = False
    assert reduction_path(CPU) == COMPILED


def test_running_out_of_memory_in_the_check_is_not_held_against_the_kernel(card, monkeypatch):
    def no_memory(*args, **kwargs):
        raise torch.OutOfMemoryError

    values = torch.ones(4)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty_like", no_memory)
        assert weighted_sum([values], [2]).tolist() == [2] * 4
    assert reduction_path(CPU) == COMPILED


@pytest.mark.parametrize(("shift", "lanes"), [(0, 8), (1, 1)], ids=["packs", "single elements"])
def test_indices_beyond_32_bits(stand_in, shift, lanes):
    # The pages that one block does not touch are never given memory.
    length, threads, no_reserve = 2**32 + 4096, 256, 0x4000
    memory = mmap.mmap(-1, 4 * length + 16, flags=mmap.MAP_PRIVATE | no_reserve)
    whole = torch.frombuffer(memory, dtype=torch.float16)
    source, out = whole[:length], whole[length + shift :][:length]
    blocks = length // (threads * lanes)
    last = slice(length - threads * lanes, length)
    source[last] = 3
    argument = launch.pack_argument([source], [2.0], out)
    dtype = limits.DTYPES.index(torch.float16)
    stand_in.run_one_block(dtype, *map(ctypes.c_uint, (blocks - 1, blocks, threads)), argument)
    assert (out[last] == 6).all()
    assert out[last.start - 1] == 0


def test_the_path_of_a_cuda_device_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert reduction_path(torch.device("cuda", 0)) == "torch twin (no CUDA device)"


def test_a_card_is_described_by_torch(monkeypatch):
    toolchain.require_nvrtc()
    properties = {1: SimpleNamespace(major=8, minor=6, multi_processor_count=82)}
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.get)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", {1: 1234}.get)
    card = cuda.CudaDevice(1)
    assert (card.device, card.capability) == (torch.device("cuda:1"), (8, 6))
    assert (card.multiprocessors, card.current_stream()) == (82, 1234)


def test_rocm_calls_itself_cuda_but_gets_the_twin(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(dispatch, "_kernels", {})
    path = reduction_path(torch.device("cuda:0"))
    assert path == "torch twin (no kernel for this kind of device)"


def test_a_load_that_finds_no_room_is_repeated_with_an_empty_cache(card, stand_in, monkeypatch):
    stand_in.fail(b"cuModuleLoadData", OUT_OF_MEMORY)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: stand_in.fail(b"", 0))
    sum_in_place()
    assert reduction_path(CPU) == COMPILED
