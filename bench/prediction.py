"""This script checks the step times that `balancedp profile` predicts, on simulated rigs.

    python bench/prediction.py [--plot docs/images/profile.png] [--full-scale]

For each rig it runs the command's own procedure, and compares the predicted time of each step
with the one measured afterwards on the wall clock. The simulator's clock repeats, but the host's
own time counts too, so use a quiet machine. With --full-scale it profiles real models at real
sizes, under autocast, in place of a tiny one. The exit status is 1 if an error exceeds 5%.
"""

import contextlib
import gc
import io
import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common.cards import RIGS, Card
from common.fullscale import WORKLOADS
from common.script import parser_for, show
from common.simulator import simgpu
from suite.simulation import Simulation
from torch import Tensor, nn

from balancedp.cli.profile.procedure import take_profile
from balancedp.cli.profile.request import ProfileRequest
from balancedp.cli.profile.results import Profile

DEVICES, BATCH, LENGTH, WIDTH = 4, 256, 8, 64
SLOWDOWN = 12  # of a rig's fastest card; it keeps the host ahead of the devices
MOST_ERROR = 0.05
# The model is tiny, so links and memories shrink too: a copy of the weights over PCIe 4.0 x16
# takes 1 to 2% of a balanced step, and a card of 24 GB cannot hold the whole batch.
LINK_SCALE, GB = 3e-3, 0.6e6
PLOTTED = "four"
FULL_SCALE = (
    ("resnet50", "4090+3090"),
    ("gpt2", "4090+3090"),
    ("gpt2", "3090+5090"),
    ("vit", "four"),
)


def loss_fn(output: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(output.mean(1), target)


def example() -> tuple[nn.Module, tuple[Tensor, Tensor], object]:
    torch.manual_seed(0)
    blocks = (
        nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        )
        for _ in range(4)
    )
    module = nn.Sequential(*blocks, nn.Linear(WIDTH, 10))
    return module, (torch.randn(BATCH, LENGTH, WIDTH), torch.randint(10, (BATCH,))), loss_fn


def profile_of(rig: tuple[Card, ...], steps: int) -> Profile:
    simgpu.reset()
    for index, card in enumerate(rig):
        simgpu.configure(
            index,
            slowdown=SLOWDOWN * max(each.half_flops for each in rig) / card.half_flops,
            link_bytes_per_s=card.link * LINK_SCALE,
            memory=int(card.gigabytes * GB),
            name=f"simulated {card.name}",
        )
    return quietly(
        ProfileRequest(f"{__name__}:example", devices=tuple(range(len(rig))), steps=steps)
    )


def real_example(name: str) -> tuple[nn.Module, dict[str, object]]:
    return WORKLOADS[name].build("sim:0")[0], WORKLOADS[name].batch(0, "cpu")


resnet50, gpt2, vit = (partial(real_example, name) for name in ("resnet50", "gpt2", "vit"))


def full_scale_profile(workload: str, rig: tuple[Card, ...], steps: int) -> Profile:
    gc.collect()
    simgpu.reset()
    spare = rig[:1] * (DEVICES - len(rig))  # the number of simulated devices cannot change
    Simulation(rig + spare).prepare(WORKLOADS[workload])
    for index, card in enumerate(rig):
        simgpu.configure(index, memory=card.gigabytes * 2**30)
    devices = tuple(range(len(rig)))
    model = f"{__name__}:{workload}"
    return quietly(ProfileRequest(model, devices=devices, amp="bfloat16", steps=steps))


def quietly(request: ProfileRequest) -> Profile:
    with contextlib.redirect_stderr(io.StringIO()):  # its progress would break up the table
        return take_profile(request)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps for each figure")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the last rig's profile")
    parser.add_argument("--full-scale", action="store_true", help="real models at real sizes")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, but is {arguments.steps}")

    simgpu.install(DEVICES)
    simgpu.repeatable_time(True)
    print(f"Simulated devices, not GPUs. torch {torch.__version__}.")
    errors = []
    for workload, name in FULL_SCALE if arguments.full_scale else [("", name) for name in RIGS]:
        rig = RIGS[name]
        run = partial(full_scale_profile, workload) if workload else profile_of
        profile, cards = run(rig, arguments.steps), " + ".join(card.name for card in rig)
        print(f"\n{workload or 'The tiny model'} on {cards}, batches of {profile.batch_size}")
        print(f"{'':14}{'split':>20}{'passes':>12}{'predicted':>12}{'measured':>12}{'error':>8}")
        for each in (*profile.rivals, profile.best):
            plan = each.step.plan
            errors.append(each.predicted / each.step.seconds - 1)
            print(
                f"{each.name:14}{' + '.join(map(str, plan.sizes)):>20}"
                f"{' '.join(str(len(pieces)) for pieces in plan.micro_batches):>12}"
                f"{1000 * each.predicted:9.0f} ms{1000 * each.step.seconds:9.0f} ms"
                f"{errors[-1]:+8.1%}",
                flush=True,
            )
        if arguments.plot and name == PLOTTED:
            from balancedp.cli.profile.plotting import draw

            title = (
                f"balancedp profile, batches of {BATCH}: measured on simulated devices, not GPUs"
            )
            draw(profile, arguments.plot, title)
    worst = max(map(abs, errors))
    print()
    text = f"the largest error is {worst:.1%} (at most {MOST_ERROR:.0%})"
    return int(show([(text, worst <= MOST_ERROR)]))


if __name__ == "__main__":
    sys.exit(main())
