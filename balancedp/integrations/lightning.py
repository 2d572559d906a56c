"""This module has Lightning strategies for unequal devices: one for Fabric, one for the Trainer."""

import inspect
from types import MethodType
from typing import Any

import torch
from lightning.fabric.accelerators.accelerator import Accelerator
from lightning.fabric.plugins import CheckpointIO, Precision
from lightning.fabric.strategies.dp import DataParallelStrategy
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from balancedp.integrations._lightning_ddp import BalancedDDPMixin
from balancedp.integrations._options import check_options
from balancedp.parallel import BalancedDataParallel

__all__ = ["BalancedDDPStrategy", "BalancedStrategy"]

_PLACING = ("pool_memory", "reserve_memory", "shares")  # the options that choose owners
_OWN_FORWARD = "_forward_before_redirection"


class BalancedDDPStrategy(BalancedDDPMixin, DDPStrategy):
    """This is the "ddp" strategy with `BalancedDistributedDataParallel`, whose keywords it takes.

    The loss of `training_step` is taken to be a mean, unless `reduction` says otherwise.
    """


class BalancedStrategy(DataParallelStrategy):
    """This is Fabric's "dp" strategy with `BalancedDataParallel`, whose keywords it takes.

    `wrapper` is the `BalancedDataParallel` of the last `setup`, for `plan` and `report()`.
    """

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Precision | None = None,
        **options: Any,
    ) -> None:
        check_options(
            "BalancedStrategy",
            options,
            device_ids="Pass devices= to Fabric, or parallel_devices= for a mixed list.",
        )
        super().__init__(accelerator, parallel_devices, checkpoint_io, precision)
        self._options = options
        self.wrapper: BalancedDataParallel[nn.Module] | None = None

    def module_to_device(self, module: nn.Module) -> None:
        """A pooled module may not fit on the first device, but it can be called from there."""
        if self._options.get("pool_memory") and self.root_device.type != "cpu":
            placing = {k: v for k, v in self._options.items() if k in _PLACING}
            BalancedDataParallel(module, self.parallel_devices, **placing)
        else:
            super().module_to_device(module)

    def setup_module(self, module: nn.Module) -> BalancedDataParallel[nn.Module]:
        if isinstance(module, nn.DataParallel):
            raise TypeError("the module is already wrapped. Pass its .module to fabric.setup.")
        self.wrapper = _Redirecting(module, self.parallel_devices, **self._options)
        return self.wrapper


class _Redirecting(BalancedDataParallel[nn.Module]):
    """This wrapper runs `training_step`, and methods marked by `mark_forward_method`, on replicas.

    Fabric swaps the module's `forward` for a closure that calls the method of the original module,
    whichever replica it is called on.
    """

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        patch = vars(self.module).get("forward")
        if patch is None or "_redirection_through_forward" not in getattr(
            patch, "__qualname__", ""
        ):
            return super().forward(*args, **kwargs)
        captured = inspect.getclosurevars(patch).nonlocals

        def call_method(module: Any, /, *args: Any, _method: str, **kwargs: Any) -> Any:
            # The method may call forward.
            module.forward, redirect = vars(module)[_OWN_FORWARD], module.forward
            try:
                return getattr(module, _method)(*args, **kwargs)
            finally:
                module.forward = redirect

        # As an attribute, it is pointed at each replica even if pool_memory has wrapped it.
        vars(self.module)[_OWN_FORWARD] = captured["original_forward"]
        vars(self.module)["forward"] = MethodType(call_method, self.module)
        try:
            # As an argument, the name keeps apart what is learnt about each method's results.
            return super().forward(*args, _method=captured["method_name"], **kwargs)
        finally:
            vars(self.module)["forward"] = vars(self.module).pop(_OWN_FORWARD)
