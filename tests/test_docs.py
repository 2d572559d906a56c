"""The manual's snippets run, its commands parse and its links resolve.

A `python` snippet gets the names of `training`, or of the first setting in SETTINGS whose word it
contains. A setting is a context manager: it yields the names, then checks what the snippet did.
"""

import contextlib
import functools
import os
import re
import shlex
import sys
import textwrap
import types
from dataclasses import dataclass
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import DIED, Pool
from lengths import text
from models.available import library
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

from balancedp import BalancedDataParallel, BalancedDistributedDataParallel
from balancedp.cli import entry
from balancedp.cli.profile.request import ProfileRequest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)
RUNNERS = ("python", "pytest", "torchrun")
DEVICE = "sim:0"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a fallback


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    def run(self, names):
        """A traceback shows the page and its line."""
        exec(compile("\n" * self.line + self.code, str(self.page), "exec"), names)


def snippets_in(page):
    text = page.read_text(encoding="utf-8")
    for fence in FENCE.finditer(text):
        line = text.count("\n", 0, fence.start()) + 1
        yield Snippet(page, line, fence[1].strip(), textwrap.dedent(fence[2]))


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


SNIPPETS = [snippet for page in PAGES for snippet in snippets_in(page)]


def basics(device):
    """The names that most snippets leave to the reader."""
    net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5)).to(device)
    dataset = TensorDataset(torch.randn(512, 6), torch.randint(5, (512,)))
    x, y = (each.to(device) for each in dataset[:64])
    return {
        **{"torch": torch, "nn": nn, "DataLoader": DataLoader},
        **{"net": net, "dataset": dataset, "x": x, "y": y, "loader": [(x, y)] * 2},
        "BalancedDataParallel": BalancedDataParallel,
        "criterion": nn.CrossEntropyLoss(),
        "optimizer": torch.optim.SGD(net.parameters(), lr=0.1),
    }


def weights(module):
    return parameters_to_vector(module.parameters()).detach().cpu()


@contextlib.contextmanager
def learning(module):
    before = weights(module)
    yield
    assert weights(module).isfinite().all()
    assert not torch.equal(weights(module), before)


@contextlib.contextmanager
def training(code, **changes):
    names = basics(DEVICE) | changes
    net = names["net"]
    names["model"] = BalancedDataParallel(net, loss_fn=names["criterion"])
    with learning(net) if "optimizer.step()" in code else contextlib.nullcontext():
        yield names
    if "backward(" in code and "zero_grad" not in code:
        assert all(parameter.grad.any() for parameter in net.parameters())
    model = names["model"]
    verdict = model.verify(names["x"], **({"target": names["y"]} if model.loss_fn else {}))
    assert verdict.ok, verdict


def regression(code):
    """Negative targets are unknown."""
    return training(code, y=torch.randn(64, 5).to(DEVICE))


@contextlib.contextmanager
def kernel(code):
    names = {}
    yield names
    shown = re.findall(r"^(.*)  # (tensor\(.*\))$", code, re.MULTILINE)
    assert shown
    names["a"].fill_(1)  # the snippet's last line has written to it
    for expression, value in shown:
        assert repr(eval(expression, names)) == value


@contextlib.contextmanager
def profiled(_):
    names = basics("cpu")
    module = types.ModuleType("readers_module")
    vars(module).update(names, MyNet=lambda: names["net"])
    yield vars(module)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        command = ["profile", "readers_module:build", "--devices", "0", "--steps", "1"]
        assert entry.main(command) == 0


class Detector(nn.Linear):
    """Has the arguments and results of torchvision's, which tests/models runs."""

    def forward(self, images, targets):
        found = super().forward(torch.stack([image.mean((1, 2)) for image in images]))
        boxes = torch.cat([target["boxes"] for target in targets])
        return {"loss_box_reg": (found - boxes).square().mean()}


@contextlib.contextmanager
def detection(_):
    detector = Detector(3, 4).to(DEVICE)
    images = [torch.rand(3, 4 + k, 4).to(DEVICE) for k in range(6)]
    targets = [{"boxes": torch.rand(1, 4).to(DEVICE)} for _ in images]
    names = basics(DEVICE) | {"detector": detector, "images": images, "targets": targets}
    yield names
    assert names["loss"].item() == pytest.approx(detector(images, targets)["loss_box_reg"].item())


@contextlib.contextmanager
def tagging(_):
    (tagger, twin, _), (ids, mask, labels) = text.build(), text.padded().values()
    names = basics(DEVICE) | {"tagger": tagger.to(DEVICE), "ids": ids, "mask": mask}
    yield (names := names | {"labels": labels})
    assert names["loss"].item() == pytest.approx(twin(ids, mask, labels).item())


class Scored(nn.Linear):
    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(super().forward(x), labels)}


@contextlib.contextmanager
def transformers_trainer(_):
    transformers, accelerate = library("transformers"), library("accelerate")
    model, data = Scored(6, 5), [{"x": torch.randn(6), "labels": k % 5} for k in range(32)]
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("ACCELERATE_TORCH_DEVICE", DEVICE)
        stack.callback(accelerate.state.AcceleratorState._reset_state, reset_partial_state=True)
        args = transformers.TrainingArguments(
            "out", max_steps=2, optim="sgd", save_strategy="no", dataloader_pin_memory=False
        )
        with learning(model):
            yield {"model": model, "args": args, "data": data}


