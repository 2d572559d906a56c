"""This module holds one replica's parameters while they arrive, and readies them for each pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from balancedp.comm.arrivals import Arrivals
from balancedp.comm.lazy_weight import GradientSink, Reads, WeightSource, share_a_node
from balancedp.comm.rows import Indices


@dataclass
class IncomingParams:
    """These are one replica's parameters, which may still be on their way."""

    tensors: list[Any]
    arrivals: Arrivals | None = None
    lazy: dict[int, WeightSource] = field(default_factory=dict)
    shared: list[list[int]] = field(default_factory=list)  # casts that may have one node
    _lookups: dict[int, Indices] = field(default_factory=dict)  # by argument, during a pass

    def begin_pass(self, params: Sequence[Any], leaves: Sequence[Any]) -> None:
        arguments = {source.argument for source in self.lazy.values() if source.rows is not None}
        self._lookups = {k: Indices(leaves[k]) for k in arguments}
        for source in self.lazy.values():
            source.reads = Reads(source.reads.position, source.reads.sink)
            source.indices = self._lookups.get(source.argument)
        for positions in self.shared if torch.is_grad_enabled() else ():
            share_a_node([params[k] for k in positions])

    def end_pass(self) -> None:
        """A cast that was never read would keep its weight alive, through the graph."""
        for source in self.lazy.values():
            source.first_cast = None
        while self._lookups:
            self._lookups.popitem()[1].close()

    def send_gradients_to(self, sink: Callable[[], GradientSink | None]) -> None:
        for source in self.lazy.values():
            source.reads.sink = sink
