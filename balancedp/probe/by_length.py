"""This module runs the probes that trim_padding and forward_backward_many need."""

from dataclasses import replace
from functools import partial

from balancedp.batch.padding import Padding
from balancedp.hardware.memory import is_out_of_memory
from balancedp.planning.footprint import Footprint
from balancedp.planning.length_fit import LengthFootprint
from balancedp.planning.memory_fit import MemoryFit
from balancedp.planning.plan import Granularity
from balancedp.probe.cache import ProbeCacheEntry
from balancedp.probe.lengths import measure_lengths, measure_window
from balancedp.probe.padding import PaddingProbe, TrimRules
from balancedp.probe.prober import Prober, WorkerPool
from balancedp.probe.result import ProbeResult
from balancedp.request.request import Goal, Request

_MOST_KINDS = 64  # of batches in windows
_TRIM_FAILURES = 3  # before that, sorting may only have brought rare samples together
_LONGER = 1.5  # than any batch so far, for a window's memory to be measured again


class LengthProber(Prober):
    """This prober also knows what padding a call can lose, and what its lengths cost in memory."""

    def __init__(self, request: Request, known: ProbeCacheEntry, workers: WorkerPool) -> None:
        super().__init__(request, known, workers)
        self._trims: dict[bool, TrimRules] = {}  # that this call has consulted
        self._batches: dict[int, LengthProber] = {}  # of a window

    def keep(self) -> None:
        super().keep()
        self._known.trims |= {k: replace(r, calls=r.calls + 1) for k, r in self._trims.items()}
        for prober in self._batches.values():
            prober.keep()

    def forget_results(self) -> None:
        """The next call probes its results afresh, so that one odd piece does not end merging."""
        self._known.result = ProbeResult(equal=self.result.equal)

    def for_batch(self, position: int) -> "LengthProber":
        """The result probes one batch of the window, as if that were a call of its own."""
        if position not in self._batches:
            request, known = self._request, self._known.batches
            own = replace(request.for_batch(position), batch=request.cuttable(position))
            if len(known) > _MOST_KINDS:
                known.clear()
            entry = known.setdefault(own.batch.signature(), ProbeCacheEntry.start(own))
            self._batches[position] = prober = LengthProber(own, entry, self._workers)
            # What one batch has shown serves the others of its kind.
            kin = (each for each in self._batches.values() if each._known is entry)
            prober._trims = next(kin)._trims
        return self._batches[position]

    def why_uncut(self, rows: int) -> tuple[str | None, Granularity]:
        """The answer is None if the batch's rows are known to be independent samples."""
        request, batch, step = (
            self._request,
            self._request.batch,
            self._request.settings.multiple_of,
        )
        if batch.unreadable or batch.size != rows or rows <= step:
            return batch.unreadable or "its rows are not several samples", Granularity()
        if request.snapshot.batch_norm:
            return "BatchNorm normalises over all of it", Granularity()
        seen, goal = self.current(), request.goal
        whys = [seen.why_gathered() if goal is Goal.LOSS else None, seen.doubt(goal), seen.equal]
        why = next(filter(None, [*whys, *dict(seen.cautions(goal)).values()]), None)
        return why and why.partition(". ")[0], Granularity(step, seen.smallest or 1)

    def trim_rules(self, padding: Padding, loss_inside: bool) -> TrimRules:
        """This probes the batch without its padding, if a probe is due."""
        known = self._trims.get(loss_inside) or self._known.trims.get(loss_inside, TrimRules())
        # One of a window's batches serves for the others, at its lengths.
        again = known.due and loss_inside not in self._trims
        wants = partial(known.wanted, padding, merged=self._request.merge is not None)
        if (wanted := wants(again=again)) and not self._request.snapshot.batch_norm:
            least = -(-(self.result.smallest or 2) // self._unit)
            probe = PaddingProbe(self._request, padding, least, loss_inside=loss_inside)
            seen = self._first_that_fits([partial(probe.look, known, wanted)])
            if isinstance(seen, TrimRules):
                known = seen
            elif not is_out_of_memory(seen):  # the real pass will say more
                return TrimRules()
            elif known.offered != padding.followers:
                return TrimRules(lacks_memory=True)
            elif wants(again=False):
                self._trims[loss_inside] = known
                return known.assuming(padding)
        self._trims[loss_inside] = known
        return known if known.refusal or known.offered == padding.followers else TrimRules()

    def doubt_trimming(self, why: str) -> None:
        """This follows a call that has succeeded with its padding, and failed without."""
        for key, rules in self._trims.items():
            refusal = why if rules.failures + 1 >= _TRIM_FAILURES else None
            self._known.trims[key] = replace(rules, failures=rules.failures + 1, refusal=refusal)

    def length_footprint(
        self, padding: Padding, rules: TrimRules, granularity: Granularity, loss_inside: bool
    ) -> LengthFootprint | None:
        """A measure serves up to twice its length. The result is None if no pass would run."""
        known = self._known.by_length.get(loss_inside)
        if known is not None and sum(padding.full) <= 2 * known.length:
            return known
        given = {"padding": padding, "rules": rules, "loss_inside": loss_inside}
        job = partial(measure_lengths, self._request, uses=self._known.uses, **given)  # type: ignore[arg-type]
        ladder = self._ladder(granularity.smallest)
        seen = self._first_that_fits([partial(job, counts=counts) for counts in ladder])
        if isinstance(seen, LengthFootprint):
            known = self._known.by_length[loss_inside] = seen
        return known

    def memory_fit(self, device_index: int, *, loss_inside: bool) -> MemoryFit:
        return self._known.memory_fits.setdefault((loss_inside, device_index), MemoryFit())

    def window_footprint(self, *, loss_inside: bool) -> Footprint | None:
        """Its samples are tokens. It comes from passes over the smallest batch and the largest."""
        request, known = self._request, self._known.by_tokens
        tokens = [round(each.tokens) for each in request.window]
        low, high = tokens.index(min(tokens)), tokens.index(max(tokens))
        if known is None or tokens[high] > _LONGER * known[1]:
            job = partial(measure_window, request, loss_inside=loss_inside, uses=self._known.uses)
            seen = self._first_that_fits([partial(job, batches=list(dict.fromkeys([low, high])))])
            if not isinstance(seen, Exception):
                known = self._known.by_tokens = seen, tokens[high]
        return known and known[0].scaled(max(1.0, tokens[high] / known[1]))
