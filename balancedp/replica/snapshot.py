"""This module records what the user's module consists of, and sees whether that has changed."""

import copy
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from balancedp._torch_compat import (
    FORWARD_HOOKS,
    HOOK_TABLES,
    IS_REPLICA,
    RNN_PARAMS,
    TABLES,
    buffers_of,
    children_of,
    is_view,
    parameters_of,
    uncompiled,
)
from balancedp.batch.traits import trait
from balancedp.batchnorm.pooling import (
    is_scripted_batch_norm,
    is_statistic,
    tracking,
    uses_batch_statistics,
)
from balancedp.comm.tensor_list import TensorList
from balancedp.replica.builder import ModuleContents, ReplicaBuilder
from balancedp.replica.flattening import FlatWeights, has_fields
from balancedp.replica.imprint import CONTAINERS, MISSING, MOST_ENTRIES, values_of
from balancedp.replica.quantized import flatten
from balancedp.replica.rebind import PLAIN
from balancedp.replica.stored import StoredTensor
from balancedp.replica.variables import OutsideVariables

_BUILT_IN = frozenset(vars(nn.Module())) - {"training"} | {IS_REPLICA}
_SIMPLE = PLAIN | {tuple}
_KNOWN: dict[tuple[Any, ...], Hashable] = {}
_DEPTH = 3  # of containers in containers
RNN_PREFIX = RNN_PARAMS.removesuffix("s")  # of the lists that an RNN renews in each replica
Container = tuple[str, Any, Any]  # its attribute's name, the object, and one with its contents
_hook_tables = operator.itemgetter(*HOOK_TABLES)


