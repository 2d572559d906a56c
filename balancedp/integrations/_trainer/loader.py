"""This module loads an accumulation window as pieces, in place of the trainer's own batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

Indices = list[int]
Piece = tuple[Indices, int]  # with how many of them count: none, in a stand-in
Cut = Callable[[list[Indices]], list[Piece]]
_KEPT = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


def is_indexed(loader: Any) -> bool:
    """This is true if a batch sampler of known length chooses the loader's samples."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return hasattr(loader.batch_sampler, "__len__")


def collated(dataset: Any, collate: Callable[[Any], Any], indices: Indices) -> Any:
    many = getattr(dataset, "__getitems__", None)
    return collate(many(indices) if many else [dataset[index] for index in indices])


def runs(items: Sequence[Any], count: int) -> list[list[Any]]:
    """These are `count` consecutive runs of nearly equal length."""
    ends = [len(items) * k // count for k in range(count + 1)]
    return [list(items[start:end]) for start, end in pairwise(ends)]


def pieces_of(indices: Indices, most: int) -> list[Piece]:
    return [(run, len(run)) for run in runs(indices, -(-len(indices) // most))] if indices else []


class WindowSampler:
    """This sampler yields lists of pieces, as many as the trainer expects batches.

    So the trainer counts steps, and skips them on resuming, as it always does.
    """

    def __init__(
        self, order: Callable[[], Iterable[Indices]], length: int, each: int, window: int, cut: Cut
    ) -> None:
        """A list stands for `each` of the batches in `order`, and a step has `window` lists."""
        self._order, self._length, self._cut = order, length, cut
        self._each, self._window = each, window

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[Piece]]:
        batches = islice(self._order(), self._length * self._each)
        while window := list(islice(batches, self._window * self._each)):
            yield from runs(self._cut(window), -(-len(window) // self._each))


def piece_loader(stock: Any, sampler: WindowSampler) -> DataLoader[Any]:
    """Its batches are lists of collated pieces, each with its count of samples."""
    options = {name: getattr(stock, name) for name in _KEPT}
    pieces: Any = _Pieces(stock.dataset, stock.collate_fn)
    return DataLoader(pieces, batch_sampler=sampler, collate_fn=list, **options)


class _Pieces:
    """This dataset collates the pieces that it is asked for."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, piece: Piece) -> tuple[Any, int]:
        return collated(self._dataset, self._collate, piece[0]), piece[1]
