"""This module defines the batch sampler that follows the wrapper's split."""

import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, Self

from torch.utils.data import Sampler

from balancedp._torch_compat import loader_activity, put_loader_in_order
from balancedp.distributed.cursor import EpochCursor
from balancedp.distributed.order import EpochOrder
from balancedp.distributed.shares import RankShares
from balancedp.planning.lengths import Ints
from balancedp.request.settings import integer
from balancedp.request.stock_prepare import refuse_if_prepared

_DEEPEST = 12  # frames between a DataLoader and its sampler
_IN_ORDER = (
    "The DataLoader's in_order=False is ignored: the ranks must get their parts of the same global "
    "batch, and a resumed epoch would lose samples. Leave it out."
)


def _callers() -> Iterator[FrameType]:
    frames = traceback.walk_stack(inspect.currentframe())
    return iter([frame for frame, _ in itertools.islice(frames, 1, _DEEPEST + 1)])


class BalancedBatchSampler(Sampler[list[int]]):
    """This sampler yields this rank's part of each global batch.

    `model.batch_sampler` makes one.
    """

    def __init__(
        self, order: EpochOrder, rank_shares: RankShares, lengths: Ints | None = None
    ) -> None:
        self._order, self._rank_shares, self._lengths = order, rank_shares, lengths
        self._epoch = self._resume_at = 0
        self._cursor: EpochCursor | None = None  # the latest to have begun
        self._in_epoch = False  # whether state_dict describes that pass, or the next

    def __iter__(self) -> Iterator[list[int]]:
        return _Iterator(self)

    def __len__(self) -> int:
        """The length is the number of batches in a whole epoch, on every rank."""
        return -(-self._order.end // self._order.global_batch_size)

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def stand_in(self) -> bool:
        """This is true if the batch in hand only stands in for an empty shard.

        Leave such a batch out of metrics.
        """
        batch = self._cursor and self._cursor.current
        return bool(batch and batch.stand_ins and not batch.sizes[self._rank_shares.rank])

    @property
    def sampler(self) -> Self:
        """This is where Lightning looks for `set_epoch`."""
        refuse_if_prepared()
        return self

    def set_epoch(self, epoch: int) -> None:
        """This chooses the order of the next pass. The epoch of a loaded state still resumes."""
        if integer("epoch", epoch, least=0) != self._epoch:
            self._epoch, self._resume_at, self._in_epoch = int(epoch), 0, False

    def state_dict(self) -> dict[str, Any]:
        """The state has the position after the last batch that the loop has received.

        It is the same on every rank.
        """
        position = self._cursor.reached if self._cursor and self._in_epoch else self._resume_at
        return self._order.state(self._epoch, position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass starts from the state's position, on any number of ranks."""
        self._epoch, self._resume_at = self._order.read(state)
        self._in_epoch = False

    def _begin(self) -> EpochCursor:
        self._cursor = EpochCursor(
            self._order, self._rank_shares, self._epoch, self._resume_at, self._lengths
        )
        self._resume_at, self._in_epoch = 0, True
        return self._cursor


class _Iterator:
    """An iterator is one pass over the sampler.

    It begins with its first batch, since a DataLoader makes iterators that it never uses.
    """

    def __init__(self, sampler: BalancedBatchSampler) -> None:
        self._sampler = sampler
        self._cursor: EpochCursor | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[int]:
        # A DataLoader does not tell its sampler that it is prefetching, so only the stack can.
        loading, ahead = loader_activity(_callers())
        if ahead and put_loader_in_order(_callers()):
            warnings.warn(_IN_ORDER, stacklevel=2)
        with self._sampler._rank_shares.lock:
            self._cursor = self._cursor or self._sampler._begin()
            shard = self._cursor.pull(loading=loading, ahead=ahead)
        if shard is None:
            raise StopIteration
        return shard

    def __del__(self) -> None:
        if self._cursor is not None:
            self._cursor.abandoned = True

    def state_dict(self) -> dict[str, Any]:
        """This serves torchdata's StatefulDataLoader, which makes up for its prefetching itself."""
        sampler, cursor = self._sampler, self._cursor
        position = (cursor.epoch, cursor.issued) if cursor else (sampler.epoch, sampler._resume_at)
        return sampler._order.state(*position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sampler.load_state_dict(state)