class ModuleSnapshot:
    """A snapshot records the module and the loss as they are at the start of a call.

    Calls share one, which follows the counters that they advance. A live graph has it `pinned`.
    """

    def __init__(
        self, module: nn.Module, loss_fn: Callable[..., Any] | None, first_device: torch.device
    ) -> None:
        self.module, self.loss_fn = module, loss_fn
        self.modules: list[nn.Module] = []
        self.records: list[ModuleContents] = []
        self.prefixes: list[str] = []  # each module's name, with a dot
        self.buffer_names: list[str] = []
        self.statistics: dict[int, int] = {}  # BatchNorm's buffers and their layers, by position
        self.shared_objects: dict[str, Any] = {}  # by name; replicas have no copies of these
        self.shared_tensors: list[tuple[str, Tensor]] = []
        self.shared_arrays: list[tuple[str, np.ndarray[Any, Any]]] = []
        self.compiled: list[Any] = []  # what torch.compile has made
        self.views: set[int] = set()  # ids of plain attributes that show another tensor
        self._flat = FlatWeights()
        self._first_device, self._seen, self._traits = first_device, set[int](), list[object]()
        self._found_params: list[Tensor] = []
        self._found_buffers: list[Tensor] = []
        self._mutable: dict[int, Any] = {}  # by id, since many modules share one configuration
        self._containers: list[tuple[str, Any]] = []
        self._pinned: list[Container] | None = None
        self._advancing: Sequence[int] | None = None  # modules, once a pass has shown which
        self._add(module, "")
        # What comes after these belongs to the loss.
        self.own_modules, self.own_buffers = len(self.modules), len(self._found_buffers)
        self._own_params = len(self._found_params)
        if isinstance(loss_fn, nn.Module):
            self._add(loss_fn, "loss_fn.")
        else:
            self._mutable[id(loss_fn)] = loss_fn
        self.params = TensorList(self._found_params)  # and whatever else takes a gradient
        self.buffers = TensorList(self._found_buffers)  # and plain tensors
        # Quantized weights and their states. Their parts are among the parameters.
        self.quantized = self._flat.originals
        self.devices = self.params.devices | self.buffers.devices
        ordinary = self.params.ordinary and self.buffers.ordinary
        self.lazy = not ordinary and any(map(nn.parameter.is_lazy, (*self.params, *self.buffers)))
        self.batch_norm = any(map(uses_batch_statistics, self.modules))
        self.tracking = tracking(self.modules) if self.batch_norm else []
        scripted = [m for m, each in zip(self.modules, self.records, strict=True) if each.scripted]
        self.unscripted = [k for k, each in enumerate(self.records) if not each.scripted]
        self.watched_buffers = [k for k in range(len(self.buffers)) if k not in self.statistics]
        self.shared_tensors += [
            (name, entry)
            for name, each, _ in self.containers()
            for entry in values_of(each)
            if type(entry) is Tensor and id(entry) not in self._seen
        ]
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
            and (not self.quantized or self._flat.is_current())
        )

    def signature(self) -> Hashable:
        """The signature follows the structure, and flags such as `training` and `reduction`."""
        return self._structure, *map(trait, self._mutable.values())

    def assigned(self) -> Iterator[tuple[str, Any, Any]]:
        """This yields each attribute that has changed since: its name, its old and new value."""
        if self._imprint is None or self._imprint.is_current():
            return
        for prefix, module, record in zip(self.prefixes, self.modules, self.records, strict=True):
            for name, new in list(vars(module).items()):
                if new is not (old := record.attributes.get(name)):
                    yield prefix + name, old, new

    def containers(self) -> list[Container]:
        """These are the lists and dicts of which each replica has its own, inner ones first."""
        if self._pinned is not None:
            return self._pinned
        found: dict[int, Container] = {}
        for name, container in self._containers:
            _add_container(name, container, found, _DEPTH)
        return list(found.values())

    def pinned(self) -> "ModuleSnapshot":
        """The result builds the replicas of this call, whatever later ones do to the module."""
        other = copy.copy(self)
        other._pinned = [(name, each, now.copy()) for name, each, now in self.containers()]
        return other

    def catch_up(self, written: Sequence[Any] | None = None) -> None:
        """This takes on what forward has just advanced, which is no reason to probe again.

        `written` has the tables and containers that it changed, if those are known.
        """
        if self._imprint is None:
            return
        positions = range(len(self.modules)) if self._advancing is None else self._advancing
        if written is not None:
            ids = set(map(id, written))
            positions = [k for k, module in enumerate(self.modules) if id(vars(module)) in ids]
            for key in ids:
                self._mutable.pop(key, None)
        advancing = []
        for k in positions:
            record = self.records[k]
            for name, new in list(vars(self.modules[k]).items()):
                old = record.attributes.get(name, MISSING)
                if new is old or old is MISSING:
                    continue
                if _advances(old, new) or (_is_derived(name, record) and isinstance(new, Tensor)):
                    self._set_attribute(k, name, new)
                    self._imprint.expect(k, list(record.attributes).index(name), new)
                    advancing.append(k)
        self._advancing = sorted(set(advancing))

    def _set_attribute(self, position: int, name: str, value: Any) -> None:
        """A pinned copy shares the old records and the old builder, so they stay as they are."""
        record, self.records = self.records[position], self.records.copy()
        self.records[position] = replace(record, attributes=record.attributes | {name: value})
        if "builder" in vars(self):
            self.builder = self.builder.with_attribute(position, name, value)

    @functools.cached_property
    def builder(self) -> ReplicaBuilder:
        held = *self.params, *self.buffers, *self.quantized
        return ReplicaBuilder(self.modules, self.records, held)

    @functools.cached_property
    def variables(self) -> OutsideVariables:
        return OutsideVariables(self.modules, self.records, self.loss_fn)

    def rebuilt(self, tensors: Sequence[Tensor]) -> list[Any]:
        """These are copies of `quantized`, around one replica's parameters and buffers."""
        return self._flat.rebuild(dict(zip(self._positions, tensors, strict=True)))

    def positions_of(self, weight: Any) -> list[int]:
        """These are the positions of a weight's parts among the parameters and buffers."""
        return [self._positions[id(part)] for part in self._flat.parts_of(weight)]

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {id(tensor): k for k, tensor in enumerate((*self.params, *self.buffers))}

    @functools.cached_property
    def _structure(self) -> Hashable:
        return *self._traits, *((p.requires_grad, p.dtype, p.numel()) for p in self.params)

    def check_device(self, *, pooled: bool) -> None:
        """A `pooled` module's parameters may be anywhere."""
        first = self._first_device
        if self.devices <= {first}:
            return
        own = (*self.params[: 0 if pooled else self._own_params], *self.buffers[: self.own_buffers])
        stray = next((tensor for tensor in own if tensor.device != first), None)
        if stray is not None:
            named = (*self.module.named_parameters(), *self.module.named_buffers())
            name = next((name for name, tensor in named if tensor is stray), "a tensor")
            if pooled:
                raise RuntimeError(
                    f"the module's buffers must be on device_ids[0], which is {first}, but {name} "
                    f"is on {stray.device}. Set pool_memory = True again to place the module anew."
                )
            raise RuntimeError(
                f"the module must be on device_ids[0], which is {first}, but {name} is on "
                f"{stray.device}. Call .to({str(first)!r}) on the module or the wrapper, or "
                f"put {str(stray.device)!r} first in device_ids. If it is too large for one "
                "device, or was loaded with a device_map, pass pool_memory=True."
            )

    def _add(self, module: nn.Module | None, prefix: str) -> None:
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
        self.prefixes.append(prefix)
        self._traits.append(type(module))
        for parameter in record.parameters.values():
            if parameter is not None:
                self._add_parameter(parameter, module)
        for name, buffer in record.buffers.items():
            if self._add_buffer(prefix + name, buffer) and is_statistic(module, name):
                self.statistics[len(self._found_buffers) - 1] = len(self.modules) - 1
        if not scripted:
            self._add_attributes(record, prefix)
        for name, child in record.children.items():
            self._add(child, f"{prefix}{name}.")

    def _add_parameter(self, parameter: Tensor, module: nn.Module) -> None:
        found = flatten(parameter, module, self._flat)
        parts = [part for each in found for part in self._flat.parts_of(each)]
        for part in parts or [parameter]:
            if id(part) not in self._seen:
                self._seen.add(id(part))
                self._found_params.append(part)
        self._seen.update(map(id, found))

    def _add_attributes(self, record: ModuleContents, prefix: str) -> None:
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
                elif kind in CONTAINERS and not name.startswith(RNN_PREFIX):
                    self._containers.append((prefix + name, value))
                elif kind is np.ndarray and value.size <= MOST_ENTRIES:
                    self.shared_arrays.append((prefix + name, value))
                elif has_fields(value) and id(value) not in self._seen:
                    self._seen.add(id(value))
                    self.shared_objects[prefix + name] = value
            elif kind is StoredTensor or _is_derived(name, record):
                continue
            elif value.device != self._first_device:
                self.shared_tensors.append((prefix + name, value))
            else:
                self._add_buffer(prefix + name, value)
                record.references.append(name)
                if is_view(value):
                    self.views.add(id(value))

    def _add_buffer(self, name: str, tensor: Tensor | None) -> bool:
        """The result is false if it is known already, or counts as a parameter."""
        if tensor is None or id(tensor) in self._seen:
            return False
        self._seen.add(id(tensor))
        if tensor.requires_grad:
            self._found_params.append(tensor)
            return False
        self._found_buffers.append(tensor)
        self.buffer_names.append(name)
        return True


def _add_container(name: str, container: Any, found: dict[int, Container], depth: int) -> None:
    if len(container) > MOST_ENTRIES or id(container) in found:
        return
    values = values_of(container)
    if depth and not CONTAINERS.isdisjoint(map(type, values)):
        for inner in [each for each in values if type(each) in CONTAINERS]:
            _add_container(name, inner, found, depth - 1)
    found[id(container)] = name, container, container


def _advances(old: Any, new: Any) -> bool:
    """A number that starts again, or a term that is switched on or off, deserves a new look."""
    if type(old) is not type(new):
        return False
    if type(new) is float:
        return bool(old) == bool(new)
    return type(new) is StoredTensor or (type(new) is int and (new > old or new > 8))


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

    def expect(self, position: int, index: int, value: Any) -> None:
        """From now on, the attribute at `index` of the module at `position` is to be `value`."""
        self._objects[2 * len(self._watched) + sum(self._lengths[:position]) + index] = value

    def _held(self) -> Iterator[Any]:
        modules = self._watched
        return chain(map(type, modules), map(vars, modules), *map(dict.values, self._tables))
