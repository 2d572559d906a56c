"""This script measures the host's own time for a step, which is the limit beside fast cards.

    python bench/host.py [resnet] [profile] [growth] [single]

resnet   ResNet-50 on 4 simulated devices, against stock nn.DataParallel.
profile  Where that time goes, in forward_backward.
growth   The same on 8 devices, and with ten times the layers.
single   One device, against the bare module.

A wrapper's own time is the process's CPU time for a step, less that of bare copies of the module
running the same shards. The simulator computes on the host, so `resnet` and `growth` narrow the
channels: every module and tensor is there, but arithmetic and copies cost next to nothing. The
contenders take turns. The exit status is 1 if a target is missed.
"""

import contextlib
import copy
import os
import statistics
import sys
import time
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from common.racing import Step, median_ratio, race, race_steps
from common.script import Finding, Findings, parse_parts, show
from common.simulator import simgpu
from torch import nn
from torchvision.models.resnet import Bottleneck, ResNet, resnet50

from balancedp import BalancedDataParallel
from balancedp.batchnorm import pooling
from balancedp.comm.broadcaster import ParamBroadcaster
from balancedp.comm.bucket_sender import BucketSender
from balancedp.comm.grad_reducer import GradReducer
from balancedp.replica.buffers import DeviceBuffers
from balancedp.replica.changes import ChangeTracker
from balancedp.replica.replica import Replica
from balancedp.replica.shared_state import SharedState
from balancedp.request.builder import RequestBuilder
from balancedp.runtime.fused import FusedPasses
from balancedp.scheduler.scheduler import Scheduler

BLOCKS, SHARD, NARROWER = (3, 4, 6, 3), 2, 32
BARE, STOCK, SWAP, FUSED = "bare", "nn.DataParallel", "plain call", "forward_backward"

PARTS = {
    "reading the module, and planning": [(RequestBuilder, "build"), (Scheduler, "for_process")],
    "packing and unpacking parameters and buffers": [
        (ParamBroadcaster, "send"),
        (DeviceBuffers, "of"),
        (DeviceBuffers, "for_one_pass"),
    ],
    "filling and resetting replicas": [
        (Replica, "__init__"),
        (Replica, "release"),
        (FusedPasses, "__init__"),
    ],
    "finding what forward has changed": [
        (ChangeTracker, "__init__"),
        (ChangeTracker, "changes"),
        (SharedState, "written"),
    ],
    "pooling BatchNorm's statistics": [
        (pooling, "_tap"),
        (pooling, "_record"),
        (pooling, "_update"),
        (pooling.BatchNormStats, "prepare"),
    ],
    "packing and summing gradients": [(GradReducer, "reduce"), (BucketSender, "_send")],
}


