"""This module has a fastai callback for unequal devices."""

import warnings
from collections.abc import Sequence
from typing import Any

from fastai.callback.hook import Hook, Hooks
from fastai.distributed import ParallelTrainer
from torch import nn

from balancedp.hardware.devices import DeviceLike
from balancedp.integrations._options import check_options
from balancedp.parallel import BalancedDataParallel

__all__ = ["BalancedParallelTrainer"]


class BalancedParallelTrainer(ParallelTrainer):  # type: ignore[misc]
    """This callback is `ParallelTrainer` with `BalancedDataParallel`, whose keywords it takes.

    `wrapper` is the `BalancedDataParallel`, for `plan` and `report()`; None before the first fit.
    """

    wrapper: BalancedDataParallel[nn.Module] | None = None
    _stateattrs = ("wrapper",)  # left out of an exported Learner

    def __init__(self, device_ids: Sequence[DeviceLike] | None = None, **options: Any) -> None:
        check_options(
            "BalancedParallelTrainer",
            options,
            loss_fn="Callbacks and metrics need the predictions, so pass loss_func to the Learner.",
        )
        if options.get("pool_memory", False) is not False:
            raise ValueError(
                f"pool_memory must be False with fastai, got {options['pool_memory']!r}: the "
                "Learner moves the model to one device in every fit, and the optimizer's state "
                "in every load. Use BalancedDataParallel(module, pool_memory=True) in a loop of "
                "your own, or Fabric with BalancedStrategy(pool_memory=True)."
            )
        super().__init__(device_ids)
        self._options = options

    def before_fit(self) -> None:
        model = self.learn.model
        if model is self.wrapper:  # a fit that raises never reaches after_fit
            return
        if isinstance(model, nn.DataParallel):
            raise TypeError(
                "the Learner's model is already wrapped. Give it the bare model, and use this "
                "callback in place of to_parallel() or parallel_ctx()."
            )
        # One wrapper serves every fit and prediction, so that the devices are measured once.
        if self.wrapper is None or self.wrapper.module is not model:
            wrapper = BalancedDataParallel(model, self.device_ids, **self._options)
            if len(wrapper.device_ids) > 1:
                _check_stateless(model)
            self.wrapper = wrapper
        self.learn.model = self.wrapper

    def before_train(self) -> None:
        """A callback that calls `get_preds` between epochs has set off `after_fit`."""
        self.before_fit()

    def after_fit(self) -> None:
        if self.wrapper is not None and self.learn.model is self.wrapper:
            self.learn.model = self.wrapper.module


def _check_stateless(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if any(isinstance(value, Hook | Hooks) for value in vars(module).values()):
            raise ValueError(
                f"{name or 'the model'} ({type(module).__name__}) passes activations through a "
                "fastai Hook, which all replicas would share and overwrite. Use a model that "
                "passes them as arguments, or one process for each device."
            )
    if hasattr(model, "reset"):
        warnings.warn(
            f"{type(model).__name__} has reset(), so it may carry state from batch to batch. As "
            "under nn.DataParallel, what a replica stores in its attributes is dropped.",
            stacklevel=2,
        )
