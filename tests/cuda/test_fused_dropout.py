"""Dropout inside cuDNN's RNN and fused attention, which a probe and `verify` must hold still.

The stand-in kernels sit under torch's own operators, whose tags and derivatives are real.
"""

import pytest
import torch
from reference import Around, rand, same
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from balancedp import BalancedDataParallel
from balancedp.probe.monitor import OpMonitor
from balancedp.probe.side_effects import SideEffects

aten, RATE = torch.ops.aten, 0.5


def dropped(x, rate):
    mask = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) >= rate
    return x * mask.to(x.device) / (1 - rate)


def init_state(dropout, train, seed, **options):
    assert dropout > 0, "dropout must be nonzero; otherwise call set_no_dropout"
    return torch.zeros(1, dtype=torch.uint8, device=options["device"])


def rnn(x, weights, stride, flat, hx, cx, mode, hidden, projected, layers, first, rate, *_):
    return dropped(x, rate), hx.clone(), *(x.new_empty(0) for _ in range(3))


def rnn_backward(x, weights, stride, flat, hx, cx, output, grad, *others):
    return dropped(grad, others[7]), torch.zeros_like(hx), None, []


def attention(query, key, value, rate=0.0, *_, **__):
    blanks = [value.new_empty(0) for _ in range(6)]
    return dropped(value, rate), *blanks[:3], 0, 0, *blanks[3:]


def attention_backward(grad, query, key, value, *others, **_):
    return torch.zeros_like(query), torch.zeros_like(key), dropped(grad, others[6])


@pytest.fixture
def kernels():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in {
            "_cudnn_init_dropout_state": init_state,
            "_cudnn_rnn": rnn,
            "_cudnn_rnn_backward": rnn_backward,
            "_scaled_dot_product_flash_attention": attention,
            "_scaled_dot_product_flash_attention_backward": attention_backward,
        }.items():
            library.impl(name, kernel, "PrivateUse1")
        yield


def recurrent(x):
    """These are the calls that torch makes for an RNN once the generator's state has been set."""
    generator = torch.get_device_module(x.device).default_generators[x.device.index]
    seed = x.new_empty((), dtype=torch.long).random_(generator=generator).item()
    state = aten._cudnn_init_dropout_state(RATE, True, seed, dtype=torch.uint8, device=x.device)
    sizes = 0, 5, 0, 2, True
    hidden = x.new_zeros(1)
    return aten._cudnn_rnn(x, [], 0, None, hidden, None, *sizes, RATE, True, False, [], state)[0]


def attending(x):
    return aten._scaled_dot_product_flash_attention(x, x, x, RATE)[0]


@pytest.mark.parametrize("layer", [recurrent, attending])
def test_it_is_probed_and_verified(sim, kernels, layer):
    model, x = sim.wrap(Around(lambda self, x: layer(self.net(x)))), rand(16, 6)
    model(x)
    assert model.plan.sizes == (12, 4)
    verdict = model.verify(x)
    assert verdict.ok and "held still" in verdict.explanation


def test_a_loss_with_fused_dropout_is_not_taken_to_couple_samples(sim, kernels):
    seen = []

    def loss_fn(output):
        seen.append(len(output))
        return attending(output).square().mean()

    sim.wrap(nn.Linear(6, 5).double(), loss_fn=loss_fn).forward_backward(rand(16, 6))
    assert sorted(seen[-2:]) == [4, 12]


def test_the_devices_own_generator_is_no_draw_on_the_host(sim, kernels):
    effects = SideEffects()
    with OpMonitor((), effects, still=True):
        recurrent(rand(4, 5).to(sim.device(1)))
    assert effects.dropout and not effects.draws_on_host and not effects.generators


def test_dropout_that_is_held_still_has_the_gradient_of_its_output(rig):
    x = rand(8).to(rig.device(0)).requires_grad_()
    with OpMonitor((), SideEffects(), still=True):
        output = F.dropout(x, RATE)
        output.sum().backward()
    same(output, x / (1 - RATE))
    same(x.grad * x, output)


def test_a_rate_of_zero_in_a_checkpoint_is_no_draw():
    effects, x = SideEffects(), rand(1, 1, 4, 8).requires_grad_()
    with OpMonitor((), effects, still=False):
        checkpoint(F.scaled_dot_product_attention, x, x, x, use_reentrant=False)
    assert effects.checkpointed and not effects.draws_in_checkpoint


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_cudnns_rnn(kind):
    net = Around(lambda self, x: self.net(x)[0], kind(6, 8, 2, dropout=RATE, batch_first=True))
    model, x = BalancedDataParallel(net.cuda(), [0, 0], shares=(3, 1)), torch.randn(16, 4, 6)
    model(x).sum().backward()
    assert model.plan.sizes == (12, 4) and model.verify(x).ok


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_fused_attention(dtype):
    def body(self, x):
        return F.scaled_dot_product_attention(*self.net(x).chunk(3, -1), dropout_p=RATE)

    net = Around(body, nn.Linear(64, 192)).to("cuda:0", dtype)
    model = BalancedDataParallel(net, [0, 0], shares=(3, 1))
    assert model.verify(torch.randn(16, 1, 8, 64, dtype=dtype)).ok
