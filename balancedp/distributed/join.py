"""Gives each of a rank's results its weight in the global batch."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.join import Joiner
from balancedp.batch.roles import Kind
from balancedp.batch.rules import Join, Piece, Rule, Rules, SurpriseError
from balancedp.batch.tree import Path, map_tensors, transform, walk
from balancedp.distributed.account import Account, is_scalar
from balancedp.distributed.channel import Channel
from balancedp.distributed.nodes import Factor, reweigh
from balancedp.distributed.objects import within
from balancedp.distributed.opaque import BY_SAMPLES
from balancedp.engine.findings import unknown_weight
from balancedp.engine.plain import loss_of_gathered
from balancedp.engine.task import Goal, Recipe, Task
from balancedp.transport.copies import send


@dataclass
class Weighing:
    """DDP divides by the number of ranks, so each gradient here is that many times its share."""

    task: Task
    channel: Channel
    accounts: dict[int, Account]  # of the ranks whose samples count
    begin: Callable[[], None]  # called when backward reaches a result
    tie: Callable[[Tensor], Tensor]
    doubt: str | None = None

    @cached_property
    def leader(self) -> int:
        return max(self.accounts, key=lambda rank: self.accounts[rank].size)

    @property
    def recipe(self) -> Recipe:
        return self.accounts[self.leader].recipe

    @property
    def rules(self) -> Rules:
        return self.recipe.rules

    @property
    def idle(self) -> bool:
        return self.channel.rank not in self.accounts

    @cached_property
    def row_factor(self) -> float:
        """For results with a row for each sample, of which the user will take a mean or sum."""
        if self.idle:
            return 0.0
        if self.task.settings.reduction == "sum":
            return float(self.channel.size)
        total = sum(account.terms for account in self.accounts.values())
        return self.accounts[self.channel.rank].terms * self.channel.size / (total or 1.0)

    def weighed(self, value: Any) -> Any:
        return transform(value, self._leaf, result=True)

    def hollow(self, value: Any) -> Any:
        """The leader's result without its samples, for a rank whose module gave none."""

        def emptied(path: Path, leaf: Any) -> Any:
            rule = self.rules.get(path, Rule(Join.ALONG, self.task.settings.dim))
            if rule.join is Join.ITEMS:
                return type(leaf)()
            has_rows = isinstance(leaf, Tensor) and leaf.dim() > max(rule.dim, 0)
            return leaf.narrow(rule.dim, 0, 0) if has_rows and not is_scalar(rule) else leaf

        def is_items(path: Path) -> bool:
            return self.rules.get(path) == Rule(Join.ITEMS)

        self.channel.promise()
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

    def gathered(self, output: Any) -> tuple[Any, Callable[[], None]]:
        """loss_fn of all ranks' outputs, and what commits its buffers."""
        task, channel = self.task, self.channel
        channel.promise()
        _, kwargs = task.batch.arguments(task.batch.leaves)
        target = {key: kwargs[key] for key in kwargs.keys() & {"target"}}
        own = output, target, _target_rules(task)
        parts = channel.exchange("gathering outputs", None if self.idle else own)
        channel.promise()
        scale = partial(self._reweighed, factor=channel.size)
        parts[channel.rank] = map_tensors(output, scale, result=True), *own[1:]
        sent: dict[int, Any] = {rank: parts[rank] for rank in self.accounts}
        outputs = self._join([sent[rank][0] for rank in sent], self.rules)
        target_rules = sent[self.leader][2]
        targets = self._join([sent[rank][1] for rank in sent], target_rules, as_stock=True)
        value, commit = loss_of_gathered(task, outputs, list(targets.values()))
        tracked = set().union(*channel.exchange("computing a gathered loss", _tracked(value)))

        def tied(path: Path, leaf: Any) -> Any:
            return leaf + self.tie(torch.zeros_like(leaf)) if path in tracked else leaf

        return transform(value, tied, result=True) if self.idle else value, commit

    def _leaf(self, path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return within(leaf, self._rows)
        accounts = self.accounts.values()
        tracked = any(path in account.tracked for account in accounts)
        own_output = self.task.goal is Goal.OUTPUT
        if not is_scalar(self.rules.get(path)) or (own_output and not tracked):
            return self._rows(leaf)
        whole = self._scalar(path, leaf)
        shown = leaf if own_output and not self.idle else whole
        if whole.requires_grad:
            return reweigh(whole, Factor(self.channel.size), shown, self.begin)
        return self._weightless(leaf, shown) if tracked else shown

    def _rows(self, tensor: Tensor) -> Tensor:
        if self.idle and tensor.requires_grad:
            return self._weightless(tensor, tensor)
        return self._reweighed(tensor, self.row_factor)

    def _reweighed(self, tensor: Tensor, factor: float) -> Tensor:
        return reweigh(tensor, Factor(factor), None, self.begin) if tensor.requires_grad else tensor

    def _weightless(self, own: Tensor, shown: Tensor) -> Tensor:
        """Past the module where that is safe, since 0 times the gradient of 0 / 0 is NaN."""
        leader = self.accounts[self.leader]
        if own.requires_grad and (leader.talks or (leader.opaque and own.isfinite().all())):
            return reweigh(own, Factor(0), shown, self.begin)
        return self.tie(shown)

    def _scalar(self, path: Path, own: Tensor) -> Tensor:
        values = [
            own if rank == self.channel.rank else account.piece.value.get(path)
            for rank, account in self.accounts.items()
        ]
        if any(value is None for value in values):  # one rank's batch took another branch
            values = [torch.zeros_like(own) if value is None else value for value in values]
        try:
            return self._join_at(path, values, self.rules[path])
        except (SurpriseError, KeyError):
            if not self.accounts[self.leader].assumed:
                raise SurpriseError(path) from None
        self.doubt = unknown_weight(path)
        return self._join_at(path, values, BY_SAMPLES)

    def _join_at(self, path: Path, values: Sequence[Any], rule: Rule) -> Tensor:
        with torch.autocast(self.task.settings.home.type, enabled=False):
            return self._joiner(values, {}, False).tensor(path, list(values), rule)

    def _join(self, values: Sequence[Any], rules: Rules, *, as_stock: bool = False) -> Any:
        with torch.autocast(self.task.settings.home.type, enabled=False):
            return self._joiner(values, rules, as_stock).join()

    def _joiner(self, values: Sequence[Any], rules: Rules, as_stock: bool) -> Joiner:
        accounts = self.accounts.values()
        starts = itertools.accumulate((account.size for account in accounts), initial=0)
        pieces: list[Piece] = [
            replace(account.piece, start=start, size=account.size, value=value)
            for account, start, value in zip(accounts, starts, values, strict=False)
        ]
        return Joiner(pieces, rules, self._fetch, self.task.settings.dim, 1, as_stock)

    def _fetch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [send(tensor, self.task.settings.home) for tensor in tensors]


def _tracked(value: Any) -> set[Path]:
    leaves = walk(value, result=True)
    return {path for path, leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad}


def _target_rules(task: Task) -> Rules:
    """The ranks' targets are joined as the batch would have been cut."""
    joins = {Kind.CUT: Join.ALONG, Kind.ITEMS: Join.ITEMS}
    return {
        path: Rule(joins.get(role.kind, Join.CONSTANT), role.dim)
        for path, role in zip(task.batch.paths, task.batch.reading.roles, strict=True)
        if path[0] == "target"
    }
