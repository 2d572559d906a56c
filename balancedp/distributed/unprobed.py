"""For a module that cannot be probed: the rules are read from its one real pass."""

import contextlib
from collections.abc import Mapping

from torch import Tensor

from balancedp.batch.labels import LabelCounter, Origin
from balancedp.batch.rules import Count, Join, Piece, Rule, Rules, for_output
from balancedp.batch.split import Leaves
from balancedp.batch.tree import Path, walk
from balancedp.distributed.local import LocalResult, run_itself
from balancedp.probe.result import unknown_coefficient
from balancedp.replica.compiling import stance
from balancedp.request.request import Goal, OutputSpec, Request

BY_SAMPLES = Rule(Join.MEAN)


def counts_labels_in_module(request: Request) -> bool:
    return request.goal is not Goal.LOSS and request.settings.loss_count is None


def run_unprobed(request: Request, size: int, learnt: Rules) -> LocalResult:
    """`learnt` is what probes have shown, if there were any."""
    doubts = []

    def run(leaves: Leaves, piece: Piece) -> OutputSpec:
        counter, rules = LabelCounter(careful=True), {}
        with contextlib.ExitStack() as stack:
            if counts_labels_in_module(request):
                stack.enter_context(stance("force_eager"))  # the compiler cannot follow a tally
                stack.enter_context(counter)
            piece.value, target = request.forward(request.snapshot.module, leaves)
        if request.goal is Goal.LOSS and request.settings.loss_fn is not None:
            with counter:
                piece.value = request.settings.loss_fn(piece.value, *target)
        for path, leaf in walk(piece.value, result=True) if size else ():
            if not isinstance(leaf, Tensor):
                continue
            rule, origin = learnt.get(path), counter.origin(leaf)
            scalar = _is_scalar(request, size, leaf)
            if rule is None or not _is_firm(rule):
                if not scalar and rule is None:
                    continue
                rule = _assume(request, path, origin) if scalar else None
            if rule is None and leaf.requires_grad:
                doubts.append(unknown_coefficient(path))
                rule = BY_SAMPLES if scalar else None
            if rule is not None:
                rules[path] = rule
                piece.labels[path] = [labels.count for labels in origin.labels]
                if rule.count is Count.USER:
                    piece.user_counts[path] = request.user_count(request.batch.leaves, path) or 0.0
        return OutputSpec(rules, request.goal is Goal.LOSS)

    share = run_itself(request, run)
    share.passes, share.doubt = (size,), next(iter(doubts), None)
    return share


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
