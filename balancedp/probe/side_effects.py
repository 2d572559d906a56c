"""This module describes what a module does besides computing its output."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Dependence:
    """This says how something that forward leaves on the module depends on the batch."""

    on_values: bool = False  # it is computed from the samples' values
    differs: bool = False  # between two pieces, as it also does if it follows their sizes
    read_later: bool = False  # by the next forward


@dataclass
class SideEffects:
    """Probes and real passes have seen these side effects. Only `shared` is ever forgotten."""

    draws_on_device: bool = False
    draws_on_host: bool = False  # from a generator that all workers share
    draws_in_checkpoint: set[str] = field(default_factory=set)  # kinds of device
    checkpointed: bool = False  # backward computes a part of forward again
    generators: dict[int, torch.Generator] = field(default_factory=dict)  # of its own
    written: set[int] = field(default_factory=set)  # positions among the parameters
    written_buffers: set[str] = field(default_factory=set)  # names
    shared: set[str] = field(default_factory=set)  # names written outside the replicas
    state: dict[Hashable, Dependence] = field(default_factory=dict)  # of each kind of change
    dropout: bool = False  # at a rate above 0, also where it was switched off
    loss_writes_outside: bool = False  # as a running metric does, or a critic in a closure
    external: bool = False  # gradients flow to tensors outside the module, loss and arguments
    collective: bool = False  # it communicates with other processes
    reentrant: bool = False  # it has a checkpoint that runs a backward pass of its own
    needs_storage: bool = False  # a kernel of its own takes a weight's address
    eventful: frozenset[int] = frozenset()  # the modules that make scalars in a window, by position
    forward_ad: bool = False  # it opens a dual level, which all threads share
    caches_weights: bool = False  # in parametrize's cache, which all threads share too
    cudnn_attention: bool = False  # which builds a graph for each new shape

    def fetchable(self, positions: frozenset[int]) -> frozenset[int]:
        """The result leaves out the parameters that a pass must have a copy of."""
        return frozenset() if self.needs_storage else positions - self.written

    def race_in_backward(self, devices: Collection[torch.device]) -> bool:
        """A checkpoint sets the CPU's generator to recompute, whichever device it runs on."""
        has_host = any(device.type == "cpu" for device in devices)
        host_worker_draws = has_host and self.checkpointed and self.draws_on_device
        shares = "cpu" in self.draws_in_checkpoint or (self.forward_ad and self.checkpointed)
        return len(set(devices)) > 1 and (host_worker_draws or shares)

    def merge(self, other: "SideEffects") -> None:
        for name, seen in vars(other).items():
            setattr(self, name, getattr(self, name) | seen)

    def copy(self) -> "SideEffects":
        duplicate = SideEffects()
        duplicate.merge(self)
        return duplicate
