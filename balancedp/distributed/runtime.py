"""The engine for one rank's device, and the backward pass of forward_backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.batch.rules import find_loss
from balancedp.batch.split import Batch
from balancedp.batch.tree import map_tensors
from balancedp.distributed.group_state import RankGroupState
from balancedp.distributed.nodes import Factor, reweigh
from balancedp.distributed.step import RankCall
from balancedp.hardware.memory import is_out_of_memory
from balancedp.request.request import Goal
from balancedp.request.settings import Settings
from balancedp.runtime.direct import run_unsplit
from balancedp.runtime.fused import NO_GRADIENT
from balancedp.runtime.runtime import Runtime
from balancedp.runtime.workers import CallerState

Scale = Callable[[Tensor], Tensor]


class RankRuntime(Runtime):
    def __init__(self, settings: Settings, group: RankGroupState) -> None:
        super().__init__(settings)
        self.group = group
        self._unread: str | None = None
        self._open: RankCall | None = None  # the call whose backward is ours to run

    def run_alone(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Outputs without gradients need nothing of the other ranks."""
        self.group.coordinator.pass_over()
        if self.group.unprobed is not None:
            return module(*args, **kwargs)
        return self.run(module, args, kwargs)

    def run_nested(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside another of these wrappers, whose weight is on the gradient that arrives here."""
        self.group.reduction.expect(by_user=False)
        return run_unsplit(module, self.settings.loss_fn, args, kwargs)

    def run_together(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], scale: Scale | None
    ) -> Any:
        # Whatever made an input gets the gradient of this rank's own loss, as under DDP. If
        # that is another of these wrappers, it applies the weight itself.
        inverse = Factor()

        def unweighed(tensor: Tensor) -> Tensor:
            crosses = tensor.requires_grad and not isinstance(tensor, nn.Parameter)
            return reweigh(tensor, inverse) if crosses else tensor

        if torch.is_grad_enabled():
            args, kwargs = map_tensors((args, kwargs), unweighed)
        with self._lock:
            request = self._request(module, args, kwargs, scale)
            call = RankCall(*self._parts_of_call(request), self.group, self._unread)
            value = self._see_through(call)
        inverse.value = 1 / (call.row_factor or 1.0)
        if request.caller.grad:
            self.group.reduction.expect(by_user=scale is None)
        if scale is None:
            call.commit()
        else:
            self._open = call
        return value.mean() if request.goal is Goal.OWN_LOSS else value

    def backward(self, box: list[Any], scale: Scale) -> Any:
        """The detached result. It empties `box`, so that a failure can free the graph."""
        call, self._open = self._open, None
        if call is None:
            raise TypeError(
                "forward is overridden and did not call BalancedDistributedDataParallel.forward, "
                "so forward_backward has nothing to differentiate. Call super().forward(...) in it."
            )
        try:
            if not find_loss(box[0], "loss_fn")[1].requires_grad:
                raise RuntimeError(NO_GRADIENT)
            result = map_tensors(box[0], Tensor.detach, result=True)
            with CallerState([self.settings.first_device]).autocast(enabled=False):
                self._differentiate(call, box, scale)
            self.group.reduction.conclude()
        except BaseException:
            call.undo()
            raise
        call.commit()
        return result

    def _differentiate(self, call: RankCall, box: list[Any], scale: Scale) -> None:
        reduction = self.group.reduction
        try:
            if not self._fits(call, box, scale):
                call.recover()
                reduction.recovered()
        except Exception as error:
            if reduction.computed and not is_out_of_memory(error):  # so it was the all-reduce
                with self.group.channel.collective():
                    raise
            self._memory.forget_failures()
            reduction.abandon(error)
            raise

    def _fits(self, call: RankCall, box: list[Any], scale: Scale) -> bool:
        try:
            scale(find_loss(box.pop(), "loss_fn")[1]).backward()
        except Exception as error:
            if not is_out_of_memory(error) or not call.recoverable or self.group.reduction.computed:
                raise
            return False
        return True

    def _read(self, batch: Batch) -> None:
        """As under DDP, a batch that cannot be read still runs, in one pass."""
        self._unread = None
        super()._read(batch)
        if batch.size and batch.layout.doubt is None:
            return
        try:
            batch.read(self._parser)
        except ValueError as error:
            self._unread = str(error)
            return
        if batch.size or not batch.looks_empty():
            self._unread = batch.layout.doubt or (
                'no argument is a tensor. Name the list of samples in batch_dims={...: "items"}.'
            )
