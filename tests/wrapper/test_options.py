"""The constructor's arguments: every spelling that works, and a clear error for the rest."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from reference import check_call, mlp, rand, twins
from torch import nn

from balancedp import BalancedDataParallel

BAD = [
    ("device_ids", 0, TypeError, r"\[0, 1\]"),
    ("device_ids", "0,1", TypeError, r"\[0, 1\]"),
    ("device_ids", {0, 1}, TypeError, "list"),
    ("device_ids", [], ValueError, "empty"),
    ("device_ids", [0, 9], ValueError, "9.*sim:3"),
    ("device_ids", [0, -1], ValueError, "-1"),
    ("device_ids", [0, 1.0], TypeError, "float"),
    ("device_ids", [0, True], TypeError, "True"),
    ("device_ids", [0, None], TypeError, "None"),
    ("device_ids", [0, "gpu1"], ValueError, "gpu1"),
    ("device_ids", [0, "cuda:1"], ValueError, "cuda:1.*sim:0"),
    ("device_ids", [0, "meta"], ValueError, "meta"),
    ("output_device", 9, ValueError, "9"),
    ("output_device", [0], TypeError, "list"),
    ("dim", 1.5, TypeError, r"1\.5"),
    ("dim", None, TypeError, "None"),
    ("loss_fn", "mse", TypeError, "mse"),
    ("loss_fn", nn.MSELoss, TypeError, r"Loss\(\)"),
    ("reduction", "avg", ValueError, "mean.*avg"),
    ("reduction", None, ValueError, "None"),
    ("reduction", {"loss": "none"}, ValueError, "none"),
    ("reduction", "gather", ValueError, "loss_fn"),
    ("loss_count", 8, TypeError, "function"),
    ("loss_count", {"loss": 8}, TypeError, "function"),
    ("batch_dims", 1, TypeError, "dict"),
    ("batch_dims", {"input": "item"}, ValueError, "items"),
    ("batch_dims", {"input": True}, ValueError, "True"),
    ("batch_dims", {"inptu": 0}, ValueError, "inptu.*input"),
    ("batch_dims", {-1: 0}, ValueError, "-1"),
    ("shares", 3, TypeError, r"\[3, 1\]"),
    ("shares", "31", TypeError, r"\[3, 1\]"),
    ("shares", {0: 3, 1: 1}, TypeError, "list"),
    ("shares", [3, None], TypeError, "None"),
    ("shares", [], ValueError, "2 devices"),
    ("shares", [1, 2, 3], ValueError, "3 entries.*2 devices"),
    ("shares", [0, 0], ValueError, "above 0"),
    ("shares", [-1, 2], ValueError, "negative"),
    ("shares", [np.nan, 1], ValueError, "finite"),
    ("shares", [np.inf, 1], ValueError, "finite"),
    ("multiple_of", 0, ValueError, "at least 1"),
    ("multiple_of", 2.5, TypeError, "int"),
    ("max_micro_batch", 0, ValueError, "at least 1"),
    ("max_micro_batch", [4], ValueError, "2 devices"),
    ("max_micro_batch", "4", TypeError, "int"),
    ("reserve_memory", -1, ValueError, "at least 0"),
    ("reserve_memory", 0.1, TypeError, r"0\.1"),
    ("reserve_memory", "2GB", TypeError, "2GB"),
    ("reserve_memory", [1, 2, 3], ValueError, "2 devices"),
    ("sync_batchnorm", "no", TypeError, "True or False"),
]


@pytest.mark.parametrize(("name", "value", "kind", "hint"), BAD, ids=repr)
def test_a_bad_argument_is_named(name, value, kind, hint):
    with pytest.raises(kind, match=hint) as caught:
        BalancedDataParallel(mlp(), **{"device_ids": [0, 1], name: value})
    assert name in str(caught.value)


def test_a_cap_below_the_multiple(sim):
    with pytest.raises(ValueError, match=r"max_micro_batch.*8.*multiple_of.*4"):
        sim.wrap(mlp(), multiple_of=8, max_micro_batch=4)


@pytest.mark.parametrize("name", ["reduction", "loss_count"])
def test_a_key_that_names_no_output_is_not_ignored_in_silence(sim, name):
    value = "sum" if name == "reduction" else lambda x, target: len(x)
    model = sim.wrap(mlp(), loss_fn=lambda o, y: {"loss": o.mean()}, **{name: {"los": value}})
    with pytest.warns(UserWarning, match=f"{name}.*'los'"):
        model(rand(8, 6), target=rand(8, 5))


@pytest.mark.parametrize(
    "spell",
    [
        lambda: range(2),
        lambda: iter([0, 1]),
        lambda: np.arange(2),
        lambda: torch.arange(2),
        lambda: ("sim", "sim:1"),
        lambda: [torch.device("sim:0"), np.int64(1)],
    ],
)
def test_spellings_of_devices(spell):
    net, twin = twins(mlp())
    model = BalancedDataParallel(net.to("sim:0"), spell(), shares=torch.tensor([3, 1]))
    check_call(model, twin, rand(8, 6))
    assert (model.device_ids, model.output_device, model.dim) == ([0, 1], 0, 0)
    assert model.plan.sizes == (6, 2)


def test_every_accelerator_by_default():
    net, twin = twins(mlp())
    model = BalancedDataParallel(net).to("sim")
    check_call(model, twin, rand(8, 6))
    assert model.device_ids == [0, 1, 2, 3]


def test_one_device_takes_the_module_as_in_stock():
    assert BalancedDataParallel(mlp(), [2]).module[0].weight.device == torch.device("sim:2")


def test_an_option_can_be_set_later_and_is_checked(sim):
    shares = [3, 1]
    model = sim.wrap(mlp(), shares=shares)
    shares[0] = -1
    with pytest.raises(ValueError, match="shares"):
        model.shares = [1]
    model(rand(8, 6))
    assert model.plan.sizes == (6, 2)
    model.shares = [1, 7]
    model(rand(8, 6))
    assert model.plan.sizes == (1, 7)


@pytest.mark.parametrize("stray", ["1.weight", "1.running_mean"])
@pytest.mark.parametrize("where", ["cpu", "sim:1"])
def test_a_module_on_the_wrong_device(sim, stray, where):
    model = sim.wrap(nn.Sequential(mlp(), nn.BatchNorm1d(5).double()))
    name = stray.removeprefix("1.")
    moved = getattr(model.module[1], name).detach().to(where)
    setattr(model.module[1], name, nn.Parameter(moved) if name == "weight" else moved)
    with pytest.raises(RuntimeError, match=rf"sim:0.*{stray} is on {where}.*\.to\('sim:0'\)"):
        model(rand(8, 6))
    assert model.to("sim:0")(rand(8, 6)).shape == (8, 5)


def test_transformer_xls_signature_is_explained():
    with pytest.raises(TypeError, match=r"Transformer-XL.*shares=\[4"):
        BalancedDataParallel(4, mlp(), dim=1)


def test_the_module_must_be_one():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        BalancedDataParallel(torch.sin)


@pytest.mark.parametrize("name", ["scatter", "replicate", "parallel_apply", "gather"])
@pytest.mark.parametrize("how", ["subclass", "instance", "stock"])
def test_a_step_that_would_be_bypassed_is_refused(sim, monkeypatch, name, how):
    model = sim.wrap(mlp(), loss_fn=nn.MSELoss())
    if how == "subclass":
        model.__class__ = type("Custom", (BalancedDataParallel,), {name: print})
    else:
        monkeypatch.setattr(model if how == "instance" else nn.DataParallel, name, print)
    for call in (model, model.forward_backward):
        with pytest.raises(TypeError, match=f"{name} is overridden or patched"):
            call(rand(8, 6), target=rand(8, 5))


WITHOUT_ACCELERATOR = """
import copy, warnings, torch
from torch import nn
from torch.testing import assert_close
from balancedp import BalancedDataParallel

x, y, criterion = torch.randn(8, 6), torch.randn(8, 5), nn.MSELoss()
for options, warns in [
    ({}, False),
    ({"max_micro_batch": 3}, False),
    ({"device_ids": []}, False),
    ({"device_ids": [0, 1], "output_device": 0, "shares": [3, 1]}, True),
]:
    net = nn.Linear(6, 5)
    twin = copy.deepcopy(net)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = BalancedDataParallel(net, loss_fn=criterion, **options)
    assert any("no usable accelerator" in str(w.message) for w in caught) == warns
    assert model.device_ids == []
    assert_close(model(x), twin(x))
    model(x, target=y).backward()
    assert_close(model.forward_backward(x, target=y), criterion(twin(x), y))
    (2 * criterion(twin(x), y)).backward()
    assert_close(net.weight.grad, twin.weight.grad)
    assert model.plan.sizes == (8,) and "cpu" in model.report()

workers = BalancedDataParallel(net, ["cpu", "cpu"], shares=[3, 1])
assert_close(workers(x), twin(x))  # and its threads do not keep the process from ending
"""


def test_a_machine_with_no_accelerator(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", WITHOUT_ACCELERATOR]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
