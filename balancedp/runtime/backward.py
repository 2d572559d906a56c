"""This module runs the one backward pass of a forward_backward whose pieces share a graph.

They do with a loss on the gathered outputs, synchronised BatchNorm, or a trainable tensor outside
the module.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import is_reentrant_checkpoint
from balancedp.batch.graph import leaves_behind, nodes_behind
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.comm.gradients import has_own_node
from balancedp.runtime.context import CallContext
from balancedp.runtime.delivery import backward, differentiable_loss
from balancedp.runtime.transaction import Phase, Transaction


def shared_backward(call: CallContext, transaction: Transaction, result: Any) -> Any:
    """The graph's own nodes begin the commit, as the first gradient leaves the replicas."""
    request, loss = call.request, differentiable_loss(result)
    if call.effects.external:  # tensors that nobody can list get their gradients at once
        transaction.advance(Phase.COMMIT)
    # These may get theirs while another device can still fail.
    early = [*filter(has_own_node, request.snapshot.params), *tensors_in(request.batch.leaves)]
    transaction.on_rollback(_save_gradients(leaves_behind(early)))
    backward(request, loss)
    return map_tensors(result, Tensor.detach, result=True)


def protect_loss_gradients(
    call: CallContext, transaction: Transaction, result: Any, output_nodes: Sequence[Any]
) -> None:
    """A gathered loss's own trainable tensors come first in backward, so a retry must undo that."""
    roots = [differentiable_loss(result)]
    if any(map(is_reentrant_checkpoint, nodes_behind(roots, output_nodes))):
        call.effects.external = True  # it hides whatever it uses
    transaction.on_rollback(_save_gradients(leaves_behind(roots, output_nodes)))


def _save_gradients(leaves: Iterable[Tensor]) -> Callable[[], None]:
    saved = [(leaf, leaf.grad, None if leaf.grad is None else leaf.grad.clone()) for leaf in leaves]

    def restore() -> None:
        with torch.no_grad():
            for leaf, grad, values in saved:
                leaf.grad = None if grad is None or values is None else grad.copy_(values)

    return restore
