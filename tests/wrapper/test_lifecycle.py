"""Copies, checkpoints, attributes, threads and streams."""

import copy
import io
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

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

from balancedp import BalancedDataParallel

from .checks import padded_labels, snapshot, unchanged


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_keeps_the_options_and_shares_nothing(rig, duplicate):
    net, twin = twins(mlp())
    model, x, y = rig.wrap(net, loss_fn=nn.MSELoss()), rand(8, 6), rand(8, 5)
    model(x)
    other = duplicate(model)
    other.forward_backward(x, target=y)
    F.mse_loss(twin(x), y).backward()
    same_gradients(other.module, twin)
    assert other.plan.sizes == (6, 2)
    assert all(p.grad is None for p in net.parameters())


def test_an_averaged_model(rig):
    net, twin = twins(mlp())
    model, x = rig.wrap(net), rand(8, 6)
    model(x)
    average = torch.optim.swa_utils.AveragedModel(model)
    average.update_parameters(model)
    same(average(x), twin(x))


def test_a_change_of_precision_or_a_trip_to_the_cpu(rig):
    net, twin = twins(mlp())
    model, x = rig.wrap(net), rand(8, 6)
    model(x)
    assert model.cpu().to(rig.device(0), torch.float32) is model
    same(model(x.float()), twin.float()(x.float()), 1e-5)


def test_the_module_can_be_replaced(rig):
    model, (net, twin) = rig.wrap(Around(lambda self, x: self.net(x).mean())), twins(mlp())
    model(rand(8, 6))
    model.module = net.to(rig.device(0))
    check_call(model, twin, rand(8, 6))


def test_it_has_stocks_type_and_keys(rig):
    net = nn.Sequential(mlp(), nn.BatchNorm1d(5))
    model = rig.wrap(net, loss_fn=nn.CrossEntropyLoss(torch.ones(5)))
    assert isinstance(model, nn.DataParallel) and model.module is net
    assert list(model.state_dict()) == [f"module.{key}" for key in net.state_dict()]
    assert repr(net).splitlines()[1].strip() in repr(model)


BUILDERS = {
    "plain": mlp,
    "normalised": lambda: nn.Sequential(mlp(), nn.BatchNorm1d(5)),
    "has_a_child_called_module": lambda: nn.ModuleDict({"module": mlp()}),
}


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("nested", [False, True])
def test_checkpoints_load_with_or_without_the_prefix(rig, name, prefix, nested):
    model, source = rig.wrap(BUILDERS[name]()), BUILDERS[name]()
    outer = nn.ModuleDict({"net": model}) if nested else model
    state = source.state_dict(prefix="net." * nested + prefix)
    keys = list(state)
    outer.load_state_dict(state)
    unchanged(model.module, snapshot(source))
    assert list(state) == keys


def test_a_bare_checkpoint_keeps_its_versions(rig):
    versions = []
    net = nn.Sequential(nn.BatchNorm1d(5))
    net[0].register_load_state_dict_pre_hook(
        lambda module, state, prefix, metadata, *_: versions.append(metadata.get("version"))
    )
    net.load_state_dict(net.state_dict())
    rig.wrap(net).load_state_dict(net.state_dict())
    assert versions[1] == versions[0]


def test_a_checkpoint_that_does_not_fit_names_its_keys(rig):
    state = mlp().state_dict()
    state["extra"] = state.pop("2.bias")
    with pytest.raises(RuntimeError, match=r"(?s)2\.bias.*extra"):
        rig.wrap(mlp()).load_state_dict(state)


def test_attributes_fall_through(rig):
    net = Around(lambda self, x: self.net(x))
    net.class_names, net.shares = ["cat", "dog"], "the module's"
    model = rig.wrap(net, shares=None)
    assert (model.class_names, model.net, model.shares) == (["cat", "dog"], net.net, net.shares)
    with pytest.raises(AttributeError, match="missing"):
        _ = model.missing


def test_a_subclass_may_add_to_it(rig):
    class Custom(BalancedDataParallel):
        def __getattr__(self, name):  # the usual recipe with stock
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.module, name)

        def forward(self, x):
            return 2 * super().forward(x)

    net, twin = twins(mlp())
    model, x = Custom(net.to(rig.device(0)), [rig.device(0), rig.device(1)]), rand(8, 6)
    same(copy.deepcopy(model)(x), 2 * twin(x))


