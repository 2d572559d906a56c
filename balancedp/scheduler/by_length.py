"""This module keeps what steps that were dealt by cost have shown of each device."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import replace

from balancedp.planning.contention import ContentionTrial
from balancedp.planning.deal import Deal
from balancedp.planning.length_fit import USUAL, CostFit, at_speed, with_guesses
from balancedp.planning.lengths import PassCost
from balancedp.scheduler.timing import StepTimer

_BACKLOG = 8  # steps whose timings may be unread; older ones are dropped, so that nothing waits
_TRIAL = 32  # steps for which a device may sit idle before it is timed again
_DETERRENT = 1e6  # passes
CEILING_CALLS = 24  # how long a failure holds a device's pieces down


class LengthTracker:
    """The tracker has a fit for each kind of step and each device."""

    def __init__(self, guesses: Sequence[float]) -> None:
        self._guesses = guesses
        self._fits: dict[Hashable, list[CostFit]] = {}
        self._idle: dict[tuple[Hashable, int], int] = {}  # steps in a row
        self._trials = defaultdict[Hashable, ContentionTrial](ContentionTrial)
        self._pending = deque[tuple[Hashable, Deal, bool, StepTimer]](maxlen=_BACKLOG)

    def costs(self, kind: Hashable, shares: Sequence[float] | None) -> list[PassCost]:
        """Fixed shares are shares of the usual costs, so that the pieces repeat."""
        if shares is not None:
            return [at_speed(USUAL, share / max(shares) or 1.0) for share in shares]
        self.catch_up()
        fits = self._fits_of(kind)
        for k in range(len(fits)):
            if self._idle.get((kind, k), 0) >= _TRIAL:
                fits[k], self._idle[kind, k] = CostFit(), 0
        first, *others = with_guesses(fits, self._guesses)
        if self.runs_alone(kind):  # the others still take what it has no room for
            others = [replace(cost, lead=_DETERRENT * first.fixed) for cost in others]
        return [first, *others]

    def runs_alone(self, kind: Hashable) -> bool:
        return self._trials[kind].alone

    def steps(self, kind: Hashable) -> int:
        return max(fit.steps for fit in self._fits_of(kind))

    def expect(self, kind: Hashable, deal: Deal, timer: StepTimer) -> None:
        self._pending.append((kind, deal, self.runs_alone(kind), timer))
        for k, own in enumerate(deal):
            self._idle[kind, k] = 0 if own else self._idle.get((kind, k), 0) + 1

    def catch_up(self) -> None:
        while self._pending and self._pending[0][-1].ready():
            kind, deal, alone, timer = self._pending.popleft()
            timing = timer.timing()
            # A plain call's backward pass is not always timed.
            whole = timer.sample_size / timing.scale
            for k, (fit, own) in enumerate(zip(self._fits_of(kind), deal, strict=True)):
                shapes, lead = [(p.size, p.length) for p in own], timing.link[k] + timing.tail[k]
                fit.observe(shapes, timing.busy[k] * whole, lead * whole, timer.pass_seconds(k))
            # The measure of work must not depend on how the samples were cut.
            work = sum(piece.tokens + piece.size * USUAL.fixed for own in deal for piece in own)
            launching = sum(cpu for _, cpu in timer.host.values())
            contended = len(timer.host) > 1 and (timing.host_bound or launching > timing.whole)
            self._trials[kind].observe(
                timing.whole * whole / work, alone=alone, contended=contended
            )

    def _fits_of(self, kind: Hashable) -> list[CostFit]:
        return self._fits.setdefault(kind, [CostFit() for _ in self._guesses])


class TokenCeilings:
    """These limit the tokens in a device's pass, for a while after one ran out of memory."""

    def __init__(self) -> None:
        self._ceilings: dict[tuple[bool, int], tuple[int, float]] = {}  # with the call that set it

    def get(self, grad: bool, device_index: int, call: int) -> float:
        since, tokens = self._ceilings.get((grad, device_index), (call, math.inf))
        return tokens if call < since + CEILING_CALLS else math.inf

    def lower(self, grad: bool, device_index: int, call: int, tokens: float) -> None:
        self._ceilings[grad, device_index] = call, min(tokens, self.get(grad, device_index, call))

    def clear(self) -> None:
        self._ceilings.clear()
