"""Scripts that were written for DDP, on unequal shards."""

import contextlib
import copy
import socket
import threading
import time
import warnings
from signal import SIGINT, raise_signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from reference import Around, both_routes, mlp, rand, same, same_gradients, train
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from balancedp import BalancedDataParallel
from balancedp.distributed import address, channel

from .checks import check_loss, everyones, mine, wrapped
from .ranks import on_ranks
from .test_weights import dice, over_objects, two_means


def over_boxes(output, target):
    """DETR divides by the mean number of boxes on a rank."""
    boxes = (target > 0).sum().double()
    dist.all_reduce(boxes)
    return ((output - target) * (target > 0)).abs().sum() / (boxes / dist.get_world_size())


def times_ranks(output, target):
    return F.mse_loss(output, target) * len(output) * 2


@pytest.mark.parametrize("where", ["script", "module", "call", "forward_backward"])
@on_ranks(2)
def test_reduction_ddp_gives_ddps_gradient(where):
    x, y = mine(rand(13, 6)), mine(rand(13, 5))
    for loss_fn in (over_boxes, times_ranks, over_objects, two_means, dice):
        net = Around(lambda m, x, y, f=loss_fn: f(m.net(x), y)) if where == "module" else mlp()
        stock = DistributedDataParallel(copy.deepcopy(net))
        cap = None if loss_fn is over_boxes or (loss_fn is dice and where == "module") else 4
        given = None if where in ("script", "module") else loss_fn
        model, _ = wrapped(net, reduction="ddp", loss_fn=given, max_micro_batch=cap)
        expected = stock(x, y) if where == "module" else loss_fn(stock(x), y)
        expected.backward()
        if given:
            same(train(model, where, x, target=y), sum(everyones(expected.detach())) / 2)
        else:
            (model(x, y) if where == "module" else loss_fn(model(x), y)).backward()
        same_gradients(net, stock.module)


@both_routes
@on_ranks(2)
def test_under_reduction_ddp_no_sync_waits_for_nobody(rank, route):
    loss_fn = nn.MSELoss(reduction="sum")
    model, twin = wrapped(mlp(), reduction="ddp", loss_fn=loss_fn)
    x, y = rand(13, 6), rand(13, 5)
    for _ in range(2):
        *early, last = zip(mine(x).split(3), mine(y).split(3), strict=True)
        with model.no_sync():
            for inputs, target in early:  # two on one rank, and one on the other
                train(model, route, inputs, target=target)
        train(model, route, last[0], target=last[1])
        (loss_fn(twin(x), y) / 2).backward()
        same_gradients(model.module, twin)


@on_ranks(2)
def test_a_mean_that_the_script_scales_is_exact_without_waiting(rank):
    (model, twin), x, size = wrapped(mlp(), reduction="ddp", shares=[3, 1]), rand(16, 6), 8
    first, last = DataLoader(x, batch_sampler=model.batch_sampler(x, size, drop_last=True))
    if rank:  # it begins only when the other has finished its micro-step
        torch.distributed.barrier()
    with model.no_sync():
        (model(first).square().mean() * len(first) * 2 / size).backward()
    if not rank:
        torch.distributed.barrier()
    (model(last).square().mean() * len(last) * 2 / size).backward()
    (twin(x).square().mean() * 2).backward()
    same_gradients(model.module, twin)


@on_ranks(2)
def test_under_reduction_ddp_a_stand_in_adds_nothing(rank):
    (model, twin), x = wrapped(mlp(), reduction="ddp"), rand(1, 6)
    for context in (model.no_sync, contextlib.nullcontext):
        for batch in DataLoader(x, batch_sampler=model.batch_sampler(x, 4)):
            with context(), said() as seen:
                (model(batch).sum() * 2).backward()
            assert ("stands in" in seen()) == (rank == 1 and context == model.no_sync)
        twin(x).sum().backward()
    same_gradients(model.module, twin)


def test_one_process_refuses_reduction_ddp():
    with pytest.raises(ValueError, match="Only the distributed wrapper takes 'ddp'"):
        BalancedDataParallel(mlp(), reduction="ddp")


@contextlib.contextmanager
def said():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield lambda: "\n".join(str(each.message) for each in seen)


