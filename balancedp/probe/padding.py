"""This module tests whether a module gives the same results without its padding."""

import contextlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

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
_MIN_TOKENS = 3  # with fewer, a causal loss reads only a token that attends to itself
_REPROBE_RATIO = 0.75  # of the shortest row so far; only a row below that is worth a probe


@dataclass(frozen=True)
class _Range:
    """A range has the two lengths of one axis that a single probe has compared."""

    kept: int
    longest: int
    shortest_row: float = math.inf  # rounded, of any batch that was probed at `longest`


@dataclass(frozen=True)
class TrimRules:
    """These rules are what probes have shown of trimming one kind of call.

    A module may switch at some length, as LongRoPE does. So a probe vouches only for the lengths
    between the two that it has compared.
    """

    offered: frozenset[Follower] = frozenset()  # the dimensions that were as long as their axis
    followers: frozenset[Follower] = frozenset()  # those of them that are trimmed
    ranges: dict[int, _Range] = field(default_factory=dict)  # by axis
    outputs: dict[Path, dict[int, int]] = field(default_factory=dict)  # each dimension's axis
    nonzero: frozenset[Path] = frozenset()  # the outputs that have had values in their padding
    refusal: str | None = None  # why nothing may be trimmed
    assumed: bool = False  # the ranges reach further than any probe, for one call
    lacks_memory: bool = False  # for a first probe, in one call
    calls: int = 0
    failures: int = 0  # calls that had to run again with their padding

    @property
    def due(self) -> bool:
        """This is true in calls 1, 2, 4, 8 and so on, whose checks may make the host wait."""
        return not (self.calls + 1) & self.calls

    def covering(self, padding: Padding) -> dict[int, _Range]:
        """These are the ranges, by axis, that reach this batch's padded length."""
        ranges, axes = self.ranges, enumerate(padding.full)
        return {k: ranges[k] for k, full in axes if k in ranges and full <= ranges[k].longest}

    def min_lengths(self, padding: Padding) -> dict[int, int]:
        """Each axis of this batch that may be trimmed has the fewest columns to keep."""
        rows, found = _shortest_rows(padding), {}
        for k, own in self.covering(padding).items():
            unseen = rows.get(k, math.inf) < own.shortest_row  # `kept` may be of too few tokens
            found[k] = (
                max(own.kept, int(min(own.shortest_row, padding.full[k]))) if unseen else own.kept
            )
        return found

    def wanted(self, padding: Padding, *, again: bool, merged: bool) -> set[int]:
        """These axes have padding to cut off, at lengths that are new or to be probed `again`.

        Padding that was `merged` in must be vouched for, whether it is cut off or not.
        """
        short = {k for k, full in enumerate(padding.full) if padding.lengths[k].min() < full}
        if self.refusal or not short:
            return set()
        if again or self.offered != padding.followers:
            return short
        rows, part = _shortest_rows(padding), 1.0 if merged else _REPROBE_RATIO
        ranges = self.covering(padding).items()
        return short - {k for k, own in ranges if rows.get(k, math.inf) >= part * own.shortest_row}

    def assuming(self, padding: Padding) -> "TrimRules":
        """The result takes what held at other lengths to hold at this batch's."""
        ranges = {k: _Range(1, full, 0) for k, full in enumerate(padding.full) if k in self.ranges}
        return replace(self, ranges=ranges, assumed=bool(ranges))


def _shortest_rows(padding: Padding) -> dict[int, int]:
    """Each axis has the rounded length of its shortest padded row that has enough tokens."""
    found = {}
    for k, (own, full) in enumerate(zip(padding.lengths, padding.full, strict=True)):
        if (shortest := own.min(where=own >= _MIN_TOKENS, initial=full)) < full:
            found[k] = int(rounded_up(shortest))
    return found


class PaddingProbe:
    """A padding probe runs a batch's shortest samples with and without padding.

    It pads them as far as any probe before it, so that batches sorted by length need few probes.
    """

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
        for axes, tokens in [(wanted, 0), *(({k}, _MIN_TOKENS) for k in rows if k in wanted)]:
            done = tokens and any(
                tokens <= own[k] <= min(rows[k], padding.full[k] - 1) for own in tried for k in axes
            )
            for skipped in range(0 if done or known.refusal else _TRIES):
                starts, kept = self._shortest(axes, tokens, skipped)
                seen = known if kept in tried else self._look(known, starts, kept, device, effects)
                if seen is not None:
                    known, tried = seen, [*tried, kept]
                    break
        ranges = dict(known.ranges)
        for k in wanted.intersection(rows, known.covering(padding)) if tried else ():
            ranges[k] = replace(ranges[k], shortest_row=min(ranges[k].shortest_row, rows[k]))
        return replace(known, ranges=ranges)

    def _look(
        self,
        known: TrimRules,
        starts: list[int],
        kept: list[int],
        device: torch.device,
        effects: SideEffects,
    ) -> TrimRules | None:
        """The result is None if these samples' loss is blank, and so shows nothing."""
        padding, refusal = self._padding, None
        axes = [k for k, full in enumerate(padding.full) if kept[k] < full]
        for followers in dict.fromkeys([known.followers or known.offered, padding.certain]):
            ranges = dict(known.ranges) if followers == known.followers else {}
            longest = list(padding.full)
            for k in ranges.keys() & axes:
                longest[k] = max(longest[k], ranges[k].longest)
            short = _told_apart(kept, longest, known.covering(padding))
            if short == longest:
                return known
            try:
                outputs, nonzero = self._compare(starts, longest, short, followers, device, effects)
            except BlankError:
                return None
            except DependsError as error:
                refusal = refusal or str(error)
                continue
            for k in (k for k in axes if short[k] < longest[k]):
                same = k in ranges and ranges[k].longest == longest[k]
                old = ranges[k] if same else _Range(short[k], longest[k])
                ranges[k] = replace(old, kept=min(old.kept, short[k]))
            before = known.outputs if followers == known.followers else {}
            outputs = before | {p: before.get(p, {}) | dims for p, dims in outputs.items()}
            known = replace(known, nonzero=known.nonzero | nonzero)
            return replace(known, followers=followers, ranges=ranges, outputs=outputs)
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
        # A row of one would broadcast.
        return starts, np.minimum(np.maximum(kept, 2), padding.full).tolist()

    def _compare(
        self,
        starts: Sequence[int],
        longest: Sequence[int],
        kept: Sequence[int],
        followers: frozenset[Follower],
        device: torch.device,
        effects: SideEffects,
    ) -> tuple[dict[Path, dict[int, int]], set[Path]]:
        padding = self._padding
        request = replace(self._request, batch=padding.labelled(self._request.batch))

        def at(lengths: Sequence[int]) -> DryRun:
            resize = partial(padding.resize, request.batch, lengths=lengths, followers=followers)
            # A layer that starts at 0 would hide what it is given.
            return DryRun(request, device, effects, resize).with_zeros_filled()

        dropped = [full - own for full, own in zip(longest, kept, strict=True)]
        with contextlib.closing(at(longest)) as long, contextlib.closing(at(kept)) as short:
            return compare(long, short, starts, dropped, loss_inside=self._loss_inside)


def _told_apart(kept: list[int], longest: list[int], probed: Collection[int]) -> list[int]:
    """If two axes lost as much, the outputs would not show which of them they follow."""
    found = list(kept)
    if len(kept) > 1 and longest[0] - kept[0] == longest[1] - kept[1] > 0:
        found[1 if 1 in probed else 0] += 1
    return found
