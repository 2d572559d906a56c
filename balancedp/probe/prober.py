"""This module decides when and where to probe and to measure, and keeps what that shows.

A probe's size is counted in units of `multiple_of` samples.
"""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import torch

from balancedp._torch_compat import profiler_label
from balancedp.batch.infer import merge
from balancedp.batch.mixing import ANY_READ
from balancedp.batch.rules import Count, Join
from balancedp.batch.tree import Path
from balancedp.comm.stand_ins import lacked_storage
from balancedp.hardware.devices import CPU
from balancedp.hardware.fitness import why_unfit
from balancedp.hardware.memory import free_memory, is_out_of_memory, release_cache
from balancedp.planning.footprint import Footprint
from balancedp.probe.cache import ProbeCacheEntry
from balancedp.probe.memory import measure
from balancedp.probe.outputs import OutputProbe, describe
from balancedp.probe.result import FULL_PROBE, Observation, ProbeResult
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.compiling import stance
from balancedp.replica.shared_state import SharedState
from balancedp.request.caller import CallerState
from balancedp.request.request import BadCountError, Request
from balancedp.request.warn import quietly

T = TypeVar("T")
_Job = Callable[[torch.device, SideEffects], T]  # it notes in the second what it sees
_MOST_SHAPES = 64
_LAST_TRIES = 4
_THOROUGH = 64  # samples in a probe that looks for the cause of a mismatch
_WIDE = 16  # units in a second look at the scalars that the module itself returns


class WorkerPool(Protocol):
    """A pool runs each job on the thread of the device at its position."""

    def run(
        self, jobs: Mapping[int, Callable[[], T]], state: CallerState, stop: threading.Event
    ) -> dict[int, T | BaseException]: ...


