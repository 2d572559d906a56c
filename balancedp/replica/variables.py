"""This module finds the variables outside a module that its code, its hooks and its loss name."""

import builtins
import contextlib
import dis
import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from balancedp._torch_compat import HOOK_TABLES
from balancedp.batch.traits import cell_contents
from balancedp.replica.builder import ModuleContents
from balancedp.replica.imprint import CONTAINERS, values_of
from balancedp.replica.rebind import PLAIN

_NAMED = type, ModuleType, FunctionType
_NAMESPACES = *_NAMED, nn.Module  # too large to watch whole
_CODE = BuiltinFunctionType, property, staticmethod, classmethod
NO_STATE = bool, str, bytes, logging.Logger, *_CODE, *_NAMESPACES
_MOST_FUNCTIONS = 64  # in a list or a dict; a larger one is a registry


class Variable(NamedTuple):
    """A variable is a global, a closure's cell, an attribute, or a function's bound argument."""

    name: str
    holder: Callable[[], Any]  # a weak reference, so that a removed hook takes its tensors along
    get: Callable[[Any], Any]
    in_loss: bool

    def read(self) -> Any:
        return None if (holder := self.holder()) is None else self.get(holder)


class OutsideVariables:
    """These variables come from reading the code, and stay known until other code takes part."""

    def __init__(
        self, modules: Sequence[nn.Module], records: Sequence[ModuleContents], loss_fn: Any
    ) -> None:
        self._layers, self._loss_fn = modules, loss_fn
        self._stored = [each.attributes[name] for each in records for name in each.references]
        hooked = (each.attributes for each in records if each.hooked)
        self._hooks = [attributes[name] for attributes in hooked for name in HOOK_TABLES]
        self._known: tuple[_Search, object] | None = None

    def current(self) -> list[Variable]:
        if self._known is None or self._known[1] != self._fingerprint(self._known[0]):
            search = _Search(self._layers)
            search.start([*self._stored, *self._hooks], self._loss_fn)
            self._known = search, self._fingerprint(search)
        return self._known[0].variables

    def _fingerprint(self, search: "_Search") -> object:
        """The result changes when a hook or a callback does. A hook's key is never used again."""
        held = (_functions_in(each.read()) for each in search.callbacks)
        return list(map(list, self._hooks)), [list(map(id, each)) for each in held]


