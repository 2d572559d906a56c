"""This module runs forward_backward as a plain call and one backward pass over all devices.

That is the way where the pieces share a graph: a loss on the gathered outputs, synchronised
BatchNorm, or a trainable tensor outside the module.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from balancedp.batch.graph import leaves_behind
from balancedp.batch.rules import Piece
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.request.request import Goal
from balancedp.runtime.attach import notices_a_visit
from balancedp.runtime.context import CallContext
from balancedp.runtime.delivery import backward, deliver, differentiable_loss
from balancedp.runtime.gathered_loss import targets_of
from balancedp.runtime.graph import GraphExecutor
from balancedp.runtime.record import StepRecord
from balancedp.runtime.retry import ReplanError
from balancedp.runtime.transaction import Transaction
from balancedp.scheduler.schedule import Schedule, gathers_loss


class BackwardExecutor:
    """This executor's backward pass ends in stand-ins, whose gradients the commit delivers.

    A tensor outside the module and its inputs has no stand-in. Where one takes a gradient, the
    backward pass cannot be taken back, so it is part of the commit.
    """

    def __init__(self, call: CallContext, schedule: Schedule, transaction: Transaction) -> None:
        self._call, self._request, self._transaction = call, call.request, transaction
        self._gathered = gathers_loss(call.request, schedule)
        external = call.effects.external or (self._gathered and self._loss_trains_something())
        self._stand_ins = None if external else _StandIns()
        self._graph = GraphExecutor(call, schedule, transaction, stand_in=self._stand_ins)

    def send(self) -> None:
        self._graph.send()

    def compute(self) -> list[Piece]:
        return self._graph.compute()

    def reduce(self, pieces: Sequence[Piece]) -> Any:
        request, transaction, stand_ins = self._request, self._transaction, self._stand_ins
        result, reached = self._forward_result(pieces)
        loss = differentiable_loss(result)
        if stand_ins is None:
            transaction.on_commit(partial(backward, request, loss))
            return map_tensors(result, Tensor.detach, result=True)
        if reached:  # through a closure, which nothing could see until now
            self._call.effects.external = True
            if any(map(notices_a_visit, stand_ins.among(reached))):
                raise ReplanError  # its hook must not see the gradient in two parts
            # The closure's tensors and the inputs may come from one graph.
            transaction.on_commit(partial(backward, request, loss, retain_graph=True))
        else:
            backward(request, loss)
        transaction.on_commit(lambda: deliver(request, *stand_ins.take_gradients()))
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

    def _loss_trains_something(self) -> bool:
        loss_fn = self._request.settings.loss_fn
        params = loss_fn.parameters() if isinstance(loss_fn, nn.Module) else ()
        return any(t.requires_grad for t in (*params, *tensors_in(targets_of(self._request))))


class _StandIns:
    """These leaves collect gradients in place of the user's parameters and inputs."""

    def __init__(self) -> None:
        self._originals: list[Tensor] = []
        self._leaves: list[Tensor] = []

    def __call__(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        self._originals.append(tensor)
        self._leaves.append(tensor.detach().requires_grad_())
        return self._leaves[-1]

    def among(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The result has those of `tensors` that have a stand-in."""
        known = set(map(id, self._originals))
        return [tensor for tensor in tensors if id(tensor) in known]

    def take_gradients(self) -> tuple[list[Tensor], list[Tensor | None]]:
        grads = [leaf.grad for leaf in self._leaves]
        for leaf in self._leaves:
            leaf.grad = None
        return self._originals, grads