@contextlib.contextmanager
def accelerate_loop(_):
    accelerate, names = library("accelerate"), basics("cpu")
    dataset = TensorDataset(names["x"], names["y"])
    names.update(model=names["net"], dataset=dataset, loader=DataLoader(dataset, 4))
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("ACCELERATE_TORCH_DEVICE", DEVICE)
        stack.callback(accelerate.state.AcceleratorState._reset_state, reset_partial_state=True)
        with learning(names["net"]):
            yield names


@contextlib.contextmanager
def fastai_learner(_):
    fastai, names = library("fastai.vision.all"), basics("cpu")
    items = list(zip(names["x"], names["y"], strict=True))
    loaders = [fastai.TfmdDL(items, bs=32, num_workers=0) for _ in range(2)]
    data = fastai.DataLoaders(*loaders, device=torch.device(DEVICE))
    with learning(names["net"]):
        yield {"learn": fastai.Learner(data, names["net"], loss_func=names["criterion"])}


@contextlib.contextmanager
def fabric(_):
    names = basics("cpu")
    names["Fabric"] = functools.partial(library("lightning").Fabric, accelerator="cpu")
    yield names
    assert len(names["fabric"].strategy.wrapper.plan.sizes) == 2
    assert all(parameter.grad.any() for parameter in names["net"].parameters())


@contextlib.contextmanager
def ranks(_):
    names = basics("cpu")
    names.update(device_ids=None, BalancedDistributedDataParallel=BalancedDistributedDataParallel)
    yield names
    assert isinstance(names["model"], BalancedDistributedDataParallel)
    assert len(names["model"].plan.sizes) == 2


@contextlib.contextmanager
def lightning_trainer(_):
    """One rank, in this process, since new ones would each have to import Lightning."""
    lightning, names = library("lightning"), basics("cpu")

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = names["net"]

        def training_step(self, batch):
            return names["criterion"](self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return names["optimizer"]

    def trainer(**options):
        options.update(accelerator="cpu", devices=1, barebones=True, max_epochs=1)
        return lightning.Trainer(**options)

    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), contextlib.ExitStack() as stack:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        with learning(names["net"]):
            yield names | {"MyLightningModule": Learner, "Trainer": trainer}


SETTINGS = {
    "BalancedAccelerator": accelerate_loop,
    "BalancedDDPStrategy": lightning_trainer,
    "BalancedDistributedDataParallel": ranks,
    "BalancedTrainer": transformers_trainer,
    "BalancedParallelTrainer": fastai_learner,
    "BalancedStrategy": fabric,
    "detector": detection,
    "tagger": tagging,
    "masked_mse": regression,
    "weighted_sum": kernel,
    "def build": profiled,
}


def setting_for(snippet):
    return next((each for word, each in SETTINGS.items() if word in snippet.code), training)


def run(snippet):
    with setting_for(snippet)(snippet.code) as names:
        snippet.run(names)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def pool():
    with contextlib.closing(Pool()) as processes:
        yield processes


@pytest.mark.parametrize("snippet", [s for s in SNIPPETS if s.language == "python"], ids=str)
def test_a_python_snippet_runs(snippet, pool):
    if setting_for(snippet) is ranks:
        assert DIED not in pool.run(2, run, snippet=snippet)
    else:
        run(snippet)


def test_no_snippet_escapes_the_scan():
    for page in PAGES:
        assert not re.search("```|~~~", prose(page)), page.name
    assert {"python", "sh"} <= {s.language for s in SNIPPETS} <= {"python", "sh", "text", ""}
    assert {setting_for(s) for s in SNIPPETS if s.language == "python"} >= {*SETTINGS.values()}


def commands_in(snippet):
    for line in snippet.code.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split, words = True, []
        for word in [*lexer, ";"]:
            if word in ("&&", "||", "|", ";"):
                yield from [words] if words else []
                words = []
            elif words or not re.match(r"\w+=", word):  # not a variable for the command
                words.append(word)


def missing_paths(words):
    """A bare name, such as train.py, is the reader's own."""
    named = words if words[0] in RUNNERS else words[:1]
    paths = [word.partition("::")[0] for word in named if "/" in word and word[0] not in "-/"]
    return [path for path in paths if not (ROOT / path).exists()]


@pytest.mark.parametrize("snippet", [s for s in SNIPPETS if s.language == "sh"], ids=str)
def test_a_shell_snippet_parses_and_its_scripts_exist(snippet):
    commands = list(commands_in(snippet))
    assert commands
    for words in commands:
        assert not missing_paths(words)
        program, *rest = words[2:] if words[:2] == ["python", "-m"] else words
        if program == "balancedp":
            arguments = entry._parser().parse_args(rest)
            if arguments.command == "profile":  # its parser leaves the values as text
                if arguments.plot:
                    library("matplotlib")
                ProfileRequest.read(arguments)


def test_scripts_named_in_the_prose_exist():
    spans = [span.split() for page in PAGES for span in re.findall("`([^`]+)`", prose(page))]
    commands = [words for words in spans if words and words[0] in RUNNERS]
    assert commands
    assert not [path for words in commands for path in missing_paths(words)]


def anchors_in(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    repeats = [slugs[:k].count(slug) for k, slug in enumerate(slugs)]
    return {f"{slug}-{n}" if n else slug for slug, n in zip(slugs, repeats, strict=True)}


def links_in(page):
    """The file and the anchor of each relative link."""
    for link in map(urlsplit, re.findall(r"\]\(([^)\s]+)", prose(page))):
        if not link.scheme:
            yield (page.parent / unquote(link.path) if link.path else page), link.fragment


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in links_in(page):
        assert target.exists()
        assert not anchor or anchor in anchors_in(target)


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert {target for target, _ in links_in(readme)} >= set(others)
