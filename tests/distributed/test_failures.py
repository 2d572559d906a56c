"""One rank's trouble never hangs the others, and never goes unnoticed."""

import contextlib
import os
import time
from unittest import mock

import pytest
import torch
from memory.scarcity import heavy, limit
from reference import Around, both_routes, mlp, rand, same, same_gradients, train
from torch import nn
from torch.nn import functional as F

from balancedp import BalancedDistributedDataParallel
from balancedp.distributed.channel import Channel

from .checks import check_loss, count_all_reduces, mine, padded_labels, token_loss, wrapped
from .ranks import on_ranks


class Trouble:
    """Fails the passes of more than `fits` samples. In backward, the last layer is done by then."""

    def __init__(self):
        self.arm(None, 0)

    def arm(self, where, fits, error=torch.OutOfMemoryError):
        self.where, self.fits, self.error, self.failures = where, fits, error, 0

    def around(self, net):
        def body(module, x):
            hidden = module.net[:-1](x)
            if len(x) > self.fits and self.where == "forward":
                self._fail()
            if len(x) > self.fits and self.where == "backward" and hidden.requires_grad:
                hidden.register_hook(lambda _: self._fail())
            return module.net[-1](hidden)

        return Around(body, net)

    def _fail(self):
        self.failures += 1
        raise self.error("no luck")


def troubled(net=None, **options):
    """After two steps, so that DDP has given each parameter a bucket of its own."""
    trouble = Trouble()
    model, twin = wrapped(
        trouble.around(net or mlp()), loss_fn=token_loss, bucket_cap_mb=1e-6, **options
    )
    twin.body = lambda module, x: module.net(x)
    x, y = rand(13, 7, 6), padded_labels(13, 7)
    for _ in range(2):
        train(model, "forward_backward", mine(x), target=mine(y))
    model.zero_grad()
    return trouble, model, twin, x, y


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"find_unused_parameters": True},
        {"gradient_as_bucket_view": True},
        {"max_micro_batch": 5},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("route", "where"),
    [("call", "forward"), ("forward_backward", "forward"), ("forward_backward", "backward")],
)
@on_ranks(2)
def test_out_of_memory_on_one_rank_shrinks_only_its_pieces(rank, route, where, options):
    trouble, model, twin, x, y = troubled(**options)
    buckets = count_all_reduces(model)
    trouble.arm(where if rank == 0 else None, 3)
    for _ in range(2):
        buckets.clear()
        check_loss(model, twin, route, token_loss, x, y)
        assert buckets == list(range(len(buckets))), buckets
    assert trouble.failures or rank
    assert max(model.plan.micro_batches[0]) <= 3 and model.plan.micro_batches[1] == (4,)


@on_ranks(2)
def test_recovery_in_backward_keeps_what_has_accumulated(rank):
    trouble, model, twin, x, y = troubled()
    with model.no_sync():
        trouble.arm("backward" if rank else None, 2)
        model.forward_backward(mine(x), target=mine(y))
    trouble.arm(None if rank else "backward", 2)
    model.forward_backward(mine(x), target=mine(y), loss_scale=2)
    (3 * token_loss(twin(x), y)).backward()
    same_gradients(model.module, twin)


@both_routes
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, LookupError])
@on_ranks(2, 3)
def test_an_error_in_forward_reaches_every_rank_and_loses_nothing(rank, route, error):
    net = nn.Sequential(nn.BatchNorm1d(7), *mlp()).double()
    trouble, model, *_, x, y = troubled(net)
    train(model, route, mine(x), target=mine(y))
    model._sync_buffers()  # DDP's own broadcast, which would otherwise come with the failing call
    before = [t.clone() for t in (*net.buffers(), *(p.grad for p in net.parameters()))]
    trouble.arm("forward" if rank == 1 else None, 0, error)
    kind = error if rank == 1 or error is torch.OutOfMemoryError else RuntimeError
    with pytest.raises(kind, match=None if rank == 1 else "rank 1 failed"):
        train(model, route, mine(x), target=mine(y))
    after = [*net.buffers(), *(p.grad for p in net.parameters())]
    assert all(map(torch.equal, before, after))
    trouble.arm(None, 0)
    train(model, route, mine(x), target=mine(y))


