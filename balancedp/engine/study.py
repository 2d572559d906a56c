"""When and where to probe and to measure, and what has been learnt so far."""

import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch

from balancedp.batch.infer import merge
from balancedp.batch.rules import Count, Join
from balancedp.engine.compiling import Shapes, stance
from balancedp.engine.findings import FULL_PROBE, Evidence, Findings
from balancedp.engine.gauge import measure
from balancedp.engine.probe import Probe, describe
from balancedp.engine.sandbox import Habits
from balancedp.engine.task import BadCountError, Task
from balancedp.engine.workers import Workers
from balancedp.hardware.devices import CPU
from balancedp.hardware.fitness import why_unfit
from balancedp.hardware.memory import free_memory, is_out_of_memory
from balancedp.planning.footprint import Footprint

T = TypeVar("T")
_Shape = tuple[float, ...]
_MOST_SHAPES = 64
_LAST_TRIES = 4
_WIDE = 16  # units in a second look at the scalars that the module itself returns


@dataclass
class Knowledge:
    """About the calls that share one signature."""

    findings: Findings
    habits: Habits = field(default_factory=Habits)
    shapes: Shapes = field(default_factory=Shapes)
    # By whether the loss is inside, and the shape of a sample; with the units that were at hand.
    footprints: dict[tuple[bool, _Shape], tuple[Footprint | None, int]] = field(
        default_factory=dict
    )

    @classmethod
    def start(cls, task: Task) -> "Knowledge":
        reduction = task.settings.reduction
        stated = "gather" in (reduction.values() if isinstance(reduction, Mapping) else [reduction])
        return cls(Findings(gather='reduction="gather" says so' if stated else None))


class Study:
    """The probes of one call."""

    def __init__(self, task: Task, known: Knowledge, workers: Workers) -> None:
        self._task, self._known, self._workers = task, known, workers
        self._unit = max(1, min(task.settings.multiple_of, task.batch.size))
        cap = max(limit or task.batch.size for limit in task.settings.max_micro_batch)
        self.units = min(task.batch.size, cap) // self._unit  # the most in one probe

    def probe(self, findings: Findings, samples: range | None = None, size: int = 0) -> Findings:
        """A quick look at the batch, or a look at `size` of `samples`."""
        task = self._task
        samples = samples or range(task.batch.size)
        quick = 5 if self.units >= FULL_PROBE else 3 if self.units >= 4 else 2

        def look(units: int) -> Callable[[torch.device], Evidence]:
            return lambda device: Probe(
                task, device, self._known.habits, with_loss=findings.gather is None
            ).look(samples, units, findings.probes, findings.smallest)

        counts = dict.fromkeys([max(size // self._unit, quick, 2), max(quick, 2), 2])
        seen = self._first_that_fits([look(units) for units in counts])
        if isinstance(seen, Exception) and is_out_of_memory(seen) and findings.smallest is None:
            # The memory may be back by now. If not, the host can show the rules as well.
            seen = self._first_that_fits([look(2)] * _LAST_TRIES)
            if not isinstance(seen, Evidence):
                seen = self._on_host(look(max(quick, 2))) or seen
        if not isinstance(seen, Evidence):
            passing = is_out_of_memory(seen) and findings.smallest is None  # so it stays due
            return findings.after(describe(seen), 0 if passing else self.units)
        wide = min(self.units, len(samples) // self._unit, _WIDE)
        if wide > max(counts) and _may_hide_a_mask(seen):
            more = self._first_that_fits([look(wide)])
            if isinstance(more, Evidence):
                seen = replace(seen, outputs=merge(seen.outputs, more.outputs))
        return findings.after(seen, self.units)

    def footprint(
        self, smallest: int, *, loss_inside: bool, enough: Callable[[Footprint], bool]
    ) -> Footprint | None:
        """A bound from another shape serves if it is `enough`. None if no pass would run."""
        shape, known = self._task.batch.sample_shape(), self._known.footprints
        for (inside, other), (found, units) in reversed(known.items()):
            rough = found is None or found.rough
            if inside != loss_inside or len(other) != len(shape):
                continue
            ratios = [new / old for new, old in zip(shape, other, strict=True)] or [1.0]
            bound = found and found.grown(max(ratios))
            near = min(ratios) >= 0.8 and max(ratios) <= 1.1 and not (rough and self.units > units)
            if near or (bound and max(ratios) <= 4 and enough(bound)):
                return bound
        least = -(-smallest // self._unit)
        # One sample alone takes other paths through torch, so pairs give the better line.
        ladder = [[2, 4], [2, 3], [1, 2], [1]] if least == 1 else [[2, 4], [2, 3], [2]]
        ladder = [counts for counts in ladder if counts[-1] <= max(self.units, least)]
        options = [ladder[0], *([[least]] if ladder[0][0] > least else [])]

        def run(counts: list[int]) -> Callable[[torch.device], Footprint]:
            habits = self._known.habits
            return lambda d: measure(self._task, d, habits, counts, loss_inside=loss_inside)

        seen = self._first_that_fits([run(counts) for counts in options])
        footprint = seen if isinstance(seen, Footprint) else None
        if len(known) >= _MOST_SHAPES:
            del known[next(iter(known))]
        if footprint is not None or not is_out_of_memory(seen):  # type: ignore[arg-type]
            known[loss_inside, shape] = footprint, self.units
        return footprint

    def keep(self, findings: Findings) -> None:
        """Only once the call has succeeded: a bad batch must not teach anything."""
        self._known.findings = replace(findings, calls=findings.calls + 1)

    def _on_host(self, job: Callable[[torch.device], Evidence]) -> Evidence | None:
        blueprint = self._task.blueprint
        copied = sum(t.numel() * t.itemsize for t in (*blueprint.weights, *blueprint.state))
        if CPU in self._task.settings.devices or 4 * copied > free_memory(CPU):
            return None
        seen = self._run(0, partial(job, CPU))
        return seen if isinstance(seen, Evidence) else None

    def _run(self, place: int, job: Callable[[], T]) -> T | Exception:
        # What torch says of such odd passes would only alarm the user.
        with stance("force_eager"), warnings.catch_warnings(action="ignore"):
            seen = self._workers.run({place: job}, self._task.caller, threading.Event()).pop(place)
        if not isinstance(seen, BaseException):
            return seen
        if isinstance(seen, BadCountError) or not isinstance(seen, Exception):
            raise seen
        seen.__context__ = seen.__cause__ = None  # its frames hold the probe's tensors
        return seen.with_traceback(None)

    def _first_that_fits(self, jobs: list[Callable[[torch.device], T]]) -> T | Exception:
        """Tries the jobs, from the largest, on each device in turn, while memory runs out."""
        settings = self._task.settings
        shares = settings.shares or [1] * len(settings.devices)
        places = sorted(range(len(shares)), key=lambda place: not shares[place])
        for job in jobs:
            for place in places:
                device = settings.devices[place]
                dtype = dict(self._task.caller.precision).get(device.type)
                if device != settings.home and why_unfit(device, dtype):
                    continue
                seen = self._run(place, partial(job, device))
                if not (isinstance(seen, Exception) and is_out_of_memory(seen)):
                    return seen
        return seen


def _may_hide_a_mask(seen: Evidence) -> bool:
    """Whether the module returns a scalar whose true denominator a few samples could miss."""
    return any(
        rule.join in (Join.MEAN, Join.SUM, Join.ZERO)
        and rule.count is Count.SAMPLES
        and not rule.stated
        for rule in seen.outputs.values()
    )