class _Search:
    """A search follows closures, methods, and the functions of the same file."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._own, self._kinds = set(map(id, modules)), dict.fromkeys(map(type, modules))
        self.variables: list[Variable] = []
        self.callbacks: list[Variable] = []  # the cells and globals that may come to hold code
        self._seen: set[Hashable] = set()
        self._in_loss = False

    def start(self, stored: Sequence[Any], loss_fn: Any) -> None:
        for kind in self._kinds:
            self._attributes(kind, ("__call__", "forward"))
        for each in stored:
            self._follow(each)
        self._in_loss = True
        self._follow(loss_fn)
        self._seen.clear()

    def _is_new(self, *key: Hashable) -> bool:
        count = len(self._seen)
        self._seen.add(key)
        return len(self._seen) > count

    def _follow(self, value: Any, owner: Any = None) -> None:
        """`owner` is the object or class of which `value` is a method."""
        for each in _functions_in(value):
            if not self._is_new(id(each), id(owner)):
                continue
            if type(each) is FunctionType:
                self._function(each, owner)
            elif type(each) is MethodType:
                own = id(each.__self__) in self._own
                self._follow(each.__func__, type(each.__self__) if own else each.__self__)
            elif type(each) is functools.partial:
                self._arguments(each, getattr(each.func, "__name__", "a partial"))
                self._follow(each.func)
            elif not _is(each, _NAMESPACES):
                self._attributes(each, ["__call__"])

    def _function(self, function: FunctionType, owner: Any) -> None:
        self._follow(vars(function).get("__wrapped__"), owner)
        table, code = function.__globals__, function.__code__
        if _is_skipped(file := table.get("__name__")):
            return
        names, attributes, assigned = _names(code)
        named = []
        for k, name in enumerate(code.co_freevars):
            self._add((id(function), k), name, function, functools.partial(_cell, k), code=True)
            named.append(value := _cell(k, function))
            self._follow(value, owner)
        for name in (each for each in names if each in table or not hasattr(builtins, each)):
            get = functools.partial(_global, name)
            self._add((id(table), name), name, function, get, code=True)
            named.append(value := table.get(name))
            for each in _functions_in(value):
                if type(each) is not FunctionType or each.__globals__ is table:
                    self._follow(each)
        self._arguments(function, function.__name__)
        same_file = [kind for kind in self._kinds if kind.__module__ == file]
        spaces = [each for each in named if _is(each, _NAMESPACES) and id(each) not in self._own]
        for each in (*[owner] * (owner is not None), *same_file, *spaces):
            applied = _is(each, type) and issubclass(each, torch.autograd.Function)
            self._attributes(each, ("forward", "backward") if applied else attributes, assigned)

    def _attributes(self, owner: Any, names: Sequence[str], assigned: Sequence[str] = ()) -> None:
        """This adds and follows `names` in `owner` and all of its classes, which `super` reaches.

        Those that the code has `assigned` need not exist yet.
        """
        kind = owner if _is(owner, type) else type(owner)
        for home in (*[owner] * (owner is not kind), *kind.__mro__):
            table, is_class = fields_of(home), _is(home, type)
            if table is None or _is_skipped(home.__module__ if is_class else table.get("__name__")):
                continue
            label = home.__name__ if _is(home, _NAMED) else kind.__name__
            future = assigned if home is owner else ()
            for name in (each for each in names if each in table or each in future):
                get = functools.partial(_attribute, name)
                self._add((id(home), name), f"{label}.{name}", home, get)
                if not _is(home, ModuleType):
                    self._follow(_unwrapped(table.get(name)), owner if is_class else None)

    def _arguments(self, function: Any, label: str) -> None:
        for k in range(len(_bound_to(function))):
            get = functools.partial(_argument, k)
            self._add((id(function), "bound", k), f"an argument of {label}", function, get)

    def _add(
        self, key: Hashable, name: str, holder: Any, get: Callable[[Any], Any], code: bool = False
    ) -> None:
        if not (self._is_new(key) and type(holder).__weakrefoffset__):
            return
        variable, value = Variable(name, weakref.ref(holder), get, self._in_loss), get(holder)
        if not _is(value, NO_STATE):
            self.variables.append(variable)
        if code and (value is None or callable(value) or type(value) in CONTAINERS):
            self.callbacks.append(variable)


def fields_of(value: Any) -> Any:
    """This asks no `__getattr__`, since a proxy may fail or load what it stands for."""
    with contextlib.suppress(AttributeError):
        return (type if _is(value, type) else object).__getattribute__(value, "__dict__")
    return None


def _is(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, this does not ask a proxy for its class."""
    return issubclass(type(value), kinds)


def _is_skipped(module_name: object) -> bool:
    """These packages' variables count compilations and the like."""
    return str(module_name).partition(".")[0] in ("torch", "balancedp", "builtins")


def _functions_in(value: Any) -> list[Any]:
    if type(value) in CONTAINERS and len(value) <= _MOST_FUNCTIONS:
        return list(filter(callable, values_of(value.copy())))
    return [value] if callable(value) else []


def _unwrapped(method: Any) -> Any:
    if _is(method, (staticmethod, classmethod)):
        return method.__func__
    return method.fget if _is(method, property) else method


def _cell(position: int, function: Any) -> Any:
    return cell_contents(function.__closure__[position])


def _global(name: str, function: Any) -> Any:
    return function.__globals__.get(name)


def _attribute(name: str, holder: Any) -> Any:
    return fields_of(holder).get(name)


def _argument(position: int, function: Any) -> Any:
    return _bound_to(function)[position]


def _bound_to(function: Any) -> list[Any]:
    """These are a partial's arguments, or a function's defaults, but for flags and numbers."""
    if type(function) is functools.partial:
        bound = *function.args, *function.keywords.values()
    else:
        bound = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [each for each in bound if type(each) not in PLAIN]


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[list[str], list[str], list[str]]:
    """The results are the globals' names, the attributes', and those of the assigned attributes."""
    found = list(dict.fromkeys(_each_name(code)))
    return (
        [name for name, op in found if op.endswith("GLOBAL")],
        [name for name, op in found if not op.endswith("GLOBAL")],
        [name for name, op in found if op == "STORE_ATTR"],
    )


def _each_name(code: CodeType) -> Iterator[tuple[str, str]]:
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasname:
            yield each.argval, each.opname
        elif isinstance(each.argval, CodeType):
            yield from _each_name(each.argval)
