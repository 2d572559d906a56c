"""This check counts the times that a steady training step makes the host wait for the card."""

import itertools
from collections import Counter
from functools import partial

import torch
from torch import Tensor, nn

from balancedp import BalancedDataParallel
from gpu.checks.backends import Backend
from gpu.checks.gradients import ROUTES, backward
from gpu.figures import Recorder

_SETTLING, _STEPS = 33, 20  # probes come at powers of two
_MOST_WAITING = 3  # steps; the balancer waits when it tries another split
_SPLITS = {"fixed shares": (3, 1), "balanced": None}


def steady_steps(backend: Backend, record: Recorder) -> None:
    device = backend.device
    control = backend.host_syncs(torch.ones((), device=device).item)
    record.expect("waits seen in a call of item", len(control), ok=bool(control))
    batch = torch.randn(64, 32), torch.randint(10, (64,))
    places = {
        "on the card": [tensor.to(device) for tensor in batch],
        "pinned": [tensor.pin_memory() for tensor in batch],
        "pageable": batch,
    }
    for place, route, split in itertools.product(places, ROUTES, _SPLITS):
        net = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 10)).to(device)
        model = BalancedDataParallel(
            net, [device, device], shares=_SPLITS[split], loss_fn=nn.CrossEntropyLoss()
        )
        step = partial(_step, model, route, *places[place])
        for _ in range(_SETTLING):
            step()
        waits = [backend.host_syncs(step) for _ in range(_STEPS)]
        waiting, lines = sum(map(bool, waits)), Counter(itertools.chain(*waits))
        seen = [f"{waiting} of {_STEPS} steps waited"]
        seen += [f"{count} times at {line}" for line, count in lines.most_common()]
        record.expect(f"{place}, {route}, {split}", "; ".join(seen), ok=waiting <= _MOST_WAITING)


def _step(model: nn.Module, route: str, x: Tensor, target: Tensor) -> None:
    backward(model, route, x, target)
    with torch.no_grad():
        for weight in model.parameters():
            weight.sub_(weight.grad, alpha=0.01)
    model.zero_grad()