@both_routes
@pytest.mark.parametrize("unused", [False, True])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, LookupError])
@on_ranks(2)
def test_an_error_in_backward_reaches_every_rank_and_the_next_step_works(
    rank, route, error, unused
):
    net = mlp()
    net[0].spare = nn.Parameter(rand(3), requires_grad=unused)
    trouble, model, twin, x, y = troubled(net, find_unused_parameters=unused)
    trouble.arm("backward" if rank else None, 0, error)
    kind = error if rank or error is torch.OutOfMemoryError else RuntimeError
    with pytest.raises(kind if rank or route != "call" else RuntimeError):
        train(model, route, mine(x), target=mine(y))
    assert rank or all(p.grad is None for p in net.parameters())
    trouble.arm(None, 0)
    for _ in range(3):
        check_loss(model, twin, route, token_loss, x, y)


@both_routes
@on_ranks(2)
def test_a_parameter_that_one_rank_skips_is_named(rank, route):
    net = Around(lambda self, x: self.net(x) + self.extra if rank else self.net(x))
    net.extra = nn.Parameter(rand(5))
    model, _ = wrapped(net, loss_fn=F.mse_loss)
    with pytest.raises(RuntimeError, match=r"\['extra'\].*find_unused_parameters"):
        for _ in range(2):
            train(model, route, rand(4, 6), target=rand(4, 5))


@both_routes
@on_ranks(2)
def test_a_device_with_little_memory_runs_more_passes(rank, route):
    net = heavy().to("sim:0")
    model, twin = wrapped(net, device_ids=[0], loss_fn=F.mse_loss)
    if rank == 0:
        limit(0, 24)
    x, y = rand(1500, 256), rand(1500, 256)
    for _ in range(2):
        check_loss(model, twin, route, F.mse_loss, x, y, (1000, 500))
    assert len(model.plan.micro_batches[0]) > 1 == len(model.plan.micro_batches[1]), model.plan


@pytest.mark.parametrize(
    ("argument", "values", "message"),
    [
        ("dataset", [range(10), range(11)], r"len\(dataset\): it is 10 on rank 0 and 11 on rank 1"),
        ("global_batch_size", [4, 8], "global_batch_size: it is 4 on rank 0 and 8 on rank 1"),
        ("seed", [0, 1], "seed: it is 0 on rank 0 and 1 on rank 1"),
        ("global_batch_size", [4, 0], "global_batch_size must be at least 1"),
    ],
)
@on_ranks(2)
def test_ranks_that_disagree_on_the_data(rank, argument, values, message):
    model, _ = wrapped(mlp())
    arguments = {"dataset": range(10), "global_batch_size": 4}
    with pytest.raises((ValueError, RuntimeError), match=message):
        model.batch_sampler(**{**arguments, argument: values[rank]})
    assert len(model.batch_sampler(**arguments)) == 3


@on_ranks(2)
def test_ranks_in_different_epochs(rank):
    model, _ = wrapped(mlp())
    sampler = model.batch_sampler(range(40), 4)
    sampler.set_epoch(rank)
    with pytest.raises(RuntimeError, match=r"epoch 0.*epoch 1.*set_epoch"):
        for shard in sampler:
            model(rand(len(shard), 6))


