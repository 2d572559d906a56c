"""This module runs the bare module on a first device that has no room for anything more."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from balancedp.batch.graph import leaves_behind
from balancedp.batch.join import Joiner
from balancedp.batch.rules import Count, Piece
from balancedp.batch.tree import map_tensors
from balancedp.hardware.devices import CPU
from balancedp.request.request import Goal
from balancedp.runtime.context import CallContext
from balancedp.runtime.delivery import backward, differentiable_loss
from balancedp.runtime.direct import DirectExecutor
from balancedp.runtime.transaction import Transaction
from balancedp.scheduler.schedule import Schedule


class AloneExecutor(DirectExecutor):
    """This executor needs no more memory than the user's own loop would on that device."""

    def __init__(self, call: CallContext, schedule: Schedule, transaction: Transaction) -> None:
        super().__init__(call, schedule, transaction)
        self._rules = call.prober.result.outputs

    def reduce(self, pieces: Sequence[Piece]) -> Any:
        request, value = self._request, super().reduce(pieces)
        entries = request.settings.scalar_entries
        if request.scale_loss is not None:
            loss = differentiable_loss(value)
            self._transaction.on_rollback(_save_on_host(list(leaves_behind([loss]))))
            backward(request, loss)
            return map_tensors(value, Tensor.detach, result=True)
        if request.goal is not Goal.OUTPUT:
            return value
        # A scalar still has an entry for each device.
        whole = {"formulas": (), "count": Count.SAMPLES, "apart": False}
        rules = {path: replace(rule, **whole) for path, rule in self._rules.items()}  # type: ignore[arg-type]
        piece = replace(pieces[0], value=value)
        return Joiner([piece], rules, list, request.settings.dim, entries, as_stock=True).join()


def _save_on_host(leaves: Sequence[Tensor]) -> Callable[[], None]:
    """Backward adds to the gradients in place, and the device has no room for a second copy."""
    saved = [(t, t.grad, None if t.grad is None else t.grad.to(CPU, copy=True)) for t in leaves]

    def restore() -> None:
        with torch.no_grad():
            for leaf, grad, values in saved:
                leaf.grad = None if grad is None or values is None else grad.copy_(values)

    return restore
