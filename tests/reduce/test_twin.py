"""What no kernel can serve must reach the twin, and come out right."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

from balancedp.reduce import reduction_path, weighted_sum

from .reference import assert_is_the_sum, make_inputs


def combine(a, b):
    return weighted_sum([a, b], [2.0, -3.0])


@pytest.fixture
def pair():
    return torch.tensor([1.0, 2.0, 3.0]), torch.tensor([5.0, 7.0, -1.0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
def test_first_and_second_derivatives_in_tensors_and_weights(dtype, in_place):
    def function(a, b, weights):
        a = a.clone()
        return weighted_sum([a, b], weights, out=a if in_place else None)

    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(size, dtype=kind, generator=generator, requires_grad=True)
        for size, kind in [(4, dtype), (4, dtype), (2, torch.float64)]
    ]
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_only_the_weights_require_grad(pair):
    weights = torch.tensor([2.0, 3.0], requires_grad=True)
    weighted_sum(pair, weights).sum().backward()
    assert weights.grad.tolist() == [6, 11]


def test_overwriting_out_cuts_its_old_history(pair):
    leaf = torch.ones(3, requires_grad=True)
    weighted_sum(pair, [1, 1], out=leaf * 2).sum().backward()
    assert leaf.grad.tolist() == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode(pair):
    a, b = pair
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(combine(forward_ad.make_dual(a, b), b)).tangent
    assert torch.equal(tangent, 2 * b)


def test_vmap(pair):
    a, b = pair
    rows = torch.stack([a, b])
    assert torch.equal(torch.vmap(combine, in_dims=(None, 0))(a, rows), 2 * a - 3 * rows)


def test_batched_gradients_through_a_backward_that_sums():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, grad: weighted_sum([grad, grad], [1, 2]))

    jacobian = torch.autograd.functional.jacobian(Triple.apply, torch.ones(3), vectorize=True)
    assert torch.equal(jacobian, 3 * torch.eye(3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda f, *example: make_fx(f)(*example), id="make_fx"),
        pytest.param(lambda f, *example: torch.jit.trace(f, example), id="jit"),
        pytest.param(lambda f, *_: torch.compile(f, backend="eager", fullgraph=True), id="compile"),
    ],
)
def test_tracers_see_the_sum(pair, trace):
    a, b = pair
    traced = trace(combine, torch.zeros(3), torch.zeros(3))
    assert torch.equal(traced(a, b), 2 * a - 3 * b)


def test_subclasses_keep_their_type_and_behaviour(pair):
    class Tagged(torch.Tensor):
        pass

    a, b = pair
    tagged = combine(a, b.as_subclass(Tagged))
    assert type(tagged) is Tagged
    assert torch.equal(tagged, 2 * a - 3 * b)
    both = combine(TwoTensor(a, b), TwoTensor(b, a))
    assert torch.equal(both.a, 2 * a - 3 * b)
    assert torch.equal(both.b, 2 * b - 3 * a)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_tensors_and_their_lazy_views(dtype):
    z = torch.tensor([1 + 2j, complex(math.inf, 1)], dtype=dtype)
    assert weighted_sum([z, z.conj()], [3, 1]).tolist() == [4 + 4j, complex(math.inf, 2)]
    assert weighted_sum([z.imag, z.conj().imag], [3, 1]).tolist() == [4, 2]
    weighted_sum([z], [2], out=z.conj())
    assert z.tolist() == [2 - 4j, complex(math.inf, -2)]


def test_sparse_tensors(pair):
    a, b = pair
    first = a.to_sparse()
    assert weighted_sum([first, b.to_sparse()], torch.tensor([2, -3]), out=first) is first
    assert torch.equal(first.to_dense(), 2 * a - 3 * b)


def test_float8(pair):
    a, b = (tensor.to(torch.float8_e4m3fn) for tensor in pair)
    total = weighted_sum([a, b], [2, 1])
    assert total.dtype == a.dtype
    assert total.float().tolist() == [7, 11, 5]


def test_meta_tensors(pair):
    total = combine(*(tensor.to("meta") for tensor in pair))
    assert (total.device.type, total.shape) == ("meta", (3,))


@pytest.mark.filterwarnings("error")
def test_another_kind_of_accelerator_uses_the_twin_in_silence():
    device = torch.device("sim", 0)
    tensors, weights = make_inputs(3, 50, torch.float16)
    sources = [tensor.to(device) for tensor in tensors]
    weighted_sum(sources, torch.tensor(weights).to(device), out=sources[0])
    assert_is_the_sum(sources[0], tensors, weights)
    assert reduction_path(device) == "torch twin (no kernel for this kind of device)"
