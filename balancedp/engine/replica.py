"""Copies of the module, as it is now, around other tensors."""

import functools
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from balancedp.batch.traits import trait
from balancedp.batchnorm.pooling import uses_batch_statistics
from balancedp.engine.compiling import uncompiled
from balancedp.engine.rebind import PLAIN, rebind

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# Some modules add hooks to themselves in forward, which must not pile up on the original.
_HOOK_TABLES = (
    *_HOOKS,
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_hooks",
    "_backward_pre_hooks",
)
_BUILT_IN = frozenset(vars(nn.Module())) - {"training"} | {"_is_replica"}
_thread = threading.local()
_SIMPLE = PLAIN | {tuple}
_KNOWN: dict[tuple[Any, ...], Hashable] = {}
_hook_tables = operator.itemgetter(*_HOOK_TABLES)


@dataclass(slots=True)
class Record:
    """One module's contents, so that a later replica is unaffected by later changes."""

    attributes: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    children: dict[str, Any]
    references: list[str] = field(default_factory=list)  # attributes that may need rebinding
    hooked: bool = False
    scripted: bool = False


class Blueprint:
    """What the module and the loss consist of at the start of a call."""

    def __init__(
        self, module: nn.Module, loss_fn: Callable[..., Any] | None, home: torch.device
    ) -> None:
        self.module, self.loss_fn = module, loss_fn
        self.modules: list[nn.Module] = []
        self.records: list[Record] = []
        self.weights: list[Tensor] = []  # parameters, and whatever else takes a gradient
        self.state: list[Tensor] = []  # buffers and plain tensors: each pass gets its own copy
        self.compiled: list[Any] = []  # what torch.compile has made
        self._home, self._seen, self._traits = home, set[int](), list[object]()
        self.views: set[int] = set()  # ids of plain attributes that show another tensor
        self._described: set[int] = set()
        self._add(module)
        # What comes after these belongs to the loss.
        self.own_modules, self.own_state = len(self.modules), len(self.state)
        self._own_weights = len(self.weights)
        if isinstance(loss_fn, nn.Module):
            self._add(loss_fn)
        else:
            self._traits.append(trait(loss_fn))
        self.ids = list(map(id, (*self.modules, *self.weights, *self.state)))
        self.lazy = any(map(nn.parameter.is_lazy, (*self.weights, *self.state)))
        self.batch_norm = any(map(uses_batch_statistics, self.modules))

    def signature(self) -> Hashable:
        """Changes with the structure, and with flags such as `training` and `reduction`."""
        weights = [(w.requires_grad, w.dtype, w.numel()) for w in self.weights]
        return (*self._traits, *weights)

    def check_device(self) -> None:
        own = (*self.weights[: self._own_weights], *self.state[: self.own_state])
        stray = next((tensor for tensor in own if tensor.device != self._home), None)
        if stray is not None:
            named = (*self.module.named_parameters(), *self.module.named_buffers())
            name = next((name for name, tensor in named if tensor is stray), "a tensor")
            raise RuntimeError(
                f"the module must be on device_ids[0], which is {self._home}, but {name} is on "
                f"{stray.device}. Call .to({str(self._home)!r}) on the module or the wrapper, or "
                f"put {str(stray.device)!r} first in device_ids."
            )

    def _add(self, module: nn.Module | None) -> None:
        if module is None or id(module) in self._seen:
            return
        self._seen.add(id(module))
        scripted = isinstance(module, torch.jit.ScriptModule)
        tables: list[Any] = [module._parameters, module._buffers, module._modules]
        parameters, buffers, children = [dict(t.items()) if scripted else t.copy() for t in tables]
        record = Record(vars(module).copy(), parameters, buffers, children, scripted=scripted)
        self.modules.append(module)
        self.records.append(record)
        self._traits.append(type(module))
        for parameter in record.parameters.values():
            self._add_tensor(parameter, self.weights)
        for buffer in record.buffers.values():
            self._add_tensor(buffer, self.state)
        if not scripted:
            self._add_attributes(record)
        for child in record.children.values():
            self._add(child)

    def _add_attributes(self, record: Record) -> None:
        attributes = record.attributes
        if any(_hook_tables(attributes)):
            record.hooked = True
            record.references += [name for name in _HOOKS if attributes[name]]
        names = _own_names(tuple(attributes))
        values = tuple(map(attributes.__getitem__, names))
        # Most modules hold only numbers and flags, and many hold the same ones.
        if _SIMPLE.issuperset(map(type, values)) and (traits := _plain_traits(values)) is not None:
            self._traits.append(traits)
            return
        for name, value in zip(names, values, strict=True):
            kind = type(value)
            if kind in PLAIN:
                self._traits.append(trait(value))
            elif kind is tuple and PLAIN.issuperset(map(type, value)):
                continue
            elif not isinstance(value, Tensor):
                record.references.append(name)
                if id(value) not in self._described:  # many modules share one configuration
                    self._described.add(id(value))
                    self._traits.append(trait(value))
                if isinstance(value, FunctionType) and uncompiled(value) is not None:
                    self.compiled.append(value)
            elif value.device == self._home and not _is_derived(name, record):
                self._add_tensor(value, self.state)
                record.references.append(name)
                if value._base is not None:
                    self.views.add(id(value))

    def _add_tensor(self, tensor: Tensor | None, group: list[Tensor]) -> None:
        if tensor is not None and id(tensor) not in self._seen:
            self._seen.add(id(tensor))
            (self.weights if tensor.requires_grad else group).append(tensor)


