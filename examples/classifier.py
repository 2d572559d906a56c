"""An image classifier with the one-line swap: the training loop is as it was.

python examples/classifier.py                     # every GPU, or the CPU
python examples/classifier.py --devices cpu cpu   # two CPU workers
"""

import argparse

import torch
from torch import nn

from balancedp import BalancedDataParallel


def stripes(count, size=16):
    """Noisy images of stripes. The label is which of four ways they run."""
    labels = torch.randint(4, (count,))
    angle = labels[:, None, None] * torch.pi / 4
    y, x = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
    waves = torch.sin(x * angle.cos() + y * angle.sin() + 2 * torch.pi * torch.rand(count, 1, 1))
    return (waves + torch.randn_like(waves))[:, None], labels


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", nargs="+", help="such as cuda:0 cuda:1; default: every GPU")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=64)
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    net = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)),
    )
    model = BalancedDataParallel(net, args.devices)  # was: nn.DataParallel(net, args.devices)
    device = model.src_device_obj
    model.to(device)
    criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), lr=1e-2)

    for step in range(args.steps):
        images, labels = stripes(args.batch)
        loss = criterion(model(images), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}, shards {model.plan.sizes}")
    print(model.report())

    images, labels = stripes(256)
    with torch.no_grad():
        guesses = model.eval()(images).argmax(1).cpu()
    print(f"accuracy on new images: {(guesses == labels).float().mean():.3f}")


if __name__ == "__main__":
    main()
