"""This module describes the pieces of a step that were dealt by cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DealtPiece:
    """A dealt piece is some or all of one batch's samples, and what is kept of their rows."""

    size: int
    length: float  # of a row, as the costs count it
    samples: tuple[int, ...] | None = None  # None for the whole batch
    kept: tuple[int, ...] = ()  # of each axis; empty where nothing is trimmed
    batch: int = 0  # in the window

    @property
    def tokens(self) -> float:
        return self.size * self.length


Deal = tuple[tuple[DealtPiece, ...], ...]  # by device
