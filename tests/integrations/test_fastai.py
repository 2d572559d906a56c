"""A real Learner, against the same Learner on the CPU alone."""

import copy

import pytest
import torch
from models.available import library
from reference import same
from torch import nn

fastai = library("fastai.vision.all")
BalancedParallelTrainer = library("balancedp.integrations.fastai").BalancedParallelTrainer
pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a fallback

TOLERANCE = 1e-5


def classifier():
    """It has no convolution, which CUDA would compute in TF32."""
    return nn.Sequential(
        nn.Linear(4, 2), nn.BatchNorm2d(3), nn.Tanh(), fastai.Flatten(), nn.Linear(24, 3)
    )


def learner(net, device="cpu", cbs=()):
    """Its batches are fastai's own tensor subclasses, and the last of each epoch is short."""
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(28, 3, 4, 4, generator=generator)
    items = [(fastai.TensorImage(x), fastai.TensorCategory(k % 3)) for k, x in enumerate(images)]
    loaders = [fastai.TfmdDL(part, bs=8, num_workers=0) for part in (items[:20], items[20:])]
    learn = fastai.Learner(
        fastai.DataLoaders(*loaders, device=torch.device(device)),
        net,
        loss_func=fastai.CrossEntropyLossFlat(),
        opt_func=fastai.SGD,
        metrics=fastai.accuracy,
        lr=0.1,
        cbs=list(cbs),
    )
    learn.remove_cb(fastai.ProgressCallback)
    learn.logger = fastai.noop
    return learn


def balanced(rig, net, *others):
    devices = [rig.device(0), rig.device(1)]
    callback = BalancedParallelTrainer(devices, shares=[3, 1], sync_batchnorm=True)
    return learner(net, devices[0], [callback, *others]), callback


def same_state(net, twin):
    for tensor, expected in zip(net.state_dict().values(), twin.state_dict().values(), strict=True):
        same(fastai.cast(tensor, torch.Tensor), fastai.cast(expected, torch.Tensor), TOLERANCE)


def test_fits_and_predictions_match_and_share_one_wrapper(rig):
    net = classifier()
    reference, (learn, callback) = learner(copy.deepcopy(net)), balanced(rig, net)
    wrappers = []
    for _ in range(2):
        reference.fit(2)
        learn.fit(2)
        wrappers.append(callback.wrapper)
        assert learn.model is net
        assert callback.wrapper.plan.sizes == (6, 2)
        same(torch.tensor(learn.recorder.values), torch.tensor(reference.recorder.values), 1e-5)
    same_state(net, reference.model)
    found, expected = learn.get_preds()[0], reference.get_preds()[0]
    assert type(found) is type(expected)
    same(found, expected, TOLERANCE)
    assert wrappers[0] is wrappers[1] is callback.wrapper


def test_freezing_between_fits(rig):
    net = classifier()
    reference, (learn, _) = learner(copy.deepcopy(net)), balanced(rig, net)
    for each in (reference, learn):
        each.splitter = lambda model: [fastai.params(model[:4]), fastai.params(model[4])]
        each.fine_tune(1, 0.1)
    same_state(net, reference.model)


def test_a_fit_after_one_that_raised(rig):
    class Fail(fastai.Callback):
        def before_step(self):
            self.learn.opt.zero_grad()
            raise KeyboardInterrupt

    net = classifier()
    reference, (learn, _) = learner(copy.deepcopy(net)), balanced(rig, net)
    for each in (reference, learn):
        with pytest.raises(KeyboardInterrupt):
            each.fit(1, cbs=Fail())
        each.fit(1)
    assert learn.model is net
    same_state(net, reference.model)


def test_predicting_between_epochs_does_not_unwrap_the_rest(rig):
    wrapped = []

    class Peek(fastai.Callback):
        def before_step(self):
            wrapped.append(self.learn.model is callback.wrapper)

        def before_epoch(self):
            if learn.epoch == 1:
                with learn.removed_cbs([self]):
                    learn.get_preds()

    learn, callback = balanced(rig, classifier(), Peek())
    learn.fit(2)
    assert wrapped == [True] * 6


def test_what_is_saved_holds_the_bare_model(rig, tmp_path):
    net = classifier()
    learn, callback = balanced(rig, net, fastai.SaveModelCallback(every_epoch=True))
    learn.path = tmp_path
    learn.fit(1)
    loaded = classifier()
    loaded.load_state_dict(torch.load(tmp_path / "models" / "model_0.pth", map_location="cpu"))
    same_state(net, loaded)
    learn.remove_cb(callback)
    assert callback.wrapper is not None
    assert copy.deepcopy(callback).wrapper is None


def test_detach_parallel_removes_it(rig):
    learn, callback = balanced(rig, classifier())
    learn.detach_parallel().fit(1)
    assert callback.wrapper is None


def test_reset_reaches_the_model_and_state_is_warned_of(rig):
    class Recurrent(nn.Sequential):
        resets = 0

        def reset(self):
            self.resets += 1

    net = Recurrent(*classifier())
    twin = copy.deepcopy(net)
    learner(twin, cbs=[fastai.ModelResetter()]).fit(1)
    with pytest.warns(UserWarning, match=r"Recurrent has reset\(\)"):
        balanced(rig, net, fastai.ModelResetter())[0].fit(1)
    assert net.resets == twin.resets > 1


def test_a_unet_whose_skips_go_through_hooks_is_refused(rig):
    encoder = nn.Sequential(*(nn.Conv2d(k, 4, 3, stride=2, padding=1) for k in (3, 4)))
    net = fastai.DynamicUnet(encoder, 3, (4, 4))
    learn, _ = balanced(rig, net)
    with pytest.raises(ValueError, match=r"DynamicUnet.*Hook"):
        learn.fit(1)
    assert learn.model is net


def test_bad_setups_are_refused(sim):
    with pytest.raises(TypeError, match=r"loss_fn.*loss_func"):
        BalancedParallelTrainer(loss_fn=nn.MSELoss())
    with pytest.raises(TypeError, match=r"no option 'share'.*shares"):
        BalancedParallelTrainer(share=[3, 1])
    with pytest.raises(TypeError, match="already wrapped"):
        balanced(sim, sim.wrap(classifier()))[0].fit(1)


def test_the_plain_wrapper_as_a_learners_model(rig):
    net = classifier()
    reference, model = learner(copy.deepcopy(net)), rig.wrap(net, sync_batchnorm=True)
    reference.fit(2)
    learner(model, rig.device(0)).fit(2)
    assert model.plan.sizes == (6, 2)
    same_state(net, reference.model)


def test_pooling_is_refused():
    with pytest.raises(ValueError, match=r"pool_memory.*got True.*BalancedStrategy"):
        BalancedParallelTrainer(pool_memory=True)
    learn = learner(classifier(), "sim:0", [BalancedParallelTrainer([0, 1], pool_memory=False)])
    learn.fit(1)
    assert sum(learn.balanced_parallel_trainer.wrapper.plan.sizes) == 8
