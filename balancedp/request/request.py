"""This module says what one call asks for, and runs one pass of it over one piece."""

import contextlib
import enum
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from balancedp._torch_compat import let_modes_see_cross_entropy
from balancedp.batch.dataflow import LocatingTracer
from balancedp.batch.expression import Expressions
from balancedp.batch.formula import read
from balancedp.batch.graph import leaves_behind
from balancedp.batch.merge import Merge
from balancedp.batch.mixing import MixingWatch
from balancedp.batch.padding import Padding
from balancedp.batch.rules import Count, Piece, Rules, find_loss, for_output
from balancedp.batch.split import Batch, Leaves
from balancedp.batch.tracing import ScalarTracer
from balancedp.batch.tree import Path, tensors_in, transform
from balancedp.batch.window import WholeBatch
from balancedp.comm.fetched_weight import FetchedWeight
from balancedp.comm.tensor_list import TensorList
from balancedp.hardware.memory import is_out_of_memory
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.request.caller import CallerState
from balancedp.request.counts import count_scalars
from balancedp.request.fetched import fetched_positions
from balancedp.request.quiet_layers import eventful_positions, quiet_layers, untraced
from balancedp.request.scaling import ScaleLoss
from balancedp.request.settings import Settings


class Goal(enum.Enum):
    """A goal says which result the caller wants."""

    OUTPUT = enum.auto()  # the module's output
    LOSS = enum.auto()  # what loss_fn makes of it
    OWN_LOSS = enum.auto()  # the loss in it


@dataclass(frozen=True)
class OutputSpec:
    """A spec says what each piece computes, and how the results are joined."""

    rules: Rules
    loss_inside: bool
    scalars_in_module: bool = False
    eager: bool = False  # the compiler hides how the scalars are made
    mixing: frozenset[str] | None = None  # any other op that may mix samples calls for a probe
    eventful: frozenset[int] = frozenset()  # the modules that every piece must trace
    counts_itself: bool = False  # each pass shows its own rules, since no probe can cut its batch
    partial: bool = False  # and those are for one rank's part of the whole

    @cached_property
    def traced(self) -> bool:
        return any(rule.formulas for rule in self.rules.values())


