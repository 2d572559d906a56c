"""This module watches each operation of a probe, and holds the random ones still."""

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from balancedp._torch_compat import (
    DispatchMode,
    dispatch_modes,
    dual_level,
    generator_id,
    in_backward,
    in_checkpoint,
    parametrization_caches,
    schema_of,
    storage_id,
)
from balancedp.batch.tree import tensors_in
from balancedp.hardware.precision import full_precision
from balancedp.hardware.randomness import is_device_default
from balancedp.probe.ranges import check_ranges, is_checked
from balancedp.probe.side_effects import SideEffects

# What each random operation gives while randomness is held still.
_STILL = {"bernoulli": 1, "normal": 0.5, "randn": 0.5, "rand": 0.5, "exponential": 1}
_MOST_DRAWS = 5000  # held still; beyond that it is a rejection loop, which would never end


class OpMonitor(DispatchMode):
    """A monitor sees every operation, and stops one whose indices are out of range.

    With `still`, passes can be compared: random operations give constants, and TF32 is off.
    """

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
        self._effects, self._own, self._still = effects, own, still
        self._precision, self._dual_level = contextlib.ExitStack(), dual_level()
        self._caches = parametrization_caches()
        self.written: set[int] = set()  # storages
        self._draws_left = _MOST_DRAWS if still else 0
        self._owners: dict[int, list[int]] = {}
        for position, param in enumerate(params):
            self._owners.setdefault(storage_id(param), []).append(position)
        self._saved: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def __enter__(self) -> Self:
        if self._still:
            self._precision.enter_context(full_precision())
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        with self._precision:
            super().__exit__(*error)  # type: ignore[no-untyped-call]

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
        self._effects.forward_ad |= dual_level() > self._dual_level
        self._effects.caches_weights |= parametrization_caches() > self._caches
        op = _describe(func)
        self._effects.cudnn_attention |= op.name == "scaled_dot_product_cudnn_attention"
        looks = op.writes or op.random or op.rate or op.checked
        named = {**dict(zip(op.arguments, args, strict=False)), **kwargs} if looks else {}
        if op.checked:
            check_ranges(op.name, named)
        if op.writes and self._own is not None and named.get("training", True):
            for tensor in tensors_in([named.get(name) for name in op.writes]):
                self._save(tensor, self._own)
        if torch.is_grad_enabled() and (in_backward() or in_checkpoint()):
            self._effects.checkpointed = True
        if op.rate:
            result = self._drop(func, op, named)
        else:
            result = self._draw(func, op, named) if op.random else func(*args, **kwargs)
        for tensor in [result] if isinstance(result, Tensor) else tensors_in(result):
            # A view rounds nothing, and may show packed weights that only look like floats.
            if tensor.is_floating_point() and (op.allocates or op.writes):
                self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)
            if op.allocates and self._own is not None:
                self._own.add(storage_id(tensor))
        return result

    def _save(self, tensor: Tensor, own: set[int]) -> None:
        storage = storage_id(tensor)
        self.written.add(storage)
        if not storage or not tensor.numel() or (storage in own and storage not in self._owners):
            return
        self._effects.written.update(self._owners.get(storage, ()))
        self.wrote_outside |= storage not in self._owners
        key = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        if key not in self._saved:
            self._saved[key] = tensor, tensor.detach().clone()

    def _drop(self, func: Any, op: "_Operation", named: dict[str, Any]) -> Any:
        """A fused kernel's backward is given the rate again, though it is not tagged as random."""
        rate = named.get(op.rate) or 0.0
        self._effects.dropout |= bool(rate)
        # cuDNN asserts that its state is set up for a rate above 0. A pass at 0 does not read it.
        if self._still and rate and op.name != "cudnn_init_dropout_state":
            named[op.rate] = 0.0
        result = _call(func, named)
        if rate and op.random:
            self._note_checkpoint(result)
        if self._still and op.name == "native_dropout" and named["train"] and rate < 1:
            result[0].div_(1 - rate)  # as its backward will, and as the CPU's dropout does
        return result

    def _note_checkpoint(self, result: Any) -> None:
        if in_checkpoint():
            self._effects.draws_in_checkpoint.update(t.device.type for t in tensors_in(result)[:1])

    def _draw(self, func: Any, op: "_Operation", named: dict[str, Any]) -> Any:
        generator = named.get("generator")
        if generator is not None and not is_device_default(generator):
            self._generators.setdefault(generator_id(generator), (generator, generator.get_state()))
            self._effects.generators[generator_id(generator)] = generator
            self._effects.draws_on_host = True
        result = _call(func, named)
        self._note_checkpoint(result)
        self._draws_left -= 1
        if self._draws_left < 0:
            return result
        name = op.name.removesuffix("_like")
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
            result.copy_(named["self"].topk(count).indices)
        return result


def refuse_in_probe() -> None:
    """This guards communication that an `OpMonitor` cannot see."""
    for mode in dispatch_modes():
        if isinstance(mode, OpMonitor):
            mode.refuse_collective()


def _call(func: Any, named: dict[str, Any]) -> Any:
    others = {name: value for name, value in named.items() if name != "self"}
    return func(named["self"], **others) if "self" in named else func(**others)


class _Operation(NamedTuple):
    """This record has what a monitor needs from an operation's schema."""

    name: str = ""  # without outer underscores
    arguments: Sequence[str] = ()
    writes: Sequence[str] = ()
    rate: str = ""  # the argument that is a dropout rate
    random: bool = False
    checked: bool = False  # it takes values that a kernel asserts to be in range
    allocates: bool = True


@functools.cache
def _describe(func: Any) -> _Operation:
    schema = schema_of(func)
    if schema is None:
        return _Operation()
    namespace, _, name = schema.name.partition("::")
    name = name.strip("_")
    names = [p.name for p in schema.arguments]
    writes = [
        p.name for p in schema.arguments if p.alias_info is not None and p.alias_info.is_write
    ]
    if torch.Tag.inplace_view in func.tags:
        writes = []  # it changes a handle, and no data
    if "batch_norm" in schema.name and "training" in names and "backward" not in schema.name:
        writes += ["running_mean", "running_var"]  # the schemas do not admit it
    fresh = "lift_fresh" in schema.name or all(r.alias_info is None for r in schema.returns)
    rates = {"dropout_p", "dropout", "p" if "dropout" in name else ""}
    floats = [p.name for p in schema.arguments if str(p.type) in ("float", "Optional[float]")]
    rate = next((each for each in floats if each in rates), "")
    random = torch.Tag.nondeterministic_seeded in func.tags
    checked = namespace in ("aten", "torch_nn") and is_checked(name)
    return _Operation(name, names, writes, rate, random, checked, fresh)
