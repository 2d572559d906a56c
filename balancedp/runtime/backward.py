"""This module runs forward_backward as a plain call and one backward pass over all devices.

That is the way where the pieces share a graph: a loss on the gathered outputs, synchronised
BatchNorm, or a trainable tensor outside the module.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from balancedp.batch.graph import leaves_behind
from balancedp.batch.rules import Piece
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.comm.gradients import Gradients
from balancedp.request.request import Goal
from balancedp.runtime.attach import notices_a_visit
from balancedp.runtime.context import CallContext
from balancedp.runtime.delivery import backward, deliver, differentiable_loss
from balancedp.runtime.graph import GraphExecutor
from balancedp.runtime.record import StepRecord
from balancedp.runtime.retry import ReplanError
from balancedp.runtime.transaction import Transaction
from balancedp.scheduler.schedule import Schedule, gathers_loss


class BackwardExecutor:
    """This executor's backward pass ends in stand-ins, whose gradients the commit delivers.

    An external tensor that the replicas use has no stand-in. Where one takes a gradient, the
    backward pass cannot be taken back, so it is part of the commit.
    """

    def __init__(self, call: CallContext, schedule: Schedule, transaction: Transaction) -> None:
        self._call, self._request, self._transaction = call, call.request, transaction
        self._gathered = gathers_loss(call.request, schedule)
        self._stand_ins = None if call.effects.external else _StandIns()
        self._graph = GraphExecutor(call, schedule, transaction, stand_in=self._stand_ins)

    def send(self) -> None:
        self._graph.send()

    def compute(self) -> list[Piece]:
        return self._graph.compute()

    def reduce(self, pieces: Sequence[Piece]) -> Any:
        request, stand_ins = self._request, self._stand_ins
        result, reached = self._forward_result(pieces)
        loss = differentiable_loss(result)
        if stand_ins is None:
            self._transaction.on_commit(partial(backward, request, loss))
        elif any(piece.external for piece in pieces) or any(map(notices_a_visit, reached)):
            self._call.effects.external = True  # a hook must see its gradient once, and whole
            raise ReplanError
        else:
            with stand_ins.collecting(reached) as (targets, grads):
                backward(request, loss, retain_graph=stand_ins.come_from(reached))
            self._transaction.on_commit(partial(deliver, request, targets, grads))
        return map_tensors(result, Tensor.detach, result=True)

    def finish(self) -> StepRecord:
        return self._graph.finish()

    def _forward_result(self, pieces: Sequence[Piece]) -> tuple[Any, list[Tensor]]:
        """The list has the trainable leaves that a gathered loss reaches past the outputs."""
        joined = self._graph.join(pieces)
        if not self._gathered:
            return joined.mean() if self._request.goal is Goal.OWN_LOSS else joined, []
        until = [t.grad_fn for t in tensors_in(joined, result=True)]  # before the loss edits them
        result = self._graph.take_loss(joined)
        leaves = leaves_behind([differentiable_loss(result)], until)
        return result, [leaf for leaf in leaves if leaf.numel()]


class _StandIns:
    """These leaves collect gradients in place of the user's parameters, inputs and targets."""

    def __init__(self) -> None:
        self._originals: list[Tensor] = []
        self._leaves: list[Tensor] = []

    def __call__(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        self._originals.append(tensor)
        self._leaves.append(tensor.detach().requires_grad_())
        return self._leaves[-1]

    def come_from(self, leaves: Sequence[Tensor]) -> bool:
        """This is true where the delivery may need a graph that also leads to one of `leaves`."""
        derived = [tensor for tensor in self._originals if not tensor.is_leaf] if leaves else []
        return not set(map(id, leaves)).isdisjoint(map(id, leaves_behind(derived)))

    @contextlib.contextmanager
    def collecting(self, others: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], Gradients]]:
        """The backward pass inside fills in a gradient for each target, and leaves no trace.

        `others` are leaves that were found too late for a stand-in, so their gradients step aside.
        """
        own = set(map(id, self._leaves))
        others = list({id(leaf): leaf for leaf in others if id(leaf) not in own}.values())
        leaves, grads = [*self._leaves, *others], Gradients()
        before = [leaf.grad for leaf in leaves]
        try:
            for leaf in others:
                leaf.grad = None
            yield [*self._originals, *others], grads
            grads.extend(leaf.grad for leaf in leaves)
        finally:
            for leaf, grad in zip(leaves, before, strict=True):
                leaf.grad = grad
