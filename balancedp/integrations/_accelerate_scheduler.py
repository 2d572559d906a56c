"""This module steps a learning-rate scheduler in one process as accelerate does on ranks."""

from collections.abc import Callable
from typing import Any

from accelerate.scheduler import AcceleratedScheduler


class PerDeviceScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """This scheduler advances once for each of the loader's batches that a step has joined."""

    def __init__(self, stock: AcceleratedScheduler, times: Callable[[], int]) -> None:
        self.__dict__.update(vars(stock))
        self._times = times  # the loader may be prepared later

    def step(self, *args: Any, **kwargs: Any) -> None:
        repeats = self.step_with_optimizer and self.gradient_state.sync_gradients
        for _ in range(self._times() if repeats else 1):
            super().step(*args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy does not take the accelerator with it."""
        state = vars(self) | {"_times": self._times().__int__}
        return object.__new__, (type(self),), state