@functools.lru_cache(maxsize=1024)
def _own_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in _BUILT_IN)


def _plain_traits(values: tuple[Any, ...]) -> Hashable | None:
    """None if a tuple among `values` holds more than plain values."""
    try:
        return _KNOWN[values]
    except (KeyError, TypeError):
        pass
    if not all(PLAIN.issuperset(map(type, each)) for each in values if type(each) is tuple):
        return None
    if len(_KNOWN) > 4096:  # counters
        _KNOWN.clear()
    traits = _KNOWN[values] = tuple(trait(each) for each in values if type(each) is not tuple)
    return traits


def _is_derived(name: str, record: Record) -> bool:
    """weight_norm, spectral_norm and prune keep a stale weight that each forward replaces."""
    return f"{name}_orig" in record.parameters or f"{name}_v" in record.parameters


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
        self._unwrapped = {} if compiled else {id(f): uncompiled(f) for f in blueprint.compiled}
        self.modules = list(map(_blank, blueprint.modules))
        twins = dict(zip(blueprint.ids, (*self.modules, *weights, *state), strict=True))
        self._rebound: list[tuple[dict[str, Any], str]] = []
        hooks = _empty_hook_tables(len(self.modules))
        for module, record, tables in zip(self.modules, blueprint.records, hooks, strict=False):
            self._fill(module, record, twins, tables)
        self.module = self.modules[0]
        self.loss_fn = rebind(blueprint.loss_fn, twins)

    @property
    def cyclic(self) -> bool:
        """Whether it may refer to itself, and so keep its tensors until `dissolve`."""
        return bool(self._rebound)

    def dissolve(self) -> None:
        for attributes, name in self._rebound:
            attributes.pop(name, None)

    def _fill(
        self, module: nn.Module, record: Record, twins: dict[int, Any], hooks: dict[str, Any]
    ) -> None:
        parameters, buffers, children = {}, {}, {}
        for name, value in record.parameters.items():
            parameters[name] = twins.get(id(value))
        for name, value in record.buffers.items():
            buffers[name] = twins.get(id(value))
        for name, value in record.children.items():
            children[name] = twins.get(id(value))
        if record.scripted:
            for name, value in (parameters | buffers | children).items():
                setattr(module, name, value)
            return
        if record.hooked:
            hooks = {name: record.attributes[name].copy() for name in _HOOK_TABLES}
        attributes = record.attributes | hooks
        attributes["_parameters"], attributes["_buffers"] = parameters, buffers
        attributes["_modules"], attributes["_is_replica"] = children, True
        object.__setattr__(module, "__dict__", attributes)
        for name in record.references:
            old = attributes[name]
            new = attributes[name] = rebind(self._unwrapped.get(id(old), old), twins)
            if new is not old and not isinstance(new, Tensor) and name != "_flat_weights":
                self._rebound.append((attributes, name))


def _empty_hook_tables(count: int) -> list[dict[str, Any]]:
    """A thread's replicas run one at a time, and use the same tables until one adds a hook.

    New ones for each module would be most of what a step gives the garbage collector to do.
    """
    hooks = vars(_thread).get("hooks", [])
    if len(hooks) < count or any(_thread.tables):
        hooks = _thread.hooks = [{n: OrderedDict() for n in _HOOK_TABLES} for _ in range(count)]
        _thread.tables = [table for each in hooks for table in each.values()]
    return hooks  # type: ignore[no-any-return]


def _blank(module: nn.Module) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        blank: nn.Module = module._replicate_for_data_parallel()
        return blank
    return object.__new__(type(module))