@on_ranks(2)
def test_ranks_that_make_different_calls(rank):
    model, _ = wrapped(mlp())
    with pytest.raises(RuntimeError, match=r"out of step.*no_sync"):  # noqa: SIM117
        with model.no_sync() if rank else contextlib.nullcontext():
            model(rand(4, 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([{"shares": (1, 2)}, {"shares": (2, 1)}], "disagree on shares"),
        ([{"shares": (1, 2, 3)}] * 2, "3 entries.*for 2 ranks. Give one for each rank"),
        ([{}, {"max_micro_batch": 0}], "max_micro_batch must be at least 1"),
        ([{"loss_fn": nn.MSELoss}] * 2, "loss_fn must be a function"),
    ],
)
@on_ranks(2)
def test_bad_options_raise_on_every_rank(rank, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        BalancedDistributedDataParallel(mlp(), **options[rank])


@on_ranks(2)
def test_a_batch_that_is_empty_everywhere_and_join_are_refused():
    model, twin = wrapped(mlp(), loss_fn=F.mse_loss)
    with pytest.raises(ValueError, match="every rank's batch is empty"):
        model.forward_backward(rand(0, 6), target=rand(0, 5))
    with pytest.raises(RuntimeError, match="batch_sampler"), model.join():
        pass
    x, y = rand(13, 6), rand(13, 5)
    same(model(mine(x), target=mine(y)), F.mse_loss(twin(x), y))


@on_ranks(2)
def test_a_rank_that_fails_after_reporting_success_refuses_to_go_on():
    def fail():
        raise torch.OutOfMemoryError("no luck")

    model, _ = wrapped(mlp(), loss_fn=F.mse_loss)
    queue = torch.autograd.Variable._execution_engine.queue_callback
    model.module[0].weight.register_hook(lambda _: queue(fail))
    with pytest.raises(torch.OutOfMemoryError, match="no luck"):
        model.forward_backward(rand(4, 6), target=rand(4, 5))
    torch.distributed.barrier()
    with pytest.raises(RuntimeError, match="after it had told the others"):
        model.forward_backward(rand(4, 6), target=rand(4, 5))


def one_rank_stalls(rank, flag):
    model, _ = wrapped(mlp(), loss_fn=F.mse_loss)
    if rank:
        while not flag.exists():
            time.sleep(0.05)
        return
    try:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"lost another rank.*timeout of 3 s"):
                model.forward_backward(rand(4, 6), target=rand(4, 5))
    finally:
        flag.touch()


def test_a_rank_that_stalls_gives_an_error_after_the_groups_timeout(pool, tmp_path):
    assert pool.run(2, one_rank_stalls, timeout=3, flag=tmp_path / "done") == [None, None]


def one_rank_stalls_under_nccl(rank, flag):
    with mock.patch("torch.distributed.get_backend", return_value="cpu:gloo,cuda:nccl"):
        channel = Channel(torch.distributed.group.WORLD, torch.device("cuda"))
    while rank and not flag.exists():
        time.sleep(0.05)
    if not rank:
        try:
            with pytest.raises(RuntimeError, match=r"lost another rank.*timeout of 2\.7 s"):
                channel.exchange("waiting", None)
        finally:
            flag.touch()


def test_a_stall_raises_before_the_watchdog_of_nccl_would_end_the_process(pool, tmp_path):
    assert pool.run(2, one_rank_stalls_under_nccl, timeout=3, flag=tmp_path / "done") == [None] * 2


def one_dies_and_one_is_late(rank, dead, flag):
    model, _ = wrapped(mlp(), loss_fn=F.mse_loss)
    time.sleep(0 if rank == 0 else 0.5 if rank == dead else 1.5)
    if rank == dead:
        os._exit(0)
    with pytest.raises(RuntimeError, match="lost another rank") as caught:
        model.forward_backward(rand(4, 6), target=rand(4, 5))
    if rank == 0:
        flag.touch()
    while not flag.exists():  # as if it were saving a checkpoint
        time.sleep(0.05)
    return str(caught.value.__cause__)


@pytest.mark.parametrize("dead", [1, 2])
def test_a_survivor_does_not_wait_for_one_that_has_given_up(pool, tmp_path, dead):
    causes = pool.run(3, one_dies_and_one_is_late, timeout=30, dead=dead, flag=tmp_path / "done")
    assert "timed out" not in causes[0].lower()
