"""However a module uses a weight that lives elsewhere, the results are the bare module's."""

import copy

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import Around, both_routes, rand, same, same_gradients, train, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

from balancedp import BalancedDataParallel
from balancedp.comm import link

from .towers import WIDTH, limit, owners, pooled, residual, slow_links, tower

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def each_layer(use):
    def body(self, x):
        for layer in self.net:
            x = x + use(layer, x).tanh() / 4
        return x

    return body


def on_its_own_stream(layer, x):
    if x.device.type == "cpu":
        return layer(x)
    main, side = torch.accelerator.current_stream(x.device), torch.Stream(x.device)
    side.wait_stream(main)
    with side:
        y = layer(x)
    main.wait_stream(side)
    return y + 0


def with_its_own_gradient(layer, x):
    y = layer(x)
    if not torch.is_grad_enabled():
        return y
    (grad,) = torch.autograd.grad(layer(x.new_ones(1, WIDTH)).sum(), layer.weight)
    return y * grad.mean()


def clamped(layer, x):
    layer.weight.data.clamp_(-0.05, 0.05)
    return layer(x)


def replaced(layer, x):
    layer.weight.data = layer.weight.data.clamp(-0.05, 0.05)
    return layer(x)


def by_address(layer, x):
    assert layer.weight.data_ptr()
    return layer(x)


def in_a_kernel(layer, x):
    with torch._C.DisableTorchFunctionSubclass():
        layer.weight.data_ptr()  # as an extension's C++ does
    return layer(x)


USES = {
    "views": lambda layer, x: x @ layer.weight.T.flip(0)[None].squeeze(0),
    "chunks": lambda layer, x: torch.cat([F.linear(x, w) for w in layer.weight.chunk(2)], -1),
    "twice": lambda layer, x: layer(layer(x)) * layer.weight.square().mean(),
    "detached": lambda layer, x: layer(x) + F.linear(x, layer.weight.detach()),
    "values": lambda layer, x: layer(x) * layer.weight[0, :2].tolist()[1],
    "a copy": lambda layer, x: layer(x) + F.linear(x, copy.deepcopy(layer.weight.detach())),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "inner gradient": with_its_own_gradient,
    "clamped": clamped,
    "replaced": replaced,
    "address": by_address,
    "kernel": in_a_kernel,
}


def check_steps(model, twin, route, *, steps=2, tolerance=1e-9):
    for _ in range(steps):
        x, y = rand(8, WIDTH), rand(8, WIDTH)
        expected = F.mse_loss(twin(x), y)
        expected.backward()
        same(train(model, route, x, target=y), expected, tolerance)
        same_gradients(model.module, twin, tolerance)


@both_routes
@pytest.mark.parametrize("use", USES)
def test_uses_in_a_replica(route, use):
    net, twin = twins(tower(each_layer(USES[use]), layers=4))
    slow_links()
    model = pooled(net, loss_fn=F.mse_loss)
    check_steps(model, twin, route)
    assert model.plan.sizes == (6, 2) and owners(net) == {"sim:0", "sim:1"}
    for p, q in zip(net.parameters(), twin.parameters(), strict=True):
        same(p, q, 0)


@pytest.mark.parametrize("use", sorted(USES.keys() - {"kernel"}))
def test_uses_in_the_bare_module(use):
    net, twin = twins(tower(each_layer(USES[use]), layers=4))
    before, x = list(pooled(net).parameters()), rand(3, WIDTH)
    found, expected = net(x.to("sim:0")), twin(x)
    same(found, expected)
    found.sum().backward()
    expected.sum().backward()
    same_gradients(net, twin)
    for p, old, q in zip(net.parameters(), before, twin.parameters(), strict=True):
        assert p is old
        same(p, q, 0)
    assert owners(net) == {"sim:0", "sim:1"}


def test_a_stream_of_the_modules_own():
    net, twin = twins(tower(each_layer(on_its_own_stream), layers=4))
    slow_links()
    x = rand(8, WIDTH)
    with torch.no_grad():
        same(pooled(net)(x), twin(x))


