"""This module finds the variables outside a module that its code, its hooks and its loss name."""

import builtins
import dis
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from balancedp._torch_compat import HOOK_TABLES
from balancedp.batch.traits import cell_contents
from balancedp.replica.builder import ModuleContents
from balancedp.replica.imprint import CONTAINERS, Imprint
from balancedp.replica.rebind import PLAIN

_DESCRIPTORS = staticmethod, classmethod
_NO_STATE = bool, str, bytes, type, ModuleType, property, nn.Module, *_DESCRIPTORS
_MOST_FUNCTIONS = 64  # in a list or a dict; a larger one is a registry


class Variable(NamedTuple):
    """A variable is a global, a closure's cell, a class attribute, or a hook's bound argument."""

    name: str
    read: Callable[[], Any]
    in_loss: bool


class OutsideVariables:
    """These variables come from reading the code, and stay known until a hook is replaced."""

    def __init__(
        self, modules: Sequence[nn.Module], records: Sequence[ModuleContents], loss_fn: Any
    ) -> None:
        self._kinds = dict.fromkeys(map(type, modules))
        self._stored = [each.attributes[name] for each in records for name in each.references]
        hooked = (each.attributes for each in records if each.hooked)
        self._hooks = [attributes[name] for attributes in hooked for name in HOOK_TABLES]
        self._loss_fn = loss_fn
        self._known: tuple[Imprint, list[Variable]] | None = None

    def current(self) -> list[Variable]:
        if self._known is None or not self._known[0].is_current():
            search = _Search()
            for kind in self._kinds:
                search.method(kind, "forward")
            for each in (*self._stored, *(hook for own in self._hooks for hook in own.values())):
                search.code(each)
            search.in_loss = True
            search.code(self._loss_fn)
            self._known = Imprint(self._hooks), list(search.found.values())
        return self._known[1]


class _Search:
    """A search follows closures, methods of one class, and functions of one file."""

    def __init__(self) -> None:
        self.found: dict[Hashable, Variable] = {}
        self.in_loss = False
        self._seen: dict[Hashable, Any] = {}

    def code(self, value: Any, owner: type | None = None) -> None:
        """`owner` is the class of which `value` is a method."""
        if (key := (id(value), owner)) in self._seen or isinstance(value, _NO_STATE):
            return
        self._seen[key] = value  # so that its id is not used again
        if isinstance(value, MethodType):
            self._bound(value.__self__)
            self.code(value.__func__, type(value.__self__))
        elif isinstance(value, functools.partial):
            for argument in (*value.args, *value.keywords.values()):
                self._bound(argument)
            self.code(value.func)
        elif isinstance(value, FunctionType):
            self._function(value, owner)
        elif callable(value):
            self._bound(value)
            self.method(type(value), "__call__")
        elif type(value) in CONTAINERS and len(value) <= _MOST_FUNCTIONS:
            for entry in filter(
                callable, list(value.values() if isinstance(value, dict) else value)
            ):
                self.code(entry)

    def method(self, owner: type, name: str) -> None:
        """It may be a class attribute instead. An override may call those that it hides."""
        for home in owner.__mro__:
            if name in vars(home) and not _is_skipped(home.__module__):
                read = functools.partial(vars(home).get, name)
                self._add((home, name), f"{home.__name__}.{name}", read)
                found = read()
                self.code(found.__func__ if isinstance(found, _DESCRIPTORS) else found, owner)

    def _function(self, function: FunctionType, owner: type | None) -> None:
        self.code(vars(function).get("__wrapped__"), owner)
        table, code = function.__globals__, function.__code__
        if _is_skipped(table.get("__name__")):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add(id(cell), name, functools.partial(cell_contents, cell))
            self.code(cell_contents(cell), owner)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._bound(default)
        for name, is_global in _names(code):
            if is_global and (name in table or not hasattr(builtins, name)):
                self._add((id(table), name), name, functools.partial(table.get, name))
                if isinstance(each := table.get(name), FunctionType) and each.__globals__ is table:
                    self.code(each)
            elif owner is not None and not is_global:
                self.method(owner, name)

    def _bound(self, value: Any) -> None:
        if type(value) not in PLAIN:
            self._add(id(value), type(value).__name__, lambda: value)

    def _add(self, key: Hashable, name: str, read: Callable[[], Any]) -> None:
        if not isinstance(read(), (*_NO_STATE, FunctionType)):
            self.found.setdefault(key, Variable(name, read, self.in_loss))


def _is_skipped(module_name: object) -> bool:
    """These packages' variables count compilations and the like."""
    return str(module_name).partition(".")[0] in ("torch", "balancedp", "builtins")


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[tuple[str, bool], ...]:
    """Each name comes with whether it is a global's, or else an attribute's."""
    return tuple(dict.fromkeys(_each_name(code)))


def _each_name(code: CodeType) -> Iterator[tuple[str, bool]]:
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasname:
            yield each.argval, each.opname.endswith("_GLOBAL")
        elif isinstance(each.argval, CodeType):
            yield from _each_name(each.argval)
