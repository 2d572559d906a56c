"""This module describes the samples that one rank's call has received."""

from dataclasses import dataclass

from balancedp.batch.tree import tensors_in
from balancedp.distributed.by_length import Layout
from balancedp.request.request import Request


@dataclass(frozen=True)
class Arrival:
    """An arrival counts a call's samples, and measures its work."""

    size: int  # the samples that it counts for
    counts: tuple[int, int]  # the sampler may have given as many as its rows, or as its batches
    tokens: float
    layout: Layout | None  # None where one sample cannot show it
    unsized: str | None = None  # why its samples cannot be counted

    @classmethod
    def of_window(cls, request: Request, expected: int) -> "Arrival":
        """The sampler's batch in hand has `expected` samples for this rank."""
        window = request.window
        if not window:
            return cls(0, (0, 0), 0.0, None)
        tokens = _real_tokens(request) or sum(each.tokens for each in window)
        cut_up = request.size == expected != len(window)
        layout = Layout.TRIMMED if cut_up else Layout.PACKED
        return cls(request.size, (request.size, len(window)), tokens, layout)

    @classmethod
    def of_batch(cls, request: Request, expected: int) -> "Arrival":
        batch = request.batch
        unsized = batch.why_unsized() or batch.layout.packed
        size = (expected or 1) if unsized else batch.size
        tokens = _real_tokens(request) or float(size)
        layout: Layout | None = Layout.TRIMMED if request.paddings else Layout.PADDED
        if batch.layout.packed or (size == 1 and not unsized):
            largest = max((each.numel() for each in tensors_in(batch.leaves)), default=1)
            tokens = _real_tokens(request) or float(largest)
            layout = Layout.PACKED if batch.layout.packed or expected > 1 else None
        return cls(size, (size, size), tokens, layout, unsized)


def _real_tokens(request: Request) -> float:
    return float(sum(padding.lengths.sum() for padding in request.paddings))
