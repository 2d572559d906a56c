"""Two ranks end at the bare module's weights: over NCCL, and over gloo to check the test."""

import contextlib
import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from balancedp import BalancedDistributedDataParallel

from .test_lengths import Text, padded, texts
from .test_training import same_weights

BATCH, STEPS = 24, 12
CASES = [
    ("call", {}, 1),
    ("call", {"max_micro_batch": 4}, 2),
    ("call", {"trim_padding": True}, 1),
    ("call", {"static_graph": True}, 1),
    ("forward_backward", {"max_micro_batch": 4}, 2),
    ("forward_backward", {"trim_padding": True}, 1),
    ("forward_backward", {"gradient_as_bucket_view": True, "find_unused_parameters": True}, 2),
    ("forward_backward_many", {}, 1),
]


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_every_route_on_two_ranks(backend):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {
        **os.environ,
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
    }
    command = [sys.executable, *launch, "--nproc-per-node=2", "-m", __name__, backend]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    assert done.stdout.count("equal weights") == 2 * len(CASES)


def train(device, route, options, accumulate):
    torch.manual_seed(0)
    data, net = texts(BATCH * (STEPS - 1) + 1, 60), Text()  # a rank gets none of the last batch
    twin = copy.deepcopy(net)
    device_ids = [device] if device.type == "cuda" else None
    model = BalancedDistributedDataParallel(net.to(device), device_ids, shares=[3, 1], **options)
    optimizers = [torch.optim.Adam(each.parameters(), 0.01) for each in (net, twin)]
    sampler = model.batch_sampler(data, BATCH, shuffle=False)
    collate = list if route == "forward_backward_many" else padded
    for k, batch in enumerate(DataLoader(data, batch_sampler=sampler, collate_fn=collate)):
        last = (k + 1) % accumulate == 0
        with contextlib.nullcontext() if last else model.no_sync():
            if route == "call":
                model(**batch)["loss"].backward()
            elif route == "forward_backward":
                model.forward_backward(**batch)
            else:
                model.forward_backward_many([padded([row]) for row in batch])
        twin(**padded(data[BATCH * k : BATCH * (k + 1)]))["loss"].backward()
        for optimizer in optimizers if last else ():
            optimizer.step()
            optimizer.zero_grad()
    same_weights(net, twin)
    print("equal weights", flush=True)


if __name__ == "__main__":
    rank, device = int(os.environ["RANK"]), torch.device("cpu")
    if sys.argv[1] == "nccl":
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
        if torch.cuda.device_count() == 1:  # NCCL refuses two ranks of one host on one card
            os.environ["NCCL_HOSTID"] = f"host{rank}"
    dist.init_process_group(sys.argv[1])
    for case in CASES:
        train(device, *case)
    dist.destroy_process_group()
