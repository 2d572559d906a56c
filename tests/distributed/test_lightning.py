"""A real Lightning Trainer, against the bare module in one process."""

import copy

import pytest
import torch
from models.available import library
from reference import Around
from torch.utils.data import DataLoader

from .checks import everyones
from .ranks import on_ranks
from .test_training import BATCH, STEPS, Pace, alone, problem, same_weights

lightning = library("lightning")
BalancedDDPStrategy = library("balancedp.integrations.lightning").BalancedDDPStrategy
QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


class Launched(lightning.fabric.plugins.environments.LightningEnvironment):
    """The ranks exist already."""

    creates_processes_externally = True

    def local_rank(self):
        return torch.distributed.get_rank()


class Learner(lightning.LightningModule):
    def __init__(self, padded, accumulate=1):
        super().__init__()
        self.dataset, self.loss_fn = problem(padded)
        self.net, self.accumulate = Around(Pace.body), accumulate
        self.splits, self.validated = [], 0

    def training_step(self, batch, _):
        loss = self.loss_fn(self.net(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return {"loss": loss * self.accumulate}  # Lightning divides by it

    def on_train_batch_end(self, *_):
        self.splits.append(self.trainer.strategy.wrapper.plan.sizes)

    def validation_step(self, batch, _):
        if not self.trainer.val_dataloaders.batch_sampler.stand_in:
            self.validated += len(self.net(batch[0]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def train_dataloader(self):
        sampler = self.trainer.strategy.batch_sampler(self.dataset, BATCH, seed=3)
        return DataLoader(self.dataset, batch_sampler=sampler)

    val_dataloader = train_dataloader


def trainer(world, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=world,
        strategy=BalancedDDPStrategy(cluster_environment=Launched(), pool_memory=False),
        **{"use_distributed_sampler": False, "max_steps": STEPS, **options},
        **dict.fromkeys(QUIET, False),
    )


@pytest.mark.parametrize(("padded", "accumulate"), [(False, 1), (True, 2)])
@on_ranks(2)
def test_fit_ends_at_one_processs_weights(rank, world, padded, accumulate):
    learner = Learner(padded, accumulate)
    twin = copy.deepcopy(learner.net)
    Pace.seconds = 5e-3 * rank
    fitter = trainer(world, accumulate_grad_batches=accumulate, num_sanity_val_steps=0)
    fitter.fit(learner)
    Pace.seconds = 0
    alone(twin, learner.dataset, learner.loss_fn, accumulate)
    same_weights(learner.net, twin)
    assert len(learner.splits) == STEPS * accumulate
    assert learner.splits[-2][0] > BATCH / 2, learner.splits
    validated = fitter.strategy.reduce(torch.tensor(learner.validated), reduce_op="sum")
    assert validated and validated % len(learner.dataset) == 0, validated


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@on_ranks(2)
def test_either_package_fits_and_validates_with_the_same_loader(world, package):
    pl, own = library(package), library(f"balancedp.integrations.{package.partition('.')[0]}")
    methods = {name: value for name, value in vars(Learner).items() if "__" not in name}
    learner = type("Learner", (pl.LightningModule,), methods)()
    learner.dataset, learner.loss_fn = problem(False)
    learner.net, learner.accumulate, learner.splits = Around(Pace.body), 1, []
    twin = copy.deepcopy(learner.net)
    environment = library(f"{package}.plugins.environments").LightningEnvironment
    launched = type("Launched", (environment,), {**vars(Launched)})
    strategy = own.BalancedDDPStrategy(cluster_environment=launched(), shares=[3, 1])
    options = dict.fromkeys((*QUIET, "use_distributed_sampler"), False)
    fitter = pl.Trainer(
        accelerator="cpu", devices=world, strategy=strategy, max_steps=STEPS, **options
    )
    for run in (fitter.validate, fitter.fit, fitter.validate):
        learner.validated = 0
        run(learner)
        counts = everyones(learner.validated)
        assert run == fitter.fit or (
            sum(counts) == len(learner.dataset) and counts[0] > 2 * counts[1]
        )
    alone(twin, learner.dataset, learner.loss_fn)
    same_weights(learner.net, twin)


@on_ranks(2)
def test_what_would_go_wrong_is_refused(world):
    with pytest.raises(ValueError, match="use_distributed_sampler=False"):
        trainer(world, use_distributed_sampler=True).fit(Learner(False))
    manual = Learner(False)
    manual.automatic_optimization = False
    with pytest.raises(ValueError, match="automatic_optimization"):
        trainer(world).fit(manual)


def test_options_that_do_not_apply():
    with pytest.raises(TypeError, match=r"max_micro_batch, got 4.*accumulate_grad_batches"):
        BalancedDDPStrategy(max_micro_batch=4)
    with pytest.raises(ValueError, match=r"pool_memory.*got True.*ZeroRedundancyOptimizer"):
        BalancedDDPStrategy(pool_memory=True)
    with pytest.raises(RuntimeError, match="train_dataloader"):
        BalancedDDPStrategy().batch_sampler(range(4), 2)
