"""Running out of memory in mid-step."""

import gc
import re

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import Around, both_routes, mlp, rand, same, same_gradients, train, twins
from torch import nn

from .scarcity import MIB, Saboteur, heavy, hungry, limit

retried = pytest.mark.parametrize(
    ("route", "where"),
    [("call", "forward"), ("forward_backward", "forward"), ("forward_backward", "backward")],
)


class Scene:
    """A wrapper whose probes are behind it, and a saboteur that is not yet armed."""

    def __init__(self, rig, route, *, saboteur=None, net=None, shape=(32, 6, 5), **options):
        self.saboteur, self.route = saboteur or Saboteur(), route
        self.net, self.twin = twins(self.saboteur.around(net))
        self.model = rig.wrap(self.net, **{"shares": (1, 1), "loss_fn": nn.MSELoss(), **options})
        self.x, self.y = rand(*shape[:2]), rand(shape[0], shape[2])
        self.expected = F.mse_loss(self.twin(self.x), self.y)
        self.expected.backward()
        for _ in range(4):
            self.step()

    def step(self):
        self.net.zero_grad()
        return train(self.model, self.route, self.x, target=self.y)

    def check(self):
        same(self.step(), self.expected)
        same_gradients(self.net, self.twin)
        return self.model.plan.micro_batches


@retried
@pytest.mark.parametrize("cap", [None, 8])
def test_only_the_failing_devices_pieces_shrink(rig, route, where, cap):
    scene = Scene(rig, route, max_micro_batch=cap)
    before = scene.check()
    scene.saboteur.arm(lambda place, nth, size: place == 1 and size > 2 and where)
    assert scene.check() == (before[0], (2,) * 8)
    failures = scene.saboteur.failures
    assert scene.check() == (before[0], (2,) * 8)
    assert scene.saboteur.failures == failures


@retried
def test_a_failure_after_some_pieces_counts_every_sample_once(rig, route, where):
    scene = Scene(rig, route, max_micro_batch=4)
    scene.saboteur.arm(lambda place, nth, size: (place, nth) == (1, 2) and where)
    assert scene.check() == ((4, 4, 4, 4), (4, 4, 2, 2, 2, 2))


@retried
def test_a_failure_on_the_only_device(rig, route, where):
    scene = Scene(rig, route, device_ids=(0,), shares=None, max_micro_batch=16)
    scene.saboteur.arm(lambda place, nth, size: size > 5 and where)
    assert scene.check() == ((4,) * 8,)


@pytest.mark.parametrize("grad", [True, False])
def test_a_failure_when_the_module_itself_runs_the_batch(rig, grad):
    def body(self, x):
        output = self.net(x)
        if len(x) > self.most:
            raise torch.OutOfMemoryError("out of memory")
        return output

    net, twin = twins(Around(body, nn.BatchNorm1d(6).double()))
    net.most, twin.most, x = 10, 100, rand(32, 6)
    with torch.set_grad_enabled(grad), pytest.warns(UserWarning, match="BatchNorm"):
        rig.wrap(net, (0,), None)(x)
    twin(x)
    for ours, theirs in zip(net.buffers(), twin.buffers(), strict=True):
        same(ours, theirs)


def test_a_failure_in_evaluation(rig):
    scene = Scene(rig, "call")
    with torch.no_grad():
        scene.model(scene.x)
        scene.saboteur.arm(lambda place, nth, size: place == 1 and size > 4 and "forward")
        same(scene.model(scene.x), scene.twin(scene.x))
    assert scene.model.plan.micro_batches == ((16,), (4,) * 4)


