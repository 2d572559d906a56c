"""This module derives a scalar's formula from its expressions on two pieces and their union."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from balancedp.batch.dataflow import DRAWS, PARAMS, SAMPLES, UNCOUNTED, DataflowTracer, Sources
from balancedp.batch.expression import NUMBER, TENSOR, CountKey, Expression, Expressions
from balancedp.batch.formula import ANYTHING, Formula, Scaling
from balancedp.batch.tracing import READ_ZERO

CONSTANT, SUM, MEAN, PADDED, INVERSE, OPAQUE, COUPLED = Scaling
_LOOP = 4  # this many like terms in a row are taken for a loop, whose length may change
_Three = Sequence[Expression]


class Derivation:
    """A derivation compares the three passes, part by part."""

    def __init__(self, tracers: Sequence[DataflowTracer], tolerance: float, noise: float) -> None:
        """`noise` is how far what the module computes may differ between passes."""
        self._noise = noise
        self._tracers, self._tolerance, self._scale = tracers, tolerance, 0.0
        self.expressions = [Expressions(tracer) for tracer in tracers]
        self._mixing = self._mixing_suspects()

    @property
    def may_mix(self) -> bool:
        """This is true if some op ran along the batch, whatever came of it."""
        return any(found is COUPLED for key, found in self._mixing.items() if key != UNCOUNTED)

    def formula(self, values: Sequence[Tensor]) -> Formula:
        whole = _float(values[2])
        self._scale = abs(whole) / 20 if math.isfinite(whole) else 0.0
        found = self._derive([e.of(v) for e, v in zip(self.expressions, values, strict=True)])
        has_empty_piece = (
            not all(map(_float, values))
            and READ_ZERO in self._tracers[1].mixing + self._tracers[0].mixing
        )
        if found.scaling is SUM and has_empty_piece:  # its terms may have been divided by the count
            found = replace(found, scaling=OPAQUE)
        if found.scaling in (PADDED, INVERSE):
            found = replace(found, scaling=COUPLED)
        return replace(found, mixing=frozenset().union(*(t.mixing for t in self._tracers)))

    def counts(self) -> dict[CountKey, list[float]]:
        """These totals could be a denominator: they add up, and no parameter went into them."""
        found = {}
        for key, total in self.expressions[2].totals.items():
            sources = self._sources(total)
            counts_samples = key[1] == "labels" or (SAMPLES in sources and PARAMS not in sources)
            if counts_samples and all(key in each.totals for each in self.expressions):
                first, second, union = (_float(each.counted(key)) for each in self.expressions)
                if min(first, second) >= 0 and self._near(first + second, union, 0):
                    found[key] = [first, second]
        return found

    def _derive(self, three: _Three) -> Formula:
        union = three[2]
        if any(each.op != union.op for each in three):
            return self._loop(three)
        if union.reduction is not None:
            return Formula(union.op, self._reduction(three))
        if union.op in (NUMBER, TENSOR):
            scaling = self._leaf(three)
            frozen = (union.op, scaling) == (TENSOR, CONSTANT) and self._is_zero(union)
            return Formula(union.op, scaling, frozen=frozen)
        if any(len(each.operands) != len(union.operands) for each in three):
            return self._loop(three)
        columns = list(zip(*(each.operands for each in three), strict=True))
        for k, column in enumerate(columns if union.op == "mul" else ()):
            if all(each.op == NUMBER and each.value == 0 for each in column):  # a term that is off
                parts = [Formula("", CONSTANT, ops=ANYTHING)] * 2
                parts[k] = Formula(NUMBER, CONSTANT, bounds=(0, 0))
                return Formula("mul", CONSTANT, tuple(parts))
        made = Formula(union.op, CONSTANT, tuple(map(self._derive, columns)))
        if union.op == "div" and all(e.op == NUMBER and e.value == 0 for e in columns[1]):
            made = replace(made, operands=(made.operands[0], Formula(NUMBER, SUM)))  # a count
        elif union.op == "div" and made.operands[1].scaling is CONSTANT:
            made = self._with_checked_divisor(made, union.operands[1])
        scalings = [part.scaling for part in made.operands]
        if made.scaling is COUPLED or set(scalings) == {CONSTANT}:
            return made
        if union.op == "add" and OPAQUE in scalings and (loop := self._loop(three)).scaling is SUM:
            return loop
        return _combined(made, union)

    def _with_checked_divisor(self, made: Formula, divisor: Expression) -> Formula:
        """`max(count, 1)` and `count + 1e-8` seem constant where there is nothing to count."""
        if divisor.op != NUMBER or abs(divisor.value) > 1:
            return made
        if READ_ZERO in self._tracers[2].mixing:
            return replace(made, scaling=COUPLED)
        return replace(made, operands=(made.operands[0], replace(made.operands[1], bounds=(-1, 1))))

    def _is_zero(self, leaf: Expression) -> bool:
        """Such a tensor stands in for a term that may start later."""
        return not (_float(leaf.value) or self._sources(leaf) or leaf.value.requires_grad)

    def _leaf(self, three: _Three) -> Scaling:
        union = three[2]
        if union.op == TENSOR and (mixed := self._mixed(union)):
            return mixed
        from_samples = union.op == TENSOR and SAMPLES in self._sources(union)
        if any(isinstance(e.value, Tensor) and e.value.numel() != 1 for e in three):
            return OPAQUE
        a, b, whole = (_float(each.value) for each in three)
        same = a == b == whole if union.op == NUMBER else self._same(a, b, whole)
        if same:
            return OPAQUE if from_samples else CONSTANT
        if union.op == TENSOR:  # beside an empty piece, a mean adds up too
            return SUM if a and b and self._near(a + b, whole, 0) else OPAQUE
        exact = all(float(each).is_integer() for each in (a, b, whole))
        if a + b == whole or (not exact and self._near(a + b, whole, 0, 1e-5)):
            return SUM
        return INVERSE if a and b and whole and self._near(1 / a + 1 / b, 1 / whole, 0) else COUPLED

    def _reduction(self, three: _Three) -> Scaling:
        union, records = three[2], [each.reduction for each in three if each.reduction]
        a, b, whole = (_float(each.value) for each in three)
        sizes, from_samples = [record.size for record in records], SAMPLES in self._sources(union)
        grows = len(set(sizes)) > 1 or not sizes[0]
        if not (from_samples or grows) and self._same(a, b, whole):
            return CONSTANT
        if mixed := self._mixed(union):
            return mixed
        if not grows or records[2].op not in ("sum", "mean"):
            return OPAQUE
        if records[2].op == "sum":
            # A kernel that the tracer cannot see may have divided it.
            hidden = not ((a and b) or from_samples or DRAWS in self._sources(union))
            return (
                SUM
                if self._near(a + b, whole, max(abs(a), abs(b)), self._noise) and not hidden
                else OPAQUE
            )
        first, second, total = (_float(each.count()[1]) for each in three)
        if not self._near(first + second, total, 0):
            return OPAQUE
        pieces = [(value, count) for value, count in ((a, first), (b, second)) if count]
        mean = sum(value * count / total for value, count in pieces)
        scale = max((abs(value) for value, _ in pieces), default=0.0)
        return MEAN if self._near(mean, whole, scale, self._noise) else OPAQUE

    def _loop(self, three: _Three) -> Formula:
        """A loop over samples or chunks has other terms in each pass, so only its total counts."""
        ops = frozenset(part.op for each in three for part in each.walk())
        mixed = [
            self._mixed(part) for part in three[2].walk() if part.reduction or part.op == TENSOR
        ]
        terms = [term for term in three[2].operands if term.op != NUMBER]
        alike = len({frozenset(part.op for part in term.walk()) for term in terms}) == 1
        a, b, whole = (_float(each.value) for each in three)
        scaling = COUPLED if COUPLED in mixed else OPAQUE
        if three[2].op == "add" and alike and not any(mixed):
            scaling = SUM if self._near(a + b, whole, max(abs(a), abs(b))) else OPAQUE
        return Formula("", scaling, ops=ops)

    def _sources(self, expression: Expression) -> Sources:
        tracer = self._tracers[2]
        if expression.reduction is not None:
            return tracer.sources_of_record(expression.reduction)
        return tracer.sources(expression.value)

    def _mixed(self, expression: Expression) -> Scaling | None:
        found = {self._mixing.get(source) for source in self._sources(expression)}
        return COUPLED if COUPLED in found else OPAQUE if OPAQUE in found else None

    def _mixing_suspects(self) -> dict[Any, Scaling]:
        """An op mixes samples if it ran along a dimension that grows with the batch."""
        lists = [tracer.suspects for tracer in self._tracers]
        found: dict[Any, Scaling] = {UNCOUNTED: COUPLED}
        for k, ((op, first), (_, second), (_, union)) in enumerate(zip(*lists, strict=False)):
            if any(a and b and a + b == u for a, b, u in zip(first, second, union, strict=False)):
                found[k] = COUPLED
            elif not union and len(set(map(len, lists))) == 1:  # a loop over samples has more
                found[k] = OPAQUE if op in ("mul", "div") else COUPLED
        return found

    def _same(self, a: float, b: float, whole: float) -> bool:
        return self._near(a, whole, 0, 1e-6) and self._near(b, whole, 0, 1e-6)

    def _near(self, actual: float, expected: float, scale: float, least: float = 0.0) -> bool:
        """Values that are not finite say nothing against a formula."""
        scale = max(scale, self._scale) if scale else 0.0
        allowed = max(self._tolerance, least) * max(scale, abs(expected))
        return not math.isfinite(expected) or abs(actual - expected) <= allowed


def approximation(formula: Formula) -> Formula | None:
    """The result keeps a scalar's means exact, and averages the terms beside them as stock would.

    It is None if the scalar has no such means.
    """
    scalings = [part.scaling for part in formula.operands]
    if formula.op == "add" and MEAN in scalings and SUM not in scalings:
        averaged = Formula("", CONSTANT, ops=ANYTHING)
        parts = [
            p if p.scaling in (MEAN, CONSTANT) else replace(averaged, repeats=p.repeats)
            for p in formula.operands
        ]
        return replace(formula, scaling=MEAN, operands=tuple(parts))
    if formula.op in ("mul", "div") and scalings[1:] == [CONSTANT]:
        inner = approximation(formula.operands[0])
        return inner and replace(formula, scaling=MEAN, operands=(inner, formula.operands[1]))
    return None


def _combined(made: Formula, expression: Expression) -> Formula:
    """The result has the scaling that follows from the operands'. Not all of those are constant."""
    op, scalings = made.op, [part.scaling for part in made.operands]
    varying = [scaling for scaling in scalings if scaling is not CONSTANT]
    kinds, scaling = set(varying), COUPLED
    if (
        op in ("add", "maximum")
        and CONSTANT in scalings
        and (kinds == {SUM} or varying == [PADDED])
    ):
        return _padded(made, expression)
    if op == "add":
        whole = kinds == {MEAN} or set(scalings) == {SUM} or varying == [OPAQUE]
        scaling = varying[0] if whole else COUPLED
        made = replace(made, operands=_with_loops(made.operands))
    elif varying in ([SUM], [MEAN], [OPAQUE]):
        linear = op == "mul" or (op in ("div", "nan_to_num") and scalings[0] is not CONSTANT)
        scaling = varying[0] if linear and len(scalings) <= 1 + (op != "nan_to_num") else COUPLED
    elif (op == "div" and scalings in ([SUM, SUM], [SUM, PADDED])) or (
        op == "mul" and kinds == {SUM, INVERSE}
    ):
        scaling = MEAN
    return replace(made, scaling=scaling)


