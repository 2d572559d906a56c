"""This module records what the user's module consists of, and sees whether that has changed."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from balancedp._torch_compat import (
    FORWARD_HOOKS,
    HOOK_TABLES,
    IS_REPLICA,
    TABLES,
    buffers_of,
    children_of,
    is_view,
    parameters_of,
    uncompiled,
)
from balancedp.batch.traits import trait
from balancedp.batchnorm.pooling import is_scripted_batch_norm, tracking, uses_batch_statistics
from balancedp.comm.tensor_list import TensorList
from balancedp.replica.builder import ModuleContents, ReplicaBuilder
from balancedp.replica.rebind import PLAIN

_BUILT_IN = frozenset(vars(nn.Module())) - {"training"} | {IS_REPLICA}
_SIMPLE = PLAIN | {tuple}
_KNOWN: dict[tuple[Any, ...], Hashable] = {}
_hook_tables = operator.itemgetter(*HOOK_TABLES)


class ModuleSnapshot:
    """A snapshot records the module and the loss as they are at the start of a call.

    It never changes, so calls and live graphs can share one.
    """

    def __init__(
        self, module: nn.Module, loss_fn: Callable[..., Any] | None, first_device: torch.device
    ) -> None:
        self.module, self.loss_fn = module, loss_fn
        self.modules: list[nn.Module] = []
        self.records: list[ModuleContents] = []
        self.compiled: list[Any] = []  # what torch.compile has made
        self.views: set[int] = set()  # ids of plain attributes that show another tensor
        self._first_device, self._seen, self._traits = first_device, set[int](), list[object]()
        self._found_params: list[Tensor] = []
        self._found_buffers: list[Tensor] = []
        self._mutable: dict[int, Any] = {}  # by id, since many modules share one configuration
        self._add(module)
        # What comes after these belongs to the loss.
        self.own_modules, self.own_buffers = len(self.modules), len(self._found_buffers)
        self._own_params = len(self._found_params)
        if isinstance(loss_fn, nn.Module):
            self._add(loss_fn)
        else:
            self._mutable[id(loss_fn)] = loss_fn
        self.params = TensorList(self._found_params)  # and whatever else takes a gradient
        self.buffers = TensorList(self._found_buffers)  # and plain tensors; each pass gets a copy
        self.devices = self.params.devices | self.buffers.devices
        ordinary = self.params.ordinary and self.buffers.ordinary
        self.lazy = not ordinary and any(map(nn.parameter.is_lazy, (*self.params, *self.buffers)))
        self.batch_norm = any(map(uses_batch_statistics, self.modules))
        self.tracking = tracking(self.modules) if self.batch_norm else []
        scripted = [m for m, each in zip(self.modules, self.records, strict=True) if each.scripted]
        self.scripted_batch_norm = any(map(is_scripted_batch_norm, scripted))
        # A parameter that is no leaf would keep its graph alive between calls.
        self.lasting = ordinary and not scripted and all(p.is_leaf for p in self.params)
        self._imprint = _IdentityCheck(self.modules) if self.lasting else None

    def describes(self, module: nn.Module, loss_fn: Callable[..., Any] | None) -> bool:
        """This is true if a new snapshot would be the same."""
        return (
            self._imprint is not None
            and module is self.module
            and loss_fn is self.loss_fn
            and self._imprint.is_current()
            and self.params.is_current()
            and self.buffers.is_current()
        )

    def signature(self) -> Hashable:
        """The signature follows the structure, and flags such as `training` and `reduction`."""
        return self._structure, *map(trait, self._mutable.values())

    @functools.cached_property
    def builder(self) -> ReplicaBuilder:
        return ReplicaBuilder(self.modules, self.records, (*self.params, *self.buffers))

    @functools.cached_property
    def _structure(self) -> Hashable:
        return *self._traits, *((p.requires_grad, p.dtype, p.numel()) for p in self.params)

    def check_device(self) -> None:
        first = self._first_device
        if self.devices <= {first}:
            return
        own = (*self.params[: self._own_params], *self.buffers[: self.own_buffers])
        stray = next((tensor for tensor in own if tensor.device != first), None)
        if stray is not None:
            named = (*self.module.named_parameters(), *self.module.named_buffers())
            name = next((name for name, tensor in named if tensor is stray), "a tensor")
            raise RuntimeError(
                f"the module must be on device_ids[0], which is {first}, but {name} is on "
                f"{stray.device}. Call .to({str(first)!r}) on the module or the wrapper, or "
                f"put {str(stray.device)!r} first in device_ids."
            )

    def _add(self, module: nn.Module | None) -> None:
        if module is None or id(module) in self._seen:
            return
        self._seen.add(id(module))
        scripted = isinstance(module, torch.jit.ScriptModule)
        tables = parameters_of(module), buffers_of(module), children_of(module)
        parameters, buffers, children = [dict(t.items()) if scripted else t.copy() for t in tables]
        record = ModuleContents(
            vars(module).copy(), parameters, buffers, children, scripted=scripted
        )
        self.modules.append(module)
        self.records.append(record)
        self._traits.append(type(module))
        for parameter in record.parameters.values():
            self._add_tensor(parameter, self._found_params)
        for buffer in record.buffers.values():
            self._add_tensor(buffer, self._found_buffers)
        if not scripted:
            self._add_attributes(record)
        for child in record.children.values():
            self._add(child)

    def _add_attributes(self, record: ModuleContents) -> None:
        attributes = record.attributes
        if any(_hook_tables(attributes)):
            record.hooked = True
            record.references += [name for name in FORWARD_HOOKS if attributes[name]]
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
                self._mutable[id(value)] = value
                if isinstance(value, FunctionType) and uncompiled(value) is not None:
                    self.compiled.append(value)
            elif value.device == self._first_device and not _is_derived(name, record):
                self._add_tensor(value, self._found_buffers)
                record.references.append(name)
                if is_view(value):
                    self.views.add(id(value))

    def _add_tensor(self, tensor: Tensor | None, group: list[Tensor]) -> None:
        if tensor is not None and id(tensor) not in self._seen:
            self._seen.add(id(tensor))
            (self._found_params if tensor.requires_grad else group).append(tensor)


@functools.lru_cache(maxsize=1024)
def _own_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in _BUILT_IN)


def _plain_traits(values: tuple[Any, ...]) -> Hashable | None:
    """The result is None if a tuple among `values` holds more than plain values."""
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


def _is_derived(name: str, record: ModuleContents) -> bool:
    """weight_norm, spectral_norm and prune keep a stale weight that each forward replaces."""
    return f"{name}_orig" in record.parameters or f"{name}_v" in record.parameters


class _IdentityCheck:
    """This check sees whether some modules still hold the very same objects.

    Comparing them is far cheaper than reading them.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._watched, attributes = modules, list(map(vars, modules))
        self._tables = [*attributes, *(own[name] for own in attributes for name in TABLES)]
        self._counted = [*self._tables, *chain.from_iterable(map(_hook_tables, attributes))]
        self._lengths = list(map(len, self._counted))
        self._names = list(chain.from_iterable(self._tables))
        self._objects = list(self._held())

    def is_current(self) -> bool:
        return (
            self._lengths == list(map(len, self._counted))
            and self._names == list(chain.from_iterable(self._tables))
            and all(map(operator.is_, self._held(), self._objects))
        )

    def _held(self) -> Iterator[Any]:
        modules = self._watched
        return chain(map(type, modules), map(vars, modules), *map(dict.values, self._tables))
