"""What earlier releases stored still opens, and their public names still import."""

import copy
import importlib
import json
from pathlib import Path

import pytest
import torch
from distributed.checks import mine
from distributed.ranks import on_ranks
from models.available import library
from reference import both_routes, rand, same, same_gradients, train

from balancedp import BalancedDataParallel, BalancedDistributedDataParallel

from .store import DISTRIBUTED, network

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/wrapper.pt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def test_the_stored_files_are_found():
    assert "84aae5e" in [folder.name for folder in RELEASES]


@each_release
@both_routes
def test_a_pickled_wrapper_loads_and_trains(release, route):
    model = torch.load(release / "wrapper.pt", weights_only=False)
    twin, x, y = copy.deepcopy(model.module), rand(12, 6), torch.randint(5, (12,))
    assert (model.multiple_of, model.sync_batchnorm) == (2, True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (model, twin)]
    losses = []
    for _ in range(3):
        losses.append(train(model, route, x, target=y))
        expected = model.loss_fn(twin(x), y)
        expected.backward()
        same(losses[-1], expected)
        same_gradients(model.module, twin)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1] < losses[0] and model.plan.sizes == (8, 4)
    same(model.module[1].running_var, twin[1].running_var)


@each_release
def test_a_state_dict_loads_whole(release):
    state, model = torch.load(release / "state_dict.pt"), BalancedDataParallel(network(), ["cpu"])
    model.load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("release", [each for each in RELEASES if (each / DISTRIBUTED).exists()])
@both_routes
@on_ranks(2)
def test_a_pickled_distributed_wrapper_loads_and_trains(release, route):
    model = torch.load(release / DISTRIBUTED, weights_only=False).eval()
    twin, x, y = copy.deepcopy(model.module), rand(12, 6), torch.randint(5, (12,))
    loss = train(model, route, mine(x, (8, 4)), target=mine(y, (8, 4)))
    expected = model.loss_fn(twin(x), y)
    expected.backward()
    same(loss, expected)
    same_gradients(model.module, twin)


@each_release
@on_ranks(1)
def test_a_samplers_state_resumes(release):
    stored = json.loads((release / "sampler.json").read_text())
    sampler = BalancedDistributedDataParallel(network()).batch_sampler(range(40), 8, seed=3)
    sampler.load_state_dict(stored["state"])
    assert list(sampler) == stored["rest"] != []


@pytest.mark.parametrize(
    "path",
    [
        "balancedp.BalancedDataParallel",
        "balancedp.BalancedDistributedDataParallel",
        "balancedp.weighted_sum",
        "balancedp.parallel.BalancedDataParallel",
        "balancedp.distributed.wrapper.BalancedDistributedDataParallel",
        "balancedp.planning.plan.Plan",
        "balancedp.reduce.weighted_sum",
        "balancedp.reduce.reduction_path",
        "balancedp.cli.main",
        "balancedp.integrations.transformers.BalancedTrainer",
        "balancedp.integrations.fastai.BalancedParallelTrainer",
        "balancedp.integrations.lightning.BalancedStrategy",
        "balancedp.integrations.lightning.BalancedDDPStrategy",
    ],
)
def test_a_public_path_imports(path):
    module, _, name = path.rpartition(".")
    load = library if "integrations" in module else importlib.import_module
    assert callable(getattr(load(module), name))