@on_ranks(2)
def test_an_assumed_mean_and_a_rescaled_sum_warn_once():
    def both(module, x):
        rows = module.net(x)
        return {"rows": rows, "mean": rows.mean(), "sum": rows.sum()}

    for key, sizes, reduction, expected in (
        ("rows", (9, 4), "auto", "does not see the loss"),
        ("rows", (6, 6), "auto", None),
        ("rows", (9, 4), "ddp", None),
        ("mean", (9, 4), "auto", None),
        ("sum", (6, 6), "auto", "2 times what DDP gives"),
        ("sum", (9, 4), {"sum": "sum"}, None),
    ):
        model, _ = wrapped(Around(both), reduction=reduction)
        with said() as seen:
            for _ in range(2):
                model(mine(rand(sum(sizes), 6), sizes))[key].mean().backward()
        assert seen().count(expected) == 1 and '"ddp"' in seen() if expected else not seen()


def styled(module, z):
    """The slope depends on the style, which is also an output of its own layer's backward."""
    early = module.net[0](z)
    style = early.tanh()
    image = module.net[2](style * style)
    return image, style, early, image.square().mean()


@pytest.mark.parametrize("by", [["style"], ["early"], ["style", "early", "z"], ["z"]])
@on_ranks(2)
def test_outputs_are_differentiated_by_one_another(by):
    (model, twin), z, noise = wrapped(Around(styled), reduction="mean"), rand(13, 6), rand(13, 5)

    def step(net, z, noise):
        image, style, early, loss = net(z.requires_grad_())
        named = {"style": style, "early": early, "z": z}
        root = (image * image.sin() * noise).sum() + style.cos().sum()
        slopes = torch.autograd.grad(root, [named[name] for name in by], create_graph=True)
        (of_loss,) = torch.autograd.grad(loss * len(z), style, retain_graph=True)
        penalty = sum((slope.norm(dim=1) - 1).square().mean() for slope in slopes)
        (penalty + style.mean() + loss).backward()
        return [*slopes, of_loss]

    for own, whole in zip(step(model, mine(z), mine(noise)), step(twin, z, noise), strict=True):
        same(own, mine(whole))
    same_gradients(model.module, twin)


@both_routes
@pytest.mark.parametrize("when", ["forward", "signal", "backward"])
@on_ranks(2)
def test_an_interrupt_fails_that_step_on_every_rank(rank, route, when):
    def interrupt(*_):
        raise_signal(SIGINT) if when == "signal" else (_ for _ in ()).throw(KeyboardInterrupt)

    def body(module, x):
        output = module.net(x)
        if armed and threading.current_thread() is threading.main_thread():
            output.register_hook(interrupt) if when == "backward" else interrupt()
        return output

    armed, (model, twin) = False, wrapped(Around(body), loss_fn=F.mse_loss)
    x, y = rand(13, 6), rand(13, 5)
    check_loss(model, twin, route, F.mse_loss, x, y)
    armed = rank == 1
    with pytest.raises(
        KeyboardInterrupt if rank else RuntimeError, match=None if rank else "rank 1"
    ):
        train(model, route, mine(x), target=mine(y))
    armed = False
    check_loss(model, twin, route, F.mse_loss, rand(13, 6), y)


@on_ranks(2)
def test_a_rank_that_skips_its_backward_pass_frees_the_others(rank):
    (model, twin), x, y = wrapped(mlp(), loss_fn=F.mse_loss), rand(13, 6), rand(13, 5)
    for _ in range(2):  # DDP rebuilds its buckets
        check_loss(model, twin, "call", F.mse_loss, x, y)
    loss = model(mine(x), target=mine(y))
    with pytest.raises(RuntimeError, match="out of step"):
        model(mine(x), target=mine(y)) if rank else loss.backward()
    check_loss(model, twin, "call", F.mse_loss, x, y)


@on_ranks(2)
def test_an_error_is_raised_while_the_others_wait_in_the_modules_collective(rank):
    def body(module, x):
        if len(x) == 3:
            raise ValueError("a bad sample")
        dist.all_reduce(torch.ones(1))
        return module.net(x)

    model, _ = wrapped(Around(body), reduction="mean")
    model(rand(4, 6)).sum().backward()
    with mock.patch.object(channel, "_GRACE", 0.01), pytest.raises(Exception, match="bad sample"):
        try:
            model(rand(4 - rank, 6))
        finally:
            if rank:  # only now can the other rank leave its collective
                dist.all_reduce(torch.ones(1))
    model(rand(4, 6)).sum().backward()
    same(*everyones(model.module.net[0].weight.grad))


