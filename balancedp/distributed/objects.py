"""This module reaches the tensors in results that are no containers.

A `torch.distributions.Normal` is one such result.
"""

import copy
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from balancedp.batch.tree import transform

_DEEPEST = 4  # objects within objects; it also ends cycles
_CODE = (type, nn.Module, ModuleType, FunctionType, MethodType)


def within(value: Any, change: Callable[[Tensor], Tensor], depth: int = _DEEPEST) -> Any:
    """The result is a copy with `change` applied to the tensors that take a gradient.

    It is `value` itself if that has none.
    """
    if isinstance(value, Tensor):
        return change(value) if value.requires_grad else value
    if isinstance(value, PackedSequence):
        return value._replace(data=change(value.data)) if value.data.requires_grad else value
    if not depth or isinstance(value, _CODE) or not getattr(value, "__dict__", None):
        return value
    changed = False

    def visit(_: Any, leaf: Any) -> Any:
        nonlocal changed
        new = within(leaf, change, depth - 1)
        changed |= new is not leaf
        return new

    attributes = transform(vars(value), visit)
    if changed:
        value = copy.copy(value)
        vars(value).update(attributes)
    return value
