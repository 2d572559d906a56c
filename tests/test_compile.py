"""torch.compile inside and outside the wrapper."""

import pytest
import torch
import torch.nn.functional as F
from reference import Around, both_routes, check_call, mlp, rand, same, same_gradients, train, twins
from torch import nn
from torch._dynamo.backends.debugging import aot_eager


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Backend:
    """Runs graphs as they are, and notes the rows of each run."""

    def __init__(self):
        self.graphs, self.rows = 0, []

    def __call__(self, graph, _):
        self.graphs += 1

        def run(*args):
            outputs = graph(*args)
            self.rows.append(len(outputs[0]))
            return outputs

        return run


def in_place(net, backend):
    net.compile(backend=backend)
    return net


def by_forward(net, backend):
    net.forward = torch.compile(net.forward, backend=backend)
    return net


def a_part(net, backend):
    net.net = torch.compile(net.net, backend=backend)
    return net


SPELLINGS = [lambda net, backend: torch.compile(net, backend=backend), in_place, by_forward, a_part]


@both_routes
@pytest.mark.parametrize("spelling", SPELLINGS, ids=["module", "in_place", "forward", "part"])
def test_each_replica_runs_compiled_code(rig, route, spelling):
    net, twin = twins(Around(lambda self, x: self.net(x).sin()))
    backend = Backend()
    model = rig.wrap(spelling(net, backend), loss_fn=nn.MSELoss())
    graphs = []
    for _ in range(4):
        x, y = rand(16, 6), rand(16, 5)
        backend.rows.clear()
        train(model, route, x, target=y)
        F.mse_loss(twin(x), y).backward()
        assert sorted(backend.rows) == [4, 12]
        graphs.append(backend.graphs)
    assert len(set(graphs)) == 1
    same_gradients(net, twin)


@both_routes
def test_traced_backward_and_pooled_batchnorm(rig, route):
    net, twin = twins(nn.Sequential(nn.BatchNorm1d(6), mlp()).double())
    plain = rig.wrap(twin, loss_fn=nn.MSELoss())
    model = rig.wrap(torch.compile(net, backend="aot_eager"), loss_fn=nn.MSELoss())
    for size in (16, 16, 24, 24):
        x, y = rand(size, 6), rand(size, 5)
        same(train(model, route, x, target=y), train(plain, route, x, target=y))
    for ours, theirs in zip(net.parameters(), twin.parameters(), strict=True):
        same(ours.grad, theirs.grad)
    same(net[0].running_var, twin[0].running_var)
    assert net[0].num_batches_tracked.item() == 4


@both_routes
def test_batchnorm_stays_compiled_from_step_to_step(rig, route):
    backend, net = Backend(), Around(lambda self, x: self.net(x), nn.BatchNorm1d(6).double())
    model = rig.wrap(torch.compile(net, backend=backend), loss_fn=nn.MSELoss())
    for _ in range(3):
        backend.rows.clear()
        train(model, route, rand(16, 6), target=rand(16, 6))
        assert sorted(backend.rows) == [4, 12]


def test_four_devices_stay_under_the_recompile_limit(sim):
    backend = Backend()
    model = sim.wrap(torch.compile(mlp(), backend=backend), (0, 1, 2, 3), (5, 4, 3, 2))
    for dtype in (torch.float64, torch.float32):
        for grad in (True, False):
            backend.rows.clear()
            with torch.set_grad_enabled(grad):
                model.to(dtype)(rand(14, 6).to(dtype))
            assert sorted(backend.rows) == [2, 3, 4, 5]


def test_compiling_the_wrapper_itself(rig):
    net, twin = twins(mlp())
    model = torch.compile(rig.wrap(net), backend="eager")
    for _ in range(2):
        check_call(model, twin, rand(16, 6))
    assert model.plan.sizes == (12, 4)


def test_recomputed_micro_batches_run_uncompiled_and_say_so(rig):
    net, twin = twins(mlp())
    model = rig.wrap(torch.compile(net, backend="eager"), max_micro_batch=3)
    with pytest.warns(UserWarning, match="without torch.compile"):
        check_call(model, twin, rand(16, 6))


def tokens(output, y):
    return F.cross_entropy(output, y)


def made_in_forward(output, y):
    return nn.CrossEntropyLoss(label_smoothing=0.1)(output, y) + output.square().mean()


def masked(output, y):
    return (output.square().sum(1) * (y >= 0)).sum() / (y >= 0).sum()


@both_routes
@pytest.mark.filterwarnings("error:The module runs without")
@pytest.mark.parametrize("loss", [tokens, made_in_forward, masked])
def test_a_mean_inside_a_compiled_module_is_exact_and_stays_compiled(rig, route, loss):
    runs = []

    def backend(graph, inputs):
        compiled = aot_eager(graph, inputs)  # autograd sees it as one node
        return lambda *args: runs.append(1) or compiled(*args)

    net, twin = twins(Around(lambda self, x, y: loss(self.net(x), y)))
    model = rig.wrap(torch.compile(net, backend=backend, fullgraph=True))
    for kept in (16, 16, 16, 16, 14, 9):  # no probe sees padding, and the last shard ends up empty
        x, y = rand(16, 6), torch.randint(5, (16,)).masked_fill(torch.arange(16) >= kept, -100)
        runs.clear()
        if route == "call":
            model(x, y).mean().backward()
        else:
            model.forward_backward(x, y)
        twin(x, y).backward()
        same_gradients(net, twin)
        # Two denominators first differ at 14, and that call starts again.
        assert len(runs) == (4 if (loss, kept) == (made_in_forward, 14) else 2)


def test_a_loss_that_the_compiler_hides_runs_uncompiled_and_says_so(sim):
    hidden = torch.compiler.allow_in_graph(lambda output, y: F.cross_entropy(output, y))
    net, twin = twins(Around(lambda self, x, y: hidden(self.net(x), y)))
    x, y = rand(16, 6), torch.randint(5, (16,)).masked_fill(torch.arange(16) > 12, -100)
    with pytest.warns(UserWarning, match="without torch.compile"):
        sim.wrap(torch.compile(net, backend="aot_eager")).forward_backward(x, y)
    twin(x, y).backward()
    same_gradients(net, twin)


def test_cuda_graph_modes_are_refused(rig):
    model = rig.wrap(torch.compile(mlp(), mode="reduce-overhead"))
    with pytest.raises(ValueError, match="max-autotune-no-cudagraphs"):
        model(rand(8, 6))
