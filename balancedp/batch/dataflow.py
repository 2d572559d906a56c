"""This module follows a probe's tensors, to see what each of its scalars depends on."""

import contextlib
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from balancedp._torch_compat import has_storage
from balancedp.batch.mixing import read_of
from balancedp.batch.ops import (
    ALONG_A_DIMENSION,
    ARITHMETIC,
    REARRANGING,
    dimensions,
    identify,
    pairs_rows,
)
from balancedp.batch.tracing import ScalarOp, ScalarTracer

SAMPLES, PARAMS, DRAWS = "samples", "params", "draws"
UNCOUNTED = "uncounted"  # smoothing gives a loss to labels that weigh nothing
# Besides those, a source may be a position in `DataflowTracer.suspects`.
Sources = frozenset[Hashable]
_ONLY_FIRST = frozenset({"copy", "expand_as", "reshape_as"})  # the others lend a shape or a type


class LocatingTracer(ScalarTracer):
    """This tracer also finds the modules that make a scalar or may mix samples."""

    def __init__(self) -> None:
        super().__init__()
        self.eventful: set[int] = set()  # their ids

    def _run(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        before = self._notes()
        result = super()._run(func, args, kwargs)
        self._locate(before)
        return result

    def _note_scalar(self, *args: Any) -> None:
        before = self._notes()
        super()._note_scalar(*args)
        self._locate(before)

    def _notes(self) -> int:
        return len(self.records) + len(self.columns) + len(self.mixing)

    def _locate(self, before: int) -> None:
        # The compiler cannot follow a walk up the stack.
        if self._notes() > before and not torch.compiler.is_compiling():
            self.eventful.update(_running_modules())


class DataflowTracer(LocatingTracer):
    """This tracer also knows each tensor's sources. It is too slow for a real pass."""

    def __init__(self) -> None:
        super().__init__()
        # Ops that may mix samples, with the lengths that they ran along. A scalar that was spread
        # over a tensor has none.
        self.suspects: list[tuple[str, tuple[int, ...]]] = []
        self.reads: set[str] = set()
        self.rearranges = False  # the samples, or something made of them
        self.reuses = False  # a loss took a scalar that the module had made
        self._sources = weakref.WeakKeyDictionary[torch.UntypedStorage, Sources]()
        self._recorded: dict[int, Sources] = {}  # by a record's id, as of that moment

    def mark(self, tensors: Iterable[Tensor], *sources: str) -> None:
        for tensor in filter(has_storage, tensors):
            self._sources[tensor.untyped_storage()] = self.sources(tensor).union(sources)

    def sources(self, tensor: Tensor) -> Sources:
        if not has_storage(tensor):
            return frozenset({SAMPLES})
        return self._sources.get(tensor.untyped_storage(), frozenset())

    def sources_of_record(self, record: object) -> Sources:
        return self._recorded[id(record)]

    def _is_eventful(self, func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
        return True

    def _run(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op, in_place, _ = identify(func)
        inputs = _tensors([*args, *kwargs.values()])
        used = [] if op == "fresh" else inputs[:1] if op in _ONLY_FIRST else inputs
        found = frozenset[Hashable]().union(*map(self.sources, used))
        records, columns, mixing = len(self.records), len(self.columns), len(self.mixing)
        scalars = [t for t in inputs if op in ARITHMETIC and self._any_traced([t])]
        scalars += self.behind_numbers(args) if op in ARITHMETIC else []
        if args and (column := self.column_behind(op, args[0])) is not None:
            found = self.sources_of_record(column) if len(args) + len(kwargs) == 1 else found
        if getattr(func, "__name__", "").startswith(("rand", "bernoulli", "uniform")):
            found |= {DRAWS}
        result = super()._run(func, args, kwargs)
        self.rearranges |= op in REARRANGING and SAMPLES in found
        self.reads.update(filter(None, [read_of(op, result)]))
        if (
            kwargs.get("label_smoothing")
            and (w := kwargs.get("weight")) is not None
            and not w.all()
        ):
            found |= {UNCOUNTED}
        made = *self.records[records:], *self.columns[columns:]
        self._recorded.update({id(record): found for record in made})
        if op in ALONG_A_DIMENSION and SAMPLES in found and (dims := dimensions(op, args, kwargs)):
            found |= {len(self.suspects)}
            self.suspects.append((op, tuple(args[0].shape[dim] for dim in dims)))
        elif pairs_rows(op, args) and all(SAMPLES in self.sources(t) for t in inputs):
            found |= {len(self.suspects)}
            self.suspects.append((op, (args[1].shape[1],)))
        elif len(self.mixing) > mixing and any(SAMPLES in self.sources(t) for t in scalars):
            found |= {len(self.suspects)}
            self.suspects.append((op, ()))
        given = {id(t.untyped_storage()) for t in inputs if has_storage(t)}
        written = args[0] if in_place else result
        for tensor in filter(has_storage, _tensors([written]) if found else ()):
            storage = tensor.untyped_storage()
            if in_place or "out" in kwargs or id(storage) not in given:
                self._sources[storage] = found | self.sources(tensor)
        return result

    @contextlib.contextmanager
    def anew_unless_used(self, *, used: bool) -> Iterator[None]:
        """Afterwards the earlier records are gone, unless they are `used` or were used inside."""
        records, columns, mixing = len(self.records), len(self.columns), len(self.mixing)
        earlier = {id(record.result) for record in self.records}
        yield
        later = [record for record in self.records[records:] if isinstance(record, ScalarOp)]
        self.reuses = any(id(arg) in earlier for record in later for arg in record.args)
        if not (used or self.reuses):
            del self.records[:records], self.columns[:columns], self.mixing[:mixing]
            self._ids, self._indexed = set(), 0


def _running_modules() -> Iterator[int]:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            yield from [id(owner)] * isinstance(owner, torch.nn.Module)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        items = value if isinstance(value, list | tuple) else [value]
        found += [item for item in items if isinstance(item, Tensor)]
    return found
