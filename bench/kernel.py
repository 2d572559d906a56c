"""This script times `weighted_sum` against torch's in-place `mul_`/`add_` chain, on a CPU thread.

    python bench/kernel.py

Both do the same sum in place, in the same buffers, taking turns to go first. The figure is the
median of the rounds' ratios. The exit status is 1 if a target is missed.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
from common.racing import race_steps
from common.script import Findings, parser_for, show
from torch import Tensor

from balancedp.reduce import reduction_path, weighted_sum

LENGTH = 25_000_000
TARGETS = {2: 1.4, 4: 1.8}  # the least speed-up, by the number of sources

Method = Callable[[list[Tensor], list[float]], None]


def chain(tensors: list[Tensor], weights: list[float]) -> None:
    tensors[0].mul_(weights[0])
    for tensor, weight in zip(tensors[1:], weights[1:], strict=True):
        tensors[0].add_(tensor, alpha=weight)


def kernel(tensors: list[Tensor], weights: list[float]) -> None:
    weighted_sum(tensors, weights, out=tensors[0])


def measure(sources: int, rounds: int) -> dict[Method, list[float]]:
    tensors = [torch.randn(LENGTH) for _ in range(sources)]
    # They add up to 1, so repeated sums in place neither overflow nor turn subnormal.
    weights = [2 * (k + 1) / (sources * (sources + 1)) for k in range(sources)]

    results = []
    for method in (chain, kernel):
        results.append(tensors[0].clone())
        method([results[-1], *tensors[1:]], weights)
    torch.testing.assert_close(results.pop(), results.pop())

    return race_steps(
        {method: partial(method, tensors, weights) for method in (chain, kernel)}, rounds
    )


def findings(rounds: int) -> Findings:
    for sources, target in TARGETS.items():
        seconds = measure(sources, rounds)
        ratios = [a / b for a, b in zip(seconds[chain], seconds[kernel], strict=True)]
        low, ratio, high = statistics.quantiles(ratios)
        slow, fast = (1e3 * statistics.median(seconds[method]) for method in (chain, kernel))
        times = f"{sources} sources: chain {slow:.1f} ms, kernel {fast:.1f} ms"
        yield (
            f"{times}, {ratio:.2f}x, quartiles {low:.2f}-{high:.2f} (target {target}x)",
            ratio >= target,
        )


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=40, help="timings of each (default 40)")
    rounds = parser.parse_args().rounds
    if rounds < 4:
        parser.error(f"--rounds must be at least 4, but is {rounds}")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{LENGTH:,} float32 values, one CPU thread, {rounds} rounds")
    print(f"torch {torch.__version__} against the {reduction_path(torch.device('cpu'))}")
    return int(show(findings(rounds)))


if __name__ == "__main__":
    sys.exit(main())
