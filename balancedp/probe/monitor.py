"""This module watches each operation of a probe, and holds the random ones still."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import (
    DispatchMode,
    dispatch_modes,
    generator_id,
    in_checkpoint,
    schema_of,
    storage_id,
)
from balancedp.batch.tree import tensors_in
from balancedp.probe.side_effects import SideEffects

# What each random operation gives while randomness is held still.
_STILL = {"bernoulli": 1, "normal": 0.5, "randn": 0.5, "rand": 0.5, "exponential": 1}
_MOST_DRAWS = 5000  # held still; beyond that it is a rejection loop, which would never end


class OpMonitor(DispatchMode):
    """A monitor sees every operation. With `still`, random ones give constants."""

    supports_higher_order_operators = True

    def __init__(
        self,
        params: Sequence[Tensor],
        effects: SideEffects,
        *,
        still: bool,
        own: set[int] | None = None,
    ) -> None:
        """Writes to any storage but the `own` ones, which grow, are noted for `undo`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.epsilon = 0.0  # of the coarsest floating-point type in use
        self.wrote_outside = False  # to something that is not a parameter
        self._effects, self._own = effects, own
        self._draws_left = _MOST_DRAWS if still else 0
        self._owners: dict[int, list[int]] = {}
        for position, param in enumerate(params):
            self._owners.setdefault(storage_id(param), []).append(position)
        self._saved: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def undo(self) -> None:
        with torch.inference_mode():  # it may write any tensor
            for tensor, saved in reversed(self._saved.values()):
                tensor.data.copy_(saved)
        for generator, state in self._generators.values():
            generator.set_state(state)

    def refuse_collective(self) -> None:
        """The other processes are not probing, so it would hang or meet the wrong partner."""
        self._effects.collective = True
        raise RuntimeError("it communicates with other processes, which a probe cannot do")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if "c10d" in getattr(func, "namespace", ""):
            self.refuse_collective()
        names, writes, random, allocates = _describe(func)
        named = {**dict(zip(names, args, strict=False)), **kwargs} if writes or random else {}
        if writes and self._own is not None and named.get("training", True):
            for tensor in tensors_in([named.get(name) for name in writes]):
                self._save(tensor, self._own)
        result = self._draw(func, named) if random else func(*args, **kwargs)
        for tensor in [result] if isinstance(result, Tensor) else tensors_in(result):
            if tensor.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)
            if allocates and self._own is not None:
                self._own.add(storage_id(tensor))
        return result

    def _save(self, tensor: Tensor, own: set[int]) -> None:
        storage = storage_id(tensor)
        if not storage or not tensor.numel() or (storage in own and storage not in self._owners):
            return
        self._effects.written.update(self._owners.get(storage, ()))
        self.wrote_outside |= storage not in self._owners
        key = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        if key not in self._saved:
            self._saved[key] = tensor, tensor.detach().clone()

    def _draw(self, func: Any, named: dict[str, Any]) -> Any:
        generator = named.get("generator")
        if generator is not None:
            self._generators.setdefault(generator_id(generator), (generator, generator.get_state()))
            self._effects.generators[generator_id(generator)] = generator
            self._effects.draws_on_host = True
        name = func.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        still, self._draws_left = self._draws_left > 0, self._draws_left - 1
        for rate in ("dropout_p", "dropout", "p" if "dropout" in name else ""):
            self._effects.dropout |= bool(named.get(rate))
            if still and rate in named:
                named[rate] = 0.0
        positional = [named.pop("self")] if "self" in named else []
        result = func(*positional, **named)
        if in_checkpoint():
            self._effects.draws_in_checkpoint.add(tensors_in(result)[0].device.type)
        if not still:
            return result
        if name in _STILL:
            result.fill_(_STILL[name])
        elif name == "uniform":
            result.fill_((named.get("from", 0) + named.get("to", 1)) / 2)
        elif name in ("randint", "random"):
            result.fill_(named.get("low", named.get("from", 0)))
        elif name == "randperm":
            result.copy_(result.sort().values)
        elif name == "multinomial":
            count = 1 if named.get("replacement") else result.shape[-1]
            result.copy_(positional[0].topk(count).indices)
        return result


def refuse_in_probe() -> None:
    """This guards communication that an `OpMonitor` cannot see."""
    for mode in dispatch_modes():
        if isinstance(mode, OpMonitor):
            mode.refuse_collective()


@functools.cache
def _describe(func: Any) -> tuple[list[str], list[str], bool, bool]:
    """This gives an operation's arguments, those it writes, and whether it draws and allocates."""
    schema = schema_of(func)
    if schema is None:
        return [], [], False, True
    names = [p.name for p in schema.arguments]
    writes = [
        p.name for p in schema.arguments if p.alias_info is not None and p.alias_info.is_write
    ]
    if torch.Tag.inplace_view in func.tags:
        writes = []  # it changes a handle, and no data
    if "batch_norm" in schema.name and "training" in names and "backward" not in schema.name:
        writes += ["running_mean", "running_var"]  # the schemas do not admit it
    fresh = "lift_fresh" in schema.name or all(r.alias_info is None for r in schema.returns)
    return names, writes, torch.Tag.nondeterministic_seeded in func.tags, fresh
