"""This module keeps what is known of finished steps, for the balancers and the reports."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from balancedp.comm.fetcher import Traffic
from balancedp.planning.history import Timing
from balancedp.scheduler.schedule import Schedule
from balancedp.scheduler.timing import StepTimer

_REMEMBERED = 16  # steps; the host seldom runs further ahead of the devices


@dataclass(frozen=True)
class StepRecord:
    """A record says how a step really ran. It holds no tensors."""

    schedule: Schedule  # with the pieces that ran, which may be smaller than those planned
    timer: StepTimer | None = None  # None if the module itself ran
    compiled: bool = True  # whatever torch.compile had wrapped ran compiled
    typical: bool = True  # no retry, and no first copy of frozen parameters, lengthened it
    traffic: Mapping[int, Traffic] = field(default_factory=dict)  # by device index

    @property
    def fetched(self) -> dict[int, float]:
        """These are the bytes that each device has fetched in a pass, with any backward so far."""
        pieces = self.schedule.plan.micro_batches
        return {k: each.nbytes / max(len(pieces[k]), 1) for k, each in self.traffic.items()}


class RecentSteps:
    """These are the records of the last few steps, which the devices may still be running."""

    def __init__(self) -> None:
        self._records = deque[StepRecord](maxlen=_REMEMBERED)

    def add(self, record: StepRecord) -> None:
        self._records.append(record)

    @property
    def last(self) -> StepRecord | None:
        return self._records[-1] if self._records else None

    def finished_timing(self) -> Timing | None:
        """This is the timing of the latest step that the devices have finished. It never waits."""
        for record in reversed(self._records.copy()):
            if record.timer is None:
                return None
            if record.timer.ready():
                return record.timer.timing()
        return None
