"""Trains a classifier with one process for each device, and can resume in mid-epoch.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py [--checkpoint FILE]

It uses NCCL where each process has a GPU, and otherwise gloo on the CPU.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from balancedp import BalancedDistributedDataParallel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path, help="saved to, and resumed from if it exists")
    options = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    torch.manual_seed(0)  # every rank needs the same dataset
    points = torch.randn(5000, 16)
    dataset = TensorDataset(points, (points @ torch.randn(16, 4)).argmax(1))
    net = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 4)).to(device)

    model = BalancedDistributedDataParallel(
        net, device_ids=[device] if on_gpus else None, loss_fn=nn.CrossEntropyLoss()
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    sampler = model.batch_sampler(dataset, global_batch_size=256, shuffle=True, seed=0)
    loader = DataLoader(dataset, batch_sampler=sampler)

    parts = {"model": model, "optimizer": optimizer, "sampler": sampler}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)

    for epoch in range(sampler.epoch, options.epochs):
        sampler.set_epoch(epoch)
        for step, (x, y) in enumerate(loader, 1):
            loss = model.forward_backward(x, target=y)  # of the global batch, on every rank
            optimizer.step()
            optimizer.zero_grad()
            if step % 8 == 0 and dist.get_rank() == 0:
                print(f"epoch {epoch}, loss: {loss:.4f}, shards {model.plan.sizes}")
                if options.checkpoint:
                    draft = options.checkpoint.with_suffix(".part")
                    torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
                    draft.replace(options.checkpoint)

    if dist.get_rank() == 0:
        print(model.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