class Prober:
    """A prober runs the probes of one call, and holds their result until the call has succeeded."""

    def __init__(self, request: Request, known: ProbeCacheEntry, workers: WorkerPool) -> None:
        self._request, self._known, self._workers = request, known, workers
        self._unit = max(1, min(request.settings.multiple_of, request.batch.size))
        cap = max(limit or request.batch.size for limit in request.settings.max_micro_batch)
        self.units = min(request.batch.size, cap) // self._unit  # the most in one probe
        self.result = self._lasting = known.result  # for this call, and for later ones
        self._consulted = False
        self._mismatches: set[Path] = set()
        self._tried_eager: set[Path] = set()

    def current(self) -> ProbeResult:
        """The first time that it is asked, this probes the batch if a probe is due."""
        if not self._consulted and self.result.due(self.units):
            self.result = self._lasting = self._probe(self.result)
        self._consulted = True
        return self.result

    def reconsider(self, path: Path, samples: range | None, largest_piece: int) -> None:
        """Real results broke a rule. This first looks closer, and then stops relying on it."""
        if path in self._mismatches:
            if self._request.snapshot.compiled and path not in self._tried_eager:
                self._tried_eager.add(path)  # as the probes ran
                self.result = self._lasting = replace(self.result, eager=True)
                return
            goal, draws = self._request.goal, self._known.effects.draws_on_host
            self.result, self._lasting = self.result.contradicted(goal, path, draws=draws)
            return
        self._mismatches.add(path)
        size = len(samples) if samples else min(largest_piece, _THOROUGH)
        self.result = self._lasting = self._probe(self.result, samples, size)

    def judge_mixing(self, ops: frozenset[str], samples: range) -> None:
        """A pass used `ops` for the first time. One look at its samples settles them."""
        result = self._probe(self.result, samples, min(len(samples), _WIDE))
        reads = {ANY_READ} if any(op.startswith(ANY_READ) for op in ops) else set()
        self.result = self._lasting = replace(result, mixing=result.mixing | ops | reads)

    def weigh_apart(self, path: Path) -> bool:
        """From now on, each of a scalar's means has its own coefficients, if it can have."""
        goal = self._request.goal
        rule = self.result.spec(goal).rules[path]
        if rule.apart or any(formula.counts for formula in rule.formulas):
            return False
        self.result = self._lasting = self.result.with_rule(goal, path, replace(rule, apart=True))
        return True

    def split_equally(self, why: str) -> None:
        self.result = self._lasting = replace(self.result, equal=why)

    def run_alone(self, calls: int) -> None:
        """For this many calls, the first device runs the bare module."""
        self.result = self._lasting = replace(self.result, alone_until=self.result.calls + calls)

    def gather_loss(self, why: str) -> None:
        """From now on, loss_fn runs on the gathered outputs."""
        self.result = self._lasting = replace(self.result, gather=why)

    def adopt(self, now: ProbeResult, lasting: ProbeResult) -> None:
        """This takes on what the ranks have agreed."""
        if self._lasting is self.result:
            self._lasting = lasting
        self.result = now

    def keep(self) -> None:
        """This follows a call that has succeeded, since a bad batch must not teach anything."""
        if self._consulted:
            self._known.result = replace(self._lasting, calls=self._lasting.calls + 1)

    def _probe(
        self, result: ProbeResult, samples: range | None = None, size: int = 0
    ) -> ProbeResult:
        """This takes a quick look at the batch, or a look at `size` of `samples`."""
        request = self._request
        samples = samples or range(request.batch.size)
        quick = 5 if self.units >= FULL_PROBE else 3 if self.units >= 4 else 2

        def look(units: int) -> _Job[Observation]:
            return lambda device, effects: OutputProbe(
                request, device, effects, with_loss=result.gather is None
            ).look(samples, units, result.probes, result.smallest)

        counts = dict.fromkeys([max(size // self._unit, quick, 2), max(quick, 2), 2])
        seen = self._first_that_fits([look(units) for units in counts])
        if isinstance(seen, Exception) and is_out_of_memory(seen) and result.smallest is None:
            # The memory may be back by now. If not, the host can show the rules as well.
            seen = self._first_that_fits([look(2)] * _LAST_TRIES)
            if not isinstance(seen, Observation):
                seen = self._on_host(look(max(quick, 2))) or seen
        if not isinstance(seen, Observation):
            passing = is_out_of_memory(seen) and result.smallest is None  # so it stays due
            return result.after(describe(seen), 0 if passing else self.units)
        wide = min(self.units, len(samples) // self._unit, _WIDE)
        if wide > max(counts) and _may_hide_a_mask(seen):
            more = self._first_that_fits([look(wide)])
            if isinstance(more, Observation):
                seen = replace(seen, outputs=merge(seen.outputs, more.outputs))
        return result.after(seen, self.units)

    def footprint(
        self, smallest: int, *, loss_inside: bool, enough: Callable[[Footprint], bool]
    ) -> Footprint | None:
        """A bound from another shape serves as the footprint if it is `enough`.

        The result is None if no pass would run.
        """
        shape, known = self._request.batch.sample_shape(), self._known.footprints
        for (inside, other), (found, units) in reversed(known.items()):
            rough = found is None or found.rough
            if inside != loss_inside or len(other) != len(shape):
                continue
            ratios = [new / old for new, old in zip(shape, other, strict=True)] or [1.0]
            bound = found and found.grown(max(ratios))
            near = min(ratios) >= 0.8 and max(ratios) <= 1.1 and not (rough and self.units > units)
            if near or (bound and max(ratios) <= 4 and enough(bound)):
                return bound

        def run(counts: list[int]) -> _Job[Footprint]:
            request, uses = self._request, self._known.uses
            return partial(measure, request, counts=counts, loss_inside=loss_inside, uses=uses)

        seen = self._first_that_fits([run(counts) for counts in self._ladder(smallest)])
        footprint = seen if isinstance(seen, Footprint) else None
        if len(known) >= _MOST_SHAPES:
            del known[next(iter(known))]
        if footprint is not None or not is_out_of_memory(seen):  # type: ignore[arg-type]
            known[loss_inside, shape] = footprint, self.units
        return footprint

    def _ladder(self, smallest: int) -> list[list[int]]:
        """These are the units to measure with, and those to try if they do not fit."""
        least = -(-smallest // self._unit)
        # One sample alone takes other paths through torch, so pairs give the better line.
        ladder = [[2, 4], [2, 3], [1, 2], [1]] if least == 1 else [[2, 4], [2, 3], [2]]
        ladder = [counts for counts in ladder if counts[-1] <= max(self.units, least)]
        return [ladder[0], *([[least]] if ladder[0][0] > least else [])]

    def _on_host(self, job: _Job[Observation]) -> Observation | None:
        snapshot = self._request.snapshot
        copied = sum(t.numel() * t.itemsize for t in (*self._request.copied, *snapshot.buffers))
        if CPU in self._request.settings.devices or 4 * copied > free_memory(CPU):
            return None
        seen = self._run(0, CPU, job)
        return seen if isinstance(seen, Observation) else None

    def _run(self, device_index: int, device: torch.device, job: _Job[T]) -> T | Exception:
        effects = self._known.effects.copy()  # the worker's own
        # What torch says of such odd passes would only alarm the user.
        jobs = {device_index: partial(quietly, job, device, effects)}
        caller, shared = self._request.caller, SharedState(self._request.snapshot)
        with profiler_label("balancedp::probe"), stance("force_eager"):
            seen = self._workers.run(jobs, caller, threading.Event()).pop(device_index)
        effects.shared.update(shared.written())
        self._known.effects.merge(effects)
        if not isinstance(seen, BaseException):
            return seen
        if isinstance(seen, BadCountError) or not isinstance(seen, Exception):
            raise seen
        if effects.fetchable(self._request.fetched) and lacked_storage(seen):
            self._known.effects.needs_storage = True
            del seen
            return self._run(device_index, device, job)
        seen.__context__ = seen.__cause__ = None  # its frames hold the probe's tensors
        return seen.with_traceback(None)

    def _first_that_fits(self, jobs: list[_Job[T]]) -> T | Exception:
        """This tries the jobs, from the largest, on each device in turn, while memory runs out."""
        settings = self._request.settings
        shares = settings.shares or [1] * len(settings.devices)
        device_indices = sorted(range(len(shares)), key=lambda k: not shares[k])
        for job in jobs:
            for device_index in device_indices:
                device = settings.devices[device_index]
                dtype = dict(self._request.caller.precision).get(device.type)
                if device != settings.first_device and why_unfit(device, dtype):
                    continue
                seen = self._run(device_index, device, job)
                if not (isinstance(seen, Exception) and is_out_of_memory(seen)):
                    return seen
                release_cache(device)
        return seen


def _may_hide_a_mask(seen: Observation) -> bool:
    """This is true if the module returns a scalar whose denominator a few samples could miss."""
    return any(
        rule.join in (Join.MEAN, Join.SUM, Join.ZERO)
        and rule.count is Count.SAMPLES
        and not rule.stated
        for rule in seen.outputs.values()
    )
