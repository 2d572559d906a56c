"""The forms that MODEL can take, and the ways in which the user's code can fail."""

import json
import sys
import textwrap

import pytest
import torch
from reference import same

from balancedp.cli import main
from balancedp.cli.profile import built_in
from balancedp.cli.profile.request import BUILT_IN, ProfileRequest
from balancedp.cli.profile.workload import prepared

PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import nn
net, x, y = nn.Linear(4, 3), torch.randn(3, 4), torch.tensor([0, 1, 2])
class Around(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.net, self.body = net, body
    def forward(self, x, labels=None):
        return self.body(self.net(x), labels)
"""
QUICK = ["--devices", "0,1", "--batch-size", "7", "--steps", "1"]


@pytest.fixture
def write(tmp_path):
    """Writes a file with a `build`, and returns its MODEL. The first line given is line 11."""
    folder = tmp_path / "my models: new"
    folder.mkdir()

    def write(source, name="my net.py"):
        (folder / name).write_text(PRELUDE + textwrap.dedent(source))
        return f"{folder / name}:build"

    yield write
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(folder)):
            del sys.modules[name]


def profile(capsys, *arguments):
    code = main(["profile", *arguments, *QUICK, "--json"])
    printed = capsys.readouterr()
    assert code == 0, printed.err
    return json.loads(printed.out)


@pytest.mark.parametrize(
    ("returned", "shape", "loss"),
    [
        ("net", "4", "stand-in"),
        ("net.double()", "5x4", "stand-in"),
        ("nn.DataParallel(net)", "4", "stand-in"),
        ("nn.LazyLinear(3)", "6", "stand-in"),
        ("nn.Sequential(nn.Embedding(9, 4), net)", "5", "stand-in"),
        ("nn.Sequential(net, nn.BatchNorm1d(3)), x", None, "stand-in"),
        ("net, (x, y), nn.CrossEntropyLoss()", None, "given"),
        ("net, (x[:1], y[:1]), F.cross_entropy", None, "given"),
        ("net, {'input': x, 'target': y}, F.cross_entropy", None, "given"),
        ("net, x, lambda output: output.square().mean()", None, "given"),
        ("net, (x, x[:, :3]), lambda a, b: (a * b).sum() / a.square().sum()", None, "given"),
        ("Around(F.cross_entropy), {'x': x, 'labels': y}", None, "the module's own"),
    ],
)
def test_what_the_callable_may_return(returned, shape, loss, write, capsys):
    model = write(f"def build(): return {returned}")
    found = profile(capsys, model, *(["--input-shape", shape] if shape else []))
    assert found["loss"] == loss
    assert found["equal"]["sizes"] == [4, 3]
    assert ("loss_fn=" in found["constructor"]) == (loss == "given")


def test_a_module_is_found_in_the_working_directory(write, capsys, tmp_path, monkeypatch):
    write("class Zoo:\n    def small(): return net, x", "profiled_zoo.py")
    monkeypatch.chdir(tmp_path / "my models: new")
    assert profile(capsys, "profiled_zoo:Zoo.small")["parameters"] == 15


def test_a_file_runs_as_a_script_would(write, capsys):
    write("", "profiled_sibling.py")
    source = """
    import argparse, profiled_sibling
    argparse.ArgumentParser().parse_args()
    print("chatter")
    def build(): return profiled_sibling.net, x
    """
    before = list(sys.path), list(sys.argv)
    assert profile(capsys, write(source, "json.py"))["parameters"] == 15
    assert (sys.path, sys.argv) == before
    assert sys.modules["json"] is json


def test_the_example_is_repeated_in_order(write):
    model = write("def build(): return net, (torch.arange(12.).view(3, 4), y), F.cross_entropy")
    with prepared(ProfileRequest(model, batch_size=8), [torch.device("cpu")]) as workload:
        (inputs,), keywords = workload.arguments(8)
    order = torch.arange(8) % 3
    same(inputs, torch.arange(12.0).view(3, 4)[order])
    same(keywords["target"], order)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("def build(:", "SyntaxError"),
        ("import no_such_package", "my net.py:11: ModuleNotFoundError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def make(): pass", "It defines Around, make"),
        ("build = 3", "of type int"),
        ("def build(width): pass", "width"),
        ("def build(): raise ValueError('two\\nlines')", "my net.py:11: ValueError: two lines"),
        ("def build(): pass", "returned (NoneType)"),
        ("def build(): return net, x, y", "returned (Linear, Tensor, Tensor)"),
        ("def build(): return net", "--input-shape"),
        ("def build(): return net, 'text'", "no tensor with samples"),
        ("def build(): return net, (x, y[:2]), F.cross_entropy", "lengths [2, 3]"),
        ("def build(): return net, x[:, :2]", "input of shape (2, 2)"),
        ("def build(): return net.requires_grad_(False), x", "no parameter to train"),
        ("def build(): return Around(lambda out, _: out.argmax(1)), x", "no floating-point"),
        ("def build(): return Around(lambda out, _: {}['key']), x", "my net.py:11: KeyError"),
        ("def build(): return net, (x, y), lambda out, y: 1 / 0", "ZeroDivisionError"),
        ("def build(): return Around(lambda out, _: out.sum() + 5), x", "cannot choose the split"),
    ],
)
def test_a_fault_in_the_users_code_gets_one_line(source, named, write, capsys):
    assert main(["profile", write(source), *QUICK, "--json"]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.count("\n") == 1, printed.err
    assert named in printed.err


@pytest.mark.parametrize(
    ("model", "named"),
    [("absent file.py:build", "absent file.py"), ("absent.module:build", "No module named")],
)
def test_a_model_that_is_not_there(model, named, capsys):
    assert main(["profile", model]) == 1
    assert named in capsys.readouterr().err


def test_a_shape_beside_an_example_is_refused(write, capsys):
    assert main(["profile", write("def build(): return net, x"), "--input-shape", "4"]) == 1
    assert "leave --input-shape out" in capsys.readouterr().err


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_models_train(name):
    shape = (3, 40, 40) if len(BUILT_IN[name]) == 3 else (6,)
    loaded = built_in.build(name, shape)
    inputs, target = loaded.batch
    loaded.loss_fn(loaded.module(inputs), target).backward()
    assert all(weight.grad.isfinite().all() for weight in loaded.module.parameters())
    if name.startswith("resnet"):
        with torch.device("meta"):
            original = getattr(pytest.importorskip("torchvision.models"), name)()
        shapes = [sorted(p.shape for p in net.parameters()) for net in (loaded.module, original)]
        assert shapes[0] == shapes[1]
