"""Times `weighted_sum` against torch's in-place `mul_`/`add_` chain, on one CPU thread.

    python bench/kernel.py

Both do the same sum in place, in the same buffers, taking turns to go first. The figure is the
median of the rounds' ratios. The exit status is 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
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

    seconds: dict[Method, list[float]] = {chain: [], kernel: []}
    for index in range(rounds):
        for method in (chain, kernel) if index % 2 else (kernel, chain):
            start = time.perf_counter()
            method(tensors, weights)
            seconds[method].append(time.perf_counter() - start)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40, help="timings of each (default 40)")
    rounds = parser.parse_args().rounds
    if rounds < 4:
        parser.error(f"--rounds must be at least 4, but is {rounds}")

    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{LENGTH:,} float32 values, one thread, {rounds} rounds")
    print(f"torch {torch.__version__} against the {reduction_path(torch.device('cpu'))}")
    print("sources  chain ms  kernel ms  speed-up  quartiles  target")
    missed = False
    for sources, target in TARGETS.items():
        seconds = measure(sources, rounds)
        ratios = [a / b for a, b in zip(seconds[chain], seconds[kernel], strict=True)]
        low, ratio, high = statistics.quantiles(ratios)
        slow, fast = (1e3 * statistics.median(seconds[method]) for method in (chain, kernel))
        missed |= ratio < target
        print(
            f"{sources:7}  {slow:8.1f}  {fast:9.1f}  {ratio:7.2f}x  {low:.2f}-{high:.2f}  "
            f"{target:5.1f}x  {'MISSED' if ratio < target else 'met'}"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
