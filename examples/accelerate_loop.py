"""Trains a classifier with accelerate, and can resume. One line differs from a stock script.

    python examples/accelerate_loop.py [--devices cpu cpu] [--checkpoint FOLDER]
    accelerate launch --multi_gpu examples/accelerate_loop.py
    torchrun --standalone --nproc-per-node 2 examples/accelerate_loop.py

Without a GPU it runs on the CPU.
"""

import argparse
from pathlib import Path

import torch
from accelerate.utils import set_seed
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from balancedp.integrations.accelerate import BalancedAccelerator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--devices", nargs="+", help="in one process (default: every GPU)")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    parser.add_argument("--checkpoint", type=Path, help="saved to, and resumed from if it exists")
    options = parser.parse_args()

    cpu = (
        options.cpu or "cpu" in (options.devices or [])[:1] or not torch.accelerator.is_available()
    )
    accelerator = BalancedAccelerator(  # was: Accelerator(...)
        cpu=cpu, gradient_accumulation_steps=2, device_ids=options.devices, reduction="mean"
    )

    set_seed(0)  # every rank needs the same dataset
    points = torch.randn(2500, 16)
    labels = (points @ torch.randn(16, 4)).argmax(1)
    train = DataLoader(TensorDataset(points[:2000], labels[:2000]), batch_size=50, shuffle=True)
    test = DataLoader(TensorDataset(points[2000:], labels[2000:]), batch_size=64)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
    optimizer = torch.optim.Adam(model.parameters(), 3e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    model, optimizer, train, test, scheduler = accelerator.prepare(
        model, optimizer, train, test, scheduler
    )

    saved = sorted(options.checkpoint.glob("epoch-*")) if options.checkpoint else []
    if saved:
        accelerator.load_state(saved[-1])
    for epoch in range(len(saved), options.epochs):
        model.train()
        for x, y in train:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        shards = model.plan.sizes

        model.eval()
        with torch.no_grad():
            hits = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in test]
        accuracy = torch.cat(hits).float().mean()
        accelerator.print(f"epoch {epoch}, shards {shards}, accuracy: {accuracy:.3f}")
        if options.checkpoint:
            accelerator.save_state(options.checkpoint / f"epoch-{epoch:03}")

    accelerator.print(model.report())
    accelerator.end_training()


if __name__ == "__main__":
    main()
