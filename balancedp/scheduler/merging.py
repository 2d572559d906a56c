"""This module decides whether a window's merged batch is known to give the window's own result."""

from dataclasses import replace

from balancedp.batch.expression import NUMBER
from balancedp.batch.formula import Formula
from balancedp.batch.merge import UnmergeableError
from balancedp.batch.rules import Join
from balancedp.planning.plan import Granularity
from balancedp.probe.result import ProbeResult
from balancedp.probe.side_effects import SideEffects
from balancedp.request.counts import is_divided
from balancedp.request.request import Request
from balancedp.scheduler.dealing import Dealer
from balancedp.scheduler.schedule import Schedule, Strategy, can_fuse
from balancedp.scheduler.trimming import trimmed_schedule, why_untrimmed

_FORGIVEN = 16  # merged windows, after which earlier failures no longer count
_NOT_PADDING = "the columns that would make them equally long are not known to be padding"
CHANGES_MODULE = "forward changes the module, which could keep a trace of the added padding"


class MergeBackoff:
    """A backoff tries merging ever more rarely while it fails: in windows 1, 2, 4, 8 and so on."""

    def __init__(self) -> None:
        self._failures = self._skips = self._merged = 0  # the last is since the latest failure
        self._why = ""

    @property
    def why_waiting(self) -> str | None:
        """This is None when another try is due."""
        return f"in an earlier window, {self._why}" if self._skips else None

    def failed(self, why: str) -> None:
        self._why = why
        self._failures = 1 + self._failures * (self._merged < _FORGIVEN)
        self._skips, self._merged = 2 ** (self._failures - 1) - 1, 0

    def passed(self, request: Request) -> None:
        """This follows any other call that has succeeded."""
        self._merged += request.merge is not None
        self._skips -= bool(request.window and self._skips)


def merged_schedule(dealer: Dealer, effects: SideEffects) -> Schedule:
    """The batch is trimmed like any other. Any doubt raises `UnmergeableError`."""
    request, prober = dealer.request, dealer.prober
    (padding,), merge = request.paddings, request.merge
    assert merge is not None
    if not merge.only_pads(padding, padding.followers):
        raise UnmergeableError(_NOT_PADDING)
    probed = prober.current()
    if probed.failure is not None:
        raise UnmergeableError(f"as one batch they raise {probed.failure}")
    if not _is_checked_sum(request, probed):
        raise UnmergeableError("a result is not seen to be a mean or a sum of independent samples")
    if effects.written or effects.written_buffers:
        raise UnmergeableError(CHANGES_MODULE)
    spec = probed.spec(request.goal)
    rules = prober.trim_rules(padding, spec.loss_inside)
    axes = rules.covering(padding)
    tested = frozenset(each for each in rules.followers if each[2] in axes)
    if why := why_untrimmed(request, rules, spec):
        raise UnmergeableError(why)
    if not merge.only_pads(padding, tested):
        raise UnmergeableError(_NOT_PADDING)
    granularity = Granularity(request.settings.multiple_of, probed.smallest or 1)
    schedule = trimmed_schedule(dealer, rules, spec, granularity)
    if schedule is None:
        raise UnmergeableError("as one batch they do not fit the memory")
    if not can_fuse(request, schedule, effects):
        raise UnmergeableError("the pieces of one batch would have to share a backward pass")
    reason = f"the window's batches are merged, and {schedule.reason}"
    return replace(schedule, strategy=Strategy.FUSED, reason=reason)


def _is_checked_sum(request: Request, probed: ProbeResult) -> bool:
    """This is true if each result is a sum or a mean over the samples, which each pass checks."""
    goal = request.goal
    rules = probed.spec(goal).rules.values()
    if probed.doubt(goal) or probed.equal or probed.cautions(goal):
        return False
    if not all(rule.formulas for rule in rules):
        return False
    if is_divided(request.batch):
        return all(rule.join is Join.SUM for rule in rules)
    return all(rule.join is Join.MEAN or all(map(_is_sum, rule.formulas)) for rule in rules)


def _is_sum(formula: Formula) -> bool:
    """Whole batches add up only these. They take `sum / 128` for a mean."""
    parts = [each for each in formula.operands if each.op != NUMBER]
    combines = formula.op in ("add", "mul") and bool(parts) and all(map(_is_sum, parts))
    return combines or formula.op == "sum()"
