"""These checks cover dropout inside fused kernels, which a probe and `verify` must hold still.

cuDNN's RNN sets its dropout up again whenever the generator's state has been set, and asserts that
the rate is above 0. Its backward and attention's are given the rate again, and are not tagged as
random. The simulator has none of these kernels, so there the checks cover only ordinary dropout.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from balancedp import BalancedDataParallel
from gpu.checks.backends import Backend
from gpu.checks.gradients import relative_error
from gpu.figures import Recorder

_SAMPLES, _LENGTH, _WIDTH, _RATE = 16, 8, 64, 0.5
_FUSED = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)


class _Recurrent(nn.Module):
    """This LSTM's output is linear in `scale`, whose gradient so shows the masks of backward."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(_WIDTH, _WIDTH, num_layers=2, dropout=_RATE, batch_first=True)
        self.scale = nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0] * self.scale


class _Attention(nn.Module):
    """This is self-attention with one head, and dropout on its weights."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(_WIDTH, 3 * _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x)[:, None].chunk(3, dim=-1)
        return F.scaled_dot_product_attention(query, key, value, dropout_p=_RATE)


def rnn_is_probed_and_replayed(backend: Backend, record: Recorder) -> None:
    device = backend.device
    net = _Recurrent().to(device, torch.float64)  # no TF32, which has its own check
    x = torch.randn(_SAMPLES, _LENGTH, _WIDTH, dtype=torch.float64).to(device)
    model = BalancedDataParallel(net, [device, device], shares=(3, 1), max_micro_batch=4)
    host_seeds = []
    net.register_forward_pre_hook(lambda *_: host_seeds.append(torch.initial_seed()))

    with warnings.catch_warnings(record=True, action="always") as caught:
        output = model(x)
    # The wrapper warns if its probe fails. Warnings from torch's C++ concern other things.
    said = [str(each.message) for each in caught if "Triggered internally" not in str(each.message)]
    record.expect("warnings", "; ".join(said) or "none", ok=not said)
    pieces = model.plan.micro_batches
    record.expect("pieces", pieces, ok=pieces == ((4, 4, 4), (4,)))

    host_seeds.clear()
    torch.default_generator.manual_seed(1)  # a replay that rewinds this generator sees the old seed
    output.sum().backward()
    error = relative_error(net.scale.grad, output.detach().sum((0, 1)))
    record.expect("error between forward's masks and backward's", f"{error:.1e}", ok=error <= 1e-9)
    rewound = sum(seed != 1 for seed in host_seeds)
    record.expect("replays that rewound the host's generator", rewound, ok=not rewound)


def backward_is_held_still(backend: Backend, record: Recorder) -> None:
    x = torch.randn(_SAMPLES, _LENGTH, _WIDTH).to(backend.device)
    for kernel in [SDPBackend.MATH] if backend.simulated else _FUSED:
        name, net, half = kernel.name.lower(), _Attention().to(x.device, torch.float16), x.half()
        with sdpa_kernel(kernel):
            try:
                net(half).square().sum().backward()
            except RuntimeError as error:
                record.note(name, f"torch cannot run it on this card: {error}")
                continue
            _verify(name, net, half, record)
    _verify("LSTM", _Recurrent().to(x.device, torch.float64), x.double(), record)


def _verify(name: str, net: nn.Module, x: Tensor, record: Recorder) -> None:
    """Masks that backward draws differ between the pieces and the whole, so `verify` objects."""
    try:
        verdict = BalancedDataParallel(net, [x.device, x.device], shares=(3, 1)).verify(x)
    except RuntimeError as error:
        record.expect(name, f"verify raised: {error}", ok=False)
        return
    print(f"{name}: {verdict}")
    record.expect(name, f"gradient error {verdict.gradient_error:.1e}", ok=verdict.ok)