@on_ranks(2)
def test_the_wait_inside_a_reentrant_checkpoint_is_not_compute():
    def body(module, x):
        return checkpoint(module.net, x.clone().requires_grad_(), use_reentrant=True)

    def hook(_, bucket):
        future = torch.futures.Future()

        def finish():
            """DDP cannot end its wait before this, and no timer may run through that."""
            deadline = time.monotonic() + 20
            while timer._open and time.monotonic() < deadline:
                time.sleep(0.001)
            running.append(bool(timer._open))
            future.set_result(bucket.buffer())

        [timer] = model._running().group.backward._clock._timers
        threading.Thread(target=finish).start()
        return future

    running, (model, _) = [], wrapped(Around(body), reduction="mean")
    model.register_comm_hook(None, hook)
    model(mine(rand(13, 6))).sum().backward()
    [(step, _)] = model._running().group._timers
    assert running == [False] and step.backward.complete


@pytest.mark.parametrize("sizes", [(9, 4), (13, 0)])
@on_ranks(2)
def test_a_gathered_loss_pickles_no_large_tensor(sizes):
    model, twin = wrapped(mlp(), loss_fn=dice, reduction="gather")
    x, y, sent = rand(13, 200, 6), rand(13, 200, 5), []
    encode = channel._encode
    with mock.patch.object(channel, "_encode", lambda e: sent.append(encode(e)) or sent[-1]):
        check_loss(model, twin, "forward_backward", dice, x, y, sizes)
    assert max(map(len, sent)) < y[0].nbytes


class Late:
    """The first sample comes after all the others, if the loader lets it."""

    def __len__(self):
        return 16

    def __getitem__(self, k):
        time.sleep(0.1 * (k == 0))
        return k


@on_ranks(2)
def test_a_loader_that_may_reorder_resumes_exactly():
    sampler = wrapped(mlp())[0].batch_sampler(Late(), 4, shuffle=False)
    loader = DataLoader(Late(), batch_sampler=sampler, num_workers=2, in_order=False)
    with pytest.warns(UserWarning, match="in_order=False is ignored"):
        first = next(iter(loader)).tolist()
    sampler.load_state_dict(sampler.state_dict())
    seen = first + [k for shard in sampler for k in shard]
    assert sorted(k for own in everyones(seen) for k in own) == list(range(16))


@pytest.mark.parametrize(
    ("named", "master", "variables", "expected"),
    [
        ("127.0.1.1", "first", {}, [{"hostname": "192.0.2.1"}, {"hostname": "192.0.2.2"}]),
        ("127.0.1.1", "192.0.2.1", {}, [{"hostname": "192.0.2.1"}, {"hostname": "192.0.2.2"}]),
        ("127.0.1.1", "first", {"NCCL_SOCKET_IFNAME": "ib,en"}, [{"interface": "eno1"}] * 2),
        ("127.0.1.1", "first", {"GLOO_SOCKET_IFNAME": "eno1"}, [{}, {}]),
        ("127.0.1.1", "127.0.0.1", {}, [{}, {}]),
        ("192.0.2.9", "first", {}, [{}, {}]),
    ],
)
def test_debian_hosts_listen_where_the_others_can_reach_them(named, master, variables, expected):
    """The network is a mock."""
    store, found = dist.HashStore(), {}
    for rank, host in ((1, "second"), (0, "first")):
        names = {"first": "192.0.2.1", host: named}
        network = mock.MagicMock(AF_INET=socket.AF_INET)
        network.gethostname.return_value = host
        network.getaddrinfo = lambda name, *_, n=names, **__: [
            (0, 0, 0, "", (n.get(name, name), 0))
        ]
        network.if_nameindex.return_value = [(1, "lo"), (2, "eno1")]
        network.socket().__enter__().getsockname.return_value = f"192.0.2.{rank + 1}", 0
        if rank:
            store.set("address/0", "-")
        with (
            mock.patch.object(address, "socket", network),
            mock.patch.dict("os.environ", variables, clear=True),
        ):
            found[rank] = address.gloo_address(store, rank, 2, master)
    assert [found[0], found[1]] == expected
