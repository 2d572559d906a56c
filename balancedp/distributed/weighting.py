"""This module gives each of a rank's results its coefficient in the global batch."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.join import Joiner
from balancedp.batch.roles import Kind
from balancedp.batch.rules import (
    Join,
    OutputMismatchError,
    Piece,
    Rule,
    Rules,
    for_output,
    output_name,
)
from balancedp.batch.tree import Path, map_tensors, tensors_in, transform, walk, with_tensors
from balancedp.comm.copies import send
from balancedp.distributed.channel import Channel
from balancedp.distributed.gather import gather
from balancedp.distributed.links import linked
from balancedp.distributed.nodes import Factor, reweigh
from balancedp.distributed.objects import within
from balancedp.distributed.rank_report import RankReport, is_scalar
from balancedp.distributed.unprobed import BY_SAMPLES
from balancedp.probe.advice import unknown_coefficient
from balancedp.request.request import Goal, OutputSpec, Request
from balancedp.request.warn import Warn
from balancedp.runtime.gathered_loss import gathered_loss
from balancedp.runtime.transaction import Transaction

_UNSEEN = (
    "The ranks have unequal numbers of samples, and the wrapper does not see the loss, so it takes "
    'that for a mean over each rank\'s samples. If it is one, pass reduction="mean". If the script '
    'normalises it across the ranks itself, as DETR and YOLO do, pass reduction="ddp". For a sum, '
    'pass reduction="sum", and for a mean over tokens, loss_fn or loss_count.'
)
_SUMMED = (
    "{name} is a sum, so the gradient is that of the sum over the global batch: {ranks} times what "
    'DDP gives, which averages the ranks. Pass reduction="sum" to keep that, or reduction="ddp" '
    "for DDP's scale."
)


@dataclass
class LossWeighting:
    """A weighting scales one rank's gradients by that rank's part of the global batch.

    DDP divides by the number of ranks, so each coefficient here is that many times the part.
    """

    request: Request
    channel: Channel
    reports: dict[int, RankReport]  # of the ranks whose samples count
    begin: Callable[[], None]  # called when backward reaches a result
    tie: Callable[[Tensor], Tensor]
    own: Piece
    warn: Warn
    idle: bool  # this rank has no samples that count
    as_ddp: bool  # every rank that has any counts the same
    doubt: str | None = None

    @cached_property
    def leader(self) -> int:
        return max(self.reports, key=lambda rank: self.reports[rank].size)

    @property
    def spec(self) -> OutputSpec:
        return self.reports[self.leader].spec

    @cached_property
    def rules(self) -> Rules:
        return {path: replace(rule, partial=False) for path, rule in self.spec.rules.items()}

    @cached_property
    def row_factor(self) -> float:
        """This factor is for results with a row per sample, which the user averages or sums."""
        if self.idle:
            return 0.0
        if self.as_ddp:
            return 1.0
        if self.request.settings.reduction == "sum":
            return float(self.channel.size)
        total = sum(report.terms for report in self.reports.values())
        return self.reports[self.channel.rank].terms * self.channel.size / (total or 1.0)

    def weighed(self, value: Any) -> Any:
        weighed = transform(value, self._leaf, result=True)
        if self.request.goal is not Goal.OUTPUT or not self.request.caller.grad:
            return weighed
        inner, outer = (tensors_in(each, result=True) for each in (value, weighed))
        if len(inner) != len(outer) or len(inner) < 2:
            return weighed
        return with_tensors(weighed, linked(inner, outer, self.row_factor, self.begin), result=True)

    def or_empty(self, value: Any) -> Any:
        """A rank whose module gave no result gets the leader's, without its samples."""

        def emptied(path: Path, leaf: Any) -> Any:
            rule = self.rules.get(path, Rule(Join.ALONG, self.request.settings.dim))
            if rule.join is Join.ITEMS:
                return type(leaf)()
            has_rows = isinstance(leaf, Tensor) and leaf.dim() > max(rule.dim, 0)
            return leaf.narrow(rule.dim, 0, 0) if has_rows and not is_scalar(rule) else leaf

        def is_items(path: Path) -> bool:
            return self.rules.get(path) == Rule(Join.ITEMS)

        self.channel.expect_exchange()
        message: Any = None
        if self.channel.rank == self.leader:
            empty = transform(value, emptied, result=True, whole=is_items)
            message = empty, _tracked(empty)
        shell, tracked = self.channel.exchange("describing its result", message)[self.leader]

        def placed(path: Path, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            here = self._fetch([leaf])[0]
            return self.tie(here) if path in tracked else here

        return value if value is not None else transform(shell, placed, result=True)

    def gathered(self, output: Any, transaction: Transaction) -> Any:
        """This applies loss_fn to all ranks' outputs."""
        request, channel = self.request, self.channel
        channel.expect_exchange()
        target = _target(request)
        own = output, target, _target_rules(request)
        parts = gather(channel, None if self.idle else own, request.settings.first_device)
        channel.expect_exchange()
        scale = partial(self._reweighed, factor=channel.size)
        parts[channel.rank] = map_tensors(output, scale, result=True), *own[1:]
        sent: dict[int, Any] = {rank: parts[rank] for rank in self.reports}
        outputs = self._join([sent[rank][0] for rank in sent], self.rules)
        target_rules = sent[self.leader][2]
        targets = self._join([sent[rank][1] for rank in sent], target_rules, as_stock=True)
        value = gathered_loss(request, transaction, outputs, list(targets.values()))
        tracked = set().union(*channel.exchange("computing a gathered loss", _tracked(value)))

        def tied(path: Path, leaf: Any) -> Any:
            return leaf + self.tie(torch.zeros_like(leaf)) if path in tracked else leaf

        return transform(value, tied, result=True) if self.idle else value

    def _leaf(self, path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return within(leaf, self._rows)
        reports = self.reports.values()
        tracked = any(path in report.tracked for report in reports)
        own_output, parts = self.request.goal is Goal.OUTPUT, leaf
        if path in self.own.readings and self.rules.get(path, BY_SAMPLES).apart:
            leaf = parts.sum(0)
        if not is_scalar(self.rules.get(path)) or (own_output and not tracked):
            return self._rows(leaf)
        whole = self._scalar(path, parts)
        shown = leaf if own_output and not self.idle else whole
        if whole.requires_grad and not self.idle:
            ranks = len(self.reports) if self.as_ddp else self.channel.size
            return reweigh(whole, Factor(ranks), shown, partial(self._begin_scalar, path))
        return self._weightless(leaf, shown) if tracked else shown

    def _rows(self, tensor: Tensor) -> Tensor:
        if self.idle and tensor.requires_grad:
            return self._weightless(tensor, tensor)
        if not tensor.requires_grad:
            return tensor
        return reweigh(tensor, Factor(self.row_factor), None, self._begin_rows)

    def _begin_rows(self) -> None:
        """Only backward shows whether the script's loss is made from these rows."""
        self.begin()
        settings, terms = self.request.settings, {each.terms for each in self.reports.values()}
        stated = settings.reduction in ("mean", "sum") or callable(settings.loss_count)
        unequal = len(terms) > 1 or len(self.reports) < self.channel.size
        if unequal and not (self.as_ddp or stated):
            self.warn("unseen", _UNSEEN)

    def _begin_scalar(self, path: Path) -> None:
        self.begin()
        stated = self.as_ddp or for_output(self.request.settings.reduction, path) == "sum"
        summed = self.rules[path].join is Join.SUM and not self.spec.counts_itself
        if summed and not stated and self.channel.size > 1:
            name = output_name(path) if path else "loss"
            self.warn("summed", _SUMMED.format(name=f"The {name}", ranks=self.channel.size))

    def _reweighed(self, tensor: Tensor, factor: float) -> Tensor:
        return reweigh(tensor, Factor(factor), None, self.begin) if tensor.requires_grad else tensor

    def _weightless(self, own: Tensor, shown: Tensor) -> Tensor:
        """Backward skips the module where that is safe: 0 times the gradient of 0 / 0 is NaN."""
        leader = self.reports[self.leader]
        if own.requires_grad and (
            leader.communicates or (leader.unprobed and own.isfinite().all())
        ):
            return reweigh(own, Factor(0), shown, self.begin)
        return self.tie(shown)

    def _scalar(self, path: Path, own: Tensor) -> Tensor:
        values = [
            own if rank == self.channel.rank else report.piece.value.get(path)
            for rank, report in self.reports.items()
        ]
        if any(value is None for value in values):  # one rank's batch took another branch
            values = [torch.zeros_like(own) if value is None else value for value in values]
        try:
            return self._join_at(path, values, self.rules[path])
        except (OutputMismatchError, KeyError) as error:
            if not self.reports[self.leader].assumed:
                kind = OutputMismatchError if isinstance(error, KeyError) else type(error)
                raise kind(path) from None
        self.doubt = unknown_coefficient(path)
        return self._join_at(path, values, BY_SAMPLES)

    def _join_at(self, path: Path, values: Sequence[Any], rule: Rule) -> Tensor:
        joiner = self._joiner(values, {}, False)
        with torch.autocast(self.request.settings.first_device.type, enabled=False):
            if not self.as_ddp or rule.join not in (Join.MEAN, Join.SUM):
                return joiner.tensor(path, list(values), rule)
            own = [replace(joiner, pieces=[p]).tensor(path, [p.value], rule) for p in joiner.pieces]
            return torch.stack(own).sum(0) / len(own)

    def _join(self, values: Sequence[Any], rules: Rules, *, as_stock: bool = False) -> Any:
        with torch.autocast(self.request.settings.first_device.type, enabled=False):
            return self._joiner(values, rules, as_stock).join()

    def _joiner(self, values: Sequence[Any], rules: Rules, as_stock: bool) -> Joiner:
        reports = self.reports.values()
        starts = itertools.accumulate((report.size for report in reports), initial=0)
        pieces: list[Piece] = [
            replace(report.piece, start=start, size=report.size, value=value)
            for report, start, value in zip(reports, starts, values, strict=False)
        ]
        return Joiner(pieces, rules, self._fetch, self.request.settings.dim, 1, as_stock)

    def _fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [send(tensor, self.request.settings.first_device) for tensor in tensors]


def _tracked(value: Any) -> set[Path]:
    leaves = walk(value, result=True)
    return {path for path, leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad}


def _target(request: Request) -> dict[str, Any]:
    _, kwargs = request.batch.arguments(request.batch.leaves)
    return {key: kwargs[key] for key in kwargs.keys() & {"target"}}


def _target_rules(request: Request) -> Rules:
    """The ranks' targets are joined as the batch would have been cut."""
    joins = {Kind.CUT: Join.ALONG, Kind.ITEMS: Join.ITEMS}
    return {
        path: Rule(joins.get(role.kind, Join.CONSTANT), role.dim)
        for path, role in zip(request.batch.paths, request.batch.layout.roles, strict=True)
        if path[0] == "target"
    }
