"""`verify` tells a right split from a wrong one, and leaves no trace."""

import copy

import pytest
import simgpu
import torch
import torch.nn.functional as F
from reference import Around, mlp, rand
from torch import nn
from torch.utils.checkpoint import checkpoint


def noisy():
    return nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5), mlp(), nn.BatchNorm1d(5)).double()


SOUND = {
    "plain": mlp,
    "dropout_and_batchnorm": noisy,
    "no_running_statistics": lambda: nn.Sequential(
        mlp(), nn.BatchNorm1d(5, track_running_stats=False).double()
    ),
    "checkpointed": lambda: Around(lambda s, x: checkpoint(s.net, x, use_reentrant=False), noisy()),
    "noise": lambda: Around(lambda s, x: s.net(x + torch.randn_like(x))),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(6, 5).double()),
    "compiled": lambda: torch.compile(mlp(), backend="eager"),
}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("options", [{}, {"max_micro_batch": 3}, {"shares": None}])
def test_a_sound_module_passes(rig, name, options):
    model = rig.wrap(SOUND[name](), loss_fn=nn.MSELoss(), **options)
    x, y = rand(16, 6), rand(16, 5)
    for verdict in (model.verify(x, target=y), model.verify(x)):
        assert verdict.ok and verdict.gradient_error < 1e-9, verdict
        assert "16 of 16 samples" in str(verdict) and "one piece" not in str(verdict)


@pytest.mark.parametrize("device_ids", [(0, 1), (0,)])
def test_a_module_that_mixes_samples_fails(rig, device_ids):
    mixing = Around(lambda self, x: self.net(x - x.mean(0)))
    model = rig.wrap(mixing, device_ids, None, loss_fn=nn.MSELoss(), max_micro_batch=6)
    verdict = model.verify(rand(16, 6), target=rand(16, 5))
    assert not verdict and verdict.gradient_error > 0.01
    assert "mixes the samples" in str(verdict)


def test_a_wrongly_stated_reduction_fails(rig):
    model = rig.wrap(mlp(), loss_fn=nn.MSELoss(), reduction="sum")
    assert not model.verify(rand(16, 6), target=rand(16, 5)).ok


@pytest.mark.parametrize("reduction", ["auto", "mean"])
def test_a_denominator_that_the_probes_missed_is_right(rig, reduction):
    def masked(output, y):
        return ((output - y).square() * (y > 0)).sum() / (y > 0).sum()

    model, x, y = rig.wrap(mlp(), loss_fn=masked, reduction=reduction), rand(16, 6), rand(16, 5)
    for _ in range(4):
        model(x, target=y.abs())
    y[12:, 1:] = -1
    assert model.verify(x, target=y).ok


def test_a_hidden_denominator_shows(rig):
    def masked(output, y):
        known = torch.from_numpy(((y > 0) / (y > 0).cpu().numpy().mean()).cpu().numpy())
        return ((output - y).square() * known.to(y)).mean()

    model, x, y = rig.wrap(mlp(), loss_fn=masked), rand(16, 6), rand(16, 5)
    for _ in range(4):
        model(x, target=y.abs())
    y[12:, 1:] = -1
    verdict = model.verify(x, target=y)
    assert not verdict.ok and "loss_count" in str(verdict)
    model.loss_count = lambda x, target: (target > 0).sum()
    assert model.verify(x, target=y).ok


def test_a_wrong_loss_is_not_hidden_by_a_large_right_output(rig):
    def body(self, x):
        output = self.net(x)
        return output.max() * 1e-6, output

    assert not rig.wrap(Around(body), reduction={0: "mean"}).verify(rand(16, 6)).ok


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_the_modules_own_scalars_pass(rig, reduce):
    assert rig.wrap(Around(lambda s, x: reduce(s.net(x).square()))).verify(rand(16, 6)).ok


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_tolerance_suits_the_precision(rig, dtype):
    x, y = torch.randn(32, 6), torch.randn(32, 5)
    mixing = Around(lambda self, x: self.net(x - x.mean(0))).float()
    with torch.autocast(rig.kind, dtype, enabled=dtype is not None):
        assert rig.wrap(mlp().float(), loss_fn=nn.MSELoss()).verify(x, target=y).ok
        assert not rig.wrap(mixing, loss_fn=nn.MSELoss()).verify(x, target=y).ok


def test_it_says_what_it_neutralised(rig):
    text = str(rig.wrap(noisy()).verify(rand(16, 6)))
    assert "Random draws" in text and "sync_batchnorm" in text
    assert "Random draws" not in str(rig.wrap(mlp()).verify(rand(16, 6)))


def test_it_leaves_no_trace(rig):
    def body(self, x, tokens):
        return self.net[0](x.mul_(2)) + self.net[1](tokens)

    gain = torch.ones((), dtype=torch.float64, requires_grad=True)
    net = Around(body, nn.ModuleList([noisy(), nn.Embedding(9, 5, max_norm=0.1).double()]))
    model = rig.wrap(net, loss_fn=lambda out, y: F.mse_loss(out * gain.to(out.device), y))
    x, tokens, y = rand(16, 6).requires_grad_(), torch.randint(9, (16,)), rand(16, 5)
    state, inputs = copy.deepcopy(net.state_dict()), x.detach().clone()
    torch.manual_seed(5)
    expected = [torch.rand(1, device=rig.device(k)).item() for k in range(2)]
    torch.manual_seed(5)
    with torch.no_grad():
        assert model.verify(x, tokens, target=y).ok
    assert [torch.rand(1, device=rig.device(k)).item() for k in range(2)] == expected
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, inputs) and net.net[0][0].training and model.plan is None
    assert all(tensor.grad is None for tensor in (x, gain, *net.parameters()))


def test_it_runs_as_much_as_fits(sim):
    net = nn.Sequential(nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 5)).double()
    model = sim.wrap(net, loss_fn=nn.MSELoss())
    simgpu.configure(0, memory=8 << 20)
    verdict = model.verify(rand(256, 32, 6), target=rand(256, 32, 5))
    assert verdict.ok and 2 <= int(str(verdict).split()[1]) < 64
