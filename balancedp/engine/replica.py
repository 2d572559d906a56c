"""Copies of the module, as it is now, around other tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from balancedp.engine.blueprint import Blueprint
from balancedp.engine.compiling import uncompiled
from balancedp.engine.rebind import rebind


class Replica:
    """For one pass. Its `parameters()` are `weights`."""

    def __init__(
        self,
        blueprint: Blueprint,
        weights: Sequence[Tensor],
        state: Sequence[Tensor],
        *,
        compiled: bool = False,
    ) -> None:
        """Unless `compiled`, what torch.compile has wrapped runs without it."""
        self.weights, self.state = weights, state
        mould = blueprint.mould
        self.modules = mould.cast([*weights, *state])
        self.module = self.modules[0]
        twins = dict(zip(mould.ids, (*self.modules, *weights, *state), strict=True))
        unwrapped = {} if compiled else {id(f): uncompiled(f) for f in blueprint.compiled}
        self._rebound: list[tuple[dict[str, Any], str]] = []
        for position, names in mould.referring:
            attributes = vars(self.modules[position])
            for name in names:
                old = attributes[name]
                new = attributes[name] = rebind(unwrapped.get(id(old), old), twins)
                if new is not old and not isinstance(new, Tensor) and name != "_flat_weights":
                    self._rebound.append((attributes, name))
        self.loss_fn = rebind(blueprint.loss_fn, twins)

    @property
    def cyclic(self) -> bool:
        """Whether it may refer to itself, and so keep its tensors until `dissolve`."""
        return bool(self._rebound)

    def dissolve(self) -> None:
        for attributes, name in self._rebound:
            attributes.pop(name, None)
