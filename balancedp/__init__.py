"""This package runs data-parallel training on devices of unequal speed and memory."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from balancedp.distributed.wrapper import BalancedDistributedDataParallel
    from balancedp.parallel import BalancedDataParallel
    from balancedp.reduce import weighted_sum

__all__ = ["BalancedDataParallel", "BalancedDistributedDataParallel", "weighted_sum"]

# Imported on first use, since torch takes seconds to load and `balancedp --help` must not.
_MODULES = {
    "BalancedDataParallel": "balancedp.parallel",
    "BalancedDistributedDataParallel": "balancedp.distributed.wrapper",
    "weighted_sum": "balancedp.reduce",
}


def __getattr__(name: str) -> Any:
    if name == "reduce":
        return importlib.import_module("balancedp.reduce")
    if name not in _MODULES:
        raise AttributeError(f"module 'balancedp' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
