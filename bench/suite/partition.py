"""A partition makes each stream of one card a device, for stock and for the wrapper alike.

Both would run device_ids=[0, 0] on the caller's stream. Forward hooks cannot mend that: the loss,
the gradients' sums and the wrapper's timers would stay on the shared stream, so each part would
wait for the other and seem as slow. So this process patches how jobs are run and timed.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from balancedp.hardware.timer import Timer
from balancedp.runtime.workers import Workers
from suite.machines import Machine

_thread = threading.local()


class Partition(Machine):
    """This machine is one card, with a stream for each of its parts."""

    no_ddp = "processes on one GPU take turns at it, so it is no fair baseline"

    def __init__(self, streams: Sequence[torch.Stream], names: Sequence[str]) -> None:
        super().__init__([stream.device for stream in streams], list(names))
        self._streams = streams

    @contextlib.contextmanager
    def installed(self) -> Iterator[Machine]:
        run, mark = Workers.run, Timer._mark

        def run_apart(workers: Workers, jobs: Mapping[int, Any], *args: Any, **kwargs: Any) -> Any:
            with self.forked():
                own = {place: partial(self.call_on, place, job) for place, job in jobs.items()}
                return run(workers, own, *args, **kwargs)

        def mark_own_stream(stream: torch.Stream | None) -> Any:
            return mark(getattr(_thread, "stream", None) or stream)

        with (
            patch.object(Workers, "run", run_apart),
            patch.object(Timer, "_mark", staticmethod(mark_own_stream)),
            self.alone_on(0),  # gathering and the optimizer belong to the first device
        ):
            yield self

    @contextlib.contextmanager
    def forked(self) -> Iterator[None]:
        """The parts start after the first one's queue, and it goes on after all of theirs."""
        first, *others = self._streams
        for stream in others:
            stream.wait_stream(first)
        try:
            yield
        finally:
            for stream in others:
                first.wait_stream(stream)

    def call_on(self, place: int, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        _thread.stream = self._streams[place]
        try:
            with self.alone_on(place):
                return function(*args, **kwargs)
        finally:
            _thread.stream = None

    @contextlib.contextmanager
    def alone_on(self, place: int) -> Iterator[None]:
        before = torch.accelerator.current_stream(self.devices[place])
        torch.accelerator.set_stream(self._streams[place])
        try:
            yield
        finally:
            torch.accelerator.set_stream(before)

    def stock(self, module: nn.Module) -> nn.Module:
        model = super().stock(module)
        apply = model.parallel_apply

        def apply_apart(replicas: Sequence[nn.Module], *args: Any) -> Any:
            for replica, stream in zip(replicas, self._streams, strict=True):
                for buffer in replica.buffers():
                    buffer.record_stream(stream)  # made on the first stream, freed in backward
            with self.forked():
                return apply([partial(self.call_on, *pair) for pair in enumerate(replicas)], *args)

        model.parallel_apply = apply_apart
        return model

    def wait(self) -> None:
        for stream in self._streams:
            stream.synchronize()
        super().wait()
