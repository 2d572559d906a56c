"""This module times a rank's backward pass, without its wait for the other ranks."""

from typing import Any

from balancedp._torch_compat import after_backward, backward_pass_id
from balancedp.hardware.timer import Timer


class BackwardClock:
    """A clock runs the timers of the calls that a backward pass has reached."""

    def __init__(self, expected: int) -> None:
        self.expected = expected  # parameters, after the last of which DDP waits
        self.delivered: set[int] = set()  # ids of the parameters that backward has reached
        self._timers: list[Timer] = []
        self._pass: int | None = None

    def start(self, timer: Timer) -> None:
        if not self._timers:
            self._pass = backward_pass_id()
        if timer not in self._timers:
            self._timers.append(timer)
            timer.start()

    def stop(self) -> None:
        while self._timers:
            self._timers.pop().stop()

    def discard(self) -> None:
        self._timers = []

    def note(self, key: int, *_: Any) -> None:
        """This hook follows DDP's own, on each parameter."""
        is_last = key not in self.delivered and len(self.delivered) + 1 == self.expected
        self.delivered.add(key)
        # Inside a reentrant checkpoint, DDP waits at the end of the inner pass.
        if is_last and backward_pass_id() != self._pass:
            for timer in self._timers:
                timer.stop()
                after_backward(timer.start)
