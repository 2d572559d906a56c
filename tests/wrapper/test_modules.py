"""The modules that people really have."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from reference import (
    Around,
    Rig,
    both_routes,
    check_call,
    mlp,
    rand,
    same,
    same_gradients,
    train,
    twins,
)
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from .checks import snapshot


def linear():
    return nn.Linear(6, 5).double()


def plain(self, x):
    return self.net(x)


def storing(make, call=lambda self, x: self.stored(x)):
    """A module that keeps `make(module)` in an attribute and runs through it."""
    module = Around(call)
    vars(module)["stored"] = make(module)
    return module


def patched(make):
    module = Around(plain)
    module.forward = make(module, module.forward)
    return module


def decorated(module, forward):
    @functools.wraps(forward)
    def doubled(x):
        return 2 * forward(x)

    return doubled


class Helper:
    """A plain object that runs a part of the module."""

    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net(x)


def tied():
    net = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 5), nn.Linear(5, 5)).double()
    net[3].bias = net[2].bias
    return nn.Sequential(net[0], *net)


def with_parameters(body, **parameters):
    module = Around(body)
    for name, value in parameters.items():
        setattr(module, name, nn.Parameter(value, requires_grad=value.dtype != torch.int64))
    return module


def hooked():
    net = mlp()
    net[0].register_forward_pre_hook(lambda module, args: args[0] * module.bias[0])
    net[2].register_forward_hook(lambda module, args, output: output * net[0].bias[1])
    return net


def slopes(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0][:, :5]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


MODULES = {
    "asks_for_its_parameters": lambda: Around(lambda s, x: s.net(x.to(next(s.parameters())))),
    "reads_its_state_dict": lambda: Around(lambda s, x: s.net(x) * s.state_dict()["net.2.bias"]),
    "skips_a_layer": lambda: Around(lambda s, x: s.net[0](x)[:, :5]),
    "freezes_a_layer": lambda: nn.Sequential(mlp(6, 6).requires_grad_(False), linear()),
    "bound_method": lambda: storing(lambda m: types.MethodType(plain, m)),
    "childs_method": lambda: storing(lambda m: m.net.forward),
    "partial": lambda: storing(lambda m: functools.partial(plain, m)),
    "closure": lambda: storing(lambda m: lambda x: m.net(x)),
    "table_of_methods": lambda: storing(
        lambda m: {"a": m.net.forward}, lambda s, x: s.stored["a"](x)
    ),
    "list_of_layers": lambda: storing(lambda m: [m.net], lambda s, x: s.stored[0](x)),
    "instance_forward": lambda: patched(lambda m, old: types.MethodType(plain, m)),
    "decorated_forward": lambda: patched(decorated),
    "no_grad_forward": lambda: patched(lambda m, old: torch.enable_grad()(old)),
    "ties_weights": tied,
    "hooks": hooked,
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "old_weight_norm": lambda: nn.utils.weight_norm(linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "old_spectral_norm": lambda: nn.utils.spectral_norm(linear()),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.5),
    "checkpoint": lambda: Around(lambda s, x: checkpoint(s.net, x, use_reentrant=False)),
    "reentrant_checkpoint": lambda: Around(
        lambda s, x: checkpoint(s.net[2], s.net[0](x), use_reentrant=True)
    ),
    "sequential_checkpoint": lambda: Around(
        lambda s, x: checkpoint_sequential(s.net, 2, x, use_reentrant=False)
    ),
    "checkpointed_method": lambda: storing(
        lambda m: types.MethodType(plain, m),
        lambda s, x: checkpoint(lambda x: s.stored(x), x, use_reentrant=False),
    ),
    "differentiates_in_forward": lambda: Around(slopes),
    "own_function": lambda: Around(lambda s, x: s.net[2](Reversed.apply(s.net[0](x)))),
    "parameter_list": lambda: Around(
        lambda s, x: sum(x @ w for w in s.net), nn.ParameterList([rand(6, 5), rand(6, 5)])
    ),
    "parameter_dict": lambda: Around(
        lambda s, x: x @ s.net["w"], nn.ParameterDict({"w": rand(6, 5)})
    ),
    "odd_parameters": lambda: with_parameters(
        lambda s, x: (x @ s.turned * s.scalar + s.empty.sum() + s.narrow)[:, s.order],
        turned=rand(5, 6).T,
        scalar=rand(1)[0],
        empty=rand(0, 3),
        narrow=rand(5, 2)[:, 0],
        order=torch.randperm(5),
    ),
    "complex": lambda: with_parameters(
        lambda s, x: (s.net(x) * s.phase.conj() + s.phase).abs(),
        phase=torch.randn(5, dtype=torch.complex128),
    ),
    "scripted": lambda: torch.jit.script(mlp()),
    "traced_child": lambda: Around(plain, torch.jit.trace(mlp(), rand(2, 6))),
    "fx_graph": lambda: torch.fx.symbolic_trace(mlp()),
}


@both_routes
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_module(rig, route, name):
    def build():  # deepcopy would leave closures with the original
        torch.manual_seed(1)
        return MODULES[name]()

    home = rig.device(0)  # CUDA's weight_norm differs from the CPU's by 1e-8
    net, twin = build(), build().to(home)
    model = rig.wrap(net, loss_fn=nn.MSELoss())
    for size in (12, 7):
        x, y = rand(size, 6), rand(size, 5)
        expected = F.mse_loss(twin(x.to(home)), y.to(home))
        expected.backward()
        same(train(model, route, x, target=y), expected)
        assert 0 not in model.plan.sizes
    torch.testing.assert_close(snapshot(net), snapshot(twin), rtol=1e-9, atol=1e-9)


@both_routes
def test_a_plain_object_that_holds_a_layer_works_where_one_device_has_it(route):
    def build():
        torch.manual_seed(1)
        return storing(lambda module: Helper(module.net))

    net, twin = build(), build()
    x, y = rand(12, 6), torch.tensor([0, 1, 2, -100] * 2 + [-100] * 3 + [4])
    F.cross_entropy(twin(x), y).backward()
    train(Rig("cpu").wrap(net, loss_fn=F.cross_entropy), route, x, target=y)
    same_gradients(net, twin)


def test_a_tensor_kept_as_a_plain_attribute(rig):
    net, twin = twins(Around(lambda self, x: self.net(x) + self.offset))
    twin.offset = rand(5)
    net.offset = twin.offset.to(rig.device(0))
    check_call(rig.wrap(net), twin, rand(8, 6))


def test_a_plain_tensor_that_needs_a_gradient(rig):
    net, twin = twins(Around(lambda self, x: self.net(x) * self.gain))
    gain, bare_gain = twins(rand(5).requires_grad_())
    net.gain, twin.gain = gain.exp().to(rig.device(0)), bare_gain.exp()
    check_call(rig.wrap(net), twin, rand(8, 6))
    same(gain.grad, bare_gain.grad)


def test_a_layer_used_on_one_device_only(rig):
    def body(self, x, rare):
        output = self.net[0](x)
        return output + self.net[1](x) * rare.unsqueeze(1) if rare.any() else output

    net, twin = twins(Around(body, nn.ModuleList([mlp(), mlp()])))
    check_call(rig.wrap(net), twin, rand(8, 6), torch.arange(8) == 7)


def test_replicas_see_the_module_as_it_is_now(rig):
    net, twin = twins(Around(lambda self, x: self.net(x) * self.gain))
    net.gain = twin.gain = 1.0
    model, x, head = rig.wrap(net), rand(8, 6), nn.Linear(16, 5).double()
    model(x)
    for module in (net, twin):
        module.gain = 3.0
        module.net[0].weight.data.mul_(0.5)
        module.net[0].bias.requires_grad_(False)
        module.net[2] = twins(head)[1].to(module.net[0].weight.device)
    check_call(model, twin, x)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_with_packing_inside(rig, kind):
    def body(self, x, lengths):
        self.net.flatten_parameters()
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.net(packed)[0], batch_first=True, total_length=4)[0]

    net, twin = twins(Around(body, kind(6, 3, bidirectional=True).double()))
    model = rig.wrap(net)
    for _ in range(2):
        check_call(model, twin, rand(8, 4, 6), torch.tensor([1, 4, 2, 3, 4, 1, 2, 1]))


def test_a_recurrent_layers_state_is_joined_along_its_batch(rig):
    net, twin = twins(nn.GRU(6, 4, num_layers=2, batch_first=True).double())
    x = rand(8, 3, 6)
    for actual, expected in zip(rig.wrap(net)(x), twin(x), strict=True):
        same(actual, expected)


def test_a_transformer_layer_with_both_masks(rig):
    net, twin = twins(nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True).double())
    causal, padding = torch.ones(4, 4).triu(1) > 0, torch.arange(4) > torch.arange(8).view(8, 1)
    model = rig.wrap(net, batch_dims={"src_mask": None})
    check_call(model, twin, rand(8, 4, 6), causal, src_key_padding_mask=padding)


@both_routes
def test_channels_last_parameters_get_channels_last_gradients(rig, route):
    net, twin = twins(nn.Conv2d(3, 4, 3).double().to(memory_format=torch.channels_last))
    x, y = rand(8, 3, 5, 5).contiguous(memory_format=torch.channels_last), rand(8, 4, 3, 3)
    model = rig.wrap(net, loss_fn=nn.MSELoss())
    train(model, route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
    assert net.weight.grad.stride() == twin.weight.grad.stride()


@both_routes
@pytest.mark.parametrize("cap", [None, 3])
@pytest.mark.parametrize("labels", [False, True])
def test_sparse_gradients_stay_sparse(route, cap, labels):
    net, twin = twins(nn.Sequential(nn.Embedding(20, 6, sparse=True).double(), mlp()))
    x = torch.randint(20, (12,))
    loss_fn, y = (F.cross_entropy, x % 5) if labels else (F.mse_loss, rand(12, 5))
    train(Rig("cpu").wrap(net, loss_fn=loss_fn, max_micro_batch=cap), route, x, target=y)
    loss_fn(twin(x), y).backward()
    assert net[0].weight.grad.is_sparse
    same_gradients(net, twin)


def test_a_sparse_buffer_and_a_sparse_input():
    net = Around(lambda self, x: self.net(torch.sparse.mm(self.graph, x.to_dense().T).T))
    net.register_buffer("graph", rand(6, 6).relu().to_sparse())
    net, twin = twins(net)
    check_call(Rig("cpu").wrap(net), twin, rand(8, 6).relu().to_sparse())


@both_routes
def test_a_module_that_clips_its_own_weights(rig, route):
    def body(self, x):
        self.net[0].weight.data.clamp_(-0.1, 0.1)
        return self.net(x)

    net, twin = twins(Around(body))
    x, y = rand(8, 6), rand(8, 5)
    train(rig.wrap(net, loss_fn=nn.MSELoss()), route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
    same(net.net[0].weight, twin.net[0].weight)


@both_routes
@pytest.mark.parametrize("assigned", [False, True])
def test_a_momentum_encoder_moves_once_in_each_call(rig, route, assigned):
    def body(self, x):
        query, key = self.net
        for q, k in zip(query.parameters(), key.parameters(), strict=True):
            if assigned:  # as MoCo writes it
                k.data = 0.5 * k.data + 0.5 * q.data
            else:
                k.data.lerp_(q.data, 0.5)
        return query(x) * key(x)

    net, twin = twins(Around(body, nn.ModuleList([mlp(), mlp().requires_grad_(False)])))
    model, x, y = rig.wrap(net, loss_fn=nn.MSELoss()), rand(8, 6), rand(8, 5)
    for _ in range(2):
        same(train(model, route, x, target=y), F.mse_loss(twin(x), y))


def test_a_cache_in_a_buffer_that_grows(rig):
    def body(self, x):
        if x.shape[1] > self.length:
            self.length = x.shape[1]
            self.register_buffer("cache", torch.arange(self.length).to(x).unsqueeze(1))
        return self.net(x + self.cache[: x.shape[1]])

    net = Around(body)
    net.length = 0
    net.register_buffer("cache", None)
    net, twin = twins(net)
    model = rig.wrap(net)
    for length in (2, 5, 3):
        check_call(model, twin, rand(8, length, 6))
    same(net.cache, twin.cache)


def test_a_view_of_a_buffer_does_not_undo_its_update(rig):
    net = Around(lambda self, x: self.net(x) + 0 * self.net[0].counts.add_(1).sum())
    net.net[0].register_buffer("counts", torch.zeros(3).double())
    model = rig.wrap(net)
    net.net[2].last = net.net[0].counts[2:]
    model(rand(8, 6))
    assert net.net[0].counts.tolist() == [1, 1, 1]


def test_a_module_with_no_parameters(rig):
    x = rand(8, 6)
    same(rig.wrap(nn.Softmax(1))(x), x.softmax(1))


def test_a_wrapper_around_a_wrapper(rig):
    net, twin = twins(mlp())
    check_call(rig.wrap(rig.wrap(net), shares=(1, 2)), twin, rand(9, 6))


def test_a_lazy_module_is_refused_with_the_way_out(rig):
    net = nn.LazyLinear(5, dtype=torch.float64, device=rig.device(0))
    model, x = rig.wrap(net), rand(8, 6)
    with pytest.raises(RuntimeError, match=r"lazy.*model\.module\(x\)"):
        model(x)
    expected = model.module(x.to(rig.device(0)))
    same(model(x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantiz")
def test_a_quantised_module_on_cpu_workers():
    net = torch.ao.quantization.quantize_dynamic(mlp().float())
    x = torch.randn(8, 6)
    # Dynamic quantisation takes its range from the samples at hand.
    with pytest.warns(UserWarning, match="change with the other samples"):
        same(Rig("cpu").wrap(net)(x), torch.cat([net(x[:4]), net(x[4:])]))
