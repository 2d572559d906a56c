"""The result of planning, and the splits that need no measurement."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """How one call was divided. There is an entry for each device, idle ones included."""

    micro_batches: tuple[Sizes, ...]

    @property
    def sizes(self) -> Sizes:
        """The samples that each device got."""
        return tuple(sum(pieces) for pieces in self.micro_batches)

    def __repr__(self) -> str:
        return f"Plan(sizes={self.sizes}, micro_batches={self.micro_batches})"


@dataclass(frozen=True)
class Grain:
    """Which piece sizes are legal: multiples of `step`, and at least `smallest`."""

    step: int = 1
    smallest: int = 1

    @property
    def units(self) -> int:
        """The steps in the smallest legal piece."""
        return -(-self.smallest // self.step)

    @property
    def least(self) -> int:
        """The samples in the smallest legal piece."""
        return self.units * self.step


def equal_split(total: int, devices: int, step: int = 1) -> Sizes:
    """The sizes that `torch.chunk`, and so `nn.DataParallel`, gives."""
    chunk = -(-total // (devices * step)) * step
    return tuple(max(0, min(chunk, total - chunk * k)) for k in range(devices))


def proportional_split(shares: Sequence[float], total: int, grain: Grain) -> Sizes:
    """The legal sizes nearest to `shares`, by largest remainder."""
    weights = np.array(shares, dtype=float)
    if weights.max() <= total and weights.sum() == total and _are_legal(weights, grain):
        return tuple(int(share) for share in shares)
    weights /= weights.max()
    units, extra = divmod(total, grain.step)
    while True:
        exact = weights / weights.sum() * units
        counts = np.floor(exact + 1e-9).astype(np.int64)
        order = np.argsort(np.where(weights > 0, counts - exact, np.inf), kind="stable")
        counts[order[: units - counts.sum()]] += 1
        short = np.flatnonzero((counts > 0) & (counts < grain.units))
        if not len(short) or np.count_nonzero(weights) == 1:
            break
        # The smallest share drops out, even if it got nothing: it would get the scraps next.
        left = np.flatnonzero(weights)[::-1]
        weights[left[np.argmin(weights[left])]] = 0
    sizes = counts * grain.step
    sizes[np.argmax(np.where(counts == counts.max(), weights, -1))] += extra
    return tuple(sizes.tolist())


def _are_legal(sizes: NDArray[np.float64], grain: Grain) -> bool:
    pieces = sizes[sizes > 0]
    whole = (pieces % 1 == 0).all() and (pieces >= grain.smallest).all()
    return bool(whole and np.count_nonzero(pieces % grain.step) <= 1)
