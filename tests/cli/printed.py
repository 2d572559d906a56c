"""Reads what the demo prints, and checks what must hold of every run."""

import math
import re
from dataclasses import dataclass

import pytest

ROW = r"^{} +([\d,.]+) +(\d+(?: \+ \d+)+) +([\d.]+) +([\d.]+)$"


@dataclass
class Row:
    speed: float
    split: tuple[int, ...]
    first_loss: float
    last_loss: float


def find(pattern, output):
    match = re.search(pattern, output, re.MULTILINE)
    assert match, output
    return match.groups()


def row(name, output):
    speed, split, first, last = find(ROW.format(name), output)
    sizes = tuple(map(int, split.split(" + ")))
    return Row(float(speed.replace(",", "")), sizes, float(first), float(last))


def check_demo(output, label):
    """Returns the rows of the equal run and the balanced one."""
    equal, balanced = row("equal shards", output), row("balanced", output)
    assert f"samples/s ({label})" in output
    assert len(set(equal.split)) == 1
    assert sum(balanced.split) == sum(equal.split)
    for run in (equal, balanced):
        assert run.first_loss == pytest.approx(math.log(256), abs=0.7)  # a blind guess at a byte
        assert run.last_loss < run.first_loss - 1
    (gap,) = find(r"differ by at most (\S+)", output)
    assert float(gap) < 1e-3
    (ratio,) = find(r"runs at ([\d.]+)x", output)
    assert float(ratio) == pytest.approx(balanced.speed / equal.speed, rel=0.02, abs=0.01)
    return equal, balanced


def check_demo_on_the_compiled_kernel(output):
    check_demo(output, "CPU")
    assert find(r"^Reduction: +(.*)", output)[0].startswith("compiled C++ kernel")
