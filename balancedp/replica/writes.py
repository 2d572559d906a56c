"""This module notices a pass's writes to buffers on the host, without reading their values.

Versions miss writes through `.data`, and come too late for memory that has no copy. So the buffers
have another class while the pass runs.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from balancedp._torch_compat import storage_id, subclasses_disabled, version_of
from balancedp.batch.tree import map_tensors, tensors_in

_thread = threading.local()
_DATA: Any = Tensor.data
_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_ASSIGNING = frozenset({"__set__", "__setitem__", *(f"__i{op}__" for op in _OPERATORS.split())})


class WriteWatch:
    """This context counts the writes to `copies`, and announces those to `constants`."""

    def __init__(
        self,
        copies: Sequence[Tensor],
        constants: Sequence[Tensor],
        before_write: Callable[[Tensor], None],
        *,
        compiled: bool,
    ) -> None:
        """`before_write` gets each constant at most once. The compiler gets plain tensors."""
        self._tensors = [*copies, *constants]
        self._versions = versions(self._tensors)
        self._constants = {storage_id(tensor): tensor for tensor in constants}
        self._before_write, self._aliases = before_write, list[tuple[Tensor, Tensor | None]]()
        self._classes = () if compiled else ((copies, _Watched), (constants, _Guarded))
        self._changed: list[Tensor] = []

    def __enter__(self) -> None:
        self._outer, _thread.watch = vars(_thread).get("watch"), self
        for tensors, kind in self._classes:
            for tensor in tensors:
                self._change_class(tensor, kind)

    def __exit__(self, *_: object) -> None:
        _thread.watch = self._outer
        while self._changed:
            self._changed.pop().__class__ = Tensor

    def counts(self) -> Counter[int]:
        """The result has the number of writes to each tensor that had any, by its id."""
        rows = zip(self._tensors, versions(self._tensors), self._versions, strict=True)
        found = Counter({id(tensor): now - before for tensor, now, before in rows if now != before})
        for tensor, alias in self._aliases:
            found[id(tensor)] += 1 if alias is None else versions([alias])[0]
        return +found

    def note_data(self, tensor: Tensor, alias: Tensor | None) -> None:
        """`alias` is what `.data` gave, or None if it was assigned to."""
        self._aliases.append((tensor, alias))

    def announce(self, written: Sequence[Tensor]) -> None:
        for tensor in written:
            if (constant := self._constants.pop(storage_id(tensor), None)) is not None:
                self._before_write(constant)

    def guard_views(self, results: Any) -> None:
        for tensor in results if isinstance(results, tuple | list) else (results,):
            if type(tensor) is Tensor and storage_id(tensor) in self._constants:
                self._change_class(tensor, _Guarded)

    def _change_class(self, tensor: Tensor, kind: type[Tensor]) -> None:
        if type(tensor) is Tensor:
            self._changed.append(tensor)
            tensor.__class__ = kind


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(version_of, tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else version_of(tensor) for tensor in tensors]


class _Watched(Tensor):
    """A watched tensor reports the use of `.data`. Its operations cost nothing extra."""

    __torch_function__ = nn.Parameter.__torch_function__

    @property
    def data(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.detach()
        with torch.inference_mode(False):  # or the alias would have no version
            alias: Tensor = _DATA.__get__(self)
        if watch := vars(_thread).get("watch"):
            watch.note_data(self, alias)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        _DATA.__set__(self, value)
        if watch := vars(_thread).get("watch"):
            watch.note_data(self, None)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


class _Guarded(Tensor):
    """A guarded tensor, or a view of one, announces a write before it happens."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        watch = None if torch.compiler.is_compiling() else vars(_thread).get("watch")
        with subclasses_disabled():
            if watch is None:
                return func(*args, **kwargs)
            watch.announce(_written_by(func, args, kwargs))
            if all(kind in (_Guarded, Tensor) for kind in types):
                results = func(*args, **kwargs)
                watch.guard_views(results)
                return results
            args, kwargs = map_tensors((args, kwargs), _unguarded)
        return func(*args, **kwargs)  # another class must have its turn

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def _unguarded(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if type(tensor) is _Guarded else tensor


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in _ASSIGNING or (name.endswith("_") and name[-2:] != "__") or kwargs.get("inplace"):
        return tensors_in(args[:1] or kwargs)
    if kwargs.get("max_norm") is not None:  # an embedding renormalises its table
        return tensors_in(args)
    return tensors_in(kwargs["out"]) if "out" in kwargs else []
