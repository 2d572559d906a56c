"""What works under DistributedDataParallel still works."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed.nn
from reference import Around, both_routes, mlp, rand, same, same_gradients, train
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

from .checks import check_loss, count_all_reduces, mine, padded_labels, token_loss, wrapped
from .ranks import on_ranks


@both_routes
@pytest.mark.parametrize("cap", [None, 2])
@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
@on_ranks(2)
def test_a_parameter_that_nobody_uses_keeps_no_gradient(route, option, cap):
    net = mlp()
    net.spare = nn.Parameter(rand(3))
    model, twin = wrapped(net, loss_fn=F.mse_loss, max_micro_batch=cap, **{option: True})
    for sizes in ((9, 4), (13, 0), (9, 4), (0, 13)):
        check_loss(model, twin, route, F.mse_loss, rand(13, 6), rand(13, 5), sizes)


@on_ranks(2)
def test_a_parameter_that_only_an_early_micro_batch_uses():
    def body(self, x):
        rare = x[:, :1] > 5
        return self.net(x) + rare * self.extra if rare.any() else self.net(x)

    net = Around(body)
    net.extra = nn.Parameter(rand(5))
    model, twin = wrapped(net, loss_fn=F.mse_loss, max_micro_batch=2, find_unused_parameters=True)
    x = rand(13, 6)
    x[0, 0] = 6
    check_loss(model, twin, "forward_backward", F.mse_loss, x, rand(13, 5))


@pytest.mark.parametrize(("route", "cap"), [("call", None), ("forward_backward", (2, None))])
@on_ranks(2)
def test_each_bucket_is_reduced_once_and_before_backward_has_ended(route, cap):
    events = []

    def body(self, x):
        hidden = self.net[0](x)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: events.append(len(buckets)))
        return self.net[1:](hidden)

    model, _ = wrapped(Around(body), loss_fn=F.mse_loss, max_micro_batch=cap, bucket_cap_mb=1e-6)
    buckets = count_all_reduces(model)
    for _ in range(3):
        buckets.clear()
        train(model, route, mine(rand(13, 6)), target=mine(rand(13, 5)))
    assert buckets == [0, 1, 2, 3], buckets
    assert events[-1] == 2, events
    with model.no_sync():
        train(model, route, mine(rand(13, 6)), target=mine(rand(13, 5)))
    assert len(buckets) == 4


@both_routes
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("cap", [None, 2])
@on_ranks(2)
def test_checkpointing(route, cap, reentrant):
    def body(self, x):
        return checkpoint(self.net[1:], self.net[0](x), use_reentrant=reentrant)

    model, twin = wrapped(Around(body), loss_fn=token_loss, max_micro_batch=cap)
    for _ in range(2):
        check_loss(model, twin, route, token_loss, rand(13, 7, 6), padded_labels(13, 7))


@both_routes
@pytest.mark.parametrize("cap", [None, 2])
@on_ranks(2)
def test_sparse_gradients_and_hooks_on_an_idle_rank(route, cap):
    net = nn.Sequential(nn.Embedding(9, 6, sparse=True), mlp()).double()
    model, twin = wrapped(net, loss_fn=F.mse_loss, max_micro_batch=cap)
    for each in (net, twin):
        each[1][0].weight.register_hook(lambda grad: grad * 2)
    for sizes in ((9, 4), (0, 13)):
        check_loss(model, twin, route, F.mse_loss, torch.randint(9, (13,)), rand(13, 5), sizes)


@both_routes
@pytest.mark.parametrize("sizes", [(9, 4), (13, 0)], ids=str)
@pytest.mark.parametrize(("loss", "reduction"), [("labels", "auto"), ("mse", "mean")])
@on_ranks(2)
def test_a_module_that_talks_to_the_other_ranks_is_never_probed(route, sizes, loss, reduction):
    def body(self, x):
        hidden = self.net(x)
        total = hidden.sum(0)
        return hidden - (torch.distributed.nn.all_reduce(total) if self.talks else total) / 13

    net = Around(body)
    net.talks = True
    loss_fn = token_loss if loss == "labels" else F.mse_loss
    model, twin = wrapped(net, loss_fn=loss_fn, reduction=reduction)
    twin.talks = False
    y = padded_labels(13, 7) if loss == "labels" else rand(13, 7, 5)
    for _ in range(2):
        check_loss(model, twin, route, loss_fn, rand(13, 7, 6), y, sizes)


@on_ranks(2)
def test_a_critic_in_its_own_wrapper_inside_the_loss():
    critic, critic_twin = wrapped(mlp(5, 1))
    model, twin = wrapped(mlp(), loss_fn=lambda output: critic(output).mean(), reduction="mean")
    x = rand(13, 6)
    model.forward_backward(mine(x))
    critic_twin(twin(x)).mean().backward()
    same_gradients(model.module, twin)
    for actual, expected in zip(critic.parameters(), critic_twin.parameters(), strict=True):
        same(actual.grad, expected.grad)


@on_ranks(2)
def test_a_batch_that_cannot_be_read_is_weighed_by_loss_count():
    def packed(rows):
        return pack_sequence(list(rows))

    x = rand(13, 3, 6)
    net = Around(lambda self, batch: self.net(batch.data).square().mean())
    model, twin = wrapped(net, loss_count=lambda batch: len(batch.data))
    model(packed(mine(x))).backward()
    twin(packed(x)).backward()
    same_gradients(net, twin)
    with pytest.warns(UserWarning, match=r"PackedSequence.*loss_count"):
        wrapped(copy.deepcopy(twin))[0](packed(mine(x)))


@on_ranks(2)
def test_the_module_itself_runs_and_an_input_that_it_changes_survives_a_second_try(rank):
    def body(self, x):
        self.seen = len(x)
        return self.net(x.mul_(2))

    def loss_fn(output, target):  # only rank 0 has enough samples to see that it couples them
        return (output - target).square().sum().sqrt() if len(output) > 2 else output.mean()

    model, twin = wrapped(Around(body), loss_fn=loss_fn)
    x, y = rand(13, 6), rand(13, 5)
    own = mine(x, (12, 1))
    same(model(own, target=mine(y, (12, 1))), loss_fn(twin(x), y))
    same(own, mine(x, (12, 1)))
    assert model.module.seen == len(own)


@on_ranks(2)
def test_two_calls_before_one_backward():
    model, twin = wrapped(mlp())
    a, b = rand(13, 6), rand(13, 6)
    for _ in range(2):
        F.mse_loss(model(mine(a)), model(mine(b))).backward()
        F.mse_loss(twin(a), twin(b)).backward()
    same_gradients(model.module, twin)


@on_ranks(2)
def test_outputs_without_gradients_need_no_other_rank(rank):
    model, twin = wrapped(mlp(), max_micro_batch=2)
    x = rand(7, 6)
    with torch.no_grad():
        for _ in range(3 * rank):
            same(model(x), twin(x))


@pytest.mark.parametrize("cap", [None, 4])
@on_ranks(2)
def test_autocast(cap):
    model, twin = wrapped(mlp().float(), loss_fn=token_loss, max_micro_batch=cap)
    x, y = rand(13, 7, 6).float(), padded_labels(13, 7)
    with torch.autocast("cpu"):
        loss = model.forward_backward(mine(x), target=mine(y))
        expected = token_loss(twin(x), y)
    expected.backward()
    same(loss, expected, 1e-2)
    same_gradients(model.module, twin, 1e-2)


@on_ranks(2)
def test_an_autocast_in_forward_casts_the_weights_as_they_are_now():
    net = Around(torch.autocast("cpu")(lambda self, x: self.net(x).float()))
    model, _ = wrapped(net.float(), loss_fn=F.mse_loss)
    x, y = rand(13, 6).float(), rand(13, 5).float()
    with torch.autocast("cpu"):
        for _ in range(7):
            for parameter in net.parameters():
                parameter.detach().add_(0.1)
            loss = model.forward_backward(mine(x), target=mine(y))
    same(loss, F.mse_loss(net(x), y), 1e-2)


ran = []  # for each compiled graph that has run, whether it had a layer in it


def backend(graph, example):
    has_layer = any(node.target is nn.functional.linear for node in graph.graph.nodes)
    compiled = torch._dynamo.lookup_backend("aot_eager")(graph, example)
    return lambda *inputs: (ran.append(has_layer), compiled(*inputs))[1]


@both_routes
@pytest.mark.parametrize("where", ["inside", "outside", "in place"])
@on_ranks(2)
def test_torch_compile(where, route):
    net = mlp()
    twin = copy.deepcopy(net)

    ran.clear()
    inner = torch.compile(net, backend=backend) if where == "inside" else net
    cap = 5 if route == "forward_backward" else None
    model, _ = wrapped(inner, loss_fn=nn.MSELoss(), max_micro_batch=cap)
    if where == "in place":
        model.compile(backend=backend)
    model = torch.compile(model, backend=backend) if where == "outside" else model
    check_loss(model, twin, route, nn.MSELoss(), rand(13, 6), rand(13, 5))
    assert any(ran)
    ran.clear()
    net(rand(2, 6))
    assert not ran


@on_ranks(2)
def test_it_is_a_ddp_that_can_be_copied_and_collected():
    model, twin = wrapped(mlp(), loss_fn=nn.MSELoss(), shares=[3, 1])
    assert isinstance(model, DistributedDataParallel)
    assert list(model.state_dict()) == list(DistributedDataParallel(mlp()).state_dict())
    x, y = rand(13, 6), rand(13, 5)
    check_loss(model, twin, "forward_backward", F.mse_loss, x, y)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        check_loss(duplicate, twin, "forward_backward", F.mse_loss, x, y)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@both_routes
@on_ranks(1)
def test_one_rank(route):
    model, twin = wrapped(mlp(), loss_fn=F.mse_loss, max_micro_batch=5)
    check_loss(model, twin, route, F.mse_loss, rand(13, 6), rand(13, 5), (13,))
    assert model.plan.micro_batches == ((5, 4, 4),), model.plan


@on_ranks(2)
def test_options_can_be_read_and_an_assignment_says_that_it_has_no_effect():
    model, twin = wrapped(mlp(), loss_fn=F.mse_loss, max_micro_batch=4)
    assert (model.max_micro_batch, model.loss_fn, model.shares) == (4, F.mse_loss, None)
    with pytest.warns(UserWarning, match="max_micro_batch=2 has no effect.*keeps 4"):
        model.max_micro_batch = 2
    check_loss(model, twin, "forward_backward", F.mse_loss, rand(16, 6), rand(16, 5), (8, 8))
    assert model.plan.micro_batches == ((4, 4), (4, 4))
