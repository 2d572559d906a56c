"""This module defines the result of planning, and the splits that need no measurement."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """A plan says how one call was divided.

    There is an entry for each device, idle ones included.
    """

    micro_batches: tuple[Sizes, ...]

    @property
    def sizes(self) -> Sizes:
        """Each entry is the number of samples that a device got."""
        return tuple(sum(pieces) for pieces in self.micro_batches)

    def __repr__(self) -> str:
        return f"Plan(sizes={self.sizes}, micro_batches={self.micro_batches})"


@dataclass(frozen=True)
class Granularity:
    """A granularity says which piece sizes are legal.

    They are multiples of `step`, and at least `smallest`.
    """

    step: int = 1
    smallest: int = 1

    @property
    def units(self) -> int:
        """The smallest legal piece has this many steps."""
        return -(-self.smallest // self.step)

    @property
    def least(self) -> int:
        """The smallest legal piece has this many samples."""
        return self.units * self.step


def equal_split(total: int, devices: int, step: int = 1) -> Sizes:
    """These are the sizes that `torch.chunk`, and so `nn.DataParallel`, gives."""
    chunk = -(-total // (devices * step)) * step
    return tuple(max(0, min(chunk, total - chunk * k)) for k in range(devices))


def proportional_split(shares: Sequence[float], total: int, granularity: Granularity) -> Sizes:
    """The result is the legal sizes nearest to `shares`, by largest remainder."""
    parts = np.array(shares, dtype=float)
    if parts.max() <= total and parts.sum() == total and _are_legal(parts, granularity):
        return tuple(int(share) for share in shares)
    parts /= parts.max()
    units, extra = divmod(total, granularity.step)
    while True:
        exact = parts / parts.sum() * units
        counts = np.floor(exact + 1e-9).astype(np.int64)
        order = np.argsort(np.where(parts > 0, counts - exact, np.inf), kind="stable")
        counts[order[: units - counts.sum()]] += 1
        short = np.flatnonzero((counts > 0) & (counts < granularity.units))
        if not len(short) or np.count_nonzero(parts) == 1:
            break
        # The smallest share drops out, even if it got nothing: it would get the scraps next.
        left = np.flatnonzero(parts)[::-1]
        parts[left[np.argmin(parts[left])]] = 0
    sizes = counts * granularity.step
    sizes[np.argmax(np.where(counts == counts.max(), parts, -1))] += extra
    return tuple(sizes.tolist())


def _are_legal(sizes: NDArray[np.float64], granularity: Granularity) -> bool:
    pieces = sizes[sizes > 0]
    whole = (pieces % 1 == 0).all() and (pieces >= granularity.smallest).all()
    return bool(whole and np.count_nonzero(pieces % granularity.step) <= 1)
