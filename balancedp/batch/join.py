"""This module puts the pieces' results together."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from balancedp.batch.denominators import Denominator, in_proportion, nonzero, stacked, whole_divisor
from balancedp.batch.restore import Restorer
from balancedp.batch.rules import (
    Count,
    DisproportionError,
    Join,
    OutputMismatchError,
    Piece,
    Rule,
    Rules,
    output_name,
)
from balancedp.batch.tree import Cycles, Path, is_cache, parts, remake, tensors_in, with_tensors
from balancedp.reduce import weighted_sum


@dataclass
class Joiner:
    """A joiner makes one result of the pieces' results, by `rules`.

    With `as_stock`, what the rules do not settle is concatenated along `dim`.
    """

    pieces: Sequence[Piece]
    rules: Rules
    fetch: Callable[[Sequence[Tensor]], list[Tensor]]  # brings tensors to the output device
    dim: int
    entries: int  # a scalar comes back with this many, one for each device; with 1, as it is
    as_stock: bool
    restorer: Restorer | None = None  # if the pieces have the samples in another order
    cycles: Cycles = field(default_factory=Cycles)

    def join(self) -> Any:
        return self._visit((), [piece.value for piece in self.pieces])

    def _visit(self, path: Path, values: list[Any]) -> Any:
        rule, first = self.rules.get(path), values[0]
        if all(isinstance(value, Tensor) for value in values):
            return self.tensor(path, values, rule)
        lists = all(type(value) in (list, tuple) for value in values)
        if lists and rule is not None and rule.join is Join.ITEMS:
            items = type(first)(item for value in values for item in value)
            if self.restorer is not None:
                pairs = zip(values, self.pieces, strict=True)
                if len({len(value) / piece.size for value, piece in pairs}) > 1 or len(items) % len(
                    self.restorer.order
                ):
                    raise OutputMismatchError(path)
                items = type(first)(self.restorer.items(items))
            return with_tensors(items, self.fetch(tensors_in(items, result=True)), result=True)
        contents = [parts(value, result=True) for value in values]
        if all(each is None for each in contents) and all(_same(first, v) for v in values):
            return first
        tables = [each for each in contents if each is not None]
        if len(tables) == len(values) and all(t.keys() == tables[0].keys() for t in tables):
            if not self.cycles.enter(first):
                return self.cycles.copy_of(first)
            inner = replace(self, entries=1) if is_cache(first) else self
            joined = {
                key: inner._visit((*path, key), [t[key] for t in tables]) for key in tables[0]
            }
            return self.cycles.leave(first, remake(first, joined))
        if not self.as_stock:
            raise OutputMismatchError(path)
        raise ValueError(
            f"{output_name(path)} differs between the pieces of the batch, and cannot be joined: "
            f"{', '.join(_describe(value) for value in values[:4])}. Return tensors, or a list "
            "with one item for each sample, in the same structure from every piece."
        )

    def tensor(self, path: Path, values: list[Tensor], rule: Rule | None) -> Tensor:
        if rule is not None and rule.join is Join.ALONG:
            if self.restorer is not None:
                if not self._has_rows(values, rule):
                    raise OutputMismatchError(path)
                return self.restorer.tensor(path, self._fetch_alike(values), self.pieces, rule.dim)
            if len(values) == 1:
                return self.fetch(values)[0]
            if self._has_rows(values, rule):
                return _concatenate(path, self._fetch_alike(values), rule.dim)
        alike = all(value.shape == values[0].shape for value in values)
        if rule is not None and rule.settled and alike:
            try:
                return self._scalar(path, values, rule)
            except OutputMismatchError:
                if not self.as_stock:
                    raise
        elif not self.as_stock:
            raise OutputMismatchError(path)
        if rule is not None and rule.apart:
            pairs = zip(values, self.pieces, strict=True)
            values = [value.sum(0) if path in piece.readings else value for value, piece in pairs]
        fetched = self._fetch_alike(values)
        return fetched[0] if len(fetched) == self.entries == 1 else self._stack(path, fetched)

    def _has_rows(self, values: list[Tensor], rule: Rule) -> bool:
        if any(value.dim() <= rule.dim for value in values):
            return False
        pairs = zip(values, self.pieces, strict=True)
        return not rule.rows or all(
            v.shape[rule.dim] == round(p.size * rule.rows) for v, p in pairs
        )

    def _scalar(self, path: Path, values: list[Tensor], rule: Rule) -> Tensor:
        if rule.formulas:
            self._check_readings(path)
        if rule.join is Join.MEAN:
            whole = self._mean(path, values, rule)
            return whole if self.entries == 1 else self._stack(path, [whole] * self.entries)
        values = self._fetch_alike(values)
        if rule.join is Join.CONSTANT:
            if not all(torch.equal(value, values[0]) for value in values):
                raise OutputMismatchError(path)
            return values[0] if self.entries == 1 else self._stack(path, values[:1] * self.entries)
        if rule.join is Join.ZERO:
            for piece, value in zip(self.pieces, values, strict=True):
                if value.any():
                    raise OutputMismatchError(path, piece)
        elif rule.join is not Join.SUM:
            raise OutputMismatchError(path)
        if self.entries == 1:
            return _sum(values)
        groups: list[list[Tensor]] = [[] for _ in range(self.entries)]
        for piece, value in zip(self.pieces, values, strict=True):
            groups[piece.device_index].append(value)
        return self._stack(path, [_sum(g or [torch.zeros_like(values[0])]) for g in groups])

    def _mean(self, path: Path, values: list[Tensor], rule: Rule) -> Tensor:
        if rule.count is not Count.TRACED:
            user = rule.count is Count.USER
            counts = [p.user_counts[path] if user else p.size for p in self.pieces]
            # An empty piece stays out of the graph, where its NaN would spread.
            kept = [k for k, count in enumerate(counts) if count]
            shares = [counts[k] / sum(counts) for k in kept] or [1.0]
            terms = self._fetch_alike([values[k] for k in kept or [0]])
            terms = [t if t.is_floating_point() or t.is_complex() else t.float() for t in terms]
            return weighted_sum(terms, shares)
        columns = list(zip(*(p.readings[path].denominators for p in self.pieces), strict=True))
        terms = self._fetch_alike(values)
        if rule.apart:
            means = [
                _weighted_mean([term[k] for term in terms], column, rule.partial)
                for k, column in enumerate(columns)
            ]
            return torch.stack(means) if rule.partial else _sum(means)
        if len(columns) > 1 and not in_proportion(columns, terms[0].device):
            raise DisproportionError(path)
        return _weighted_mean(terms, columns[0], rule.partial)

    def _check_readings(self, path: Path) -> None:
        """Every piece must have the same formula, with the same constants."""
        first = self.pieces[0].readings.get(path)
        for piece in self.pieces:
            own = piece.readings.get(path)
            if own is None or first is None:
                raise OutputMismatchError(path, piece)
            forms = [(r.formula, len(r.denominators), r.constants) for r in (first, own)]
            if forms[0] != forms[1]:
                raise OutputMismatchError(path)

    def _fetch_alike(self, values: list[Tensor]) -> list[Tensor]:
        """Under autocast a CPU worker and an accelerator can return different dtypes."""
        dtype = values[0].dtype
        mixed = [v.is_floating_point() and dtype.is_floating_point for v in values]
        return [
            v.to(dtype) if cast else v for v, cast in zip(self.fetch(values), mixed, strict=True)
        ]

    def _stack(self, path: Path, values: list[Tensor]) -> Tensor:
        values = [value if value.dim() else value.unsqueeze(0) for value in values]
        rank = values[0].dim()
        return _concatenate(path, values, self.dim % rank if -rank <= self.dim < rank else 0)


def _weighted_mean(terms: list[Tensor], column: Sequence[Denominator], partial: bool) -> Tensor:
    device, dtype = terms[0].device, torch.promote_types(terms[0].real.dtype, torch.float32)
    total = whole_divisor(column, device, partial=partial)
    divisors = [each.divisor for each in column]
    # With nothing to count, one device gives NaN and gradients of 0.
    if isinstance(total, Tensor):
        mean = weighted_sum(terms, stacked(divisors, device, dtype) / nonzero(total))
        return mean + (0 / total).to(mean.dtype)
    mean = weighted_sum(terms, [float(divisor) / (total or 1.0) for divisor in divisors])
    return mean if total else mean + math.nan


def _concatenate(path: Path, values: list[Tensor], dim: int) -> Tensor:
    if len({(v.dim(), v.shape[:dim], v.shape[dim + 1 :]) for v in values}) > 1:
        shapes = ", ".join(dict.fromkeys(str(tuple(value.shape)) for value in values))
        raise ValueError(
            f"{output_name(path)} has shapes {shapes} on the pieces of the batch, which differ "
            f"outside dimension {dim}. Pad it to a size that does not depend on the piece "
            "(pad_packed_sequence takes total_length), or return a list of samples."
        )
    return torch.cat(values, dim)


def _sum(values: list[Tensor]) -> Tensor:
    return torch.stack(values).sum(0, dtype=values[0].dtype)


def _same(first: Any, other: Any) -> bool:
    if first is other:
        return True
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        return not isinstance(other, Tensor) and bool(np.array_equal(first, other))
    return False


def _describe(value: Any) -> str:
    contents = parts(value, result=True)
    if contents is not None:
        return f"a {type(value).__name__} with keys {list(contents)[:8]}"
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"
