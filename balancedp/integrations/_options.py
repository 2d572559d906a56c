"""This module checks the wrapper's keyword arguments, as the adapters pass them on."""

import inspect
from collections.abc import Mapping
from typing import Any

from balancedp.parallel import BalancedDataParallel

NAMES = tuple(inspect.signature(BalancedDataParallel.__init__).parameters)[2:]
DEFAULTS = dict(BalancedDataParallel.__init__.__kwdefaults__ or {})


def check_options(adapter: str, options: Mapping[str, Any], **refused: str) -> None:
    """This fails now, not at the first step. `refused` says what to do instead of each option."""
    refuse(adapter, options, refused)
    for name in options:
        if name not in NAMES:
            taken = ", ".join(each for each in NAMES if each not in refused)
            raise TypeError(f"{adapter} has no option {name!r}. It takes {taken}.")


def refuse(adapter: str, options: Mapping[str, Any], refused: Mapping[str, str]) -> None:
    for name, value in options.items():
        if name in refused:
            raise TypeError(f"{adapter} does not take {name}, got {value!r}. {refused[name]}")
