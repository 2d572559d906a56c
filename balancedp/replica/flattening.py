"""This module takes weights apart into plain tensors, and builds them again around others."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from balancedp._torch_compat import storage_id, subclasses_disabled
from balancedp.replica.imprint import Imprint
from balancedp.replica.rebind import PLAIN

_MOST_FIELDS = 128  # a larger object is data
_DEPTH = 4  # scales may be quantized themselves
_DATA = ""  # the field for a weight's own memory
Fields = dict[Any, Any]


@dataclasses.dataclass(slots=True)
class _Recipe:
    """A recipe makes a copy of one weight, or of one object that holds some of its parts."""

    original: Any
    make: Callable[[Fields], Any]
    fields: Fields  # what the copy shares with the original
    links: dict[Any, int]  # the other fields, with the id of a part or of an earlier original
    parts: dict[int, None]  # the ids of all that it leads to


class FlatWeights:
    """Flat weights are the plain tensors of some weights, and the recipes that join them again.

    A tensor on another device than its weight is no part of it, and stays where it is.
    """

    def __init__(self) -> None:
        self.parts: dict[int, Tensor] = {}  # by id
        self._recipes: dict[int, _Recipe] = {}  # by the original's id, inner ones first
        self._memory: dict[Any, Tensor] = {}  # the parts of the latest weight, by what they show
        self._open: set[int] = set()  # the originals that are being taken apart
        self._watched: list[tuple[Any, Fields, Imprint, Collection[str]]] = []
        self._shown: list[tuple[Tensor, Any]] = []

    @property
    def originals(self) -> list[Any]:
        """These are the weights and the objects of which `rebuild` makes copies."""
        return [recipe.original for recipe in self._recipes.values()]

    def parts_of(self, original: Any) -> list[Tensor]:
        recipe = self._recipes.get(id(original))
        return [original] if recipe is None else [self.parts[key] for key in recipe.parts]

    def add(self, weight: Tensor, states: Iterable[Any], scratch: Collection[str]) -> None:
        """`states` are objects of its layer. Their copies have None in the `scratch` fields."""
        self._memory = {}
        if is_wrapper(weight):
            self._link(weight, weight.device, _DEPTH)
        elif id(weight) not in self._recipes:
            self._add_parameter(weight)
        for state in states:
            if id(state) not in self._recipes:
                self._add_object(state, weight.device, _DEPTH, scratch)

    def is_current(self) -> bool:
        """This is true if taking the weights apart again would give the same."""
        with subclasses_disabled():
            if any(_outline(tensor) != outline for tensor, outline in self._shown):
                return False
        return all(
            getattr(original, "__dict__", original) is fields
            and all(key in scratch for _, key, _, _ in imprint.edits())
            for original, fields, imprint, scratch in self._watched
        )

    def rebuild(self, tensors: dict[int, Any]) -> list[Any]:
        """The result has a copy of each original. `tensors` has a stand-in for each part's id."""
        for key, recipe in self._recipes.items():
            linked = {name: tensors[link] for name, link in recipe.links.items()}
            tensors[key] = recipe.make(recipe.fields | linked)
        return [tensors[key] for key in self._recipes]

    def replace_parts(self, tensors: dict[int, Any]) -> None:
        """The originals themselves get `tensors`, which are by the parts' ids."""
        for key, recipe in self._recipes.items():
            original = recipe.original
            linked = {name: tensors[link] for name, link in recipe.links.items()}
            if is_wrapper(original) or type(original) in (list, tuple, dict):
                tensors[key] = recipe.make(recipe.fields | linked)
                continue
            if _DATA in linked:
                original.data = linked.pop(_DATA)
            vars(original).update(linked)
            tensors[key] = original

    def _link(self, value: Any, device: torch.device, depth: int) -> int | None:
        """The result is the id of the part or the recipe for `value`, if it needs either."""
        if id(value) in self._recipes:
            return id(value)
        if is_wrapper(value):
            return self._add_wrapper(value, depth)
        if isinstance(value, Tensor):
            return self._add_part(value) if value.device == device else None
        if not holds_tensor(value, depth):
            return None
        if type(value) not in (list, tuple, dict):
            return self._add_object(value, device, depth, ())
        make = dict if type(value) is dict else functools.partial(_sequence, type(value))
        self._watched.append((value, value, Imprint([value]), ()))
        return self._add_recipe(value, make, _contents(value), device, depth)

    def _add_part(self, tensor: Tensor) -> int:
        """An 8-bit weight also holds its own memory as an attribute, which must travel once."""
        outline = _outline(tensor)
        self._shown.append((tensor, outline))
        part = self._memory.setdefault(outline, tensor) if storage_id(tensor) else tensor
        self.parts[id(part)] = part
        return id(part)

    def _add_parameter(self, weight: Tensor) -> None:
        with subclasses_disabled():
            data = weight if weight.requires_grad else weight.detach()
            self._shown.append((weight, _outline(weight)))
        make = functools.partial(_parameter, type(weight))
        self._watch(weight)
        self._add_recipe(weight, make, vars(weight), weight.device, _DEPTH, self._add_part(data))

    def _add_wrapper(self, tensor: Any, depth: int) -> int:
        names, context = tensor.__tensor_flatten__()
        notes = {name: value for name, value in vars(tensor).items() if type(value) in PLAIN}
        inner = {name: getattr(tensor, name) for name in names}
        leader = min(inner, key=lambda name: inner[name].device != tensor.device)
        form = tensor.shape, tensor.stride(), tensor.device, leader
        make = functools.partial(_wrapper, type(tensor), context, form, notes)
        self._shown.append((tensor, _outline(tensor)))
        self._watch(tensor)
        return self._add_recipe(tensor, make, inner, tensor.device, depth)

    def _add_object(
        self, value: Any, device: torch.device, depth: int, scratch: Collection[str]
    ) -> int:
        fields = {name: None if name in scratch else each for name, each in vars(value).items()}
        self._watch(value, scratch)
        return self._add_recipe(value, functools.partial(_object, value), fields, device, depth)

    def _add_recipe(
        self,
        original: Any,
        make: Callable[[Fields], Any],
        fields: Fields,
        device: torch.device,
        depth: int,
        data: int | None = None,
    ) -> int:
        recipe = _Recipe(original, make, dict(fields), {}, {})
        if data is not None:
            recipe.links[_DATA] = data
        self._open.add(id(original))
        for name, value in fields.items():
            if isinstance(value, nn.Module) or id(value) in self._open:
                recipe.fields[name] = None  # it would lead from a copy back to the original
            elif (link := self._link(value, device, depth - 1)) is not None:
                recipe.links[name] = link
        self._open.remove(id(original))
        for link in recipe.links.values():
            recipe.parts |= self._recipes[link].parts if link in self._recipes else {link: None}
        self._recipes[id(original)] = recipe
        return id(original)

    def _watch(self, value: Any, scratch: Collection[str] = ()) -> None:
        self._watched.append((value, vars(value), Imprint([vars(value)], 1), scratch))


