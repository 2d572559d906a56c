"""Whole runs end at the weights that one process reaches."""

import contextlib
import itertools
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from reference import Around, mlp, rand, same, train
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from .checks import check_loss, everyones, padded_labels, token_loss, wrapped
from .ranks import DIED, on_ranks

BATCH, STEPS = 24, 30
LENGTH = 7 * BATCH + 1  # each epoch ends with one sample


class Pace:
    """Makes one rank slower. Sleeping leaves the cores to the others."""

    seconds = 0.0

    @classmethod
    def body(cls, module, x):
        time.sleep(cls.seconds * len(x))
        return module.net(x)


def problem(padded):
    torch.manual_seed(1)
    if padded:
        return TensorDataset(rand(LENGTH, 7, 6), padded_labels(LENGTH, 7)), token_loss
    return TensorDataset(rand(LENGTH, 6), rand(LENGTH, 5)), F.mse_loss


def alone(twin, dataset, loss_fn, accumulate=1):
    optimizer = torch.optim.Adam(twin.parameters(), 0.01)
    orders = (
        torch.randperm(LENGTH, generator=torch.Generator().manual_seed(3 + epoch))
        for epoch in itertools.count()
    )
    batches = (batch for order in orders for batch in order.split(BATCH))
    for step, batch in enumerate(itertools.islice(batches, STEPS * accumulate), 1):
        x, y = dataset[batch]
        loss_fn(twin(x), y).backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


def epochs(sampler, dataset, workers):
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=workers)
    for epoch in itertools.count(sampler.epoch):
        sampler.set_epoch(epoch)
        yield from loader


def same_weights(module, twin):
    for actual, expected in zip(module.parameters(), twin.parameters(), strict=True):
        same(actual, expected)


def thirty_steps(rank, route, padded, accumulate, workers, cap):
    dataset, loss_fn = problem(padded)
    model, twin = wrapped(Around(Pace.body), loss_fn=loss_fn, max_micro_batch=cap)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    sampler, splits = model.batch_sampler(dataset, BATCH, seed=3), set()
    # Ranks may prefetch to different depths.
    batches = epochs(sampler, dataset, workers and 1 + rank % workers)
    for step, (x, y) in enumerate(itertools.islice(batches, STEPS * accumulate), 1):
        # Enough to stand out from the noise of a machine with fewer cores than ranks.
        Pace.seconds = 5e-3 * (rank == (step > STEPS * accumulate // 2))
        last = step % accumulate == 0
        with contextlib.nullcontext() if last else model.no_sync():
            if route == "plain":
                loss_fn(model(x), y).backward()
            else:
                train(model, route, x, target=y)
        if last:
            optimizer.step()
            optimizer.zero_grad()
        splits.add(model.plan.sizes)
    Pace.seconds = 0
    alone(twin, dataset, loss_fn, accumulate)
    same_weights(model.module, twin)
    assert {sum(sizes) for sizes in splits} == {1, BATCH}, splits
    assert len(splits) >= 3, splits


@pytest.mark.parametrize(
    ("route", "padded", "accumulate", "workers", "cap"),
    [
        ("plain", False, 1, 0, None),
        ("plain", False, 2, 2, 5),
        ("call", True, 2, 0, None),
        ("forward_backward", True, 1, 2, None),
        ("forward_backward", True, 2, 1, 5),
    ],
)
@on_ranks(2, 3)
def test_thirty_steps_while_the_split_changes(rank, route, padded, accumulate, workers, cap):
    thirty_steps(rank, route, padded, accumulate, workers, cap)


def resumable(rank, world, path, fatal):
    dataset, loss_fn = problem(padded=True)
    model, twin = wrapped(Around(Pace.body), loss_fn=loss_fn)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    sampler, done = model.batch_sampler(dataset, BATCH, seed=3), 0
    parts = {"model": model, "optimizer": optimizer, "sampler": sampler}
    if os.path.exists(path):
        saved = torch.load(path)
        done = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    Pace.seconds = 1e-3 * (rank == 0)
    for step, (x, y) in zip(range(done + 1, STEPS + 1), epochs(sampler, dataset, 1), strict=False):
        if step == fatal and rank == world - 1:
            for worker in torch.multiprocessing.active_children():
                worker.terminate()
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            model.forward_backward(x, target=y)
        except RuntimeError as error:
            return str(error)
        optimizer.step()
        optimizer.zero_grad()
        if step == 12 and rank == 0:
            torch.save({"step": step, **{k: v.state_dict() for k, v in parts.items()}}, path)
    Pace.seconds = 0
    alone(twin, dataset, loss_fn)
    same_weights(model.module, twin)
    return done


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2)])
def test_a_kill_and_a_resume_on_another_number_of_ranks(pool, tmp_path, before, after):
    path = str(tmp_path / "checkpoint.pt")
    *errors, victim = pool.run(before, resumable, timeout=10, path=path, fatal=15)
    assert victim == DIED
    assert all("has lost another rank" in error for error in errors), errors
    assert pool.run(after, resumable, path=path, fatal=None) == [12] * after