@dataclass(frozen=True)
class Request:
    """A request is one call of the wrapper, with the module, the batch and the caller's state."""

    settings: Settings
    snapshot: ModuleSnapshot
    batch: Batch
    caller: CallerState
    goal: Goal
    scale_loss: ScaleLoss | None  # only in forward_backward
    ambient: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    window: tuple[WholeBatch, ...] = ()  # in forward_backward_many; `batch` is then its largest
    paddings: tuple[Padding, ...] = ()  # with trim_padding, one for each batch
    whole: WholeBatch | None = None  # `batch`, where this is one pass's view of a window
    merge: Merge | None = None  # where `batch` is made of all of a window's batches
    why_whole: str | None = None  # why it is not, in spite of trim_padding

    @property
    def size(self) -> int:
        """This is the number of samples in all of the call's batches."""
        return sum(max(each.rows, 1) for each in self.window) if self.window else self.batch.size

    def for_batch(self, position: int) -> "Request":
        """The result is a call with one of the window's batches, as a single sample."""
        whole, paddings = self.window[position], self.paddings[position : position + 1]
        return replace(self, batch=whole.batch, window=(), paddings=paddings, whole=whole)

    def cuttable(self, position: int) -> Batch:
        """This is one of the window's batches, with its samples found if it has any."""
        return self.window[position].parsed(self.settings.dim)

    @property
    def synchronised(self) -> bool:
        return self.settings.sync_batchnorm and self.snapshot.batch_norm and not self.window

    @cached_property
    def fetched(self) -> frozenset[int]:
        """These are the positions of the parameters that are fetched for each use."""
        if not self.settings.pool_memory:
            return frozenset()
        return self.snapshot.params.kept("fetched", partial(fetched_positions, self.snapshot))

    @cached_property
    def copied(self) -> TensorList:
        """These are the other parameters, of which each device gets a copy."""
        params = self.snapshot.params
        if not self.fetched:
            return params
        return params.part(tuple(k for k in range(len(params)) if k not in self.fetched))

    @cached_property
    def sample_size(self) -> float:
        return sum(self.batch.sample_shape()) or 1.0

    def signature(self) -> Hashable:
        """Calls with the same signature are taken to behave alike."""
        form = bool(self.window), self.merge is not None
        mode = self.goal, form, self.caller.grad, self.caller.precision
        return mode, self.snapshot.signature(), self.batch.signature()

    def forward(self, module: Callable[..., Any], leaves: Leaves) -> tuple[Any, list[Any]]:
        """This returns the module's result, and the arguments that follow it in loss_fn's call."""
        args, kwargs = self.batch.arguments(leaves)
        target = [kwargs.pop("target")] if self.goal is Goal.LOSS and "target" in kwargs else []
        output = module(*args, **kwargs)
        return find_loss(output, "the module")[1] if self.goal is Goal.OWN_LOSS else output, target

    def user_count(self, leaves: Leaves, path: Path) -> float | None:
        """The count is what `loss_count` says of one output."""
        count_terms = for_output(self.settings.loss_count, path)
        if count_terms is None:
            return None
        args, kwargs = self.batch.arguments(leaves)
        try:
            given = count_terms(*args, **kwargs)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise BadCountError(
                f"loss_count raised {type(error).__name__}: {error}. It is called with a piece's "
                f"arguments: {len(args)} by position, and the keywords {list(kwargs)}."
            ) from error
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            count = float(given.detach() if isinstance(given, Tensor) else given)
            if math.isfinite(count) and count >= 0:
                return count
        raise BadCountError(
            f"loss_count must return one finite number that is not negative, got {given!r}. "
            "Return how many terms the piece's mean runs over."
        )

    def run(
        self, spec: OutputSpec, replica: Replica | ModuleSnapshot, leaves: Leaves, piece: Piece
    ) -> None:
        """This pass fills in `piece`. Given a snapshot, it runs the module itself."""
        for path, rule in spec.rules.items():
            if rule.count is Count.USER:  # first, since forward may change its arguments
                piece.user_counts[path] = self.user_count(leaves, path) or 0.0
        traced = spec.traced or spec.counts_itself
        # Forward may change its arguments, and what it returns is not known yet.
        given: Any = self._user_counts(leaves) if spec.counts_itself else {}
        if traced and self.snapshot.compiled:
            let_modes_see_cross_entropy()
        locates = spec.counts_itself and not (piece.start or self.snapshot.compiled)
        tracer, idle = LocatingTracer() if locates else ScalarTracer(), contextlib.nullcontext()
        traces_module = spec.counts_itself or (spec.traced and spec.scalars_in_module)
        watch = MixingWatch() if not traces_module and self._is_watched(spec, piece) else None
        with self.caller.autocast(), self.ambient():
            quiet = self._quiet_layers(spec, replica) if traces_module else []
            skipped = quiet if piece.start else []
            with tracer if traces_module else watch or idle, untraced(tracer, skipped):
                piece.value, target = self.forward(replica.module, leaves)
            if spec.loss_inside:
                inner = [t.grad_fn for t in tensors_in([piece.value, target], result=True)]
                with tracer if traced else idle:
                    piece.value = _call_loss(replica.loss_fn, piece.value, target, spec)
                if self.scale_loss is not None:
                    roots = tensors_in(piece.value, result=True)
                    # In a window, a leaf is the 0 of a batch that has no labels.
                    roots = [t for t in roots if t.grad_fn or not spec.counts_itself]
                    behind = leaves_behind(roots, until=inner)
                    found = {
                        id(t) for t in behind if t.numel() and not isinstance(t, FetchedWeight)
                    }
                    piece.external = bool(found and found.difference(map(id, replica.params)))
        if watch is not None:
            watch.check(spec.mixing or (), range(piece.size))
        if spec.traced:
            read_scalars(spec.rules, tracer, piece)
        if self.whole is not None and spec.counts_itself:
            seen = count_scalars(
                self.settings, self.whole, tracer, piece, partial(for_output, given)
            )
            if isinstance(tracer, LocatingTracer):
                seen = tracer.eventful.isdisjoint(map(id, quiet))
                if not spec.eventful:
                    piece.eventful = eventful_positions(replica.modules, tracer.eventful)
            if quiet and not seen:  # no layer is skipped again
                piece.eventful = frozenset(range(len(replica.modules)))

    def _user_counts(self, leaves: Leaves) -> Any:
        option = self.settings.loss_count
        if isinstance(option, Mapping):
            return {key: self.user_count(leaves, (key,)) for key in option}
        return self.user_count(leaves, ())

    def _quiet_layers(self, spec: OutputSpec, replica: Replica | ModuleSnapshot) -> list[nn.Module]:
        snapshot = self.snapshot
        if not (spec.eventful and isinstance(replica, Replica)) or snapshot.compiled:
            return []
        find = partial(quiet_layers, snapshot, spec.eventful)
        return [replica.modules[k] for k in snapshot.params.kept(("quiet", spec.eventful), find)]

    def _is_watched(self, spec: OutputSpec, piece: Piece) -> bool:
        """One piece speaks for all. In evaluation, a mode would switch torch's fast paths off."""
        is_first = piece.start == 0 and (piece.size < self.batch.size or self.merge is not None)
        return (
            spec.mixing is not None and is_first and self.caller.grad and not self.snapshot.compiled
        )


def read_scalars(rules: Rules, tracer: ScalarTracer, piece: Piece) -> None:
    """Each scalar that fits its rule gets a reading, and the value that goes with that."""
    expressions = Expressions(tracer)

    def visit(path: Path, leaf: Any) -> Any:
        rule = rules.get(path)
        if rule is None or not rule.formulas or not isinstance(leaf, Tensor):
            return leaf
        found = read(rule.formulas, leaf, expressions, tracer.mixing, piece.size, apart=rule.apart)
        if found is not None:
            piece.readings[path], leaf = found
        return leaf

    piece.value = transform(piece.value, visit, result=True)


def _call_loss(loss_fn: Any, output: Any, target: list[Any], spec: OutputSpec) -> Any:
    try:
        return loss_fn(output, *target)
    except RuntimeError as error:
        if spec.rules and "same device" in str(error):
            raise LossDeviceError from None
        raise


class LossDeviceError(Exception):
    """This error means that loss_fn holds a tensor on one device only.

    It may do so when it runs on the gathered outputs.
    """


class BadCountError(ValueError):
    """This error is the user's mistake, which the probe must not take for a trait of the loss."""
