"""This module defines the wrappers that `BalancedAccelerator.prepare` returns for a model."""

from collections.abc import Mapping
from typing import Any

from accelerate.utils import AutocastKwargs, get_mixed_precision_context_manager
from torch import Tensor, nn

from balancedp.batch.tree import Path, transform
from balancedp.distributed.wrapper import BalancedDistributedDataParallel
from balancedp.parallel import BalancedDataParallel
from balancedp.request.scaling import ScaleLoss


class InOneProcess(BalancedDataParallel[nn.Module]):
    """This wrapper returns the whole batch's scalars, since a script expects a 0-dim loss."""

    def __init__(
        self, module: nn.Module, autocast: AutocastKwargs | None, options: Mapping[str, Any]
    ) -> None:
        super().__init__(module, **options)
        self._configure(whole_scalars=True)
        self._autocast = autocast

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], scale: ScaleLoss | None) -> Any:
        # The module enters autocast itself, but the probe and the copies must know of it too.
        with get_mixed_precision_context_manager(self._autocast is not None, self._autocast):
            output = super()._run(args, kwargs, scale)
        last = self._running().steps.last
        if scale is not None or last is None or not last.schedule.as_stock:
            return output
        rules, pieces = last.schedule.spec.rules, sum(map(len, last.schedule.plan.micro_batches))

        def averaged(path: Path, leaf: Any) -> Any:
            """The wrapper has warned that it cannot join this scalar. Ranks would average it."""
            stacked = isinstance(leaf, Tensor) and leaf.shape == (pieces,)
            unsettled = path in rules and not rules[path].settled
            return leaf.mean() if stacked and unsettled and leaf.is_floating_point() else leaf

        return transform(output, averaged, result=True)


class OnRanks(BalancedDistributedDataParallel):
    """This wrapper runs under the accelerator's autocast, so that its probe allows for that."""

    def __init__(
        self, module: nn.Module, autocast: AutocastKwargs | None, options: Mapping[str, Any]
    ) -> None:
        super().__init__(module, **options)
        self._autocast = autocast

    def _call_module(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, nested: bool) -> Any:
        with get_mixed_precision_context_manager(self._autocast is not None, self._autocast):
            return super()._call_module(args, kwargs, nested=nested)