def test_a_write_that_no_probe_saw():
    def body(self, x):
        if x[0, 0] > 100 or x[-1, 0] > 100:
            self.net[1].weight.data.clamp_(-0.01, 0.01)
        return residual(self, x)

    net, twin = twins(tower(body, layers=4))
    model = pooled(net, loss_fn=F.mse_loss)
    check_steps(model, twin, "forward_backward")
    x = rand(8, WIDTH) + 200
    same(model(x), twin(x))
    same(net.net[1].weight, twin.net[1].weight, 0)


def test_a_branch_that_no_probe_took():
    def body(self, x):
        for layer in self.net[:: -1 if x.mean() > 50 else 2]:
            x = x + layer(x).tanh()
        return x

    net, twin = twins(tower(body))
    slow_links()
    limit(3, 3)
    model = pooled(net, loss_fn=F.mse_loss, max_micro_batch=2)
    for shift in (0, 0, 100):
        x, y = rand(8, WIDTH) + shift, rand(8, WIDTH)
        model.forward_backward(x, target=y)
        F.mse_loss(twin(x), y).backward()
        same_gradients(net, twin)  # at first, every other layer has none


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.places = nn.Embedding(64, 64)
        self.words = nn.Embedding(300, 64, padding_idx=0)
        self.attention = nn.MultiheadAttention(64, 2, batch_first=True)
        self.convolution, self.rnn = (
            nn.Conv1d(64, 64, 3, padding=1),
            nn.GRU(64, 64, batch_first=True),
        )
        self.head = nn.Linear(64, 300)
        self.head.weight = self.words.weight

    def forward(self, ids, labels):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        x = self.convolution(self.attention(x, x, x)[0].mT).mT
        return F.cross_entropy(self.head(self.rnn(x)[0]).flatten(0, 1), labels.flatten())


def text():
    ids = torch.randint(9, (6, 5))
    return ids, ids.where(torch.arange(5) <= torch.arange(6)[:, None], -100)


@both_routes
@pytest.mark.parametrize("ids", [(0, 1), (0, 1, 1), ("cpu", 1), (0, "cpu", 1)])
def test_embeddings_attention_convolutions_and_rnns(monkeypatch, route, ids):
    monkeypatch.setattr(link, "CHUNK_BYTES", 40_000)
    net, twin = twins(Language().double())
    slow_links()
    model = pooled(net, ids, [1] * len(ids), max_micro_batch=2)
    net.words.weight.data = net.words.weight.data.to("sim:1")
    for batch in (text(), text()):
        if route == "call":
            model(*batch).mean().backward()
        else:
            model.forward_backward(*batch)
        twin(*batch).backward()
        same_gradients(net, twin)


def test_only_an_embeddings_rows_travel():
    net = Around(lambda self, ids: self.net(ids).sum(), nn.Embedding(10_000, 64))
    model, ids = pooled(net, shares=[1, 1]), torch.randint(10_000, (8, 4))
    model.forward_backward(ids)
    simgpu.reset_stats()
    model.forward_backward(ids)
    assert model.plan.sizes == (4, 4)
    assert all(0 < simgpu.stats(k).bytes_in < 10_000 for k in range(2))


@both_routes
def test_under_autocast_weights_and_gradients_travel_in_half_precision(route):
    net, twin = twins(tower().float())
    model, x = pooled(net, shares=[0, 1], loss_fn=F.mse_loss), rand(8, WIDTH).float()
    x, twin = x.to("sim:1"), twin.to("sim:1")
    remote = sum(p.nbytes for p in net.parameters() if p.device.index == 0)
    for _ in range(3):  # the first two calls are probed
        simgpu.reset_stats()
        with torch.autocast("sim", torch.bfloat16):
            loss = model(x, target=x) if route == "call" else model.forward_backward(x, target=x)
            expected = F.mse_loss(twin(x), x)
        torch.autograd.backward([expected, *[loss] * (route == "call")])
    assert 0.4 * remote < simgpu.stats(1).bytes_out < 0.6 * remote
    assert simgpu.stats(1).bytes_in < (1.1 if route == "call" else 0.6) * remote
    same_gradients(net, twin, 1e-7)


