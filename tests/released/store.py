"""Writes what users can store, with the installed release: python tests/released/store.py FOLDER.

Each folder here is named for the commit that wrote it: on the newest torch, then on the oldest.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from balancedp import BalancedDataParallel, BalancedDistributedDataParallel

# DDP's own pickle does not open on another release of torch.
DISTRIBUTED = f"distributed-torch-{torch.__version__.rsplit('.', 1)[0]}.pt"


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 5)).double()


def trained(model):
    """A wrapper that has run holds more than a new one."""
    model.forward_backward(torch.randn(12, 6).double(), target=torch.randint(5, (12,)))
    model.zero_grad()
    return model


def main(folder):
    torch.manual_seed(0)
    loss_fn = nn.CrossEntropyLoss(weight=torch.rand(5).double())
    options = {"loss_fn": loss_fn, "multiple_of": 2}
    model = BalancedDataParallel(
        network(), ["cpu", "cpu"], shares=[2, 1], sync_batchnorm=True, **options
    )
    torch.save(trained(model), folder / "wrapper.pt")
    torch.save(model.state_dict(), folder / "state_dict.pt")

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    ranks = trained(BalancedDistributedDataParallel(network(), **options))
    torch.save(ranks, folder / DISTRIBUTED)
    sampler = ranks.batch_sampler(range(40), 8, seed=3)
    sampler.set_epoch(2)
    batches = iter(sampler)
    next(batches)
    stored = {"state": sampler.state_dict(), "rest": list(batches)}
    (folder / "sampler.json").write_text(json.dumps(stored) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
