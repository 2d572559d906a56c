"""cuBLAS and the driver allocate outside torch's cache, and cannot flush it."""

import pytest
import torch
from reference import Around, both_routes, rand, same_gradients, train, twins
from torch import nn
from torch.nn import functional as F

from balancedp import BalancedDataParallel
from balancedp.runtime.replicas import ReplicaSet

CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


class Cache:
    """It holds all of a card's free memory until it is emptied."""

    full = True

    def empty(self):
        self.full = False

    def allocate_beside(self):
        if self.full:
            raise RuntimeError(CUBLAS)


@pytest.fixture
def cache(monkeypatch):
    found = Cache()
    monkeypatch.setattr(torch.accelerator, "empty_cache", found.empty)
    return found


def check(model, twin, route):
    x, y = rand(16, 6), rand(16, 5)
    train(model, route, x, target=y)
    F.mse_loss(twin.net(x), y).backward()
    same_gradients(model.module, twin)


@both_routes
@pytest.mark.parametrize("index", [0, 1], ids=["in the probe", "on a worker"])
def test_a_pass_is_retried_with_an_empty_cache(sim, cache, route, index):
    def body(self, x):
        if x.device.index >= index:
            cache.allocate_beside()
        return self.net(x)

    net, twin = twins(Around(body))
    model = sim.wrap(net, loss_fn=F.mse_loss)
    check(model, twin, route)
    assert model.plan.sizes == (12, 4)


@both_routes
def test_so_is_a_failure_outside_the_passes(sim, cache, route, monkeypatch):
    join = ReplicaSet.join
    monkeypatch.setattr(ReplicaSet, "join", lambda *args: cache.allocate_beside() or join(*args))
    net, twin = twins(Around(lambda self, x: self.net(x)))
    check(sim.wrap(net, loss_fn=F.mse_loss), twin, route)


@both_routes
def test_a_workspace_that_does_not_fit(sim, route):
    def body(self, x):
        if x.device.index == 1 and len(x) > 2:
            raise RuntimeError("FIND was unable to find an engine to execute this computation")
        return self.net(x)

    net, twin = twins(Around(body))
    model = sim.wrap(net, loss_fn=F.mse_loss)
    check(model, twin, route)
    assert model.plan.micro_batches[1] == (2, 2)


@pytest.mark.gpu
def test_a_real_retry_finds_the_idle_blocks_released():
    def body(self, x):
        if len(x) == 12 and not reserved:
            torch.empty(256 << 20, dtype=torch.uint8, device=x.device)
            reserved.append(torch.cuda.memory_reserved(x.device))
            raise RuntimeError(CUBLAS)
        return self.net(x)

    reserved = []
    torch.cuda.empty_cache()
    net, twin = twins(Around(body, nn.Linear(6, 5).double()))
    model = BalancedDataParallel(net.cuda(), [0, 0], shares=(3, 1), loss_fn=F.mse_loss)
    check(model, twin, "forward_backward")
    assert torch.cuda.memory_reserved(0) < reserved[0] - (128 << 20)
