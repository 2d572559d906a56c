"""This module reads the rules from the one real pass of a module that cannot be probed."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from balancedp.batch.labels import LabelCounter, Origin
from balancedp.batch.rules import Count, Join, Piece, Rule, Rules, for_output
from balancedp.batch.split import Leaves
from balancedp.batch.tree import Path, walk
from balancedp.distributed.local import restorable_inputs
from balancedp.hardware.memory import is_out_of_memory
from balancedp.probe.result import unknown_coefficient
from balancedp.replica.compiling import stance
from balancedp.request.request import Goal, OutputSpec, Request
from balancedp.runtime.transaction import Phase, Transaction

BY_SAMPLES = Rule(Join.MEAN)


class UnprobedPass:
    """This is the one pass of the module itself, and the rules that it suggests."""

    def __init__(self, request: Request, size: int, learnt: Rules) -> None:
        """`learnt` is what probes have shown, if there were any."""
        self._size, self._learnt = size, learnt
        self.counts_in_module = (
            request.goal is not Goal.LOSS and request.settings.loss_count is None
        )
        self.spec = OutputSpec({}, False)
        self.doubt: str | None = None  # why a result's coefficient may be wrong

    def forward(self, request: Request, transaction: Transaction) -> Piece:
        # The module may talk to the other ranks, and a second pass here would have no partner.
        transaction.advance(Phase.EXCHANGE)
        piece, counter = Piece(0, 0, request.batch.size, None), LabelCounter(careful=True)
        try:
            piece.value = self._run(request, restorable_inputs(request, transaction), counter)
        except Exception as error:
            if self._size or is_out_of_memory(error):
                raise
            transaction.rollback()  # a module need not take an empty batch
            return piece
        self.spec = OutputSpec(self._rules(request, piece, counter), request.goal is Goal.LOSS)
        return piece

    def _run(self, request: Request, leaves: Leaves, counter: LabelCounter) -> Any:
        with contextlib.ExitStack() as stack:
            if self.counts_in_module:
                stack.enter_context(stance("force_eager"))  # the compiler cannot follow a counter
                stack.enter_context(counter)
            value, target = request.forward(request.snapshot.module, leaves)
        if request.goal is not Goal.LOSS or request.settings.loss_fn is None:
            return value
        with counter:
            return request.settings.loss_fn(value, *target)

    def _rules(self, request: Request, piece: Piece, counter: LabelCounter) -> Rules:
        """This also fills in the counts of `piece`."""
        rules = {}
        for path, leaf in walk(piece.value, result=True) if self._size else ():
            if not isinstance(leaf, Tensor):
                continue
            rule, origin = self._learnt.get(path), counter.origin(leaf)
            scalar = _is_scalar(request, self._size, leaf)
            if rule is None or not _is_firm(rule):
                if not scalar and rule is None:
                    continue
                rule = _assume(request, path, origin) if scalar else None
            if rule is None and leaf.requires_grad:
                self.doubt = self.doubt or unknown_coefficient(path)
                rule = BY_SAMPLES if scalar else None
            if rule is not None:
                rules[path] = rule
                piece.labels[path] = [labels.count for labels in origin.labels]
                if rule.count is Count.USER:
                    piece.user_counts[path] = request.user_count(request.batch.leaves, path) or 0.0
        return rules


def _is_scalar(request: Request, size: int, tensor: Tensor) -> bool:
    one_row = request.goal is Goal.OUTPUT and size == 1
    return tensor.dim() == 0 or (tensor.numel() == 1 and not one_row)


def _is_firm(rule: Rule) -> bool:
    return rule.join in (Join.ALONG, Join.SUM, Join.MEAN) and not rule.guards


def _assume(request: Request, path: Path, origin: Origin) -> Rule | None:
    settings = request.settings
    # With a loss_fn, the options describe it, and not the module's outputs.
    apply = settings.loss_fn is None or request.goal is Goal.LOSS
    keyed = isinstance(settings.reduction, Mapping)
    stated = for_output(settings.reduction, path) if apply or keyed else None
    if stated == "sum":
        return Rule(Join.SUM, stated=True)
    if apply and for_output(settings.loss_count, path) is not None:
        return Rule(Join.MEAN, count=Count.USER)
    alone = len(origin.labels) == 1 and not origin.others and not origin.curved
    if origin.labels and origin.labels[0].mean and (alone or stated == "mean"):
        return Rule(Join.MEAN, count=Count.LABELS)
    return BY_SAMPLES if stated == "mean" else None