def _padded(made: Formula, expression: Expression) -> Formula:
    pairs = list(zip(made.operands, expression.operands, strict=True))
    inner = next(part for part, _ in pairs if part.scaling is not CONSTANT)
    constants = [(part, each) for part, each in pairs if part.scaling is CONSTANT]
    if any(part.op not in (NUMBER, TENSOR) and not _is_off(part) for part, _ in constants):
        return replace(made, scaling=COUPLED)  # a penalty, which will change
    amount = sum(_float(each.value) for part, each in constants if not _is_off(part))
    if made.op == "maximum":
        floor, offset = max(inner.floor, amount), inner.offset
    else:
        floor, offset = inner.floor and inner.floor + amount, inner.offset + amount
    scaling = PADDED if floor or offset else SUM  # Python's `sum` starts with a 0
    fixed = [
        replace(part, bounds=(each.value,) * 2)
        if (part.op, part.scaling) == (NUMBER, CONSTANT)
        else part
        for part, each in pairs
    ]
    return replace(made, scaling=scaling, operands=_with_loops(fixed), floor=floor, offset=offset)


def _is_off(term: Formula) -> bool:
    return term.op == "mul" and any(factor.bounds == (0, 0) for factor in term.operands)


def _with_loops(terms: Sequence[Formula]) -> tuple[Formula, ...]:
    runs = [(term, len(list(run))) for term, run in itertools.groupby(terms)]
    kept = ([replace(term, repeats=True)] if n >= _LOOP else [term] * n for term, n in runs)
    return tuple(itertools.chain.from_iterable(kept))


def _float(value: Any) -> float:
    if isinstance(value, Tensor):
        return float(value.detach().real.double().sum())
    return float(value)
