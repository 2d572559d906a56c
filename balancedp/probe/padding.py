"""This module tests whether a module gives the same results without its padding."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from balancedp.batch.padding import Follower, Padding
from balancedp.batch.tree import Path
from balancedp.planning.lengths import rounded_up
from balancedp.probe.dry_run import DryRun
from balancedp.probe.side_effects import SideEffects
from balancedp.probe.trimmed import BlankError, DependsError, compare
from balancedp.request.request import Request

_TRIES = 4  # of the shortest samples, for some whose loss shows anything
_ENOUGH = 3  # tokens; with fewer, a causal loss reads only a token that attends to itself


@dataclass(frozen=True)
class _Ranges:
    """These are ranges of lengths on each axis. Two that overlap become one."""

    ranges: frozenset[tuple[int, int, int]] = frozenset()  # an axis, the shortest and the longest

    def start(self, axis: int, length: int) -> int | None:
        """This is where the range with `length` starts, if there is one."""
        return next((a for k, a, b in self.ranges if k == axis and a <= length <= b), None)

    def adding(self, starts: dict[int, int], ends: Sequence[int]) -> "_Ranges":
        ranges = self.ranges
        for axis, start in starts.items():
            new = axis, start, ends[axis]
            near = {(k, a, b) for k, a, b in ranges if k == axis and a <= ends[k] and start <= b}
            _, firsts, lasts = zip(new, *near, strict=True)
            ranges = ranges - near | {(axis, min(firsts), max(lasts))}
        return _Ranges(ranges)


@dataclass(frozen=True)
class TrimRules:
    """These rules are what probes have shown of trimming one kind of call.

    A module may switch at some length, as LongRoPE does. So a probe vouches only for the lengths
    between the two that it has compared.
    """

    offered: frozenset[Follower] = frozenset()  # the dimensions that were as long as their axis
    followers: frozenset[Follower] = frozenset()  # those of them that are trimmed
    compared: _Ranges = _Ranges()  # from the columns that a probe kept to those that it had
    seen: _Ranges = _Ranges()  # from a probed batch's `_shortest_rows` to its full lengths
    outputs: dict[Path, dict[int, int]] = field(default_factory=dict)  # each dimension's axis
    nonzero: frozenset[Path] = frozenset()  # the outputs that have had values in their padding
    refusal: str | None = None  # why nothing may be trimmed
    calls: int = 0
    failures: int = 0  # calls that had to run again with their padding

    @property
    def due(self) -> bool:
        """This is true in calls 1, 2, 4, 8 and so on, whose checks may make the host wait."""
        return not (self.calls + 1) & self.calls

    def axes(self, padding: Padding) -> dict[int, int]:
        """Each axis of this batch that may be trimmed has the fewest columns to keep."""
        starts = {k: self.compared.start(k, full) for k, full in enumerate(padding.full)}
        return {k: start for k, start in starts.items() if start is not None}

    def wanted(self, padding: Padding, *, again: bool) -> set[int]:
        """These axes have padding to cut off, at lengths that are new or to be probed `again`."""
        short = {k for k, full in enumerate(padding.full) if padding.lengths[k].min() < full}
        if self.refusal or again or self.offered != padding.followers:
            return set() if self.refusal else short
        rows = _shortest_rows(padding).items()
        new = {k for k, row in rows if (self.seen.start(k, padding.full[k]) or row + 1) > row}
        return new | short.difference(self.axes(padding))


def _shortest_rows(padding: Padding) -> dict[int, int]:
    """Each axis has the columns that its shortest padded row with enough tokens would keep."""
    found = {}
    for k, (own, full) in enumerate(zip(padding.lengths, padding.full, strict=True)):
        if (shortest := own.min(where=own >= _ENOUGH, initial=full)) < full:
            found[k] = min(int(rounded_up(shortest)), full)
    return found


class PaddingProbe:
    """A padding probe runs a batch's shortest samples with and without their padding."""

    def __init__(
        self, request: Request, padding: Padding, least: int, *, loss_inside: bool
    ) -> None:
        """A pass needs at least `least` units of `multiple_of` samples."""
        self._request, self._padding = request, padding
        self._least, self._loss_inside = least, loss_inside

    def look(
        self, known: TrimRules, wanted: set[int], device: torch.device, effects: SideEffects
    ) -> TrimRules:
        padding = self._padding
        if known.offered != padding.followers:
            known = TrimRules(padding.followers, calls=known.calls)
        rows, tried = _shortest_rows(padding), list[list[int]]()
        # The first look may leave an axis long for another's sake, or have too few tokens.
        for axes, tokens in [(wanted, 0), *(({k}, _ENOUGH) for k in rows if k in wanted)]:
            done = tokens and any(tokens <= own[k] <= rows[k] for own in tried for k in axes)
            for skipped in range(0 if done or known.refusal else _TRIES):
                starts, kept = self._shortest(axes, tokens, skipped)
                with contextlib.suppress(BlankError):
                    if kept not in tried:
                        known = self._look(known, starts, kept, device, effects)
                    tried.append(kept)
                    break
        return replace(known, seen=known.seen.adding(rows, padding.full)) if tried else known

    def _look(
        self,
        known: TrimRules,
        starts: list[int],
        kept: list[int],
        device: torch.device,
        effects: SideEffects,
    ) -> TrimRules:
        padding = self._padding
        axes = {k: kept[k] for k, full in enumerate(padding.full) if kept[k] < full}
        if not axes:
            return known
        refusal = None
        for followers in dict.fromkeys([known.followers or known.offered, padding.certain]):
            try:
                outputs, nonzero = self._compare(starts, kept, followers, device, effects)
            except DependsError as error:
                refusal = refusal or str(error)
                continue
            if followers != known.followers:
                known = replace(known, compared=_Ranges(), outputs={})
            merged = {p: known.outputs.get(p, {}) | dims for p, dims in outputs.items()}
            outputs, known = known.outputs | merged, replace(known, nonzero=known.nonzero | nonzero)
            compared = known.compared.adding(axes, padding.full)
            return replace(known, followers=followers, compared=compared, outputs=outputs)
        return replace(known, refusal=refusal)

    def _shortest(self, wanted: set[int], tokens: int, skipped: int) -> tuple[list[int], list[int]]:
        """The results are the units' starts, and the length of each axis for them.

        Units with fewer than `tokens` come last.
        """
        request, padding = self._request, self._padding
        size, lengths = request.batch.size, padding.lengths
        if not request.batch.divisible:
            starts, kept = [0], lengths.max(1)
        else:
            unit = min(request.settings.multiple_of, size)
            units = lengths[:, : size // unit * unit].reshape(len(lengths), -1, unit).max(2)
            parts = units / np.maximum(padding.full, 1)[:, None] + (units < tokens)
            order = np.argsort(parts[sorted(wanted)].max(0), kind="stable")
            chosen = np.roll(order, -skipped)[: self._least]
            starts, kept = (chosen * unit).tolist(), units[:, chosen].max(1)
        # A row of one would broadcast, and two axes that lose as much could not be told apart.
        found: list[int] = np.minimum(np.maximum(kept, 2), padding.full).tolist()
        if len(found) > 1 and padding.full[0] - found[0] == padding.full[1] - found[1] > 0:
            found[0 if 1 in wanted else 1] += 1
        return starts, found

    def _compare(
        self,
        starts: Sequence[int],
        kept: Sequence[int],
        followers: frozenset[Follower],
        device: torch.device,
        effects: SideEffects,
    ) -> tuple[dict[Path, dict[int, int]], set[Path]]:
        request, batch = self._request, self._padding.labelled(self._request.batch)
        trimmed = batch.with_leaves(self._padding.trim(batch, batch.leaves, kept, followers))
        long, short = (
            # A layer that starts at 0 would hide what it is given.
            DryRun(replace(request, batch=each), device, effects).with_zeros_filled()
            for each in (batch, trimmed)
        )
        dropped = [full - own for full, own in zip(self._padding.full, kept, strict=True)]
        with contextlib.closing(long), contextlib.closing(short):
            return compare(long, short, starts, dropped, loss_inside=self._loss_inside)
