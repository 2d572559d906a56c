"""cuDNN's attention builds a graph for each shape, and trimming makes many shapes."""

import warnings

import pytest
import torch
from lengths.text import build, padded, tagger
from reference import Rig, train
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def stand_in(query, key, value, *_, **__):
    blanks = [value.new_empty(0) for _ in range(6)]
    return value.clone(), *blanks[:3], 0, 0, *blanks[3:]


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def attention(request):
    """The kind of device, and cuDNN's attention on it."""
    if request.param == "cuda":
        if torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("cuDNN's attention needs compute capability 8")
        yield "cuda", sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(F.scaled_dot_product_attention)
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", stand_in, "PrivateUse1")
        yield "sim", lambda *x: torch.ops.aten._scaled_dot_product_cudnn_attention(*x, None, False)


def wrapped(attention, **options):
    kind, attend = attention

    def body(self, input_ids, number=0, **rest):
        if torch.backends.cuda.cudnn_sdp_enabled():
            attend(*[torch.ones(1, 1, 8, 64, dtype=torch.half, device=input_ids.device)] * 3)
        return tagger(self, input_ids, **rest)

    return Rig(kind).wrap(build(body)[0], (0,), None, **options)


@pytest.mark.parametrize("route", ["call", "forward_backward", "merged", "whole batches"])
@pytest.mark.parametrize("trim", [False, True])
def test_trimming_says_once_how_to_avoid_it(attention, route, trim):
    model = wrapped(attention, trim_padding=trim)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            if route in ("call", "forward_backward"):
                train(model, route, **padded())
            else:
                numbers = (0, 0) if route == "merged" else (0, 1)
                model.forward_backward_many([{**padded(), "number": k} for k in numbers])
    said = [each for each in caught if "enable_cudnn_sdp(False)" in str(each.message)]
    assert len(said) == trim


@pytest.mark.filterwarnings("error::UserWarning")
def test_following_the_advice_ends_the_warning(attention):
    model = wrapped(attention, trim_padding=True)
    with pytest.raises(UserWarning, match="enable_cudnn_sdp"):
        model.forward_backward(**padded())
    assert all(weight.grad is None for weight in model.parameters())
    with sdpa_kernel(SDPBackend.MATH):
        model.forward_backward(**padded())
    assert all(weight.grad is not None for weight in model.parameters())
