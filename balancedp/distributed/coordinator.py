"""This module keeps one wrapper's samplers in step across the ranks."""

import itertools
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from balancedp.distributed.by_length import Layout
from balancedp.distributed.channel import Channel
from balancedp.distributed.cursor import EpochCursor, GlobalBatch
from balancedp.distributed.order import EpochOrder
from balancedp.distributed.sampler import BalancedBatchSampler
from balancedp.distributed.shares import RankShares, Shares
from balancedp.planning.lengths import Ints
from balancedp.planning.plan import Sizes


class _Position(NamedTuple):
    """A position says where one rank is with one sampler."""

    epoch: int
    first: int
    fingerprint: int
    pulled: int  # batches that the loop has received
    split: int  # a hash of the sizes of the batch in hand
    issued: int | None  # None once no batch is left to issue


@dataclass(frozen=True)
class SamplerStatus:
    """A status is what a rank tells the others of its samplers.

    Only rank 0's last two fields are filled in.
    """

    positions: dict[int, _Position]
    proposal: Shares | None
    candidates: list[GlobalBatch]  # the batches that this call may have, if any has stand-ins


class SamplerCoordinator:
    """A coordinator makes a wrapper's samplers, and changes their shares on all ranks at once."""

    def __init__(self, rank_shares: RankShares) -> None:
        self.rank_shares = rank_shares
        self._samplers = weakref.WeakValueDictionary[int, BalancedBatchSampler]()
        self._serials = itertools.count()
        self._followed: set[int] = set()  # the serials of other wrappers' samplers
        self.in_use = False
        self._offered: list[GlobalBatch] = []

    def new_sampler(
        self, order: EpochOrder, channel: Channel, lengths: Ints | None = None
    ) -> BalancedBatchSampler:
        values = asdict(order)
        values["len(dataset)"] = values.pop("dataset_length")
        values["the checksum of lengths"] = None if lengths is None else zlib.crc32(lengths.data)
        fix = "Give batch_sampler the whole dataset and the same arguments on every rank."
        channel.check_alike("making a batch sampler", values, fix)
        self.in_use = True
        sampler = BalancedBatchSampler(order, self.rank_shares, lengths)
        self._samplers[next(self._serials)] = sampler
        return sampler

    def follow(self, sampler: BalancedBatchSampler) -> None:
        """This learns the stand-ins of another wrapper's sampler, and leaves its shares alone."""
        serial = next(self._serials)
        self._samplers[serial], self.in_use = sampler, True
        self._followed.add(serial)

    def expected(self) -> int:
        """This counts this rank's samples in the call's batch. It is 0 if there is none."""
        batch = self._called()
        return batch.given(self.rank_shares.rank) if batch else 0

    def cost(self) -> float | None:
        """This is what the samples in hand cost, if their sampler has their lengths."""
        batch = self._called()
        return batch.cost if batch else None

    def stands_in(self, arrived: int) -> bool:
        """This answers without the other ranks, by the batch's place."""
        batch = self._called()
        idle = batch is not None and not batch.sizes[self.rank_shares.rank]
        return idle and 0 < arrived <= self.expected() * next(iter(self._cursors().values())).rows

    def received(self) -> list[GlobalBatch]:
        """These are the batches that the loop has received since the previous call."""
        return next((cursor.received() for cursor in self._cursors().values()), [])

    def pass_over(self) -> None:
        """This notes a call that the other ranks do not hear of."""
        self.received()
        batch = self._in_hand()
        if batch is not None and batch.trained is None:
            batch.trained = False

    def status(self, arrived: int, training: bool) -> SamplerStatus:
        cursors = self._cursors()
        positions = {
            serial: _Position(
                cursor.epoch,
                cursor.first,
                cursor.fingerprint,
                cursor.reached - cursor.first,
                hash(batch.sizes) if (batch := cursor.current) else 0,
                None if cursor.exhausted else cursor.issued,
            )
            for serial, cursor in cursors.items()
            if not cursor.abandoned
        }
        if self.rank_shares.rank:
            return SamplerStatus(positions, None, [])
        if cursors:
            next(iter(cursors.values())).note(arrived)
        offered = self._candidates(training)
        self._offered = [batch for batch, _ in offered]
        candidates = [batch.times(rows) for batch, rows in offered]
        return SamplerStatus(positions, self.rank_shares.proposal, candidates)

    def agree(self, everyone: Sequence[SamplerStatus], layout: Layout | None = None) -> None:
        """This takes on rank 0's shares, from the first batch that no rank has issued yet."""
        starts, together = {}, True
        for serial in sorted({serial for each in everyone for serial in each.positions}):
            positions = [each.positions.get(serial) for each in everyone]
            issued = [each.issued for each in positions if each and each.issued is not None]
            if _in_step(positions) and len(issued) == len(positions):
                starts[serial] = max(issued)
            else:  # a rank may be about to issue what another has issued already
                together &= not issued
        shares, layout = everyone[0].proposal, layout or self.rank_shares.layout
        if (shares is not None or layout is not self.rank_shares.layout) and together:
            shares = shares or self.rank_shares.shares
            self.rank_shares.shares, self.rank_shares.proposal = shares, None
            self.rank_shares.layout = layout
            cursors = self._cursors()
            for serial, start in starts.items():
                if serial not in self._followed:
                    cursors[serial].change(start, shares, layout)

    def stand_ins(self, first: SamplerStatus, arrived: Sequence[Sizes], training: bool) -> set[int]:
        """These are the ranks whose samples only stand in.

        A batch is known by its sizes, of which `arrived` has one for each way of counting.
        """
        for k, batch in enumerate(first.candidates):
            if any(map(batch.explains, arrived)):
                if not self.rank_shares.rank:
                    self._offered[k].trained = training
                return {rank for rank, size in enumerate(batch.sizes) if not size}
        return set()

    def hides_stand_ins(self, arrived: Sequence[Sizes]) -> bool:
        """This is true if the call seems to join several samplers' batches, one with stand-ins."""
        cursors = (each for each in self._cursors().values() if not each.abandoned)
        held = [batch for each in cursors if (batch := each.current)]
        if len(held) < 2 or not any(batch.stand_ins for batch in held):
            return False
        given = ([batch.given(rank) for rank in range(len(batch.sizes))] for batch in held)
        return not any(
            [n * sum(sizes) for n in own] == [n * sum(own) for n in sizes]
            for own in given
            for sizes in arrived
        )

    def _cursors(self) -> dict[int, EpochCursor]:
        """The most recently used cursor comes first."""
        found = [(serial, each._cursor) for serial, each in self._samplers.items() if each._cursor]
        return dict(sorted(found, key=lambda pair: -pair[1].pulled_at))

    def _called(self) -> GlobalBatch | None:
        return next((cursor.called for cursor in self._cursors().values()), None)

    def _in_hand(self) -> GlobalBatch | None:
        return next((cursor.current for cursor in self._cursors().values()), None)

    def _candidates(self, training: bool) -> list[tuple[GlobalBatch, int]]:
        """These are the batches that the call may have, each with its rows for one index.

        Earlier batches count too, since a prefetcher may be ahead of the call.
        """
        found = []
        for cursor in self._cursors().values():
            current, reached = cursor.current, cursor.reached
            batches = [current] if current and current.trained in (None, training) else []
            waiting = {
                batch.sizes: batch
                for batch in reversed(cursor.batches)
                if batch.stand_ins and batch.trained is None and batch.start < reached
            }
            found += [(batch, cursor.rows) for batch in (*batches, *waiting.values())]
        return found if any(batch.stand_ins for batch, _ in found) else []


def _in_step(positions: Sequence[_Position | None]) -> bool:
    """This is false while a thread that prefetches has come further on one rank than on another."""
    known = [position for position in positions if position]
    if len(known) < len(positions) or len({position.pulled for position in known}) > 1:
        return False
    first = known[0]
    for rank, position in enumerate(known):
        if (position.first, position.fingerprint) != (first.first, first.fingerprint):
            raise RuntimeError(
                f"the ranks are reading different batches: rank 0 began epoch {first.epoch} at "
                f"sample {first.first}, and rank {rank} began epoch {position.epoch} at sample "
                f"{position.first}. Call set_epoch and load_state_dict alike on every rank, and "
                "use one version of torch."
            )
        if position.split != first.split:
            raise RuntimeError(
                f"rank 0 and rank {rank} have divided this batch differently, because one began "
                "its pass over the sampler in an earlier step. Begin each pass at the same step."
            )
    return True
