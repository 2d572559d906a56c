"""This module holds one device's parameters and samples, and the gradients that it adds up."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from balancedp._torch_compat import foreach_add_, shares_memory, subclasses_disabled
from balancedp.batch.split import Leaves
from balancedp.batch.tree import tensors_in, with_tensors
from balancedp.comm.fetched_weight import WeightAccess
from balancedp.comm.gradients import Gradients, are_plain, can_overwrite
from balancedp.comm.incoming import IncomingParams
from balancedp.replica.buffers import DeviceBuffers
from balancedp.runtime.dealt import Cut

_LARGE = 1 << 18  # elements; smaller gradients are added together, in one launch


@dataclass(frozen=True)
class Shard:
    """A shard is one device's part of the batch, with the parameters and buffers to run it."""

    device_index: int  # in the device list
    device: torch.device
    start: int
    size: int
    params: list[Tensor]
    buffers: DeviceBuffers
    leaves: Leaves
    resident: bool  # the inputs are on the device, and the results stay there until the end
    incoming: IncomingParams = field(default_factory=lambda: IncomingParams([]))
    access: WeightAccess | None = None  # to the parameters that are fetched
    cuts: Mapping[int, Cut] = field(default_factory=dict)  # by start, if the pieces were dealt

    @property
    def sources(self) -> list[Tensor]:
        """The sources are all that may need a gradient: the parameters, then the inputs."""
        return [*self.params, *tensors_in(self.leaves)]

    def with_sources(self, sources: Sequence[Tensor]) -> "Shard":
        count = len(self.params)
        leaves = with_tensors(self.leaves, sources[count:])
        return replace(self, params=list(sources[:count]), leaves=leaves)


class GradAccumulator:
    """An accumulator sums the pieces' gradients.

    It adds a piece's only once its backward has finished, so that the piece can be retried.
    """

    def __init__(self, sources: Sequence[Tensor], needed: Sequence[bool], own: int = 0) -> None:
        """The first `own` sources are detached already, and nobody else's."""
        leaves = [*sources[:own], *map(Tensor.detach, sources[own:])]
        with subclasses_disabled():
            self.leaves = list(map(Tensor.requires_grad_, leaves, needed))
        self.sums: Gradients = [None] * len(sources)
        self._first, self._taken = True, list[int]()

    @contextmanager
    def on_this_stream(self) -> Iterator[None]:
        """In this context, `.grad` is written on the stream that was current on entering it.

        Autograd would otherwise use that of a leaf's first use, which may be the module's own.
        """
        with subclasses_disabled():
            nodes = _KeepAccumulateGrad.apply(*self.leaves)
        yield
        del nodes

    def add_in_backward(self) -> None:
        """The next backward adds large gradients to their sums at once, and so holds no second set.

        If that pass fails, those sums are lost.
        """
        for k, total in enumerate(self.sums):
            if total is None or total.numel() < _LARGE or not can_overwrite(total):
                continue
            leaf = self.leaves[k]
            if total.dtype == leaf.dtype and total.itemsize >= 4:
                leaf.grad, self.sums[k] = total, None

    def take(self, positions: Sequence[int]) -> Gradients | None:
        """This gives up some totals during the last piece's backward, if that has reached them all.

        The earlier pieces' sums stay until `keep`.
        """
        leaves = self.leaves
        if any(leaves[k].grad is None for k in reversed(positions)):
            return None
        grads, sums = [leaves[k].grad for k in positions], [self.sums[k] for k in positions]
        if not (are_plain(grads) and are_plain(sums)):
            return None
        for k in positions:
            leaves[k].grad = None
        self._taken += positions
        return [_added(grad, total) for grad, total in zip(grads, sums, strict=True)]

    def keep(self) -> None:
        with subclasses_disabled():
            grads = [leaf.grad for leaf in self.leaves]
        sums = self.sums.copy()
        for k in self._taken:
            sums[k] = None
        self.discard()
        if self._first:
            self.sums[:], self._first = grads, False
            return
        fresh, totals, terms = {}, [], []
        # Whatever may run out of memory comes before the first change.
        for k, (total, grad) in enumerate(zip(sums, grads, strict=True)):
            if grad is None:
                continue
            if total is None:
                fresh[k] = grad
            elif total.is_sparse or grad.is_sparse:
                fresh[k] = grad + total if total.is_sparse else total + grad
            elif total.itemsize < 4:  # half precision would lose the later pieces
                fresh[k] = total.float().add_(grad)
            elif shares_memory(total):  # autograd gives `a[None] + b[None]` one for both
                fresh[k] = total + grad
            else:
                totals.append(total)
                terms.append(grad)
        if totals:
            foreach_add_(totals, terms)
        self.sums[:] = map(fresh.get, range(len(sums)), sums)

    def discard(self) -> None:
        self._taken = []
        with subclasses_disabled():
            for leaf in self.leaves:
                leaf.grad = None


class _KeepAccumulateGrad(torch.autograd.Function):
    """This node never runs. Making it makes its inputs' AccumulateGrad nodes, all in one call."""

    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")


def _added(grad: Any, total: Tensor | None) -> Tensor:
    """This adds as `keep` does, but leaves `total` as it is."""
    if total is not None:
        wide = torch.promote_types(grad.dtype, torch.float32)
        grad = grad.to(wide, copy=shares_memory(grad)).add_(total)
    return cast(Tensor, grad)
