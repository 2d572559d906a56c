"""This module chooses an owner for each weight, so that the devices' memory adds up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from balancedp.planning.solver import Floats

HOST = -1  # the owner of what fits on no device
_RESERVE, _RESERVED_WEIGHTS = 0.2, 3  # for passes: of the free memory, and of the largest weight
_LARGE_PART = 16  # of all the bytes; a larger weight would upset an even deal
_TINY, _SMALL = 4 << 10, 1 << 20  # bytes


@dataclass(frozen=True)
class Weight:
    """A weight is one parameter, as placement sees it."""

    nbytes: int
    count: int  # of its elements
    trainable: bool
    stays: bool = False  # it must be on the first device

    @property
    def cost(self) -> int:
        """A trainable one also has a gradient, summed in float32 at least, and Adam's state."""
        state = max(self.nbytes, 4 * self.count) + 2 * self.nbytes
        return self.nbytes + state * self.trainable


@dataclass(frozen=True)
class Owner:
    """An owner is a device that can hold weights. Only the ratios of speeds and links matter."""

    free: float  # bytes, without the module
    speed: float = 1.0
    link: float = 1.0


class NoPlacementError(Exception):
    """The weights cannot be placed, since `owner` needs more bytes than it has free."""

    def __init__(self, owner: int, needed: float, free: float, what: str) -> None:
        super().__init__(what)
        self.owner, self.needed, self.free = owner, needed, free


def largest_copied(sizes: Sequence[int]) -> int:
    """Tensors of up to this many bytes are too small to be worth fetching one by one."""
    total, below, found = sum(sizes), 0, _TINY
    for size, equal in groupby(sorted(sizes)):
        below += sum(equal)
        if below * (16 if size < _SMALL else 64) > total:
            break
        found = max(found, size)
    return found


def place(weights: Sequence[Weight], owners: Sequence[Owner], host_free: float) -> list[int]:
    """The result has each weight's owner: a position in `owners`, or `HOST`.

    The first weight goes to the first owner if it can, since libraries take it for the module's
    device.
    """
    small = largest_copied([weight.nbytes for weight in weights])
    dealt = [k for k, weight in enumerate(weights) if weight.nbytes > small and not weight.stays]
    largest = max((weights[k].nbytes for k in dealt), default=0)
    total = sum(weight.cost for weight in weights)
    staying = total - sum(weights[k].cost for k in dealt)
    free = np.array([min(max(owner.free, 0), 1e18) for owner in owners], dtype=float)
    if staying > free[0]:
        raise NoPlacementError(0, staying, free[0], "the tensors that cannot leave it")
    free[0] -= staying
    if 2 * largest > free.max():
        best = int(free.argmax())
        raise NoPlacementError(best, 2 * largest, free[best], "the largest weight and its work")
    most = np.maximum(0, free - np.maximum(_RESERVE * free, _RESERVED_WEIGHTS * largest))
    quotas = _quotas(owners, free, most, total - staying)
    found = [0] * len(weights)
    if dealt[:1] == [0] and weights[0].cost <= most[0]:
        most[0], quotas[0] = most[0] - weights[0].cost, quotas[0] - weights[0].cost
        dealt = dealt[1:]
    # The host is the worst place for a trainable weight, so those choose first.
    for trainable in (True, False):
        own = [k for k in dealt if weights[k].trainable is trainable]
        for k, owner in zip(own, _deal([weights[k].cost for k in own], quotas, most), strict=True):
            found[k] = owner
    hosted = sum(weight.cost for weight, k in zip(weights, found, strict=True) if k == HOST)
    if hosted > host_free:
        raise NoPlacementError(HOST, hosted, host_free, "what fits on no device")
    return found


def _quotas(owners: Sequence[Owner], free: Floats, most: Floats, cost: float) -> Floats:
    """The result has the bytes that each owner should hold.

    A device's passes go as its speed over the room that it has left, and each pass fetches weights
    over its link. Their time is least where that room goes as the root of speed over link.
    """
    if cost >= most.sum():
        return most.copy()
    wanted = np.sqrt([max(owner.speed, 1e-9) / owner.link for owner in owners])
    low, high = 0.0, float((free / wanted).max())
    for _ in range(128):
        middle = (low + high) / 2
        enough = np.clip(free - middle * wanted, 0, most).sum() >= cost
        low, high = (middle, high) if enough else (low, middle)
    quotas: Floats = np.clip(free - low * wanted, 0, most)
    return quotas


def _deal(costs: Sequence[int], quotas: Floats, most: Floats) -> list[int]:
    """Owners alternate, so that every link is busy all through a pass. Both arrays are used up."""
    total, found = sum(costs), [HOST] * len(costs)
    large = [k for k, cost in enumerate(costs) if cost * _LARGE_PART > total]
    for k in sorted(large, key=lambda k: -costs[k]):
        if costs[k] <= most.max():
            found[k] = int(np.where(costs[k] <= most, quotas, -math.inf).argmax())
            most[found[k]] -= costs[k]
            quotas[found[k]] -= costs[k]
    rest = [k for k in range(len(costs)) if k not in large]
    # The last entry is the host's.
    shares = np.append(np.maximum(quotas, 0), max(0, sum(costs[k] for k in rest) - most.sum()))
    loads = np.zeros(len(shares))
    for k in rest:
        fits = np.append(costs[k] <= most, shares[-1] > 0 or costs[k] > most.max())
        owner = int(np.where(fits, (loads + costs[k] / 2) / (shares + 1e-9), math.inf).argmin())
        loads[owner] += costs[k]
        if owner < len(most):
            found[k] = owner
            most[owner] -= costs[k]
            quotas[owner] -= costs[k]
    return found
