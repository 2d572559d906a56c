"""`balancedp profile` from end to end. How close its predictions come is bench/prediction.py's."""

import copy
import json
import re
import signal
from dataclasses import replace

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import same, same_gradients
from torch import nn

from balancedp.cli import main
from balancedp.cli.profile.procedure import take_profile
from balancedp.cli.profile.request import ProfileRequest
from balancedp.cli.profile.results import Contender, TimedStep
from balancedp.cli.profile.showing import constructor
from balancedp.planning.plan import Plan
from cli.process import Command

MODEL, ROWS, WIDTH, MIB = f"{__name__}:example", 256, 16, 1 << 20
PRECISIONS = set()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x):
        hidden = self.first(x).tanh()
        PRECISIONS.add((len(x), hidden.dtype))
        return self.last(hidden.mean(1))


def example():
    return Network(), (torch.randn(32, ROWS, WIDTH), torch.randint(3, (32,))), F.cross_entropy


def run(capsys, *arguments):
    code = main(["profile", MODEL, "--steps", "1", *map(str, arguments)])
    printed = capsys.readouterr()
    assert code == 0, printed.err
    return printed.out


def run_json(capsys, *arguments):
    return json.loads(run(capsys, "--json", *arguments))


def test_one_sample_cannot_show_what_a_sample_costs(capsys):
    device = run_json(capsys, "--devices", "cpu", "--batch-size", 1)["devices"][0]
    assert (device["bytes_per_sample"], device["largest_batch"]) == (None, None)


def slow_down(*slowdowns):
    simgpu.repeatable_time(True)
    for index, slowdown in enumerate(slowdowns):
        simgpu.configure(index, slowdown=slowdown, name=f"Card {index}")


def check_constructor(lines, sizes):
    """Pasted, it trains as the bare module does, with the split that was printed."""
    net, (x, y), loss_fn = example()
    twin, names = copy.deepcopy(net), {"net": net, "loss_fn": loss_fn}
    exec(lines, names)
    loss, expected = names["model"].forward_backward(x, target=y), loss_fn(twin(x), y)
    expected.backward()
    same(loss, expected, 1e-4)
    same_gradients(net, twin, 1e-4)
    assert [n for n in names["model"].plan.sizes if n] == [n for n in sizes if n]


def test_the_tables_end_in_a_constructor_that_runs(rig, capsys):
    output = run(capsys, "--devices", f"{rig.device(0)},{rig.device(1)}")
    assert re.search(rf"^Measured on: {rig.device(0)}.*, {rig.device(1)}", output, re.M)
    assert re.search(r"^Gain over equal shards: predicted [\d.]+x, measured [\d.]+x", output, re.M)
    split = re.findall(r"^(?:Best split|Advised instead): (\d+) \+ (\d+)", output, re.M)[-1]
    check_constructor(re.search(r"^from .*\nmodel = .*", output, re.M)[0], map(int, split))


def test_unequal_cards_get_unequal_shares(capsys):
    slow_down(30, 90)
    simgpu.configure(1, link_bytes_per_s=2e7)
    found = run_json(capsys, "--devices", "0,1")
    fast, slow = found["devices"]
    assert found["measured_on"] == "sim:0 (Card 0), sim:1 (Card 1)"
    assert [point["samples"] for point in slow["curve"]] == [2, 4, 8, 16, 32]
    assert fast["curve"][-1]["samples_per_s"] > slow["curve"][-1]["samples_per_s"]
    for link in ("host_link_bytes_per_s", "peer_link_bytes_per_s"):
        assert 2e6 < slow[link] < 2.01e7
    best, equal, alone = (found[name] for name in ("best", "equal", "alone"))
    assert (equal["sizes"], alone["sizes"]) == ([16, 16], [32, 0])
    assert best["sizes"][0] > 16
    for key, rival in (("gain_over_equal", equal), ("gain_over_alone", alone)):
        for kind in ("predicted", "measured"):
            assert found[key][kind] == rival[f"{kind}_seconds"] / best[f"{kind}_seconds"]
    check_constructor(
        f"from balancedp import BalancedDataParallel\n{found['constructor']}",
        found["advised"]["sizes"],
    )


