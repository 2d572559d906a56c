"""This module models the memory that one pass needs, as a function of its samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from balancedp.planning.reads import NO_READS, PassReads
from balancedp.planning.solver import Floats

UNLIMITED = 1 << 40  # samples


@dataclass(frozen=True)
class Trace:
    """A trace has the bytes alive after each operation of one pass."""

    samples: int
    forward: Sequence[int]
    backward: Sequence[int]
    reads: Sequence[int] = ()  # for each read of a fetched weight, how many of these came before

    def landmarks(self) -> list[int]:
        """Landmarks are what can be compared between passes that ran different operations."""
        return [max(self.forward), max(self.backward, default=0), *self.backward[-1:]]

    def peaks_after_reads(self) -> Floats:
        """Each lasts until the next read, which for the last one is the next pass's first."""
        levels = [*self.forward, *self.backward]
        starts, ends = self.reads, [*self.reads[1:], len(levels)]
        peaks = [max(levels[start - 1 : end]) for start, end in zip(starts, ends, strict=False)]
        if peaks:
            peaks[-1] = max(peaks[-1], *levels[: starts[0]])
        return np.array(peaks, dtype=float)


@dataclass(frozen=True)
class Footprint:
    """A footprint has a line `fixed + per_sample * n` for each moment of a pass.

    The peak is the highest of them. One line is not enough: a small batch peaks with the
    parameters' gradients, at the end of backward, and a large one with the activations, near its
    start.
    """

    fixed: Floats
    per_sample: Floats
    result: float  # bytes that each sample adds to what the pass returns
    rough: bool = False  # from one size only, so fixed costs are charged to the samples
    reads: PassReads = NO_READS  # of the weights that are fetched
    between: tuple[Floats, Floats] | None = None  # a line for the peak after each of those
    saved: tuple[float, float] = (0.0, 0.0)  # the line for the end of forward

    @classmethod
    def fit(cls, traces: Sequence[Trace], result: float) -> "Footprint":
        small, large = traces[0], traces[-1]
        low, high = (np.array([*t.forward, *t.backward], dtype=float) for t in (small, large))
        if small is large:
            peak, saved = high.max(keepdims=True), (0.0, large.forward[-1] / large.samples)
            return cls(np.zeros(1), peak / large.samples, result, rough=True, saved=saved)
        if (len(small.forward), len(low)) != (len(large.forward), len(high)):
            pairs = zip(small.landmarks(), large.landmarks(), strict=False)
            low, high = np.array(list(pairs), dtype=float).T
        fixed, per_sample = _lines(low, high, small, large)
        # Most moments lie under another one at every size, and need not be kept.
        order = np.lexsort((-fixed, -per_sample))
        fixed, per_sample = fixed[order], per_sample[order]
        kept = np.append(True, fixed[1:] > np.maximum.accumulate(fixed)[:-1])
        between = None
        if large.reads and len(small.reads) == len(large.reads):
            between = _lines(small.peaks_after_reads(), large.peaks_after_reads(), small, large)
        ends = _lines(np.array(small.forward[-1]), np.array(large.forward[-1]), small, large)
        saved = float(ends[0]), float(ends[1])
        return cls(fixed[kept], per_sample[kept], result, between=between, saved=saved)

    def need(self, samples: int) -> float:
        return float((self.fixed + self.per_sample * samples).max())

    def headroom(self, samples: int) -> list[float]:
        """After each read, a pass stays this many bytes under its peak."""
        if self.between is None:
            return [0.0] * sum(map(len, self.reads))
        fixed, per_sample = self.between
        found: list[float] = np.maximum(
            self.need(samples) - fixed - per_sample * samples, 0
        ).tolist()
        return found

    def most(self, room: float) -> int:
        """The result is how many samples fit in `room` bytes."""
        if room < self.fixed.max():
            return 0
        return int(min(UNLIMITED, ((room - self.fixed) / (self.per_sample + 1e-9)).min()))

    def grown(self, ratio: float) -> "Footprint":
        """This is a bound for samples `ratio` times as large; attention grows with the square."""
        if ratio <= 1:
            return self
        return self.scaled(ratio**2)

    def scaled(self, factor: float) -> "Footprint":
        """This is the footprint of samples that each need `factor` times the memory."""
        per_sample, result = self.per_sample * factor, self.result * factor
        between = self.between and (self.between[0], self.between[1] * factor)
        saved = self.saved[0], self.saved[1] * factor
        return replace(self, per_sample=per_sample, result=result, between=between, saved=saved)


def _lines(low: Floats, high: Floats, small: Trace, large: Trace) -> tuple[Floats, Floats]:
    """The results are the fixed bytes and the bytes for each sample."""
    per_sample = np.maximum(high - low, 0) / (large.samples - small.samples)
    return np.maximum(high - per_sample * large.samples, 0), per_sample
