"""For a module that cannot be probed: the rules are read from its one real pass."""

import contextlib
from collections.abc import Mapping

from torch import Tensor

from balancedp.batch.rules import Count, Join, Piece, Rule, Rules, for_output
from balancedp.batch.split import Leaves
from balancedp.batch.tally import Origin, Tally
from balancedp.batch.tree import Path, walk
from balancedp.distributed.share import Share, run_itself
from balancedp.engine.compiling import stance
from balancedp.engine.findings import unknown_weight
from balancedp.engine.task import Goal, Recipe, Task

BY_SAMPLES = Rule(Join.MEAN)


def counts_labels_in_module(task: Task) -> bool:
    return task.goal is not Goal.LOSS and task.settings.loss_count is None


def run_opaque(task: Task, size: int, learnt: Rules) -> Share:
    """`learnt` is what probes have shown, if there were any."""
    doubts = []

    def run(leaves: Leaves, piece: Piece) -> Recipe:
        tally, rules = Tally(careful=True), {}
        with contextlib.ExitStack() as stack:
            if counts_labels_in_module(task):
                stack.enter_context(stance("force_eager"))  # the compiler cannot follow a tally
                stack.enter_context(tally)
            piece.value, target = task.forward(task.blueprint.module, leaves)
        if task.goal is Goal.LOSS and task.settings.loss_fn is not None:
            with tally:
                piece.value = task.settings.loss_fn(piece.value, *target)
        for path, leaf in walk(piece.value, result=True) if size else ():
            if not isinstance(leaf, Tensor):
                continue
            rule, origin = learnt.get(path), tally.origin(leaf)
            scalar = _is_scalar(task, size, leaf)
            if rule is None or not _is_firm(rule):
                if not scalar and rule is None:
                    continue
                rule = _assume(task, path, origin) if scalar else None
            if rule is None and leaf.requires_grad:
                doubts.append(unknown_weight(path))
                rule = BY_SAMPLES if scalar else None
            if rule is not None:
                rules[path] = rule
                piece.labels[path] = [labels.count for labels in origin.labels]
                if rule.count is Count.USER:
                    piece.user_counts[path] = task.user_count(task.batch.leaves, path) or 0.0
        return Recipe(rules, task.goal is Goal.LOSS)

    share = run_itself(task, run)
    share.passes, share.doubt = (size,), next(iter(doubts), None)
    return share


def _is_scalar(task: Task, size: int, tensor: Tensor) -> bool:
    one_row = task.goal is Goal.OUTPUT and size == 1
    return tensor.dim() == 0 or (tensor.numel() == 1 and not one_row)


def _is_firm(rule: Rule) -> bool:
    return rule.join in (Join.ALONG, Join.SUM, Join.MEAN) and not rule.guards


def _assume(task: Task, path: Path, origin: Origin) -> Rule | None:
    settings = task.settings
    # With a loss_fn, the options describe it, and not the module's outputs.
    apply = settings.loss_fn is None or task.goal is Goal.LOSS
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
