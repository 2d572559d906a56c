"""This module keeps the order in which a pass reads its weights, which says what to fetch next."""

import math
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Read(NamedTuple):
    """A read is one use of a weight, as it is or through a cast."""

    position: int
    dtype: Hashable
    nbytes: int  # in that dtype


class PassReads(NamedTuple):
    """These are one pass's reads, in order."""

    forward: tuple[Read, ...] = ()
    backward: tuple[Read, ...] = ()


NO_READS = PassReads()


class ReadOrder:
    """An order follows a device through some passes that are expected to read the same weights.

    A place counts reads from the start of the first pass.
    """

    def __init__(self, reads: Sequence[Read], passes: int) -> None:
        self._reads, self.end = reads, len(reads) * passes
        self._places: dict[Read, list[int]] = {}
        for place, read in enumerate(reads):
            self._places.setdefault(read, []).append(place)
        self.now, self._begun = 0, 0

    def __getitem__(self, place: int) -> Read:
        return self._reads[place % len(self._reads)]

    def begin_pass(self) -> None:
        self.now = self._begun * len(self._reads)
        self._begun += 1

    def reach(self, read: Read) -> int:
        """The result is the place within the pass, or -1 for a read that was not expected."""
        place = self.next_use(read, self.now)
        if place >= max(self._begun, 1) * len(self._reads):
            return -1
        self.now = int(place)
        return self.now % len(self._reads)

    def next_use(self, read: Read, start: int) -> float:
        """The result is the first place from `start` on with this read, or infinity."""
        places = self._places.get(read)
        if places is None:
            return math.inf
        done, offset = divmod(start, len(self._reads))
        wraps, index = divmod(bisect_left(places, offset), len(places))
        place = (done + wraps) * len(self._reads) + places[index]
        return place if place < self.end else math.inf