class Narrow(ResNet):
    """This is ResNet-50 with few channels, and `depth` times the blocks."""

    def __init__(self, depth: int) -> None:
        super().__init__(Bottleneck, [count * depth for count in BLOCKS])
        self.fc = nn.Linear(2048 // NARROWER, 10)

    def _make_layer(self, block: Any, planes: int, *args: Any, **kwargs: Any) -> nn.Sequential:
        return super()._make_layer(block, planes // NARROWER, *args, **kwargs)


def stepper(model: nn.Module, batch: int, device: str, inside: bool = False, side: int = 8) -> Step:
    x, y = torch.randn(batch, 3, side, side).to(device), torch.randint(10, (batch,)).to(device)
    parameters = list(model.parameters())

    def step() -> None:
        if inside:
            model.forward_backward(x, target=y)
        else:
            F.cross_entropy(model(x), y).backward()
        for parameter in parameters:
            parameter.grad = None

    return step


def warmed_up(steps: dict[Any, Step]) -> dict[Any, Step]:
    for step in [*steps.values()] * 4:
        step()
    return steps


def contenders(devices: int, depth: int, stock: bool) -> dict[str, Step]:
    net, ids, batch = Narrow(depth), list(range(devices)), SHARD * devices
    bare = [stepper(copy.deepcopy(net).to(f"sim:{k}"), SHARD, f"sim:{k}") for k in ids]
    steps: dict[str, Step] = {BARE: lambda: [step() for step in bare]}
    net.to("sim:0")
    if stock:
        steps[STOCK] = stepper(nn.DataParallel(copy.deepcopy(net), ids), batch, "sim:0")
    for name in (SWAP, FUSED):
        options = {"loss_fn": F.cross_entropy, "shares": [1] * devices}
        model = BalancedDataParallel(copy.deepcopy(net), ids, **options)
        steps[name] = stepper(model, batch, "sim:0", name == FUSED)
    return steps


def own_times(cases: list[tuple[int, int]], rounds: int, stock: bool) -> dict[Any, float]:
    """Median milliseconds by (devices, depth, contender)."""
    steps: dict[Any, Step] = {
        (*case, name): step for case in cases for name, step in contenders(*case, stock).items()
    }
    seconds = race_steps(warmed_up(steps), rounds, clock=time.process_time)
    return {
        key: 1e3 * statistics.median(map(float.__sub__, times, seconds[*key[:2], BARE]))
        for key, times in seconds.items()
    }


def judged(text: str, ratio: float, most: float) -> Finding:
    return f"{text}: {ratio:.3f}x (at most {most:.2f}x)", ratio <= most


def resnet(rounds: int) -> Findings:
    own = {key[2]: ms for key, ms in own_times([(4, 1)], rounds, True).items()}
    return [
        judged(f"{name} {own[name]:.1f} ms, stock {own[STOCK]:.1f} ms", own[name] / own[STOCK], 0.5)
        for name in (SWAP, FUSED)
    ]


def profile(rounds: int) -> Findings:
    """Each part's time includes what it calls; none of them calls another."""
    step, spent = contenders(4, 1, False)[FUSED], dict.fromkeys(PARTS, 0.0)
    for _ in range(4):
        step()

    def timed(label: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                spent[label] += time.thread_time() - start

        return call

    def turn() -> dict[str, float]:
        spent.update(dict.fromkeys(PARTS, 0.0))
        step()
        return dict(spent)

    with contextlib.ExitStack() as stack:
        for label, targets in PARTS.items():
            for owner, name in targets:
                stack.enter_context(patch.object(owner, name, timed(label, getattr(owner, name))))
        laps = race({FUSED: turn}, rounds)[FUSED]
    for label in PARTS:
        yield f"{1e3 * statistics.median(lap[label] for lap in laps):5.1f} ms  {label}", None


def growth(rounds: int) -> Findings:
    own = own_times([(4, 1), (8, 1), (4, 10)], max(1, rounds // 3), False)
    tensors = [len(list(Narrow(depth).parameters())) for depth in (1, 10)]
    cases = {"8 devices": ((8, 1), 2.0), "ten times the layers": ((4, 10), tensors[1] / tensors[0])}
    return [
        judged(f"{name}, {text}", own[*case, name] / own[4, 1, name], linear)
        for text, (case, linear) in cases.items()
        for name in (SWAP, FUSED)
    ]


def single(rounds: int) -> Findings:
    """The full ResNet-50, on a device that takes about 0.3 s for a step."""
    net, steps = resnet50(num_classes=10).to("sim:0"), {}
    for name in (BARE, SWAP, FUSED):
        model = copy.deepcopy(net)
        model = model if name == BARE else BalancedDataParallel(model, [0], loss_fn=F.cross_entropy)
        steps[name] = stepper(model, 2, "sim:0", name == FUSED, side=32)
    simgpu.repeatable_time(True)
    simgpu.configure(0, slowdown=2)
    warmed_up(steps)
    for count in (1, 4):
        wait = partial(torch.accelerator.synchronize, 0)
        seconds = race_steps(steps, max(1, rounds // count), count, wait)
        bare = 1e3 * statistics.median(seconds[BARE])
        yield (
            f"the host waits after every {count} of the steps; a bare one takes {bare:.0f} ms",
            None,
        )
        for name in (SWAP, FUSED):
            yield judged(name, median_ratio(seconds[name], seconds[BARE]), 1.02)
    simgpu.reset()


def main() -> int:
    parts = {"resnet": resnet, "profile": profile, "growth": growth, "single": single}
    names, rounds = parse_parts(__doc__, parts, 60)

    # On several cores, threads that pass the GIL around would add time that is no work.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    simgpu.install(8)
    simgpu.enable_stock_data_parallel()
    missed = False
    for name in names:
        print(f"{name} (simulated, torch {torch.__version__})", flush=True)
        missed |= show(parts[name](rounds))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
