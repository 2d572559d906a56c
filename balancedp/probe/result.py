"""This module holds what the probes have shown about one kind of call.

A probe's size is counted in units of `multiple_of` samples.
"""

from dataclasses import dataclass, field, replace

from balancedp.batch.formula import ANYTHING, Formula, Scaling
from balancedp.batch.infer import merge
from balancedp.batch.rules import Join, Rule, Rules, output_name
from balancedp.batch.tree import Path
from balancedp.probe.advice import fails_on_a_few, unchecked, unknown_coefficient
from balancedp.request.request import Goal, OutputSpec

FULL_PROBE = 6  # units: pieces of 2 and 3, and each of them twice over
_MOST_EXCEPTIONS = 3


@dataclass(frozen=True)
class Observation:
    """An observation is what one probe saw."""

    outputs: Rules
    losses: Rules
    smallest: int
    scalars_in_module: bool
    gather: str | None = None  # why loss_fn must not run on pieces
    equal: str | None = None  # why the shards must be equal
    mixing: frozenset[str] = frozenset()  # the module's ops that could have mixed samples
    suspect: bool = False  # one of them ran along the batch, so other values may show more
    eventful: frozenset[int] = frozenset()  # the modules with such an op or a scalar, by position


@dataclass(frozen=True)
class ProbeResult:
    """A probe result is the evidence of all probes so far on how the pieces' results are joined."""

    outputs: Rules = field(default_factory=dict)
    losses: Rules = field(default_factory=dict)
    smallest: int | None = None  # samples in a piece; None until a probe has worked
    scalars_in_module: bool = False
    failure: str | None = None  # why no probe has worked
    gather: str | None = None  # why loss_fn must not run on pieces
    equal: str | None = None  # why the shards must be equal
    mixing: frozenset[str] = frozenset()  # the module's ops that probes have judged
    suspect: bool = False  # one of them ran along the batch
    eventful: frozenset[int] = frozenset()  # the modules with such an op or a scalar, by position
    eager: bool = False  # the compiler hides how the scalars are made
    alone_until: int = 0  # the call up to which the first device has no room for a split
    calls: int = 0
    probes: int = 0
    units: int = 0  # the most that a probe has had
    exceptions: int = 0  # calls on which an output that was always 0 was not, and no probe saw why

    def due(self, units: int) -> bool:
        """This says whether to probe a batch with this many units, since one batch can mislead."""
        if self.units < min(units, FULL_PROBE):
            return True
        joins = {rule.join for rule in (*self.outputs.values(), *self.losses.values())}
        suspect = self.suspect and self.equal is None
        if self.failure is None and joins <= {Join.ALONG, Join.ITEMS} and not suspect:
            return False
        call = self.calls + 1
        return call & (call - 1) == 0  # 2, 4, 8, ...

    def after(self, seen: Observation | str, units: int) -> "ProbeResult":
        """The new result adds one more probe's evidence, or the error that stopped it."""
        counted = replace(self, probes=self.probes + 1, units=max(self.units, units))
        if isinstance(seen, str):
            return counted if self.smallest is not None else replace(counted, failure=seen)
        return replace(
            counted,
            outputs=merge(self.outputs, seen.outputs),
            losses=merge(self.losses, seen.losses),
            smallest=seen.smallest,
            scalars_in_module=self.scalars_in_module or seen.scalars_in_module,
            failure=None,
            gather=self.gather or seen.gather,
            equal=self.equal or seen.equal,
            mixing=self.mixing | seen.mixing,
            suspect=self.suspect or seen.suspect,
            eventful=self.eventful | seen.eventful,
        )

    def with_those_of(self, other: "ProbeResult") -> "ProbeResult":
        """The new result has what both have shown. `other` has seen more samples."""
        gather, eager = self.gather or other.gather, self.eager or other.eager
        if other.smallest is None:
            failure = None if self.smallest else self.failure or other.failure
            return replace(self, failure=failure, gather=gather, eager=eager)
        seen = Observation(
            other.outputs,
            other.losses,
            other.smallest,
            other.scalars_in_module,
            gather,
            other.equal,
            other.mixing,
            other.suspect,
            other.eventful,
        )
        return replace(self.after(seen, other.units), probes=self.probes, eager=eager)

    def why_gathered(self) -> str | None:
        if self.gather is not None or self.failure is not None:
            return self.gather or "the probe failed"
        path = _unsettled(self.losses)
        if path is None and not _unchecked(self.outputs):  # else gathering would cure nothing
            path = next(iter(_unchecked(self.losses)), None)
        if path is None:
            return None
        return f"{output_name(path)} is not seen to be a mean or a sum over the samples"

    def cautions(self, goal: Goal) -> list[tuple[Path, str]]:
        """These are the scalars that are joined with no check of each call, and what to say."""
        found = _unchecked(self.spec(goal).rules)
        return [(path, unchecked(path, scaling)) for path, scaling in found.items()]

    def with_rule(self, goal: Goal, path: Path, rule: Rule) -> "ProbeResult":
        spec = self.spec(goal)
        rules = {**spec.rules, path: rule}
        return replace(self, losses=rules) if spec.loss_inside else replace(self, outputs=rules)

    def spec(self, goal: Goal) -> OutputSpec:
        inside = goal is Goal.LOSS and self.why_gathered() is None
        rules, mixing = self.losses if inside else self.outputs, None if self.equal else self.mixing
        return OutputSpec(rules, inside, self.scalars_in_module, self.eager, mixing, self.eventful)

    def doubt(self, goal: Goal) -> str | None:
        """A doubt says why the pieces' results cannot be joined into the whole batch's."""
        if self.failure is not None:
            return fails_on_a_few(self.failure)
        path = _unsettled(self.spec(goal).rules)
        return None if path is None else unknown_coefficient(path)

    def contradicted(
        self, goal: Goal, path: Path, *, draws: bool
    ) -> tuple["ProbeResult", "ProbeResult"]:
        """Real results broke a rule twice. The pair is for this call, and for later ones.

        A module that `draws` on the host may weigh each piece's terms by other numbers.
        """
        spec = self.spec(goal)
        broken = spec.rules.get(path, Rule(Join.COUPLED))
        drawn = draws and broken.join is Join.MEAN and not broken.stated and broken.formulas
        rule = Rule(Join.MEAN, unchecked=Scaling.CONSTANT) if drawn else _without_trust(broken)
        now = replace(self, eager=False).with_rule(goal, path, rule)
        rare = spec.rules.get(path) == Rule(Join.ZERO) and self.exceptions < _MOST_EXCEPTIONS
        return now, replace(self, exceptions=self.exceptions + 1) if rare else now


def _without_trust(broken: Rule) -> Rule:
    if broken.rows:  # rows that only seemed to be as many for each sample can still be concatenated
        return replace(broken, rows=0)
    if broken.stated and broken.formulas:
        return Rule(broken.join, stated=True)
    counts = broken.formulas[-1].counts if broken.formulas else ()
    if len(counts) > 1:  # no probe could tell them apart, and the pass did count the first
        formula = Formula("", Scaling.OPAQUE, ops=ANYTHING, counts=counts[:1])
        return Rule(Join.MEAN, unchecked=Scaling.OPAQUE).with_formula(formula)
    return Rule(Join.COUPLED)


def _unchecked(rules: Rules) -> dict[Path, Scaling]:
    return {path: rule.unchecked for path, rule in rules.items() if rule.unchecked is not None}


def _unsettled(rules: Rules) -> Path | None:
    return next((path for path, rule in rules.items() if not rule.settled), None)
