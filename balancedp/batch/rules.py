"""This module defines the rules by which each of a call's results is joined from its pieces."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch import Tensor

from balancedp.batch.counting import Basis
from balancedp.batch.denominators import Denominator
from balancedp.batch.formula import Formula, Reading, Scaling
from balancedp.batch.graph import nodes_behind
from balancedp.batch.tree import Path, dotted, parts

T = TypeVar("T")


class Join(enum.Enum):
    """A join is the way in which the pieces' values of one output make the whole batch's."""

    ALONG = enum.auto()  # a tensor that grows with the batch
    ITEMS = enum.auto()  # a list that grows with the batch
    MEAN = enum.auto()
    SUM = enum.auto()
    CONSTANT = enum.auto()  # an integer tensor that has been the same on every piece
    ZERO = enum.auto()  # it has only been 0, which is both a sum and a mean
    UNCLEAR = enum.auto()  # these samples could not tell; others may
    COUPLED = enum.auto()  # it cannot be had from pieces


class Count(enum.Enum):
    """A count is what a mean is weighted by."""

    SAMPLES = enum.auto()
    TRACED = enum.auto()  # what each pass really divided by
    USER = enum.auto()


@dataclass(frozen=True)
class Rule:
    """A rule says how one output is joined."""

    join: Join
    dim: int = 0
    count: Count = Count.SAMPLES
    formulas: tuple[Formula, ...] = ()  # each pass's scalar must have one of these forms
    apart: bool = False  # its denominators differ, so each piece gives a term for each
    unchecked: Scaling | None = None  # why only the probes speak for it
    partial: bool = False  # the pieces are one rank's, so their result is to be joined again
    rows: float = 0  # along `dim` for each sample; 0 where it varies
    stated: bool = False

    @property
    def settled(self) -> bool:
        return self.join not in (Join.UNCLEAR, Join.COUPLED)

    def with_formula(self, formula: Formula | None) -> "Rule":
        if formula is None:
            return self
        count = Count.TRACED if self.join is Join.MEAN else self.count
        return replace(self, count=count, formulas=(formula,))


Rules = dict[Path, Rule]


@dataclass
class Piece:
    """A piece is one micro-batch, with what its pass returned."""

    device_index: int  # in the device list
    start: int
    size: int
    value: Any
    readings: dict[Path, Reading] = field(default_factory=dict)  # of scalars that fit a formula
    user_counts: dict[Path, float] = field(default_factory=dict)
    external: bool = False  # loss_fn used a trainable tensor that is no part of a replica
    batch: int = 0  # in a window
    # A whole batch shows its own rules. Each scalar has its basis, and is `mixed` or `opaque`.
    rules: Rules = field(default_factory=dict)
    counted: dict[Path, tuple[Basis, bool, bool]] = field(default_factory=dict)
    denominators: dict[Path, tuple[Denominator, ...]] = field(default_factory=dict)  # if several
    eventful: frozenset[int] = frozenset()  # modules that the tracer must not skip, by position


class OutputMismatchError(Exception):
    """This error says that the pieces' results contradict the rules.

    `piece` is the one that shows it, if one does.
    """

    def __init__(self, path: Path, piece: Piece | None = None) -> None:
        super().__init__(path)
        self.path = path
        self.samples = None if piece is None else range(piece.start, piece.start + piece.size)


class DisproportionError(OutputMismatchError):
    """This error says that a scalar's denominators need coefficients of their own."""


def for_output(option: T | Mapping[Any, T], path: Path) -> T | None:
    """This picks one output's entry of `reduction` or `loss_count`. A lone scalar is "loss"."""
    if not isinstance(option, Mapping):
        return option
    keys = (dotted(path), path[-1], path[0]) if path else ("loss", 0)
    return next((option[key] for key in keys if key in option), None)


def output_name(path: Path) -> str:
    return f"output {dotted(path)!r}" if path else "the output"


def find_loss(result: Any, source: str) -> tuple[Path, Tensor]:
    """The loss in what `source` returned is a scalar, `["loss"]`, `.loss` or an item."""
    path: Path = ()
    loss = result
    contents = parts(result)
    if contents is not None:
        key = "loss" if "loss" in contents else next(iter(contents), None)
        if key != "loss" and contents and isinstance(result, tuple | list):
            key = _loss_among(contents)
        if key == "loss" or (contents and isinstance(result, tuple | list)):
            path, loss = (key,), contents[key]
    elif not isinstance(result, Tensor):
        path, loss = ("loss",), getattr(result, "loss", result)
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return path, loss
    found = f"a {type(loss).__name__}"
    if isinstance(loss, Tensor):
        found = f"a tensor of shape {tuple(loss.shape)}"
    elif isinstance(loss, Mapping):
        found += f" with keys {list(loss)}"
    fix = "Return one" if source == "loss_fn" else "Pass loss_fn= to the wrapper, or return one"
    raise ValueError(
        f"forward_backward needs a scalar loss, but {source} returned {found}. {fix}: by itself, "
        'as ["loss"] or .loss, or in a tuple, as its first item or its only scalar.'
    )


def _loss_among(items: dict[Any, Any]) -> Any:
    """It is the first item or, as in `(logits, loss)`, the only scalar."""
    key, first = next(iter(items.items()))
    tensors = ((k, t) for k, t in items.items() if isinstance(t, Tensor))
    scalars = [k for k, t in tensors if not t.dim() and t.is_floating_point()]
    if len(scalars) != 1:
        return key
    if isinstance(first, Tensor) and first.numel() == 1 and first.dim() < 2:
        # It may be one sample's logit, which the loss is then made from.
        made_from = first.grad_fn is not None and first.grad_fn in nodes_behind([items[scalars[0]]])
        return scalars[0] if made_from else key
    return scalars[0]
