"""Keeps one wrapper's samplers in step across the ranks."""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from balancedp.distributed.channel import Channel
from balancedp.distributed.order import Order
from balancedp.distributed.sampler import BalancedBatchSampler
from balancedp.distributed.splits import Shares, Splits
from balancedp.distributed.sweep import Issue, Sweep
from balancedp.planning.plan import Sizes


class _Place(NamedTuple):
    """Where one rank is with one sampler."""

    epoch: int
    first: int
    fingerprint: int
    pulled: int  # batches that the loop has received
    split: int  # a hash of the sizes of the batch in hand
    issued: int | None  # None once no batch is left to issue


@dataclass(frozen=True)
class Whereabouts:
    """What a rank tells the others. Only rank 0's last two fields are filled in."""

    places: dict[int, _Place]
    proposal: Shares | None
    candidates: list[Issue]  # the batches that this call may have, if any has stand-ins


class Roster:
    def __init__(self, splits: Splits) -> None:
        self.splits = splits
        self._samplers = weakref.WeakValueDictionary[int, BalancedBatchSampler]()
        self._serials = itertools.count()
        self.in_use = False
        self._offered: list[Issue] = []

    def enrol(self, order: Order, channel: Channel) -> BalancedBatchSampler:
        values = asdict(order)
        values["len(dataset)"] = values.pop("dataset_length")
        fix = "Give batch_sampler the whole dataset and the same arguments on every rank."
        channel.check_alike("making a batch sampler", values, fix)
        self.in_use = True
        sampler = self._samplers[next(self._serials)] = BalancedBatchSampler(order, self.splits)
        return sampler

    def expected(self) -> int:
        """The samples in this rank's batch in hand; 0 if there is none."""
        issue = self._in_hand()
        return issue.given(self.splits.rank) if issue else 0

    def pass_over(self) -> None:
        """For a call that the other ranks do not hear of."""
        issue = self._in_hand()
        if issue is not None and issue.trained is None:
            issue.trained = False

    def whereabouts(self, arrived: int, training: bool) -> Whereabouts:
        sweeps = self._sweeps()
        places = {
            serial: _Place(
                sweep.epoch,
                sweep.first,
                sweep.fingerprint,
                sweep.reached - sweep.first,
                hash(issue.sizes) if (issue := sweep.current) else 0,
                None if sweep.exhausted else sweep.issued,
            )
            for serial, sweep in sweeps.items()
            if not sweep.abandoned
        }
        if self.splits.rank:
            return Whereabouts(places, None, [])
        if sweeps:
            next(iter(sweeps.values())).note(arrived)
        offered = self._candidates(training)
        self._offered = [issue for issue, _ in offered]
        candidates = [issue.times(rows) for issue, rows in offered]
        return Whereabouts(places, self.splits.proposal, candidates)

    def agree(self, everyone: Sequence[Whereabouts]) -> None:
        """Takes on rank 0's shares, from the first batch that no rank has issued yet."""
        starts, together = {}, True
        for serial in sorted({serial for each in everyone for serial in each.places}):
            places = [each.places.get(serial) for each in everyone]
            issued = [place.issued for place in places if place and place.issued is not None]
            if _in_step(places) and len(issued) == len(places):
                starts[serial] = max(issued)
            else:  # a rank may be about to issue what another has issued already
                together &= not issued
        shares = everyone[0].proposal
        if shares is not None and together:
            self.splits.shares, self.splits.proposal = shares, None
            sweeps = self._sweeps()
            for serial, start in starts.items():
                sweeps[serial].change(start, shares)

    def stand_ins(self, first: Whereabouts, arrived: Sizes, training: bool) -> set[int]:
        """The ranks whose samples only stand in. A batch is known by its sizes."""
        for k, issue in enumerate(first.candidates):
            if issue.explains(arrived):
                if not self.splits.rank:
                    self._offered[k].trained = training
                return {rank for rank, size in enumerate(issue.sizes) if not size}
        return set()

    def _sweeps(self) -> dict[int, Sweep]:
        """The most recently used comes first."""
        found = [(serial, each._sweep) for serial, each in self._samplers.items() if each._sweep]
        return dict(sorted(found, key=lambda pair: -pair[1].pulled_at))

    def _in_hand(self) -> Issue | None:
        return next((sweep.current for sweep in self._sweeps().values()), None)

    def _candidates(self, training: bool) -> list[tuple[Issue, int]]:
        """With their rows. Earlier batches too, since a prefetcher may be ahead of the call."""
        found = []
        for sweep in self._sweeps().values():
            current, reached = sweep.current, sweep.reached
            issues = [current] if current and current.trained in (None, training) else []
            waiting = {
                issue.sizes: issue
                for issue in reversed(sweep.issues)
                if issue.stand_ins and issue.trained is None and issue.start < reached
            }
            found += [(issue, sweep.rows) for issue in (*issues, *waiting.values())]
        return found if any(issue.stand_ins for issue, _ in found) else []


def _in_step(places: Sequence[_Place | None]) -> bool:
    """False while a thread that prefetches has come further on one rank than on another."""
    known = [place for place in places if place]
    if len(known) < len(places) or len({place.pulled for place in known}) > 1:
        return False
    first = known[0]
    for rank, place in enumerate(known):
        if (place.first, place.fingerprint) != (first.first, first.fingerprint):
            raise RuntimeError(
                f"the ranks are reading different batches: rank 0 began epoch {first.epoch} at "
                f"sample {first.first}, and rank {rank} began epoch {place.epoch} at sample "
                f"{place.first}. Call set_epoch and load_state_dict alike on every rank, and use "
                "one version of torch."
            )
        if place.split != first.split:
            raise RuntimeError(
                f"rank 0 and rank {rank} have divided this batch differently, because one began "
                "its pass over the sampler in an earlier step. Begin each pass at the same step."
            )
    return True