def is_wrapper(value: Any) -> bool:
    """A wrapper is a tensor that keeps its values in other tensors, and can name those."""
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")


def has_fields(value: Any) -> bool:
    if isinstance(value, nn.Module | type | ModuleType | FunctionType | MethodType):
        return False
    fields = getattr(value, "__dict__", None)
    return isinstance(fields, dict) and len(fields) <= _MOST_FIELDS


def holds_tensor(value: Any, depth: int = _DEPTH) -> bool:
    if isinstance(value, Tensor):
        return True
    return depth > 0 and any(holds_tensor(each, depth - 1) for each in _contents(value).values())


def _contents(value: Any) -> Fields:
    if type(value) in (list, tuple, dict):
        pairs = value.items() if type(value) is dict else enumerate(value)
        return dict(pairs) if len(value) <= _MOST_FIELDS else {}
    return vars(value) if has_fields(value) else {}


def _outline(tensor: Tensor) -> tuple[Any, ...]:
    """Assigning to `.data` changes a tensor's outline and keeps its identity."""
    memory = storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
    return *memory, tensor.dtype, tensor.requires_grad


def _sequence(kind: type, fields: Fields) -> Any:
    return kind(fields.values())


def _object(original: Any, fields: Fields) -> Any:
    duplicate = object.__new__(type(original)) if _is_simple(original) else copy.copy(original)
    vars(duplicate).clear()
    vars(duplicate).update(fields)
    return duplicate


def _is_simple(value: Any) -> bool:
    """Such an object has nothing but its `__dict__`, and costs far less without `copy`."""
    kind: Any = type(value)
    return kind.__new__ is object.__new__ and not hasattr(kind, "__slots__")


def _parameter(kind: type[Tensor], fields: Fields) -> Tensor:
    data = fields.pop(_DATA)
    if data.requires_grad:
        with torch.inference_mode(False), torch.enable_grad():
            weight: Tensor = data.view_as(data)
        kind = _view_class(kind)
    else:
        weight = data.detach()
    weight.__class__ = kind if type(weight) is Tensor else _stand_in_class(type(weight), kind)
    vars(weight).update(fields)
    return weight


@functools.cache
def _view_class(kind: type[Tensor]) -> type[Tensor]:
    """An 8-bit layer asks for its weight's `.grad`, at which a tensor that is no leaf warns."""
    return type(kind.__name__, (kind,), {"grad": None})


@functools.cache
def _stand_in_class(stand_in: type[Tensor], kind: type[Tensor]) -> type[Tensor]:
    """The class serves operations as `stand_in` does. peft knows a weight by its class's name."""
    hooks = {name: getattr(stand_in, name) for name in ("__torch_function__", "__torch_dispatch__")}
    bases = (stand_in,) if kind is Tensor else (stand_in, kind)
    return type(kind.__name__, bases, hooks)


def _wrapper(kind: Any, context: Any, form: tuple[Any, ...], notes: Fields, inner: Fields) -> Any:
    shape, strides, home, leader = form
    device = inner[leader].device
    context = context if device == home else _with_device(context, home, device)
    tensor = kind.__tensor_unflatten__(inner, context, shape, strides)
    if tensor.device != device:
        raise TypeError(
            f"a {kind.__name__} says that it is on {tensor.device} when __tensor_unflatten__ is "
            f"given tensors on {device}, so it cannot serve there. Give device_ids only {home}."
        )
    vars(tensor).update(notes | vars(tensor))
    return tensor


def _with_device(context: Any, old: torch.device, new: torch.device) -> Any:
    """Some wrappers, such as torchao's NF4Tensor, note their device among their settings."""
    if isinstance(context, torch.device):
        return new if context == old else context
    before = _contents(context)
    after = {name: _with_device(each, old, new) for name, each in _settings(before)}
    if all(each is before[name] for name, each in after.items()):
        return context
    if type(context) in (list, tuple):
        return _sequence(type(context), before | after)
    return before | after if type(context) is dict else _object(context, before | after)


def _settings(fields: Fields) -> Iterable[tuple[Any, Any]]:
    kinds = torch.device, list, tuple, dict
    return ((k, v) for k, v in fields.items() if type(v) in kinds or dataclasses.is_dataclass(v))
