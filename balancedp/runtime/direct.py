"""This module runs a batch that fits on the only device through the module itself."""

from collections.abc import Callable, Sequence
from typing import Any

from balancedp._torch_compat import version_of
from balancedp.batch.rules import Piece
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.comm.copies import send
from balancedp.replica.saved_state import SavedState
from balancedp.request.interrupts import interruptible
from balancedp.request.request import Goal, Request
from balancedp.runtime.context import CallContext
from balancedp.runtime.record import StepRecord
from balancedp.runtime.transaction import Phase, Transaction
from balancedp.runtime.workers import blame
from balancedp.scheduler.schedule import Schedule

Forward = Callable[[Request, Transaction], Piece]


def _forward(request: Request, transaction: Transaction) -> Piece:
    """The module gets the caller's own inputs, as under nn.DataParallel on one device."""
    settings, device, leaves = request.settings, request.settings.first_device, request.batch.leaves
    inputs = [tensor for tensor in tensors_in(leaves) if not tensor.is_inference()]
    versions = list(map(version_of, inputs))
    try:
        if not settings.in_place and any(t.device != device for t in tensors_in(leaves)):
            leaves = map_tensors(leaves, lambda tensor: send(tensor, device))
        with request.caller.streams.entered(device), request.ambient(), interruptible():
            value, target = request.forward(request.snapshot.module, leaves)
            if request.goal is Goal.LOSS and settings.loss_fn is not None:
                value = settings.loss_fn(value, *target)
    except BaseException as error:
        blame(error, f"{device}, device_ids[0]")
        raise
    finally:
        if versions != list(map(version_of, inputs)):
            transaction.advance(Phase.COMMIT)  # it wrote to its inputs, so it cannot run again
    return Piece(0, 0, request.batch.size, value)


class DirectExecutor:
    """This executor needs no replica. The module writes its buffers; a rollback restores them."""

    def __init__(
        self,
        call: CallContext,
        schedule: Schedule,
        transaction: Transaction,
        forward: Forward = _forward,
    ) -> None:
        self._request, self._transaction, self._forward = call.request, transaction, forward
        self._record = StepRecord(schedule, compiled=not schedule.spec.eager)
        self._warn = call.warn

    def send(self) -> None:
        self._saved = SavedState(self._request.snapshot, self._warn)
        self._transaction.on_rollback(self._saved.restore)

    def compute(self) -> list[Piece]:
        with self._saved.watch:
            return [self._forward(self._request, self._transaction)]

    def reduce(self, pieces: Sequence[Piece]) -> Any:
        settings, value = self._request.settings, pieces[0].value
        if settings.output_device == settings.first_device:
            return value
        return map_tensors(value, lambda t: send(t, settings.output_device), result=True)

    def finish(self) -> StepRecord:
        self._transaction.on_commit(self._request.snapshot.catch_up)
        return self._record


def call_unsplit(
    module: Callable[..., Any],
    loss_fn: Callable[..., Any] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """A wrapper inside another does this, since the outer one has divided the batch already."""
    if loss_fn is None or "target" not in kwargs:
        return module(*args, **kwargs)
    target = kwargs.pop("target")
    return loss_fn(module(*args, **kwargs), target)
