"""This module defines what a rank tells the others after its forward pass."""

from dataclasses import dataclass

from torch import Tensor

from balancedp.batch.rules import Join, Piece, Rule
from balancedp.batch.tree import Path, walk
from balancedp.distributed.by_length import Layout
from balancedp.distributed.local import LocalResult
from balancedp.planning.plan import Sizes
from balancedp.request.request import Goal, OutputSpec, Request


@dataclass(frozen=True)
class RankReport:
    """A report describes one rank's result, so that every rank can work out the coefficients."""

    passes: Sizes  # none, for an empty batch
    spec: OutputSpec
    piece: Piece  # whose value is the scalars, by path
    tracked: frozenset[Path]  # the scalars that take a gradient
    terms: float  # that the user's loss over this rank's rows is taken to average
    assumed: bool  # the spec comes from no probe
    unprobed: str | None  # why no probe is possible
    communicates: bool  # the module's backward may wait for the other ranks
    doubt: str | None
    without_result: bool  # the module fails on this rank's empty batch
    probed: int  # the most units, of `multiple_of` samples, that a probe has had
    counts: tuple[int, ...]  # of what the sampler may have given it, by each way of counting
    layout: Layout | None

    @property
    def size(self) -> int:
        return sum(self.passes)


def is_scalar(rule: Rule | None) -> bool:
    return rule is not None and rule.settled and rule.join not in (Join.ALONG, Join.ITEMS)


def scalars_of(request: Request, local: LocalResult) -> dict[Path, Tensor]:
    """These are the scalars that the ranks must join. The other outputs stay as they are."""
    rules, found = local.spec.rules, {}
    if request.goal is Goal.LOSS and not local.spec.loss_inside:
        return {}
    for path, leaf in walk(local.piece.value, result=True):
        if isinstance(leaf, Tensor) and is_scalar(rules.get(path)):
            needed = request.goal is not Goal.OUTPUT or leaf.requires_grad or leaf.numel() == 1
            found.update({path: leaf} if needed else {})
    return found
