"""This module follows each backward pass, so one rank's failure cannot hang or mislead others."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from balancedp._torch_compat import (
    after_backward,
    delayed_params,
    has_grad_hook,
    in_backward,
    reduced_params,
    reset_reducer,
)
from balancedp.comm.copies import send
from balancedp.distributed.channel import Channel, OutOfStepError
from balancedp.distributed.clock import BackwardClock
from balancedp.distributed.nodes import tie
from balancedp.hardware.timer import Timer

_CLEARED = "The gradients were incomplete, and have been cleared on every rank."
_FINISHING = "finishing a backward pass"


class BackwardMonitor:
    """A monitor sees which parameters backward reaches, and ends that pass alike on all ranks.

    DDP averages the module's gradients, and the monitor averages those of the loss module.
    """

    def __init__(self, ddp: DistributedDataParallel, channel: Channel, loss_fn: Any) -> None:
        self._ddp: Any = weakref.proxy(ddp)
        self._channel = channel
        self._reduced, sparse = reduced_params(ddp)
        self._sparse = {id(p) for p, flag in zip(self._reduced, sparse, strict=True) if flag}
        own = set(map(id, ddp.module.parameters()))
        others = loss_fn.parameters() if isinstance(loss_fn, nn.Module) else ()
        self._of_loss = [p for p in others if id(p) not in own]
        self._all: list[Tensor] = [*self._reduced, *delayed_params(ddp), *self._of_loss]
        self._clock = BackwardClock(len(self._reduced) + len(self._of_loss))
        self.delivered = self._clock.delivered
        self._used: set[int] = set()  # in any step
        with torch.inference_mode(False):  # a copy of the wrapper comes here in its first call
            self._nodes = {id(p): get_gradient_edge(p).node for p in self._all if p.requires_grad}
        for key, node in self._nodes.items():
            handle = node.register_hook(partial(self._clock.note, key))
            weakref.finalize(self, handle.remove)
        self._syncing = self._by_user = False
        self.running = False  # a backward pass has begun, and has not computed everything
        self.computed = False  # what is left of it is the wait for the others

    @property
    def will_sync(self) -> bool:
        return bool(self._ddp.require_backward_grad_sync)

    def broadcast_loss(self) -> None:
        for parameter in self._of_loss:
            self._in_place(parameter.detach(), partial(dist.broadcast, group_src=0))

    def expect(self, *, by_user: bool) -> None:
        """This follows a forward pass with gradients."""
        self._syncing, self._by_user = self.will_sync, by_user
        self.computed = False
        self.delivered.clear()
        self._channel.unfinished.add(self)

    def begin(self, timer: Timer) -> None:
        """A node at the root of the graph calls this."""
        if not self.running:
            self.running = True
            after_backward(self._computed)  # before DDP queues its wait for the others
        self._clock.start(timer)

    def tie(self, inputs: Sequence[Tensor], begin: Callable[[], None], shown: Tensor) -> Tensor:
        static = self._ddp.static_graph and self._used
        visited = [p for p in self._all if p.requires_grad and (not static or id(p) in self._used)]
        return tie(shown, [*visited, *inputs], self._zero, begin)

    def check_last(self) -> None:
        """This precedes a forward pass: the user's backward may have left the others waiting."""
        if in_backward():
            return
        if self._by_user and self._syncing:
            if self.running:  # it raised, and the user has caught that
                self.abandon(RuntimeError("its backward pass raised an error"))
            elif self.delivered:
                self.conclude()
        self._halt()

    def release_others(self, error: OutOfStepError) -> None:
        """If this rank has skipped a backward pass, the others still wait for its gradients."""
        if _FINISHING in error.topics and self._by_user and self._syncing:
            self._send_zeros()
            self._clear(error)

    def conclude(self, *, alone: bool = False) -> None:
        """This follows a backward pass that succeeded here. It raises if any rank's failed."""
        self._by_user = False  # as in DDP, a further backward pass concerns this rank alone
        self._channel.unfinished.discard(self)
        if missing := self._missing():
            names = [name for name, p in self._ddp.module.named_parameters() if id(p) in missing]
            error = RuntimeError(
                f"{len(names)} parameters got no gradient, such as {names[:4]}, so DDP cannot "
                "finish this step. Pass find_unused_parameters=True, or freeze them before "
                "wrapping the module."
            )
            self.abandon(error)
            raise error
        self._used |= self.delivered
        self._clock.expected = len(self._used)
        self.delivered.clear()
        if alone:
            return
        try:
            everyone = self._channel.exchange(_FINISHING, self._used_by_loss())
        except Exception as error:
            self._clear(error)
            raise
        for parameter, *flags in (
            zip(self._of_loss, *everyone, strict=True) if self._syncing else ()
        ):
            if any(flags):
                grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = grad.to_dense().div_(self._channel.size)
                self._in_place(parameter.grad, dist.all_reduce)

    def abandon(self, error: BaseException) -> None:
        """This takes part in the all-reduces that are left, and then makes every rank raise."""
        self._send_zeros()
        self._clear(error)
        self._channel.fail(error)

    def recovered(self) -> None:
        """The first backward pass raised, and a second has completed it."""
        self._halt()

    def _halt(self) -> None:
        self.running = False
        self._clock.discard()

    def _send_zeros(self) -> None:
        self._by_user = False
        waiting = [p for p in self._all if p.requires_grad and id(p) not in self.delivered]
        for parameter in waiting if self._syncing else ():
            # DDP objects to those that it has already found to be unused.
            with contextlib.suppress(RuntimeError), torch.enable_grad():
                tie(parameter.new_zeros(()), [parameter], self._zero).backward()

    def _computed(self) -> None:
        self.running, self.computed = False, True
        self._clock.stop()
        if not (self._syncing and self.delivered) or self._missing():
            return
        if self._by_user:
            after_backward(self.conclude)
        # DDP's wait is all that is left, and it allocates only for parameters without a gradient.
        alone = list(self._channel.unfinished) == [self]
        if alone and all(p.grad is not None for p in self._reduced):
            self._channel.post(_FINISHING, self._used_by_loss())

    def _used_by_loss(self) -> list[bool]:
        return [p.grad is not None for p in self._of_loss]

    def _missing(self) -> set[int]:
        """These are the ids of the parameters that DDP still waits for."""
        if not self._syncing or self._ddp.find_unused_parameters or self._ddp.static_graph:
            return set()
        if not any(p.requires_grad for p in self._reduced):  # a GAN's critic: DDP never begins
            return set()
        return set(map(id, self._reduced)) - self.delivered

    def _clear(self, error: BaseException) -> None:
        error.add_note(_CLEARED)
        self._channel.unfinished.discard(self)
        self._halt()
        self.delivered.clear()
        for parameter in self._all:
            parameter.grad = None
        if self._syncing:
            reset_reducer(self._ddp)

    def _zero(self, tensor: Tensor) -> Tensor | None:
        """The zero is None where that will do, so a parameter no rank uses gets no gradient."""
        if id(tensor) in self._sparse:
            rows = torch.empty(1, 0, dtype=torch.long, device=tensor.device)
            return torch.sparse_coo_tensor(
                rows, tensor[:0], tensor.shape, device=tensor.device, check_invariants=False
            )
        needed = has_grad_hook(tensor) or id(tensor) not in self._nodes
        return torch.zeros_like(tensor) if needed else None

    def _in_place(self, tensor: Tensor, collective: Callable[..., Any]) -> None:
        staged = send(tensor, self._ddp.device).contiguous()
        with self._channel.collective():
            collective(staged, group=self._ddp.process_group)
        tensor.copy_(staged)
