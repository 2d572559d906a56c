"""This module reads the rules from the one real pass of a module that cannot be probed."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from balancedp._torch_compat import let_modes_see_cross_entropy
from balancedp.batch.expression import NUMBER, Expressions
from balancedp.batch.formula import trusted_mean
from balancedp.batch.rules import Count, Join, Piece, Rule, Rules, for_output
from balancedp.batch.split import Leaves
from balancedp.batch.tracing import ScalarTracer
from balancedp.batch.tree import Path, walk
from balancedp.distributed.local import restorable_inputs
from balancedp.hardware.memory import is_out_of_memory
from balancedp.probe.advice import unknown_coefficient
from balancedp.request.request import Goal, OutputSpec, Request, read_scalars
from balancedp.runtime.transaction import Phase, Transaction

BY_SAMPLES = Rule(Join.MEAN)


class UnprobedPass:
    """This is the one pass of the module itself, and the rules that it suggests."""

    def __init__(self, request: Request, size: int, learnt: Rules) -> None:
        """`learnt` is what probes have shown, if there were any."""
        self._size, self._learnt = size, learnt
        self.spec = OutputSpec({}, False)
        self.doubt: str | None = None  # why a result's coefficient may be wrong

    def forward(self, request: Request, transaction: Transaction) -> Piece:
        # The module may talk to the other ranks, and a second pass here would have no partner.
        transaction.advance(Phase.EXCHANGE)
        piece, tracer = Piece(0, 0, request.batch.size, None), ScalarTracer()
        try:
            piece.value = _run(request, restorable_inputs(request, transaction), tracer)
        except Exception as error:
            if self._size or is_out_of_memory(error):
                raise
            transaction.rollback()  # a module need not take an empty batch
            return piece
        self.spec = OutputSpec(self._rules(request, piece, tracer), request.goal is Goal.LOSS)
        return piece

    def _rules(self, request: Request, piece: Piece, tracer: ScalarTracer) -> Rules:
        """This also fills in the counts of `piece`."""
        rules, expressions = {}, Expressions(tracer)
        for path, leaf in walk(piece.value, result=True) if self._size else ():
            if not isinstance(leaf, Tensor):
                continue
            rule, scalar = self._learnt.get(path), _is_scalar(request, self._size, leaf)
            if rule is None or not _is_firm(rule):
                if not scalar and rule is None:
                    continue
                rule = _assume(request, path, expressions, leaf) if scalar else None
            if rule is None and leaf.requires_grad:
                self.doubt = self.doubt or unknown_coefficient(path)
                rule = BY_SAMPLES if scalar else None
            if rule is not None:
                rules[path] = rule
                if rule.count is Count.USER:
                    piece.user_counts[path] = request.user_count(request.batch.leaves, path) or 0.0
        read_scalars(rules, tracer, piece)
        return rules


def _run(request: Request, leaves: Leaves, tracer: ScalarTracer) -> Any:
    if request.snapshot.compiled:
        let_modes_see_cross_entropy()
    loss_fn = request.settings.loss_fn if request.goal is Goal.LOSS else None
    with tracer if loss_fn is None else contextlib.nullcontext():
        value, target = request.forward(request.snapshot.module, leaves)
    if loss_fn is None:
        return value
    with tracer:
        return loss_fn(value, *target)


def _is_scalar(request: Request, size: int, tensor: Tensor) -> bool:
    one_row = request.goal is Goal.OUTPUT and size == 1
    return tensor.dim() == 0 or (tensor.numel() == 1 and not one_row)


def _is_firm(rule: Rule) -> bool:
    return rule.join in (Join.ALONG, Join.SUM, Join.MEAN) and not (rule.apart or rule.unchecked)


def _assume(request: Request, path: Path, expressions: Expressions, value: Tensor) -> Rule | None:
    settings = request.settings
    # With a loss_fn, the options describe it, and not the module's outputs.
    apply = settings.loss_fn is None or request.goal is Goal.LOSS
    keyed = isinstance(settings.reduction, Mapping)
    stated = for_output(settings.reduction, path) if apply or keyed else None
    if stated == "sum":
        return Rule(Join.SUM, stated=True)
    if apply and for_output(settings.loss_count, path) is not None:
        return Rule(Join.MEAN, count=Count.USER)
    parts = [each for each in expressions.of(value).walk() if each.op != NUMBER]
    means = [each for each in parts if each.op not in ("add", "mul", "div")]
    formula = trusted_mean(expressions, value)
    if stated == "mean" or (formula is not None and len(means) == 1):
        return BY_SAMPLES.with_formula(formula)
    return None
