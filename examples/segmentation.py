"""Segmentation with the loss inside, so that the large outputs never leave their devices.

python examples/segmentation.py                     # every GPU, or the CPU
python examples/segmentation.py --devices cpu cpu   # two CPU workers
"""

import argparse

import torch
from torch import nn

from balancedp import BalancedDataParallel

VOID = 255


def discs(count, size=32):
    """Noisy images of a bright or a dark disc, and masks in which its rim has no label."""
    y, x = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
    row, column = torch.randint(size, (2, count, 1, 1))
    beyond = ((y - row) ** 2 + (x - column) ** 2).sqrt() - torch.randint(6, 14, (count, 1, 1))
    masks = (beyond < 0) * torch.randint(1, 3, (count, 1, 1))
    images = torch.tensor([0.0, 1.0, -1.0])[masks] + torch.randn(count, size, size)
    return images[:, None], masks.masked_fill(beyond.abs() < 1, VOID)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", nargs="+", help="such as cuda:0 cuda:1; default: every GPU")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=16)
    args = parser.parse_args(argv)
    torch.manual_seed(0)

    net = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=2, dilation=2), nn.ReLU()),
        nn.Conv2d(8, 3, 1),
    )
    # Each shard counts for the class weights of its labelled pixels, as on one device.
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 2.0]), ignore_index=VOID)
    model = BalancedDataParallel(net, args.devices, loss_fn=criterion)
    for module in (model, criterion):
        module.to(model.src_device_obj)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)

    images, masks = discs(args.batch)
    print(model.verify(images, target=masks))
    for step in range(args.steps):
        images, masks = discs(args.batch)
        optimizer.zero_grad()
        loss = model.forward_backward(images, target=masks)
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}, shards {model.plan.sizes}")
    print(model.report())

    images, masks = discs(64)
    with torch.no_grad():
        guesses = model.eval()(images).argmax(1).cpu()  # without target=, the outputs come back
    either = ((guesses > 0) | (masks > 0)) & (masks != VOID)
    print(f"disc overlap on new images: {(guesses == masks)[either].float().mean():.3f}")


if __name__ == "__main__":
    main()