@pytest.mark.parametrize("workers", [0, 2])
@on_ranks(2)
def test_a_faster_rank_gets_more_in_mid_epoch_and_waiting_does_not_count(rank, workers):
    dataset = TensorDataset(rand(64 * 40, 6), rand(64 * 40, 5))
    model, _ = wrapped(Around(Pace.body), loss_fn=F.mse_loss)
    assert model.plan is None and "No call yet" in model.report()
    loader = DataLoader(
        dataset, batch_sampler=model.batch_sampler(dataset, 64), num_workers=workers
    )
    Pace.seconds = (2e-3, 6e-3)[rank]
    for x, y in itertools.islice(loader, 25):
        time.sleep(0.05 * (rank == 0))  # between steps, as logging is
        model.forward_backward(x, target=y)
    Pace.seconds = 0
    assert model.plan.sizes[0] / 64 == pytest.approx(0.75, abs=0.08), model.report()
    assert len(set(everyones(model.plan))) == 1
    assert "own compute time" in model.report() and f"rank {rank} of 2" in model.report()


@pytest.mark.parametrize("crops", [1, 2])
@pytest.mark.parametrize("loading", ["as they come", "ahead"])
@pytest.mark.parametrize("shares", [None, (2, 0, 1)], ids=str)
@on_ranks(3)
def test_stand_ins_have_no_weight(rank, shares, loading, crops):
    dataset = TensorDataset(rand(7, 6), rand(7, 5))
    model, twin = wrapped(mlp(), shares=shares)
    sampler = model.batch_sampler(dataset, 3, shuffle=False)
    batches = DataLoader(dataset, batch_sampler=sampler)
    if loading == "ahead":
        batches = (now for now, _ in itertools.pairwise(itertools.chain(batches, [None])))
    for start, (x, y) in zip((0, 3, 6), batches, strict=True):
        F.mse_loss(model(x.repeat(crops, 1)), y.repeat(crops, 1)).backward()
        whole_x, whole_y = dataset[start : start + 3]
        F.mse_loss(twin(whole_x), whole_y).backward()
        assert sum(model.plan.sizes) == len(whole_x) * crops, model.plan
        if loading != "ahead":
            assert sampler.stand_in == (not model.plan.sizes[rank])
    for actual, expected in zip(model.parameters(), twin.parameters(), strict=True):
        same(actual.grad, expected.grad)


@on_ranks(2)
def test_a_validation_samplers_stand_in_does_not_leak_into_training():
    training, validation = TensorDataset(rand(6, 6)), TensorDataset(rand(5, 6))
    model, _ = wrapped(mlp())
    loaders = [
        DataLoader(d, batch_sampler=model.batch_sampler(d, 4)) for d in (training, validation)
    ]
    for _ in range(2):
        for (x,) in loaders[0]:
            model(x).mean().backward()
        assert model.plan.sizes == (1, 1)
        with torch.no_grad():
            kept = [len(model(x)) * (not loaders[1].batch_sampler.stand_in) for (x,) in loaders[1]]
        assert sum(everyones(sum(kept))) == 5


@on_ranks(2)
def test_batchnorm_gets_no_shard_of_one_sample_and_no_stand_ins_statistics(rank):
    dataset = TensorDataset(rand(7, 6))
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(6), mlp()).double()
    model, _ = wrapped(net, shares=(1, 2))
    for (x,) in DataLoader(dataset, batch_sampler=model.batch_sampler(dataset, 4)):
        model(x).mean().backward()
    assert model.plan.sizes == (0, 3)
    assert net[0].num_batches_tracked == (1 if rank else 0)


@on_ranks(3)
def test_a_group_of_some_of_the_ranks(rank):
    group = dist.new_group([1, 2])
    if rank:
        model, twin = wrapped(mlp(), process_group=group, loss_fn=F.mse_loss, shares=(3, 1))
        dataset = TensorDataset(rand(8, 6), rand(8, 5))
        [(x, y)] = DataLoader(dataset, batch_sampler=model.batch_sampler(dataset, 8))
        same(model.forward_backward(x, target=y), F.mse_loss(twin(dataset[:][0]), dataset[:][1]))
        assert model.plan.sizes == (6, 2)
    dist.barrier()


@on_ranks(2)
def test_report_dict_has_every_ranks_numbers():
    model, twin = wrapped(mlp(), loss_fn=F.mse_loss)
    assert model.report_dict() == {}
    for _ in range(2):  # a step's time travels with the next one
        check_loss(model, twin, "forward_backward", F.mse_loss, rand(13, 6), rand(13, 5))
    found = model.report_dict()
    assert everyones(found) == [found] * 2
    assert (found["rank0/samples"], found["rank1/share"], found["rank1/passes"]) == (9, 4 / 13, 1)
    assert f"{found['rank1/samples_per_second']:,.0f}" in model.report()
    assert min(found["rank0/idle"], found["rank1/idle"]) == 0
