"""This module follows one rank's pass over an epoch."""

import time
import zlib
from collections import deque
from dataclasses import dataclass

from torch import Tensor

from balancedp.distributed.by_length import Layout, cost_of, deal
from balancedp.distributed.order import EpochOrder
from balancedp.distributed.shares import RankShares, Shares
from balancedp.planning.lengths import Ints
from balancedp.planning.plan import Sizes

_REMEMBERED = 256  # batches; no prefetcher runs further ahead


@dataclass
class GlobalBatch:
    """A global batch is all ranks' samples for one step, as they were divided."""

    start: int
    sizes: Sizes
    stand_ins: int  # the samples that each rank with an empty shard was given instead
    usual: int  # the samples in any batch but the last
    trained: bool | None = None  # whether the call that took it had gradients; None before one
    cost: float | None = None  # of this rank's samples, if their lengths are known

    @property
    def full(self) -> bool:
        return sum(self.sizes) == self.usual

    def given(self, rank: int) -> int:
        return self.sizes[rank] or self.stand_ins

    def times(self, rows: int) -> "GlobalBatch":
        """The result is the batch as it arrives, where each index gives several rows."""
        sizes = tuple(size * rows for size in self.sizes)
        return GlobalBatch(self.start, sizes, self.stand_ins * rows, self.usual * rows)

    def explains(self, arrived: Sizes) -> bool:
        """This is true if the ranks may have received this batch.

        A collate function may drop samples.
        """
        if not self.stand_ins or (not self.full and sum(arrived) == self.usual):
            return arrived == self.sizes
        pairs = zip(arrived, self.sizes, strict=True)
        return all(got <= size if size else got == self.stand_ins for got, size in pairs)


class EpochCursor:
    """A cursor knows the batches that one rank has issued, and how far the loop has come.

    A DataLoader's workers take batches ahead of the loop: some at first, then one for each.
    """

    def __init__(
        self,
        order: EpochOrder,
        rank_shares: RankShares,
        epoch: int,
        first: int,
        lengths: Ints | None = None,
    ) -> None:
        self._order, self._rank_shares, self.epoch, self.first = order, rank_shares, epoch, first
        self._samples: Tensor | range = order.indices(epoch)
        self._lengths, self._called = lengths, first  # the position that the latest call reached
        self._shares = deque([(0, rank_shares.shares, rank_shares.layout)])  # from a position on
        self._pulls = self._ahead = 0
        self.batches: deque[GlobalBatch] = deque(maxlen=_REMEMBERED)
        self.fingerprint = zlib.crc32(repr(self._take(0, 64)).encode())
        self.pulled_at = 0.0
        self.abandoned = False
        self.called: GlobalBatch | None = None  # the batch of the latest call, by its place
        self._waiting: deque[GlobalBatch] | None = None
        self.rows = 1  # that arrive for each index, as with two crops of each image

    @property
    def issued(self) -> int:
        """This is the position up to which sizes can no longer change."""
        return self._position(self._pulls)

    @property
    def reached(self) -> int:
        """This is the position after the last batch that the loop has received."""
        return self._position(self._pulls - self._ahead)

    @property
    def exhausted(self) -> bool:
        return self.issued == self._order.end

    @property
    def current(self) -> GlobalBatch | None:
        """The current batch is the one that the loop has in hand."""
        start = self.first + (self._pulls - self._ahead - 1) * self._order.global_batch_size
        return next((batch for batch in reversed(self.batches) if batch.start == start), None)

    def note(self, arrived: int) -> None:
        """This learns `rows`, unless a prefetcher may have handed on a batch of another size."""
        batch = self.current
        if batch and (batch.full or (batch.start == self.first and batch.trained is None)):
            expected = batch.given(self._rank_shares.rank)
            if expected and arrived and arrived % expected == 0:
                self.rows = arrived // expected

    def received(self) -> list[GlobalBatch]:
        """Each call asks for the batches that the loop has received since the previous one."""
        since, self._called = self._called, self.reached
        new = [batch for batch in self.batches if since <= batch.start < self._called]
        if self._waiting is None and new:  # a prefetcher is ahead from the first call on
            self._waiting = deque(maxlen=len(new))
        if self._waiting is not None:
            self._waiting.extend(new)
            self.called = self._waiting.popleft() if self._waiting else self.current
        return new

    def change(self, position: int, shares: Shares, layout: Layout) -> None:
        self._shares.append((position, shares, layout))

    def pull(self, *, loading: bool, ahead: bool) -> list[int] | None:
        """This returns this rank's next shard, or None after the last."""
        rank_shares, order, start = self._rank_shares, self._order, self.issued
        self._pulls, self._ahead = self._pulls + 1, self._ahead + ahead
        self.pulled_at = time.perf_counter()
        if start == order.end:
            self._samples = range(0)
            return None
        while len(self._shares) > 1 and self._shares[1][0] <= start:
            self._shares.popleft()
        total = self.issued - start
        sizes, shard, cost = self._divide(start, total)
        # A DataLoader cannot collate nothing. These samples get a coefficient of 0.
        stand_ins = rank_shares.granularity.least if loading and not all(sizes) else 0
        if stand_ins and total + stand_ins * sizes.count(0) == order.global_batch_size:
            stand_ins *= 2  # or it would look like a full batch
        self.batches.append(
            GlobalBatch(start, sizes, stand_ins, order.global_batch_size, cost=cost)
        )
        return shard or (self._take(start, min(total, stand_ins)) * stand_ins)[:stand_ins]

    def _divide(self, start: int, total: int) -> tuple[Sizes, list[int], float | None]:
        """The results are all ranks' sizes, this rank's samples, and their cost."""
        (_, shares, layout), rank = self._shares[0], self._rank_shares.rank
        if self._lengths is not None:
            samples = self._take(start, total)
            lengths = self._lengths[samples]
            if parts := deal(lengths, shares, layout, self._rank_shares.granularity):
                shard = [samples[k] for k in parts[rank]]
                return tuple(map(len, parts)), shard, cost_of(lengths[parts[rank]], layout)
        sizes = self._rank_shares.sizes(shares, total)
        return sizes, self._take(start + sum(sizes[:rank]), sizes[rank]), None

    def _position(self, batches: int) -> int:
        return min(self.first + batches * self._order.global_batch_size, self._order.end)

    def _take(self, start: int, count: int) -> list[int]:
        taken = self._samples[start : start + count]
        return taken.tolist() if isinstance(taken, Tensor) else list(taken)
