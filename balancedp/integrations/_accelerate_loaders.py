"""This module defines the loaders that `BalancedAccelerator.prepare` returns."""

import functools
import inspect
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, Self

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device, synchronize_rng_states
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from balancedp.distributed.sampler import BalancedBatchSampler
from balancedp.distributed.wrapper import BalancedDistributedDataParallel

_BATCHING = ("self", "dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_OPTIONS = [n for n in inspect.signature(DataLoader.__init__).parameters if n not in _BATCHING]
_STATE = ("epoch", "batches", "generator")


def why_whole(loader: DataLoader[Any]) -> str | None:
    """The result says why the loader's batches cannot be joined and cut elsewhere."""
    if loader.batch_sampler is None:
        return "the loader has batch_size=None"
    if type(loader.batch_sampler) is not BatchSampler:  # its batches may differ in shape
        return f"the loader's batches come from a {type(loader.batch_sampler).__name__}"
    return None


class JoinedBatches(BatchSampler):
    """This batch sampler notes whether its length has been read, as to size a schedule."""

    counted = False

    def __len__(self) -> int:
        self.counted = True
        return super().__len__()


def widened(loader: DataLoader[Any], times: int) -> DataLoader[Any]:
    """Each batch of the result has the samples of `times` batches of `loader`."""
    batches: Any = loader.batch_sampler
    sampler = None if isinstance(loader.dataset, IterableDataset) else batches.sampler
    options = _options(loader, sampler=sampler, drop_last=batches.drop_last)
    wide = DataLoader(loader.dataset, batches.batch_size * times, **options)
    # Given as `batch_sampler`, it would hide the size and `drop_last` from accelerate.
    vars(wide)["batch_sampler"] = JoinedBatches(wide.sampler, wide.batch_size or 1, wide.drop_last)
    return wide


def _options(loader: Any, **changes: Any) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in _OPTIONS} | changes


class Shards:
    """This batch sampler yields one rank's part of each global batch, in the script's order.

    The wrapper's sampler deals out places in the epoch, and the script's says what is there.
    """

    def __init__(self, batches: BatchSampler, global_batch_size: int) -> None:
        assert isinstance(batches.sampler, Sized)
        self._batches, self._length = batches, len(batches.sampler)
        self.global_batch_size = global_batch_size
        self.wrappers: Sequence[BalancedDistributedDataParallel] = ()
        self.places: BalancedBatchSampler | None = None
        self.sizes = deque[int]()  # of the shards that the loop has yet to receive
        self.trains = False  # a backward pass has followed one of its batches

    @property
    def sequential(self) -> bool:
        return type(self._batches.sampler) is SequentialSampler

    def serve(self, wrappers: Sequence[BalancedDistributedDataParallel]) -> None:
        """The largest model's speed decides the split, and all of them hear of stand-ins."""
        if not wrappers or list(wrappers) == self.wrappers:
            return
        self.wrappers = list(wrappers)
        largest = max(wrappers, key=lambda each: sum(p.numel() for p in each.parameters()))
        self.places = largest.batch_sampler(
            range(self._length), self.global_batch_size, False, drop_last=self._batches.drop_last
        )
        for other in wrappers:
            if other is not largest:
                other._running().group.coordinator.follow(self.places)

    def begin(self, first: int) -> None:
        """The next pass starts with batch number `first`."""
        assert self.places is not None
        position = min(min(first, len(self)) * self.global_batch_size, self._length)
        self.places.load_state_dict(self.places.state_dict() | {"position": position})
        self.sizes.clear()

    def __iter__(self) -> Iterator[list[Any]]:
        assert self.places is not None
        places, drawn = iter(self.places), functools.cache(self._draw)

        def shard(_: None) -> list[Any]:
            order, own = drawn(), next(places)
            self.sizes.append(len(own))
            return [order[place] for place in own]

        # Not a generator: `places` follows the loop by counting requests, even those past its end.
        return map(shard, itertools.repeat(None))

    def _draw(self) -> Sequence[Any]:
        sampler: Any = self._batches.sampler
        order = range(len(sampler)) if self.sequential else list(sampler)
        if len(order) != self._length:
            raise ValueError(
                f"the loader's sampler had a length of {self._length} in prepare, but has yielded "
                f"{len(order)} samples. Prepare the loader again when its length changes."
            )
        return order

    def __len__(self) -> int:
        whole, rest = divmod(self._length, self.global_batch_size)
        return whole + bool(rest and not self._batches.drop_last)


