"""This module lets `autograd.grad` differentiate one weighted output by another.

Each output has its own node for the rank's coefficient, so none of those that the caller gets is
behind another. A link joins two of them where the module made one from the other. It carries
nothing in an ordinary backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from balancedp._torch_compat import backward_pass_id, is_partial_backward, node_age, will_reach
from balancedp.distributed.nodes import Factor, reweigh


@dataclass
class _Output:
    """This is what the links know of one output."""

    inner: GradientEdge  # of the module's own tensor
    sources: list["_Output"] = field(default_factory=list)  # the outputs that it was made from
    # By backward pass: what links have brought, which also arrives through the module's graph.
    brought: dict[int, Tensor] = field(default_factory=dict)


def linked(
    inner: Sequence[Tensor], outer: Sequence[Tensor], factor: float, begin: Callable[[], None]
) -> list[Tensor]:
    """The results equal `outer`, which are the weighted forms of the module's `inner` tensors."""
    results = list(outer)
    tracked = [k for k, own in enumerate(inner) if own.grad_fn and outer[k].requires_grad]
    if len(tracked) < 2:
        return results
    outputs = {k: _Output(get_gradient_edge(inner[k])) for k in tracked}
    sources = _sources(outputs)
    involved = {j for k, own in sources.items() if own for j in (k, *own)}
    for k in (k for k in sources if k in involved):
        outputs[k].sources = [outputs[j] for j in sources[k]]
        before = (results[j] for j in sources[k])
        results[k] = _Link.apply(outer[k], outputs[k], factor, begin, *before)
    return results


def _sources(outputs: dict[int, _Output]) -> dict[int, list[int]]:
    """Each output gets those that it was made from. The oldest come first."""
    order = sorted(outputs, key=lambda k: node_age(outputs[k].inner.node))
    oldest, found = node_age(outputs[order[0]].inner.node), dict[int, list[int]]()
    at: dict[Any, list[int]] = {}
    for k in order:
        node: Any = outputs[k].inner.node
        own, pending, seen = set[int](), [node], {None, node}
        while pending:
            for child, position in pending.pop().next_functions:
                for j in at.get(child, ()):
                    own |= {j, *found[j]} if outputs[j].inner.output_nr == position else {*found[j]}
                if child not in seen and child not in at and node_age(child) > oldest:
                    seen.add(child)
                    pending.append(child)
        found[k] = sorted(own)
        at.setdefault(node, []).append(k)
    return found


class _Link(torch.autograd.Function):
    """This node differentiates the module's own tensors, when a pass asks for one of them."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, output: _Output, factor: float, begin: Any, *sources: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.output, ctx.factor, ctx.begin = output, factor, begin
        ctx.nodes = [source.grad_fn for source in sources]
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        output, this_pass = ctx.output, backward_pass_id()
        if (brought := output.brought.pop(this_pass, None)) is not None:
            grad = grad - brought
        slopes: dict[int, Tensor] = {}
        partial = grad is not None and is_partial_backward()
        wanted = [k for k, node in enumerate(ctx.nodes) if partial and will_reach(node)]
        if grad is not None and wanted:
            # A penalty on a slope enters the module's graph, and may leave it again by `grad`.
            seed = reweigh(grad, Factor(1 / (ctx.factor or 1.0))) if grad.requires_grad else grad
            edges = [output.sources[k].inner for k in wanted]
            found = torch.autograd.grad(
                [output.inner], edges, [seed], True, torch.is_grad_enabled(), allow_unused=True
            )
            for k, slope in zip(wanted, found, strict=True):
                if slope is not None:
                    slopes[k] = reweigh(slope, Factor(ctx.factor), None, ctx.begin)
                    earlier = output.sources[k].brought
                    earlier[this_pass] = slopes[k] + earlier.get(this_pass, 0)
        return grad, None, None, None, *map(slopes.get, range(len(ctx.nodes)))