SPELLINGS = [
    "CUDA out of memory. Tried to allocate 20.00 MiB.",
    "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
    "CUDA driver error: out of memory",
    "HIP error: out of memory",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`",
    "cuFFT error: CUFFT_ALLOC_FAILED",
    "Triton Error [CUDA]: out of memory",
    "MPS backend out of memory (MPS allocated: 1.00 GB)",
    "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes.",
]


@pytest.mark.parametrize("text", SPELLINGS)
def test_each_spelling_of_out_of_memory(sim, text):
    scene = Scene(sim, "forward_backward", saboteur=Saboteur(lambda: RuntimeError(text)))
    scene.saboteur.arm(lambda place, nth, size: (place, nth) == (1, 0) and "backward")
    assert scene.check() == ((16,), (8, 8))


@retried
@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (RuntimeError, "CUDA error: an illegal memory access was encountered"),
        (RuntimeError, "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
        (RuntimeError, "the replay buffer is out of memory slots"),
        (ValueError, "CUDA out of memory"),
    ],
)
def test_other_errors_are_never_retried(sim, route, where, kind, text):
    scene = Scene(sim, route, saboteur=Saboteur(lambda: kind(text)), max_micro_batch=4)
    scene.saboteur.arm(lambda place, nth, size: (place, nth) == (1, 1) and where)
    with pytest.raises(kind, match=text):
        scene.step()
    assert scene.saboteur.passes[1] == 2
    assert all(p.grad is None for p in scene.net.parameters())
    assert scene.check() == ((4,) * 4,) * 2


@both_routes
@pytest.mark.parametrize("most", [4, 0])
def test_the_cap_grows_back_within_30_steps_of_a_long_shortage(sim, route, most):
    """The device looks nearly full, but what really takes the memory cannot be seen."""
    scene = Scene(sim, route)
    limit(1, 0.04)
    before = scene.check()
    scene.saboteur.arm(lambda place, nth, size: place == 1 and size > most and "forward")
    with pytest.warns(UserWarning, match="left out") if most == 0 else torch.enable_grad():
        for _ in range(80):
            scene.step()
    assert scene.check() != before
    scene.saboteur.arm(lambda place, nth, size: None)
    for _ in range(29):
        scene.step()
    assert scene.check() == before


@both_routes
def test_memory_taken_by_a_neighbour_and_given_back(sim, route):
    net, twin = twins(hungry(16))
    model = sim.wrap(net, shares=(1, 1), loss_fn=nn.MSELoss())
    x, y = rand(32, 256, 6), rand(32, 16)
    for step in range(35):
        if step in (4, 5):
            limit(1, 1.5 if step == 4 else 1024)
        net.zero_grad()
        train(model, route, x, target=y)
        if step == 4:
            assert len(model.plan.micro_batches[0]) == 1 < len(model.plan.micro_batches[1])
            F.mse_loss(twin(x), y).backward()
            same_gradients(net, twin)
    assert model.plan.micro_batches == ((16,), (16,))


@pytest.mark.filterwarnings("error")
def test_the_steps_own_weights_and_sums_do_not_count_twice_after_a_failure(sim):
    limit(1, 17)
    scene = Scene(sim, "forward_backward", net=heavy(), shape=(256, 256, 256), max_micro_batch=32)
    scene.saboteur.arm(lambda place, nth, size: (place, nth) == (1, 1) and "forward")
    assert scene.check()[1] == (32,) + (16,) * 6
    assert scene.check()[1] == (16,) * 8


@pytest.mark.timeout(60)
def test_a_plain_call_does_not_try_the_same_plan_for_ever(sim):
    """Its replicas' weights are gone when it plans again, which is not memory coming back."""
    limit(1, 11)
    scene = Scene(
        sim, "call", net=heavy().requires_grad_(False).append(mlp(256)), shape=(200, 256, 5)
    )
    scene.saboteur.arm(lambda place, nth, size: place == 1 and size > 50 and nth < 9 and "forward")
    assert scene.check()[1] == (50, 50)
    assert scene.saboteur.failures == 1


def test_a_piece_of_three_gives_way_to_pairs(rig):
    net = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 5)).double()
    scene = Scene(rig, "forward_backward", net=net, shape=(12, 6, 5), max_micro_batch=3)
    scene.saboteur.arm(lambda place, nth, size: size > 2 and "forward")
    with pytest.warns(UserWarning, match="BatchNorm"):
        scene.step()
    assert scene.model.plan.micro_batches == ((2, 2, 2),) * 2


@both_routes
def test_a_device_that_cannot_hold_one_sample_is_left_out(sim, route):
    net, twin = twins(hungry())
    model = sim.wrap(net, shares=None, loss_fn=nn.MSELoss())
    simgpu.configure(1, memory=MIB // 4)
    x, y = rand(8, 256, 6), rand(8, 64)
    with pytest.warns(UserWarning, match="sim:1"):
        train(model, route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
    assert "sim:1 is left out" in model.report()


@both_routes
@pytest.mark.filterwarnings("ignore:.*left out")
def test_a_device_that_was_left_out_is_asked_before_giving_up(rig, route):
    scene = Scene(rig, route)
    scene.saboteur.arm(lambda place, nth, size: place == 1 and "forward")
    assert scene.check() == ((32,), ())
    scene.saboteur.arm(lambda place, nth, size: place == 0 and "forward")
    assert scene.check() == ((), (32,))


@both_routes
@pytest.mark.parametrize("device_ids", [(0, 1), (0,)])
@pytest.mark.parametrize("measured", [False, True])
def test_nothing_fits(sim, route, device_ids, measured):
    net, twin = twins(hungry())
    model = sim.wrap(net, device_ids, shares=None, loss_fn=nn.MSELoss())
    x, y = rand(4, 512, 6), rand(4, 64)
    train(model, route, x if measured else x[:, :8], target=y)
    before = [p.grad.cpu() for p in net.parameters()]
    limit(0, 1)
    limit(1, 1)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        train(model, route, x, target=y)
    assert caught.value.__context__ is None
    for index in device_ids:
        line = rf"sim:{index}: needed (about|more than) ([\d.]+) ([KM])iB .* [\d.]+ [KM]iB is free"
        need = re.search(line, str(caught.value))
        assert need and 0.9 < float(need[2]) / {"K": 1024, "M": 1}[need[3]] < 3, caught.value
    assert all(map(torch.equal, (p.grad.cpu() for p in net.parameters()), before))
    limit(0, 100)
    limit(1, 100)
    net.zero_grad()
    train(model, route, x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)


def test_outputs_that_cannot_be_gathered(sim):
    model = sim.wrap(nn.Linear(6, 64).double())
    limit(0, 3)
    with pytest.raises(torch.OutOfMemoryError, match="gathered outputs") as caught:
        model(rand(32, 256, 6))
    assert "more than 3.0 MiB for a piece of 1" not in str(caught.value)


@retried
def test_a_failed_pass_leaves_nothing_for_the_garbage_collector(sim, route, where):
    scene = Scene(sim, route)
    gc.collect()
    gc.disable()
    try:
        before = [torch.sim.memory_allocated(k) for k in (0, 1)]
        scene.saboteur.arm(lambda place, nth, size: size > 4 and where)
        scene.step()
        assert scene.saboteur.failures
        assert [torch.sim.memory_allocated(k) for k in (0, 1)] == before
    finally:
        gc.enable()


def test_the_host_runs_the_probe_if_no_device_holds_two_samples(sim):
    def body(self, x):
        if x.device.type == "sim" and len(x) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return self.net(x)

    net, twin = twins(Around(body))
    x, y = rand(8, 6), rand(8, 5)
    model = sim.wrap(net, loss_fn=nn.MSELoss())
    model.forward_backward(x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(net, twin)
    assert model.plan.micro_batches == ((1,) * 6, (1,) * 2)
