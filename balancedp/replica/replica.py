"""This module copies the user's module, as it is now, around other tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from balancedp._torch_compat import RNN_PARAMS, uncompiled
from balancedp.replica.rebind import rebind
from balancedp.replica.snapshot import ModuleSnapshot


class Replica:
    """A replica is a copy of the module for one pass. Its `parameters()` are `params`."""

    def __init__(
        self,
        snapshot: ModuleSnapshot,
        params: Sequence[Tensor],
        buffers: Sequence[Tensor],
        *,
        compiled: bool = False,
    ) -> None:
        """Unless `compiled`, what torch.compile has wrapped runs without it."""
        self.params, self.buffers = params, buffers
        builder = snapshot.builder
        self.modules = builder.build([*params, *buffers])
        self.module = self.modules[0]
        replacements = dict(zip(builder.ids, (*self.modules, *params, *buffers), strict=True))
        unwrapped = {} if compiled else {id(f): uncompiled(f) for f in snapshot.compiled}
        self._rebound: list[tuple[dict[str, Any], str]] = []
        for position, names in builder.referring:
            attributes = vars(self.modules[position])
            for name in names:
                old = attributes[name]
                new = attributes[name] = rebind(unwrapped.get(id(old), old), replacements)
                if new is not old and not isinstance(new, Tensor) and name != RNN_PARAMS:
                    self._rebound.append((attributes, name))
        self.loss_fn = rebind(snapshot.loss_fn, replacements)

    @property
    def cyclic(self) -> bool:
        """A cyclic replica may refer to itself, and so keep its tensors until `release`."""
        return bool(self._rebound)

    def release(self) -> None:
        for attributes, name in self._rebound:
            attributes.pop(name, None)
