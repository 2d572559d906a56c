"""This module puts a runtime for one device together with the state of the ranks."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from balancedp._torch_compat import called_as, compiled_call, compiler_around
from balancedp.batch.split import Batch
from balancedp.batch.tree import map_tensors, tensors_in
from balancedp.batch.window import Arguments, Window
from balancedp.distributed.cursor import GlobalBatch
from balancedp.distributed.group_state import RankGroupState
from balancedp.distributed.nodes import Factor, reweigh
from balancedp.distributed.step import RankCall
from balancedp.hardware.memory import is_out_of_memory
from balancedp.request.interrupts import uninterrupted
from balancedp.request.request import Goal
from balancedp.request.scaling import ScaleLoss
from balancedp.request.settings import Settings
from balancedp.runtime.delivery import backward, differentiable_loss
from balancedp.runtime.direct import call_unsplit
from balancedp.runtime.runtime import Runtime
from balancedp.runtime.transaction import Phase


class RankRuntime:
    """A rank runtime serves the calls of one distributed wrapper, on one rank."""

    def __init__(self, settings: Settings, group: RankGroupState) -> None:
        self.local, self.group = Runtime(settings), group
        self._open: RankCall | None = None  # the call whose backward is ours to run
        self._compiled: tuple[Any, ...] = (None, None, None)  # a compiler, a module, and its call

    def compiling(self, module: nn.Module) -> AbstractContextManager[None]:
        """`torch.compile` around the wrapper cannot follow it, and applies to `module` instead."""
        if (compiler := compiler_around()) is None:
            return nullcontext()
        if self._compiled[0] is not compiler or self._compiled[1] is not module:
            self._compiled = compiler, module, compiled_call(module, compiler)
        return called_as(module, self._compiled[2])

    def run_alone(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Outputs without gradients need nothing of the other ranks."""
        self.group.coordinator.pass_over()
        if self.group.unprobed is not None:
            return module(*args, **kwargs)
        return self.local.run(module, args, kwargs)

    def run_nested(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An outer wrapper has put its coefficient on the gradient that arrives here."""
        self.group.backward.expect(by_user=False)
        return call_unsplit(module, self.local.settings.loss_fn, args, kwargs)

    def run_together(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scale_loss: ScaleLoss | None,
    ) -> Any:
        # Whatever made an input gets the gradient of this rank's own loss, as under DDP. If
        # that is another of these wrappers, it applies the coefficient itself.
        inverse = Factor()

        def unweighed(tensor: Tensor) -> Tensor:
            crosses = tensor.requires_grad and not isinstance(tensor, nn.Parameter)
            return reweigh(tensor, inverse) if crosses else tensor

        def crossing(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            batch = Batch(args, kwargs, (), {})  # it passes over large shared arguments
            return batch.arguments(map_tensors(batch.leaves, unweighed))

        received = self.group.coordinator.received()
        many = len(args) == 1 and isinstance(args[0], Window)
        if many:
            real = self._without_stand_ins(args[0], received)
            args = (Window(crossing(*each) for each in real),)
        elif torch.is_grad_enabled():
            args, kwargs = crossing(args, kwargs)
        why_whole = "a rank does not merge them"
        with self.local.calling(module, args, kwargs, scale_loss, why_whole=why_whole) as context:
            call = RankCall(context, self.group, many=many)
            result = call.run()
        inverse.value = 1 / (call.row_factor or 1.0)
        if call.request.caller.grad:
            self.group.backward.expect(by_user=scale_loss is None)
        if scale_loss is None:
            with call.transaction.enter(Phase.COMMIT):
                call.transaction.commit()
        else:
            self._open = call
        return result.mean() if call.request.goal is Goal.OWN_LOSS else result

    def backward(self, box: list[Any]) -> Any:
        """This ends forward_backward. It empties `box`, so that a failure can free the graph."""
        call, self._open = self._open, None
        if call is None:
            raise TypeError(
                "forward is overridden and did not call BalancedDistributedDataParallel.forward, "
                "so forward_backward has nothing to differentiate. Call super().forward(...) in it."
            )
        # DDP writes the gradients as backward runs, so a failure clears them on every rank.
        with uninterrupted(), call.transaction.enter(Phase.BACKWARD):
            try:
                result = map_tensors(box[0], Tensor.detach, result=True)
                box[0] = differentiable_loss(box[0])
                self._differentiate(call, box)
                self.group.backward.conclude(alone=not call.together)
            except BaseException:
                call.transaction.rollback()
                raise
            with call.transaction.enter(Phase.COMMIT):
                call.transaction.commit()
        return result

    def _without_stand_ins(self, window: Window, received: list[GlobalBatch]) -> list[Arguments]:
        """A window may be made of a loader's latest batches, of which the last is a stand-in."""
        rank, dim = self.group.channel.rank, self.local.settings.dim
        if len(window) != len(received) or len(window) < 2:
            return window

        def stands_in(arguments: Arguments, batch: GlobalBatch) -> bool:
            shapes = (each.shape for each in tensors_in(arguments) if each.dim() > max(dim, 0))
            return not batch.sizes[rank] and next(shapes, {dim: 1})[dim] <= batch.stand_ins

        return [
            each for each, batch in zip(window, received, strict=True) if not stands_in(each, batch)
        ]

    def _differentiate(self, call: RankCall, box: list[Tensor]) -> None:
        monitor = self.group.backward
        try:
            if not self._fits(call, box):
                with call.request.caller.autocast(enabled=False):
                    call.recover()
                monitor.recovered()
        except BaseException as error:
            if monitor.computed and not is_out_of_memory(error):  # so it was the all-reduce
                with self.group.channel.collective():
                    raise
            self.local.memory.forget_failures()
            monitor.abandon(error)
            raise

    def _fits(self, call: RankCall, box: list[Tensor]) -> bool:
        try:
            backward(call.request, box.pop())
        except Exception as error:
            if not is_out_of_memory(error) or not call.recoverable or self.group.backward.computed:
                raise
            return False
        return True
