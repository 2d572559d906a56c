"""Ranks refuse pool_memory, and divide the optimizer's state with ZeroRedundancyOptimizer."""

import itertools
import weakref

import pytest
import torch
import torch.distributed as dist
from reference import both_routes, mlp, rand, train
from torch.distributed.optim import ZeroRedundancyOptimizer

from balancedp import BalancedDistributedDataParallel

from .checks import everyones, wrapped
from .ranks import on_ranks
from .test_training import BATCH, STEPS, alone, epochs, problem, same_weights


@pytest.mark.parametrize("value", [True, "yes"])
def test_pooling_is_refused_before_a_process_group_is_needed(value):
    assert not dist.is_initialized()
    advice = r"BalancedDataParallel\(module, pool_memory=True\).*ZeroRedundancyOptimizer"
    with pytest.raises(ValueError, match=rf"pool_memory.*got {value!r}: DDP keeps.*{advice}"):
        BalancedDistributedDataParallel(mlp(), pool_memory=value)


@on_ranks(2)
def test_outputs_that_the_script_drops_are_freed_before_backward():
    model, _ = wrapped(mlp(), reduction="mean")
    logits = model(rand(4, 6))
    storage, loss = weakref.ref(logits.untyped_storage()), logits.log_softmax(1).mean()
    del logits
    assert storage() is None and loss.requires_grad


@both_routes
@on_ranks(2)
def test_zero_redundancy_ends_at_one_devices_weights_after_a_resume(rank, route, tmp_path):
    dataset, loss_fn = problem(padded=True)
    path, twins, splits = tmp_path / "last.pt", [], set()
    for steps, shares in ((11, [3, 1]), (STEPS - 11, [1, 2])):
        model, twin = wrapped(mlp(), loss_fn=loss_fn, shares=shares, pool_memory=False)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        sampler = model.batch_sampler(dataset, BATCH, seed=3)
        parts = {"model": model, "optimizer": optimizer, "sampler": sampler}
        if twins:
            for name, state in torch.load(path).items():
                parts[name].load_state_dict(state)
        twins.append(twin)
        for x, y in itertools.islice(epochs(sampler, dataset, 0), steps):
            train(model, route, x, target=y)
            optimizer.step()
            optimizer.zero_grad()
            splits.add(model.plan.sizes)
        optimizer.consolidate_state_dict(to=0)
        if rank == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, path)
        dist.barrier()
    alone(twins[0], dataset, loss_fn)
    same_weights(model.module, twins[0])
    assert {(18, 6), (8, 16)} <= splits
    held = everyones(len(optimizer.optim.state))
    assert all(held) and sum(held) == len(list(model.parameters()))
