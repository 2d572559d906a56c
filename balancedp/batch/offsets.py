"""This module recognises offsets, which say where each sample starts in a flat tensor."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ALWAYS = re.compile(r"cu_(seq|q_|k_)|cumulative_seq")  # as in flash attention's arguments
_OFTEN = re.compile(r"offset|ptr$")


class OffsetFinder:
    """A finder reads a tensor's values only while it may hold offsets, since the host must wait."""

    def __init__(self) -> None:
        self._cleared: set[str] = set()

    def find(
        self, names: Sequence[str], leaves: Sequence[Any], candidates: Sequence[int]
    ) -> int | None:
        """The result is the position of a leaf among `candidates` that holds offsets."""
        for k in candidates:
            leaf, name = leaves[k], names[k]
            if leaf.dim() != 1 or leaf.dtype not in (torch.int32, torch.int64) or len(leaf) < 2:
                continue
            if _ALWAYS.search(name):
                return k
            # Beside tensors of its own length, it is one more value for each sample.
            others = [t for t in map(leaves.__getitem__, candidates) if len(t) != len(leaf)]
            if name in self._cleared or not others:
                continue
            if _are_offsets(leaf.tolist(), others, named=bool(_OFTEN.search(name))):
                return k
            if len(self._cleared) > 4096:
                self._cleared.clear()
            self._cleared.add(name)
        return None


def _are_offsets(values: list[int], others: Sequence[Tensor], *, named: bool) -> bool:
    steps = [after - before for before, after in itertools.pairwise(values)]
    lengths = {t.shape[1] if len(t) == 1 and t.dim() > 1 else len(t) for t in others}
    if values[0] or min(steps) < 0:
        return False
    if named:  # EmbeddingBag's leave the end out
        return 0 < values[-1] <= max(lengths)
    return values[-1] in lengths and max(steps) > 1 and min(steps) > 0
