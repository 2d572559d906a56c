"""This module has the Trainer's strategy for programs that import `pytorch_lightning`."""

from pytorch_lightning.strategies import DDPStrategy

from balancedp.integrations._lightning_ddp import BalancedDDPMixin

__all__ = ["BalancedDDPStrategy"]


# For the type checker, the mixin derives from the other package's strategy.
class BalancedDDPStrategy(BalancedDDPMixin, DDPStrategy):  # type: ignore[misc]
    """This is the "ddp" strategy with `BalancedDistributedDataParallel`, whose keywords it takes.

    The loss of `training_step` is taken to be a mean, unless `reduction` says otherwise.
    """
