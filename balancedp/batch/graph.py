"""This module finds where a backward pass would leave gradients."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from balancedp._torch_compat import leaf_of


def leaves_behind(roots: Sequence[Tensor], until: Sequence[Any] = ()) -> Iterator[Tensor]:
    """This yields the leaves that `roots` depend on, other than through the nodes in `until`."""
    yield from (root for root in roots if root.is_leaf and root.requires_grad)
    for node in nodes_behind(roots, until):
        if (leaf := leaf_of(node)) is not None:
            yield leaf


def nodes_behind(roots: Sequence[Tensor], until: Sequence[Any] = ()) -> Iterator[Any]:
    seen: set[Any] = {None, *until}
    pending: list[Any] = list({root.grad_fn for root in roots} - seen)
    seen.update(pending)
    while pending:
        node = pending.pop()
        yield node
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                pending.append(child)
