"""`balancedp profile` says whether a model fits, and measures it with --pool-memory."""

import copy
import gc
import json
import re

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import same, same_gradients
from torch import nn

from balancedp import BalancedDataParallel
from balancedp.cli import main
from balancedp.pooling.owners import owned_bytes

MODEL, KIB = f"{__name__}:example", 1 << 10
WEIGHTS = 12 * 64 * 64 * 4  # 192 KiB
HELD = {}


def example():
    net = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
    for layer in net:
        nn.init.orthogonal_(layer.weight)
    return net, (torch.randn(4, 64), torch.randn(4, 64)), F.mse_loss


def cards(*sizes):
    """Each has this many KiB free, whatever earlier tests have left on it."""
    gc.collect()  # a pooled module refers to itself
    for index, size in enumerate(sizes):
        HELD[index] = torch.accelerator.memory_allocated(index)
        simgpu.configure(index, memory=size * KIB + HELD[index])
        torch.accelerator.reset_peak_memory_stats(index)


def run(capsys, *arguments, code=0, devices="0,1"):
    ended = main(["profile", MODEL, "--devices", devices, "--steps", "1", *map(str, arguments)])
    printed = capsys.readouterr()
    assert ended == code, printed.err
    return json.loads(printed.out) if "--json" in arguments else printed


def check_nothing_allocated():
    """A card's first use is a test of it, on a few bytes."""
    assert all(torch.accelerator.max_memory_allocated(k) - HELD[k] < 4 * KIB for k in (0, 1))


def check_constructor(line):
    gc.collect()
    net, (x, y), loss_fn = example()
    twin = copy.deepcopy(net)
    names = {"net": net, "loss_fn": loss_fn, "BalancedDataParallel": BalancedDataParallel}
    exec(line, names)
    expected = loss_fn(twin(x), y)
    expected.backward()
    same(names["model"].forward_backward(x, target=y), expected, 1e-5)
    same_gradients(net, twin, 1e-5)


@pytest.mark.parametrize(("sizes", "hosted"), [((700, 700), False), ((300, 400), True)])
def test_the_answer_is_what_the_wrapper_then_does(sizes, hosted, capsys):
    cards(*sizes)
    fit = run(capsys, "--fit-only", "--pool-memory", "--json")["fit"]
    check_nothing_allocated()
    assert (fit["verdict"], fit["shortfall"]) == ("pooled", None)
    assert (fit["weight_bytes"], fit["needed_bytes"]) == (WEIGHTS, 4 * WEIGHTS)
    assert [each["free_bytes"] for each in fit["devices"][:2]] == [size * KIB for size in sizes]
    owned = owned_bytes(BalancedDataParallel(example()[0], [0, 1], pool_memory=True))
    assert bool(owned[torch.device("cpu")]) is hosted
    for each in fit["devices"]:
        assert each["weight_bytes"] == owned[torch.device(each["device"])]
        assert each["needed_bytes"] == 4 * each["weight_bytes"]


def test_without_the_flag_it_names_the_flag(capsys):
    cards(300, 700)
    output, log = run(capsys, code=1)
    assert re.search(r"^Fits: +only with --pool-memory, since sim:0 has 300.0 KiB", output, re.M)
    assert log == f"balancedp: {MODEL!r} fits only with --pool-memory. Add that flag.\n"
    check_nothing_allocated()


def test_a_module_with_no_room_for_adam_is_still_measured(capsys):
    cards(700, 700)
    found = run(capsys, "--json")
    assert (found["fit"]["verdict"], found["pool_memory"]) == ("pooled", False)
    assert found["best"]["predicted_seconds"] > 0


def test_what_fits_nowhere_gets_the_bytes_needed_and_free(capsys):
    cards(20, 24)
    found = run(capsys, "--pool-memory", "--json", code=1)
    short = found["fit"]["shortfall"]
    assert (found["fit"]["verdict"], found["best"]) == ("none", None)
    assert short["needed_bytes"] > short["free_bytes"] == 24 * KIB
    output, log = run(capsys, code=1)
    assert re.search(r"^Fits: +no, .*sim:1 needs .* KiB for .* has 24.0 KiB free", output, re.M)
    assert "does not fit, even with --pool-memory" in log


def test_a_pooled_run_predicts_nothing_and_says_what_cannot_run(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    cards(180, 900)  # the weights alone are too large for the first
    output, _ = run(capsys, "--pool-memory", "--plot", tmp_path / "plot.svg")
    assert "predicted" not in output
    assert re.search(r"^Gain over equal shards: measured [\d.]+x", output, re.M)
    assert "The bare module and nn.DataParallel do not fit" in output
    assert "Balanced: " in (tmp_path / "plot.svg").read_text()
    check_constructor(re.search(r"^model = .*pool_memory=True\)", output, re.M)[0])


def test_a_card_that_holds_the_whole_module_is_a_contender(capsys):
    cards(300, 4000)
    found = run(capsys, "--pool-memory", "--json")
    assert (found["equal"]["sizes"], found["alone"]["sizes"]) == ([2, 2], [0, 4])
    assert sum(found["owned_bytes"].values()) == WEIGHTS
    assert {found[name]["predicted_seconds"] for name in ("best", "equal", "alone")} == {None}
    gain = found["alone"]["measured_seconds"] / found["best"]["measured_seconds"]
    assert found["gain_over_alone"] == {"predicted": None, "measured": gain}
    check_constructor(found["constructor"])
    assert run(capsys, "--pool-memory", "--json", "--fit-only").keys() == found.keys()


def test_one_card_pools_with_the_host(capsys):
    cards(400)
    found = run(capsys, "--pool-memory", "--json", devices="0")
    assert set(found["owned_bytes"]) == {"sim:0", "cpu"}
    assert (found["best"]["sizes"], found["equal"]) == ([4], None)
    check_constructor(found["constructor"])


def test_on_the_cpu_the_flag_changes_nothing(capsys):
    found = run(capsys, "--pool-memory", "--json", devices="cpu")
    assert (found["pool_memory"], found["fit"]["verdict"]) == (False, "first_device")
    assert any("--pool-memory changes nothing" in note for note in found["notes"])


def test_a_first_device_that_cannot_run_is_not_called_full(capsys, monkeypatch):
    monkeypatch.setattr("balancedp.cli.profile.fitting.why_unfit", lambda _: "it is too old")
    output, log = run(capsys, code=1)
    assert not output
    assert "sim:0 cannot be used: it is too old" in log
