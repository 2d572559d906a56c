"""What `profile` reads from its command line, and what it refuses before measuring."""

import importlib.util
import sys

import pytest
import simgpu

from balancedp.cli import main
from balancedp.cli.profile.request import read_devices, read_shape


def refusal(capsys, *arguments):
    assert main(["profile", *map(str, arguments)]) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.count("\n") == 1, printed.err
    assert not any(simgpu.stats(index).ops for index in range(4))
    return printed.err


@pytest.mark.parametrize(
    "text",
    [
        "3,224,224",
        "3x224x224",
        "(3, 224, 224)",
        "[3,224,224]",
        " 3 224  224 ",
        "3 X 224 X 224",
        "3*224*224",
        "3\N{MULTIPLICATION SIGN}224\N{MULTIPLICATION SIGN}224",
        "torch.Size([3, 224, 224])",
    ],
)
def test_shapes_are_read_as_people_type_them(text):
    assert read_shape(text) == (3, 224, 224)


@pytest.mark.parametrize("text", ["128", "(128,)", "[128]"])
def test_a_shape_may_have_one_size(text):
    assert read_shape(text) == (128,)


@pytest.mark.parametrize(
    ("text", "devices"),
    [
        ("0,1", (0, 1)),
        ("[1, 0]", (1, 0)),
        ("CPU,cpu", ("cpu", "cpu")),
        ("['cuda:0', 'cpu']", ("cuda:0", "cpu")),
    ],
)
def test_devices_are_read_as_people_type_them(text, devices):
    assert read_devices(text) == devices


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("--input-shape", text) for text in ("", "3,,4", "3,0", "-1,3", "3.5", "(3,4", "wide")),
        *(("--batch-size", text) for text in ("0", "-4", "1.5", "many")),
        *(("--devices", text) for text in ("", "0,,1", "9", "-1", "gpu", "cuda:7", "meta")),
        ("--amp", "fp8"),
        ("--steps", "0"),
        ("--dtype", "int3"),
        ("--lora", "0"),
        ("--seq-len", "long"),
        ("--plot", "picture.doc"),
    ],
)
def test_a_bad_value_is_named(option, value, capsys):
    line = refusal(capsys, "mlp", f"{option}={value}")
    assert option in line
    assert value in line


@pytest.mark.parametrize(
    "name", ["resnet", "model.py", "model.py:", ":build", "a:b c", "./a", "a/b/c"]
)
def test_a_bad_model_name_gets_the_choices(name, capsys, monkeypatch):
    if importlib.util.find_spec("huggingface_hub"):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    line = refusal(capsys, name)
    assert repr(name) in line
    assert "resnet18" in line


@pytest.mark.parametrize("option", ["--seq-len=8", "--dtype=bf16", "--lora=4", "--checkpointing"])
def test_options_for_hugging_face_are_not_ignored_elsewhere(option, capsys):
    assert f"{option.partition('=')[0]} describes a Hugging Face" in refusal(capsys, "mlp", option)


def test_a_shape_with_the_batch_size_in_it_is_explained(capsys):
    assert "without the batch size" in refusal(capsys, "resnet18", "--input-shape", "8,3,32,32")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["resnet18", "--batch-size", 10**12], "1,000,000,000,000 samples"),
        (["resnet18", "--input-shape", "3x9999999x9999999"], "size of a sample"),
        (["mlp", "--input-shape", ",".join(["9" * 30] * 20)], "exbibyte"),
        # One sample is small in these two. The weights, and then the activations, are not.
        (["mlp", "--input-shape", 10**8, "--batch-size", 1], "mlp for samples of shape"),
        (["{}", "--input-shape", "1,8,8", "--devices", "cpu"], "samples on cpu"),
    ],
    ids=["batch", "sample", "beyond floats", "weights", "activations"],
)
def test_an_absurd_size_is_refused(arguments, named, capsys, tmp_path):
    source = tmp_path / "huge.py"
    source.write_text(
        "from torch import nn\n"
        "net = nn.Sequential(nn.Upsample(scale_factor=10**6), nn.Conv2d(1, 1, 1))\n"
    )
    line = refusal(capsys, *(str(each).format(f"{source}:net") for each in arguments))
    assert named in line
    assert "free memory" in line


@pytest.mark.parametrize("name", ["no folder/plot.png", "a folder.png"])
def test_an_unwritable_plot_is_refused(name, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    (tmp_path / "a folder.png").mkdir()
    line = refusal(capsys, "mlp", "--plot", tmp_path / name)
    assert f"cannot write '{tmp_path / name}'" in line


def test_a_failed_run_leaves_the_plot_as_it_was(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    (tmp_path / "old.png").write_text("kept")
    for name in ("old.png", "new.png"):
        assert "--devices" in refusal(capsys, "mlp", "--plot", tmp_path / name, "--devices", 9)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.png": "kept"}


def test_without_matplotlib_it_says_what_to_install(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "balancedp[plot]" in refusal(capsys, "mlp", "--plot", tmp_path / "plot.png")