def test_a_layer_assigned_through_the_wrapper_is_not_ignored_in_silence(rig):
    """`model.net` reads the module's layer, so `model.net = ...` looks as if it replaced it."""
    model, head = rig.wrap(Around(lambda self, x: self.net(x))), mlp().to(rig.device(0))
    try:
        model.net = head
    except AttributeError as error:
        assert "module.net" in str(error)
    else:
        assert model.module.net is head
    assert list(model.children()) == [model.module]


def test_calls_from_several_threads(rig):
    net, twin = twins(mlp())
    model, batches = rig.wrap(net), [rand(size, 6) for size in range(1, 13)]
    with ThreadPoolExecutor(3) as pool:
        for x, output in zip(batches, pool.map(model, batches), strict=True):
            same(output, twin(x))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no way to pin threads")
def test_cpu_workers_divide_the_cores_and_leave_the_caller_alone():
    seen, cores, threads = {}, os.sched_getaffinity(0), torch.get_num_threads()

    def body(self, x):
        seen[len(x)] = os.sched_getaffinity(0), torch.get_num_threads()
        return self.net(x)

    Rig("cpu").wrap(Around(body))(rand(40, 6))
    (first, first_threads), (second, second_threads) = seen[30], seen[10]
    assert first | second == cores and (len(cores) == 1 or not first & second)
    assert first_threads <= len(first) and second_threads <= len(second)
    later = []
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert (os.sched_getaffinity(0), torch.get_num_threads(), *later) == (cores, threads, threads)


@both_routes
@pytest.mark.parametrize("cap", [None, 4])
@pytest.mark.parametrize("side", [(0,), (1,), (0, 1)])
def test_the_callers_streams_are_used_without_races(sim, route, cap, side):
    seen = set()

    def body(self, x):
        seen.add(torch.accelerator.current_stream(x.device))
        return self.net(x)

    net, twin = twins(mlp())
    model = sim.wrap(Around(body, net), loss_fn=nn.CrossEntropyLoss(), max_micro_batch=cap)
    usual = [torch.accelerator.current_stream(k) for k in (0, 1)]
    streams = [torch.Stream(sim.device(k)) if k in side else usual[k] for k in (0, 1)]
    streams[0].wait_stream(usual[0])
    with streams[1], streams[0]:
        for _ in range(4):
            x, y = rand(16, 6), torch.randint(5, (16,))
            train(model, route, x.to("sim:0", non_blocking=True) * 1, target=y)
            F.cross_entropy(twin(x), y).backward()
        same_gradients(net, twin)
    assert seen == set(streams)
    assert [torch.accelerator.current_stream(k) for k in (0, 1)] == usual


@both_routes
@pytest.mark.parametrize(
    "devices", [["sim:0", "cpu"], ["cpu", "sim:1"], ["sim:1", "cpu", 1, "cpu"]]
)
@pytest.mark.parametrize("fixed", [False, True])
def test_mixed_kinds_of_device(route, devices, fixed):
    def loss_fn(output, y):
        return F.cross_entropy(output.transpose(1, 2), y)

    net, twin = twins(mlp())
    shares = [3, 1, 2, 2][: len(devices)] if fixed else None
    model = BalancedDataParallel(net.to(devices[0]), devices, loss_fn=loss_fn, shares=shares)
    for _ in range(3):
        x, y = rand(16, 7, 6), padded_labels()
        expected = loss_fn(twin(x), y)
        expected.backward()
        loss = train(model, route, x, target=y)
        same(loss, expected)
    same_gradients(net, twin)
    assert loss.device == torch.device(devices[0])


def test_autocast_with_a_cpu_worker_beside_an_accelerator():
    net, twin = twins(mlp().float())
    model = BalancedDataParallel(net.to("sim:0"), ["sim:0", "cpu"], shares=[1, 1])
    x = torch.randn(8, 6)
    with torch.autocast("sim", dtype=torch.bfloat16):
        output = model(x)
    assert output.dtype == torch.bfloat16
    output.sum().backward()
    twin(x).sum().backward()
    same_gradients(net, twin, 5e-2)