class BalancedLoader(DataLoaderShard):  # type: ignore[misc]
    """This is accelerate's loader for one rank, with unequal shards and no padding.

    A pass that only evaluates is accelerate's own, so code that gathers equal sizes still works.
    """

    iteration: int
    end_of_dataloader: bool

    def __init__(self, stock: DataLoaderShard) -> None:
        self.__dict__.update(vars(stock))
        self.shards = Shards(stock.batch_sampler.batch_sampler, stock.total_batch_size)
        options = _options(stock, in_order=True)  # a step's shards belong together
        self._unequal = DataLoader(stock.dataset, batch_sampler=self.shards, **options)
        self.samples: int | None = None  # that count in the batch in hand, if shards are unequal
        self.interrupted = False  # by another loader, since the latest batch or backward pass
        self._skipped = self._resume_at = self._received = 0
        self._generator_before: Tensor | None = None  # the state that gave this pass its order

    def skipping(self, batches: int) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), _skipped=min(self._skipped + batches, len(self.shards)))
        return twin

    def __len__(self) -> int:
        return len(self.shards) - self._skipped

    def __iter__(self) -> Iterator[Any]:
        self._received, self._resume_at = max(self._skipped, self._resume_at), 0
        self.samples = None
        if isinstance(outer := self.gradient_state.active_dataloader, BalancedLoader):
            outer.interrupted = True
        if self.shards.places is None or (not self._received and self._evaluates()):
            epoch, first, self._received = self.iteration, self._received, 0
            for self._received, batch in enumerate(super().__iter__(), 1):
                if self._received > first:
                    yield batch
                if self.shards.trains and self.shards.sequential and self.shards.places is not None:
                    self.end()  # the script trains in eval mode, so the rest is balanced
                    break
            if self.iteration != epoch:
                self._received = 0
                return
        yield from self._balanced()

    def _evaluates(self) -> bool:
        """Only an order that can be drawn twice leaves room to correct a wrong guess."""
        training = torch.is_grad_enabled() and any(w.module.training for w in self.shards.wrappers)
        return self.shards.sequential and not (training or self.shards.trains)

    def _balanced(self) -> Iterator[Any]:
        shards, generator = self.shards, self.synchronized_generator
        if self.rng_types is not None:
            synchronize_rng_states(self.rng_types, generator)
        self._generator_before = None if generator is None else generator.get_state()
        self.set_epoch(self.iteration)
        self.begin()
        self.remainder = 0  # nothing is padded
        try:
            shards.begin(self._received)
            yield from self._batches()
            self.iteration += 1
            self._received, self._generator_before = 0, None
        finally:
            self.samples = None
            self.end()

    def _batches(self) -> Iterator[Any]:
        """Unlike accelerate's, this reads no batch ahead, so the sampler knows which is in hand."""
        shards, places = self.shards, self.shards.places
        assert places is not None
        for batch in self._unequal:
            size = shards.sizes.popleft()
            self.samples, self.interrupted = 0 if places.stand_in else size, False
            self._received += 1
            self.end_of_dataloader = self._received == len(shards)
            if self.device is not None:
                batch = send_to_device(batch, self.device, non_blocking=self._non_blocking)
            yield batch

    def state_dict(self) -> dict[str, Any]:
        """The state is the same on every rank. `use_stateful_dataloader` has it saved."""
        state, generator = self._generator_before, self.synchronized_generator
        if state is None and generator is not None:
            state = generator.get_state()
        values = self.iteration, self._resume_at or self._received, state
        return dict(zip(_STATE, values, strict=True))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if set(state_dict) != set(_STATE):
            raise ValueError(
                f"the loader's state must have the keys {list(_STATE)}, got {list(state_dict)}. "
                "Another kind of run saved it: leave use_stateful_dataloader off for this resume, "
                "and call accelerator.skip_first_batches."
            )
        self.iteration, self._resume_at, state = (state_dict[key] for key in _STATE)
        self._generator_before = None
        if state is not None and self.synchronized_generator is not None:
            self.synchronized_generator.set_state(state.cpu())

    def __reduce__(self) -> Any:
        raise TypeError(
            "a prepared loader belongs to its ranks, and cannot be pickled or copied. Save its "
            "state_dict(), or copy the loader before prepare."
        )
