"""This module works out what each piece's mean counts for, from what the piece divided by."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from balancedp.comm.copies import send

Amount = Tensor | float  # a tensor stays on its device, so that the host need not wait


@dataclass(frozen=True)
class Denominator:
    """A denominator belongs to one mean over one piece.

    The whole batch divides by `max(all pieces' terms + offset, floor)`.
    """

    terms: Amount
    divisor: Amount  # the piece's value times this is its part of the whole batch's numerator
    floor: float = 0.0
    offset: float = 0.0

    @classmethod
    def of(cls, terms: Amount) -> "Denominator":
        return cls(terms, terms)


def nonzero(count: Amount, instead: float = 1.0) -> Amount:
    """The result is a count that is safe to divide by."""
    return count.masked_fill(count == 0, instead) if isinstance(count, Tensor) else count or instead


def whole_divisor(pieces: Sequence[Denominator], device: torch.device, *, partial: bool) -> Amount:
    """This is what one pass over all `pieces` divides by.

    If they are a `partial` batch, they are left as a plain mean, to be joined with others.
    """
    total, first = _sum([piece.terms for piece in pieces], device), pieces[0]
    if partial:
        return nonzero(total)
    total = total + first.offset if first.offset else total
    if isinstance(total, Tensor):
        return total.clamp(min=first.floor) if first.floor else total
    return max(total, first.floor)


def pooled(pieces: Sequence[Denominator], device: torch.device) -> Denominator:
    """This is the denominator of the pieces' partial mean."""
    terms = _sum([piece.terms for piece in pieces], device)
    counts = _sum([piece.divisor for piece in pieces], device) != 0
    return replace(pieces[0], terms=terms, divisor=nonzero(terms) * counts)


def stacked(amounts: Sequence[Amount], device: torch.device, dtype: torch.dtype) -> Tensor:
    if not any(isinstance(amount, Tensor) for amount in amounts):
        return send(torch.tensor(amounts, dtype=dtype, device="cpu"), device)
    return torch.stack([_on(amount, device).to(dtype) for amount in amounts])


def in_proportion(columns: Sequence[Sequence[Denominator]], device: torch.device) -> bool:
    """Each column is one mean over all pieces. If they are, one coefficient serves them all.

    Counts on a device make the host wait, once.
    """
    amounts = [x for column in columns for each in column for x in (each.terms, each.divisor)]
    if any(isinstance(amount, Tensor) for amount in amounts):
        amounts = stacked(amounts, device, torch.float64).tolist()
    table = np.array(amounts, dtype=float).reshape(len(columns), -1, 2)
    shares = [
        rows[:, 1] / (max(rows[:, 0].sum() + column[0].offset, column[0].floor) or math.inf)
        for rows, column in zip(table, columns, strict=True)
    ]
    return bool(np.allclose(shares, shares[0], rtol=1e-9, atol=0))


def _sum(amounts: Sequence[Amount], device: torch.device) -> Amount:
    if not any(isinstance(amount, Tensor) for amount in amounts):
        return math.fsum(amounts)
    return torch.stack([_on(amount, device) for amount in amounts]).sum()


def _on(amount: Amount, device: torch.device) -> Tensor:
    if isinstance(amount, Tensor):
        return send(amount, device)
    return torch.full((), amount, dtype=torch.float64, device=device)
