"""Bad input is named, with its values and the fix, before anything is written."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from balancedp.reduce import weighted_sum

A = torch.ones(3)


@pytest.mark.parametrize(
    ("tensors", "weights", "error", "message"),
    [
        ([], [], ValueError, "tensors is empty"),
        (A, [1, 1, 1], TypeError, r"tensors must be a sequence.*is a Tensor.*unbind"),
        (None, [1], TypeError, "tensors must be a sequence.*NoneType"),
        ({A}, [1], TypeError, "tensors must be a sequence.*set"),
        ([[1.0]], [1], TypeError, r"tensors\[0\] must be a tensor, but is a list"),
        ([A, None], [1, 1], TypeError, r"tensors\[1\] must be a tensor, but is a NoneType"),
        ([A.long()], [1], TypeError, r"floating-point.*torch.int64.*\.float\(\)"),
        ([A, A[:1]], [1, 1], ValueError, r"tensors\[1\] has shape \(1,\).*\(3,\)"),
        ([A, A.half()], [1, 1], ValueError, r"tensors\[1\].*float16.*\.to\(torch.float32\)"),
        ([A, A.to("meta")], [1, 1], ValueError, r"tensors\[1\] is on device meta.*\.to\('cpu'\)"),
        ([A, A.to_sparse()], [1, 1], ValueError, r"tensors\[1\].*sparse_coo.*to_dense"),
        ([A, A], [1], ValueError, "weights has length 1, but tensors has length 2"),
        ([A], 0.5, TypeError, "weights must be a sequence.*0.5"),
        ([A], {0: 0.5}, TypeError, "weights must be a sequence.*0.5"),
        ([A, A], [1, "2"], TypeError, r"weights\[1\] must be a real number, but is '2'"),
        ([A], [1j], TypeError, r"weights\[0\] must be a real number, but is 1j"),
        ([A], [A[0]], TypeError, r"weights\[0\].*torch.stack"),
        ([A, A], A, ValueError, r"weights has shape \(3,\).*\(2,\)"),
        ([A], A[0], ValueError, r"weights has shape \(\).*\(1,\)"),
        ([A], torch.tensor([1j]), TypeError, "weights must be real.*complex64"),
    ],
)
def test_bad_tensors_or_weights_leave_out_untouched(tensors, weights, error, message):
    out = torch.full((3,), 7.0)
    with pytest.raises(error, match=message):
        weighted_sum(tensors, weights, out=out)
    assert (out.tolist(), out._version) == ([7, 7, 7], 0)


@pytest.mark.parametrize(
    ("make_out", "message"),
    [
        (lambda: torch.zeros(4), r"out has shape \(4,\).*\(3,\)"),
        (lambda: torch.zeros(3).double(), "out has dtype torch.float64.*float32"),
        (lambda: torch.zeros(1).expand(3), r"out has.*strides \(0,\).*share memory"),
        (lambda: torch.zeros(3, requires_grad=True), "out is a leaf.*no_grad"),
        (torch.inference_mode()(lambda: torch.zeros(3)), "out was made in inference mode"),
    ],
)
def test_a_bad_out_is_left_untouched(make_out, message):
    out = make_out()
    with pytest.raises(ValueError, match=message):
        weighted_sum([A], [2], out=out)
    assert not out.any()


def test_out_of_the_wrong_kind():
    with pytest.raises(TypeError, match="out must be a tensor, but is a ndarray"):
        weighted_sum([A], [2], out=np.zeros(3))
    with pytest.raises(ValueError, match="out is on device meta"):
        weighted_sum([A], [2], out=A.to("meta"))


@pytest.mark.parametrize(
    "weights",
    [(1, 2), range(1, 3), np.array([1, 2], np.float32), [True, np.int64(2)], [Fraction(3), 0.0]],
)
def test_any_sequence_of_real_numbers_will_do(weights):
    assert weighted_sum((A for _ in range(2)), weights).tolist() == [3, 3, 3]
