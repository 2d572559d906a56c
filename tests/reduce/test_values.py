"""What the sum is. Each body runs on every path: the twin, each instruction set, and CUDA."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from balancedp.reduce import reduction_path, twin, weighted_sum

from .reference import DTYPES, assert_identical, assert_is_the_sum, at_offset, make_inputs

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
half_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def on(device, tensors):
    return [tensor.to(device, copy=True) for tensor in tensors]


@every_dtype
def test_one_to_sixteen_sources(device, dtype):
    for count in range(1, 17):
        tensors, weights = make_inputs(count, 333, dtype, seed=count, specials=True)
        sources = on(device, tensors)
        assert_is_the_sum(weighted_sum(sources, weights), tensors, weights)
        for source, tensor in zip(sources, tensors, strict=True):
            assert_identical(source, tensor)


@every_dtype
def test_every_short_length_writes_only_its_own_elements(device, dtype):
    tensors, weights = make_inputs(3, 140, dtype)
    sources, total = on(device, tensors), twin.weighted_sum(tensors, weights)
    for length in range(131):
        part = slice(length % 9, length % 9 + length)
        expected = torch.full_like(total, 7)
        room = expected.to(device, copy=True)
        expected[part] = total[part]
        weighted_sum([source[part] for source in sources], weights, out=room[part])
        assert torch.equal(room.cpu(), expected)


@settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    dtype=st.sampled_from(DTYPES),
    length=st.integers(0, 5000),
    offsets=st.lists(st.integers(0, 16), min_size=1, max_size=16),
    alike=st.booleans(),
    target=st.none() | st.integers(0, 15),
    weights_dtype=st.sampled_from([None, torch.float64]),
    seed=st.integers(0, 2**32),
)
def test_any_length_alignment_and_target(
    device, dtype, length, offsets, alike, target, weights_dtype, seed
):
    tensors, weights = make_inputs(len(offsets), length, dtype, seed, specials=True)
    sources = [
        at_offset(tensor, offsets[0] if alike else offset, device)
        for tensor, offset in zip(tensors, offsets, strict=True)
    ]
    out = None if target is None else sources[target % len(sources)]
    given = weights_dtype and torch.tensor(weights, dtype=weights_dtype, device=device)
    result = weighted_sum(sources, weights if given is None else given, out=out)
    assert out is None or result is out
    assert_is_the_sum(result, tensors, weights)


def test_more_elements_than_one_grid_or_slice_covers(device, threads):
    threads(3)
    tensors, weights = make_inputs(2, 1_700_003, torch.float32)
    sources = on(device, tensors)
    weighted_sum(sources, weights, out=sources[1])
    assert torch.equal(sources[1].cpu(), twin.weighted_sum(tensors, weights))


@half_dtypes
def test_every_half_value_is_widened_and_rounded_as_torch_does(device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    # 1.5 and 0.5 make exact ties, and the others reach overflow and the subnormals.
    for weight in (1.0, 1.5, 0.5, -1 / 3, 1 + 2**-8, 1 + 2**-11, 1 + 2**-12, 3e4, 2**-13):
        expected = (values.float() * weight).to(dtype)
        assert_identical(weighted_sum([values.to(device)], [weight]), expected)


@half_dtypes
def test_halves_are_accumulated_in_float32_and_rounded_once(device, dtype):
    eps, largest = torch.finfo(dtype).eps, torch.finfo(torch.float16).max / 2
    ones = torch.ones(70, dtype=dtype, device=device)
    assert weighted_sum([ones] * 9, [1.0] + [eps / 4] * 8).tolist() == [1 + 2 * eps] * 70
    assert torch.equal(weighted_sum([ones * largest] * 2, [4.0, -3.0]), ones * largest)


def test_float64_keeps_the_precision_of_its_weights(device):
    ones = torch.ones(70, dtype=torch.float64, device=device)
    assert weighted_sum([ones, ones], [1 + 2**-50, -1.0]).tolist() == [2**-50] * 70


def test_terms_are_added_in_order_and_unfused(device):
    ones = torch.ones(70, device=device)
    assert weighted_sum([ones] * 3, [2**30, -(2**30), 1]).tolist() == [1] * 70
    assert weighted_sum([ones] * 3, [1, 2**30, -(2**30)]).tolist() == [0] * 70
    # A fused multiply-add would keep the square's last term, 2**-26.
    near = 1 + 2**-13
    assert weighted_sum([ones, ones * near], [-(1 + 2**-12), near]).tolist() == [0] * 70


@every_dtype
@pytest.mark.parametrize(
    ("values", "weights", "expected"),
    [
        ([math.inf, 1], [0.5, 0.5], math.inf),
        ([1, math.inf], [0.5, -0.5], -math.inf),
        ([math.inf, math.inf], [1, -1], math.nan),
        ([1, math.nan], [1, 1], math.nan),
        ([1, math.inf], [1, 0], math.nan),
        ([math.nan, 1], [0, 1], math.nan),
        ([1, 1], [math.nan, 1], math.nan),
        ([1e4, 1], [1e308, 1], math.inf),
        ([-0.0, 0.0], [1, -1], -0.0),
    ],
)
def test_special_values_follow_ieee(device, dtype, values, weights, expected):
    sources = [torch.full((70,), value, dtype=dtype, device=device) for value in values]
    assert_identical(weighted_sum(sources, weights), torch.full((70,), expected, dtype=dtype))


@half_dtypes
def test_a_nan_with_a_full_payload_is_not_rounded_to_zero(device, dtype):
    weight = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32).to(device)
    assert weighted_sum([torch.ones(70, dtype=dtype, device=device)], weight).isnan().all()


@pytest.mark.parametrize("weights_dtype", [*DTYPES, torch.int64], ids=str)
def test_weights_as_a_strided_tensor_of_any_real_dtype(device, weights_dtype):
    tensors, _ = make_inputs(3, 100, torch.float32)
    for home in {device, torch.device("cpu")}:
        weights = torch.tensor([2, 9, -3, 9, 5], dtype=weights_dtype, device=home)[::2]
        assert_is_the_sum(weighted_sum(on(device, tensors), weights), tensors, [2, -3, 5])


def test_weights_may_lie_inside_out(device):
    tensors, _ = make_inputs(2, 9000, torch.float32)
    sources = on(device, tensors)
    weighted_sum(sources, sources[0][-4:-2], out=sources[0])
    assert_is_the_sum(sources[0], tensors, tensors[0][-4:-2].tolist())


@pytest.mark.parametrize("shift", [-100, -1, 1, 100])
def test_out_may_partly_overlap_a_source(device, shift):
    (line, other), weights = make_inputs(2, 1200, torch.float32)
    room = line.to(device, copy=True)
    out = room[100 + shift : 1100 + shift]
    weighted_sum([room[100:1100], other[:1000].to(device)], weights, out=out)
    assert_is_the_sum(out, [line[100:1100], other[:1000]], weights)


def test_channels_last_tensors_use_the_kernel_and_keep_their_format(device, monkeypatch):
    flat, weights = make_inputs(3, 120, torch.float32)
    tensors = [tensor.view(2, 4, 5, 3).permute(0, 3, 1, 2) for tensor in flat]
    with monkeypatch.context() as patch:
        if reduction_path(device).startswith("compiled"):
            patch.delattr(twin, "weighted_sum")
        result = weighted_sum(on(device, tensors), weights)
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert_is_the_sum(result, tensors, weights)


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda t: t[:, :6].contiguous().t(), id="transposed"),
        pytest.param(lambda t: t[:, ::2], id="gapped"),
        pytest.param(lambda t: t[:, :6], id="narrowed"),
        pytest.param(lambda t: t[0, :6].expand(6, 6), id="expanded"),
        pytest.param(lambda t: t[:, :6].contiguous()._neg_view(), id="negated"),
    ],
)
def test_views(device, view):
    flat, weights = make_inputs(2, 72, torch.float32)
    tensors = [view(tensor.view(6, 12)) for tensor in flat]
    a, b = (view(tensor.view(6, 12)) for tensor in on(device, flat))
    plain = [tensor.resolve_neg().contiguous() for tensor in tensors]
    assert_is_the_sum(weighted_sum([a, b], weights), plain, weights)
    assert_is_the_sum(weighted_sum([plain[0].to(device), b], weights), plain, weights)
    out = torch.empty(6, 6, device=device)
    assert_is_the_sum(weighted_sum([a, b], weights, out=out), plain, weights)
    if 0 not in a.stride():
        weighted_sum(on(device, plain), weights, out=a)
        assert_is_the_sum(a.resolve_neg(), plain, weights)


def test_out_may_be_a_source_transposed(device):
    square = torch.arange(400.0).view(20, 20)
    source = square.to(device, copy=True)
    weighted_sum([source], [2], out=source.t())
    assert torch.equal(source.cpu(), 2 * square.t())


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)])
def test_scalars_and_empty_tensors(device, shape):
    ones = torch.ones(shape, device=device)
    assert_identical(weighted_sum([ones, ones], [2, 3]), torch.full(shape, 5.0))


def test_more_than_sixteen_sources(device):
    tensors, weights = make_inputs(40, 100, torch.bfloat16)
    sources = on(device, tensors)
    assert_is_the_sum(weighted_sum(sources, weights, out=sources[-1]), tensors, weights)


def test_writing_out_invalidates_a_graph_that_saved_it(device):
    leaf, saved = torch.ones(5, device=device, requires_grad=True), torch.ones(5, device=device)
    loss = (leaf * saved).sum()
    weighted_sum([saved], [2], out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_and_inference_tensors(device):
    parameter = torch.nn.Parameter(torch.ones(5, device=device))
    with torch.no_grad():
        assert weighted_sum([parameter, parameter], [1, 2], out=parameter) is parameter
    with torch.inference_mode():
        total = weighted_sum([parameter], [2])
        weighted_sum([total, parameter], [1, 1], out=total)
    assert total.tolist() == [9] * 5