def test_weights_in_half_precision_are_summed_in_full():
    def body(self, x):
        return sum(F.linear(x, layer.weight).sum() for layer in self.net)

    net = tower(body, layers=2).bfloat16()
    model = pooled(net, shares=[1, 1], max_micro_batch=1, reduction="sum")
    x = torch.ones(17, WIDTH, dtype=torch.bfloat16)
    x[0] = 256  # beside which bfloat16 drops a 1
    model.forward_backward(x)
    assert all((layer.weight.grad == 272).all() for layer in net.net)


@pytest.mark.parametrize("cap", [None, 2])
def test_gradients_of_gradients(cap):
    net, twin = twins(tower(layers=4))
    x = rand(8, WIDTH)
    for each, module in (pooled(net, max_micro_batch=cap), net), (twin, twin):
        grads = torch.autograd.grad(each(x).square().sum(), module.parameters(), create_graph=True)
        sum(grad.square().sum().cpu() for grad in grads).backward()
    same_gradients(net, twin, 1e-7)


@both_routes
def test_hooks_get_the_whole_gradient_once(route):
    (net, twin), seen = twins(tower(layers=4)), []
    model = pooled(net, loss_fn=F.mse_loss, max_micro_batch=2)
    for each in (net, twin):
        for layer in each.net:
            layer.weight.register_hook(lambda grad: seen.append(grad) or grad.clamp(-1e-3, 1e-3))
    check_steps(model, twin, route, steps=1)
    assert len(seen) == 8


def test_two_graphs_and_a_backward_pass_that_failed():
    (net, twin), x, z = twins(tower()), rand(8, WIDTH).requires_grad_(), rand(8, WIDTH)
    slow_links()
    loss = (model := pooled(net))(x).sum() * model(z).sum()
    hook = x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.autograd.grad(loss, [x, net.net[0].weight], retain_graph=True)
    hook.remove()
    loss.backward()
    (twin(x).sum() * twin(z).sum()).backward()
    same_gradients(net, twin)


def test_a_step_before_backward_is_refused():
    net = tower(layers=4)
    loss = pooled(net)(rand(8, WIDTH)).sum()
    with torch.no_grad():
        net.net[2].weight.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_a_result_that_is_a_weight_has_memory():
    net = tower(lambda self, x: (residual(self, x), self.net[1].weight.T), layers=4)
    before = net.net[1].weight.T.detach().clone()
    limit(2, 20)
    pooled(net)
    assert net.net[1].weight.device.index == 1
    found = net(rand(2, WIDTH).to("sim:0"))[1]
    net.net[1].weight.data.zero_()
    assert type(found) is torch.Tensor
    same(found, before, 0)


def test_a_compiled_module_runs_eagerly_and_says_so():
    net, twin = twins(tower(layers=4))
    model = pooled(torch.compile(net, backend="eager"), loss_fn=F.mse_loss)
    with pytest.warns(UserWarning, match=r"without torch\.compile.*pool_memory"):
        check_steps(model, twin, "forward_backward")


@pytest.mark.parametrize("room", [4, 40])
def test_a_fixed_split_repeats_bit_for_bit(room):
    net, x, found = tower().float(), rand(12, WIDTH).float(), []
    limit(*[room / 4] * 3)
    model = pooled(net, (0, 1, 2), (1, 1, 1), loss_fn=F.mse_loss, max_micro_batch=1)
    for slow in (0, 1, 2):
        for index in range(3):
            simgpu.configure(index, slowdown=20 * (index == slow))
        model.forward_backward(x, target=x)
        found.append([p.grad.cpu() for p in net.parameters()])
        net.zero_grad()
    assert all(all(map(torch.equal, found[0], other)) for other in found[1:])


@both_routes
def test_torch_has_no_warning_about_the_owners_streams(route):
    net, twin = twins(tower(layers=4))
    torch.set_warn_always(True)  # it would warn only once in a process
    try:
        check_steps(pooled(net, loss_fn=F.mse_loss), twin, route)
    finally:
        torch.set_warn_always(False)


@both_routes
def test_one_body_for_every_kind_of_device(rig, route):
    net, twin = twins(tower())
    devices = [rig.device(0), rig.device(1)]
    model = BalancedDataParallel(
        net, devices, shares=[3, 1], loss_fn=F.mse_loss, max_micro_batch=2, pool_memory=True
    )
    net.net[3].weight.data = net.net[3].weight.data.cpu()
    check_steps(model, twin, route)
