"""This module schedules forward_backward_many, which deals whole batches to the devices."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from balancedp.hardware.memory import format_bytes, free_memory
from balancedp.planning.deal import DealtPiece
from balancedp.planning.footprint import Footprint
from balancedp.planning.lengths import Ints, deal_batches
from balancedp.planning.pieces import cut_shard
from balancedp.planning.plan import Granularity
from balancedp.planning.solver import Floats
from balancedp.probe.padding import TrimRules
from balancedp.probe.side_effects import SideEffects
from balancedp.request.request import Goal, OutputSpec
from balancedp.scheduler.budget import DeviceBudget
from balancedp.scheduler.dealing import Dealer, Warnings
from balancedp.scheduler.schedule import Schedule, Strategy
from balancedp.scheduler.trimming import kept_lengths, unprobed, untrimmed, why_untrimmed

_EXTERNAL = (
    "forward_backward_many cannot weight the gradient of a trainable tensor that is in neither the "
    "module, loss_fn's module nor the batches. Make it a parameter of one of those modules, or "
    "call forward_backward for each batch."
)


def window_schedule(dealer: Dealer, effects: SideEffects) -> Schedule:
    request = dealer.request
    spec = OutputSpec({}, request.goal is Goal.LOSS, eventful=effects.eventful, counts_itself=True)
    pieces, trims, warnings = _whole_batches(dealer, spec)
    footprint = dealer.prober.window_footprint(loss_inside=spec.loss_inside)
    if effects.external:
        raise ValueError(_EXTERNAL)
    budgets = dealer.memory.budgets(request, footprint, Granularity())
    fits = _Fits(dealer, budgets, footprint, spec)
    pieces = [part for piece in pieces for part in fits.cut_if_need_be(piece, trims)]
    costs = dealer.costs()
    sizes, lengths = (
        np.array(each, float) for each in zip(*((p.size, p.length) for p in pieces), strict=True)
    )
    times = np.array([cost.fixed + sizes * cost.per_row(lengths) for cost in costs])
    homes = np.array([fits.homes(piece) for piece in pieces]).T
    dealt = deal_batches(np.where(homes, times, math.inf), [cost.lead for cost in costs])
    deal = tuple(tuple(pieces[j] for j in own) for own in dealt)
    largest = [max((fits.need(p)[k] for p in own), default=0.0) for k, own in enumerate(deal)]
    schedule = dealer.schedule(deal, spec, budgets, footprint, largest, warnings)
    why = request.why_whole and f"; the window's batches run whole, because {request.why_whole}"
    reason = schedule.reason + (why or "")
    return replace(schedule, strategy=Strategy.FUSED, reason=reason, trims=trims, as_stock=True)


def _whole_batches(
    dealer: Dealer, spec: OutputSpec
) -> tuple[list[DealtPiece], dict[int, TrimRules], Warnings]:
    request, pieces, trims = dealer.request, [], {}
    warnings: Warnings = ()
    for j, whole in enumerate(request.window):
        piece = DealtPiece(max(whole.rows, 1), whole.tokens / max(whole.rows, 1), batch=j)
        if request.paddings:
            rules = dealer.prober.for_batch(j).trim_rules(request.paddings[j], spec.loss_inside)
            if why := why_untrimmed(request, replace(rules, outputs={}), spec):
                warnings = untrimmed(why)
            elif rules.covering(request.paddings[j]):
                trims[j], warnings = rules, warnings or unprobed(rules)
                piece = _trimmed(piece, kept_lengths(request.paddings[j], rules), dealer)
        pieces.append(piece)
    return pieces, trims, warnings


def _trimmed(piece: DealtPiece, kept: Ints, dealer: Dealer) -> DealtPiece:
    whole, padding = dealer.request.window[piece.batch], dealer.request.paddings[piece.batch]
    own: list[int] = kept[:, piece.samples or slice(None)].max(1).tolist()
    length = whole.tokens / max(whole.rows, 1) * sum(own) / sum(padding.full)
    return replace(piece, kept=tuple(own), length=length)


class _Fits:
    """This says which devices can take a piece."""

    def __init__(
        self,
        dealer: Dealer,
        budgets: Sequence[DeviceBudget],
        footprint: Footprint | None,
        spec: OutputSpec,
    ) -> None:
        self._dealer, self._budgets, self._footprint = dealer, budgets, footprint
        self._ceilings = dealer.ceilings() * np.where(dealer.willing(), 1, np.nan)
        self._capacities = dealer.capacities(budgets, footprint)
        self._limits = np.array([budget.limit for budget in budgets])
        self._row_sizes = cache(
            lambda length: dealer.row_sizes(one := np.array([length]), one, footprint, spec)[:, 0]
        )

    def need(self, piece: DealtPiece) -> Floats:
        """On each device, it needs as much as this many of the footprint's tokens."""
        return piece.size * self._row_sizes(piece.length)

    def homes(self, piece: DealtPiece, *, hopeful: bool = True) -> list[bool]:
        """An estimate is no proof, so the roomiest device may try what seems to fit nowhere."""
        allowed = (piece.tokens <= self._ceilings) & (piece.size <= self._limits)
        found = allowed & (self.need(piece) <= self._capacities)
        if hopeful and allowed.any() and not found.any():
            found[np.where(allowed, [b.room for b in self._budgets], -math.inf).argmax()] = True
        homes: list[bool] = found.tolist()
        return homes

    def cut_if_need_be(self, piece: DealtPiece, trims: dict[int, TrimRules]) -> list[DealtPiece]:
        if any(self.homes(piece, hopeful=False)):
            return [piece]
        dealer, j = self._dealer, piece.batch
        why, granularity = dealer.prober.for_batch(j).why_uncut(piece.size)
        if why is None:
            most = np.minimum(self._ceilings / piece.length, self._limits)
            most = np.minimum(most, self._capacities / self._row_sizes(piece.length))
            sizes = cut_shard(piece.size, int(np.nanmax(most)), granularity)
            ends = np.cumsum(sizes).tolist()
            parts = [
                replace(piece, size=n, samples=tuple(range(end - n, end)))
                for n, end in zip(sizes, ends, strict=True)
            ]
            if j in trims:
                kept = kept_lengths(dealer.request.paddings[j], trims[j])
                parts = [_trimmed(part, kept, dealer) for part in parts]
            if all(any(self.homes(part)) for part in parts):
                return parts
            why = f"not even {max(sizes)} of its samples fit"
        if any(self.homes(piece)):
            return [piece]
        raise self._refusal(piece, why)

    def _refusal(self, piece: DealtPiece, why: str) -> Exception:
        settings, name = self._dealer.request.settings, f"batches[{piece.batch}]"
        if not (np.isfinite(self._ceilings) & (piece.size <= self._limits)).any():
            return ValueError(
                f"max_micro_batch is {list(settings.max_micro_batch)}, but {name} has "
                f"{piece.size} rows and cannot be cut: {why}. Raise max_micro_batch, or pass "
                "smaller batches."
            )
        free = ", ".join(f"{format_bytes(free_memory(d))} on {d}" for d in settings.devices)
        need = self._footprint and format_bytes(self._footprint.need(math.ceil(piece.tokens)))
        return torch.OutOfMemoryError(
            f"{name} fits on no device and cannot be cut: {why}. It needs "
            f"{f'about {need}' if need else 'more'} beside the module, and there is {free}. Pass "
            "smaller batches, or make one cheaper with autocast or checkpointing."
        )