@pytest.mark.parametrize(
    ("equal_seconds", "alone_seconds", "ending"),
    [
        (2.0, 0.99, '"sim:1"], loss_fn=loss_fn, shares=[1, 3])'),
        (0.5, 0.8, '"sim:1"], loss_fn=loss_fn, shares=[2, 2])'),
        (0.8, 0.5, '(net.to("sim:1"), device_ids=["sim:1"], loss_fn=loss_fn)'),
    ],
)
def test_the_constructor_follows_the_measurement(equal_seconds, alone_seconds, ending):
    def contender(pieces, seconds, only=None):
        return Contender("", 1.0, TimedStep(Plan(pieces), seconds, seconds, (0, 0), (0, 0)), only)

    profile = replace(
        take_profile(ProfileRequest(MODEL, batch_size=4, devices=(0, 1), steps=1)),
        best=contender(((1,), (3,)), 1.0),
        equal=contender(((2,), (2,)), equal_seconds),
        alone=contender(((), (4,)), alone_seconds, only=1),
    )
    assert constructor(profile).endswith(ending)


def test_the_best_card_alone_need_not_be_the_first(capsys):
    slow_down(200, 1)
    found = run_json(capsys, "--devices", "0,1", "--batch-size", 2)
    assert found["alone"]["sizes"] == [0, 2]
    assert found["alone"]["busy_seconds"][0] == 0 < found["alone"]["busy_seconds"][1]


def test_the_largest_batch_fits_and_was_found_without_a_failure(capsys):
    for index in (0, 1):
        simgpu.configure(index, memory=(index + 1) * MIB)
    found = run_json(capsys, "--devices", "0,1", "--batch-size", 160)  # the inputs take 2.5 MiB
    for index, device in enumerate(found["devices"]):
        assert torch.accelerator.memory_stats(index)["num_ooms"] == 0
        largest = device["largest_batch"]
        assert 0.7 < largest * device["bytes_per_sample"] / ((index + 1) * MIB) < 1
        assert all((p["passes"] > 1) == (p["samples"] > largest) for p in device["curve"])
        assert max(found["equal"]["micro_batches"][index]) <= largest

        def train(size, index=index):
            x = torch.randn(size, ROWS, WIDTH, device=f"sim:{index}")
            Network().to(x.device)(x).sum().backward()

        train(largest)
        with pytest.raises(torch.OutOfMemoryError):
            train(2 * largest)


def test_a_card_with_no_room_is_left_out(capsys):
    simgpu.configure(1, memory=8 << 10)
    found = run_json(capsys, "--devices", "0,1,2", "--batch-size", 8)
    assert (found["devices"][1]["curve"], found["devices"][1]["largest_batch"]) == ([], 0)
    assert found["equal"]["sizes"] == [4, 0, 4]
    assert "sim:1 has no room for one piece." in found["notes"]


