"""This check runs `verify` on a convolutional network, with TF32 at torch's defaults.

cuDNN picks an engine for each batch size, and under TF32 their gradients differ by percents. So a
comparison must switch TF32 off. A tolerance wide enough to cover it would hide real faults.
"""

import torch
from torch import Tensor, nn
from torchvision.models import resnet18

from balancedp import BalancedDataParallel
from gpu.checks.backends import Backend
from gpu.figures import Recorder

_SAMPLES, _SIDE, _CLASSES = 16, 32, 10
_FAULT = 0.01  # of the gradient


class _WrongWhenSplit(nn.Module):
    """This module's output is right, but its gradient is a little too large on any piece."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        output = self.net(x)
        return output + (output - output.detach()) * _FAULT * (len(x) < _SAMPLES)


def verify_resnet(backend: Backend, record: Recorder) -> None:
    device, before = backend.device, torch.backends.cudnn.conv.fp32_precision
    record.expect("convolutions' precision", before, ok=before == "tf32")
    net = resnet18(num_classes=_CLASSES).to(device)
    x = torch.randn(_SAMPLES, 3, _SIDE, _SIDE).to(device)
    for name, module, sound in (
        ("ResNet-18", net, True),
        (f"ResNet-18 with a gradient {_FAULT:.0%} wrong", _WrongWhenSplit(net), False),
    ):
        verdict = BalancedDataParallel(module, [device, device], shares=(3, 1)).verify(x)
        print(f"{name}: {verdict}")
        said = "accepted" if verdict.ok else "rejected"
        seen = f"{said}; gradient error {verdict.gradient_error:.1e}"
        record.expect(name, seen, ok=verdict.ok == sound)
    after = torch.backends.cudnn.conv.fp32_precision
    record.expect("convolutions' precision afterwards", after, ok=after == before)
