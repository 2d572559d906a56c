"""This module finds out whether steps that are dealt by cost run faster on the first device alone.

Threads that queue for the interpreter slow each other down, by more than a fit can foresee.
"""

import statistics
from collections import deque

_FIRST_GAP, _TRIAL = 32, 5  # steps
_HOPELESS, _LEAST_GAIN = 1.25, 0.96  # of the other way's time


class ContentionTrial:
    """A trial compares all devices with the first alone, ever more rarely, and keeps the faster."""

    def __init__(self) -> None:
        self.alone = False
        self._times = deque[float](maxlen=2 * _TRIAL)  # since `alone` last changed
        self._steps, self._gap = 0, _FIRST_GAP
        self._to_beat: float | None = None  # during a trial

    def observe(self, seconds: float, *, alone: bool, contended: bool) -> None:
        """`seconds` are for a unit of work, in a step that was planned `alone` or not."""
        if alone != self.alone:
            return
        self._times.append(seconds)
        self._steps += 1
        usual = statistics.median(self._times)
        if self._to_beat is None:
            if self._steps >= self._gap and (alone or contended):
                self._switch(usual)
        elif self._steps == _TRIAL or usual > _HOPELESS * self._to_beat:
            lost, self._to_beat = usual > self._to_beat * (_LEAST_GAIN if alone else 1), None
            self._gap = 2 * self._gap if lost else _FIRST_GAP
            if lost:
                self._switch(None)

    def _switch(self, to_beat: float | None) -> None:
        self.alone, self._to_beat, self._steps = not self.alone, to_beat, 0
        self._times.clear()