def test_no_room_anywhere_gets_one_line(capsys):
    simgpu.configure(0, memory=8 << 10)
    assert main(["profile", MODEL, "--devices", "0"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "OutOfMemoryError" in line


def test_corrupt_copies_are_noted(capsys):
    simgpu.configure(1, corrupt_peer_copies=True)
    notes = run_json(capsys, "--devices", "0,1", "--batch-size", 4)["notes"]
    assert any("host" in note for note in notes)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_batch_smaller_than_the_rig(size, capsys):
    found = run_json(capsys, "--batch-size", size)
    assert found["equal"]["sizes"] == [1] * size + [0] * (4 - size)
    assert sum(found["best"]["sizes"]) == size


def test_one_device_has_nothing_to_split(rig, capsys):
    output = run(capsys, "--devices", rig.device(1))
    assert "nothing to split" in output
    assert "Gain" not in output
    check_constructor(re.search(r"^from .*\nmodel = .*", output, re.M)[0], [32])


@pytest.mark.parametrize(("amp", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_amp_reaches_every_kind_of_device(amp, dtype, capsys):
    PRECISIONS.clear()
    found = run_json(capsys, "--devices", "0,cpu", "--batch-size", 12, "--amp", amp)
    assert getattr(torch, found["amp"]) == dtype
    assert {seen for size, seen in PRECISIONS if size > 5} == {dtype}  # probes are smaller


def test_the_plot_shows_what_was_measured():
    plotting = pytest.importorskip("balancedp.cli.profile.plotting")
    slow_down(10, 40)
    profile = take_profile(ProfileRequest(MODEL, devices=(0, 1), steps=1))
    sheet = plotting.figure(profile)
    assert "measured on sim:0 (Card 0), sim:1 (Card 1)" in sheet.get_suptitle().replace("\n", " ")
    curves, *timelines = sheet.axes
    for line, device in zip(curves.lines, profile.devices, strict=True):
        assert list(line.get_ydata()) == [point.speed for point in device.curve]
    assert timelines[0].get_xlim() == timelines[1].get_xlim()
    idle = [bar for bar in timelines[0].collections if bar.get_label() == "idle"]
    first, second = (bar.get_paths()[0].get_extents().width / 1000 for bar in idle)
    step = profile.equal.step
    assert first - second == pytest.approx(step.busy[1] - step.busy[0])


def test_names_are_plain_text_in_the_plot_and_the_tables(tmp_path, capsys):
    matplotlib = pytest.importorskip("matplotlib")
    from balancedp.cli.profile import plotting, showing

    name = r"$5 [/b] :x: $\nope{$ 50% _"
    simgpu.configure(0, name=name)
    profile = take_profile(ProfileRequest(MODEL, devices=(0, 1), batch_size=4, steps=1))
    profile = replace(profile, model=f"\udcff{name}.py:build".replace("/", ""))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plotting.draw(profile, tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert f">sim:0 ({name})<" in drawn and profile.model[1:] in drawn
    showing.show(profile)
    assert name in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "devices", "start"), [("a b.png", "0", b"\x89PNG"), ("a.SVG", "0,cpu", b"<?xml")]
)
def test_the_plot_is_written(name, devices, start, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    run_json(capsys, "--devices", devices, "--batch-size", 4, "--plot", tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def start_without_gpus(folder, source, *arguments):
    (folder / "my model.py").write_text(source)
    return Command(folder, "profile", "my model.py:build", *arguments)


NOISY = """
import os, torch
def build():
    print("from Python")
    os.write(1, b"from native code\\n")
    return torch.nn.Linear(4, 2)
"""


def test_with_no_gpu_stdout_holds_only_the_json(tmp_path):
    with start_without_gpus(tmp_path, NOISY, "--input-shape", "(4,)", "--json") as process:
        output, log = process.communicate(timeout=300)
    assert process.returncode == 0, log
    found = json.loads(output)
    assert (found["measured_on"], found["equal"], found["best"]["sizes"]) == ("cpu", None, [32])
    assert "no usable accelerator" in found["notes"][0]
    for text in ("from Python", "from native code", "measuring", "100%"):
        assert text in log


def test_ctrl_c_ends_it_cleanly(tmp_path):
    arguments = ["--input-shape", "4", "--devices", "cpu,cpu", "--steps", "1000000"]
    with start_without_gpus(tmp_path, NOISY, *arguments, "--batch-size", "2") as process:
        try:
            assert any(line.startswith("measuring") for line in process.stderr)
            process.send_signal(signal.SIGINT)
            output, log = process.communicate(timeout=300)
        finally:
            process.kill()
    assert (process.returncode, output) == (130, "")
    assert log.endswith("balancedp: interrupted\n")
    assert "Traceback" not in log
