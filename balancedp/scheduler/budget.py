"""This module says how many samples one device can take in a pass, and why none fit."""

from dataclasses import dataclass, field, replace

import torch

from balancedp.comm.gradients import staging_bytes
from balancedp.comm.link_rate import LinkRate
from balancedp.comm.tensor_list import bytes_of
from balancedp.hardware.devices import CPU
from balancedp.hardware.memory import format_bytes, free_memory
from balancedp.planning.footprint import UNLIMITED, Footprint
from balancedp.planning.pieces import cut_shard
from balancedp.planning.plan import Granularity, Plan, Sizes
from balancedp.request.request import Request
from balancedp.request.settings import Settings
from balancedp.scheduler.pooled import PoolBudget

_TRUSTED = 0.75  # of the memory that a pass leaves free for a while


@dataclass(frozen=True)
class DeviceBudget:
    """A budget says what one device can do in one call."""

    free: float  # bytes; entries for the same device divide them equally
    fixed: float  # bytes for the parameters and buffers, and those that the user reserved
    spare: float  # bytes that are left free if they can be
    sums: float  # bytes for the gradients of earlier pieces
    io_bytes: float  # bytes of one sample's inputs and results
    footprint: Footprint | None
    limit: int  # from max_micro_batch
    ceiling: int  # from a failure; 0 if not even the smallest piece fitted
    granularity: Granularity
    arrivals: float = 0  # bytes of the other devices' gradients, which may come early
    failed_size: int = 0  # of the piece whose failure, in this call, set the ceiling
    pool: PoolBudget = field(default_factory=PoolBudget)  # it is a part of `fixed` and `spare`

    @property
    def room(self) -> float:
        return self.free - self.fixed - self.spare

    @property
    def least_need(self) -> float:
        return self.fixed + (self.footprint.need(self.granularity.least) if self.footprint else 0)

    @property
    def serves(self) -> bool:
        rough = self.footprint is None or self.footprint.rough
        return self.ceiling > 0 and (self.fixed if rough else self.least_need) <= self.free

    @property
    def accumulates(self) -> bool:
        """This is true if a piece fits beside the gradients of earlier ones."""
        return (
            self.footprint is None
            or self.footprint.rough
            or self.least_need + self.sums <= self.free
        )

    @property
    def one_pass(self) -> int:
        """This is the largest shard that needs no micro-batches."""
        if self.footprint is None:
            return self._cap(UNLIMITED)
        with_io = replace(self.footprint, per_sample=self.footprint.per_sample + self.io_bytes)
        return self._cap(with_io.most(self.room))

    def holds_io(self, size: int) -> bool:
        """This is true if a shard's inputs and results stay on the device while its pieces run."""
        return size <= self.one_pass or size * self.io_bytes <= self.room / 8

    def pieces(self, size: int) -> Sizes:
        if size <= self.one_pass:
            return (size,) if size else ()
        room = self.room - self.sums - (size * self.io_bytes if self.holds_io(size) else 0)
        most = self.footprint.most(room) if self.footprint else UNLIMITED
        if self.footprint and (fewer := self.footprint.most(room - self.arrivals)) >= 0.7 * most:
            most = fewer  # a little finer costs less than waiting for the gradients
        return cut_shard(size, min(self.one_pass, self._cap(most)), self.granularity)

    def slack(self, pieces: Sizes) -> float:
        """These are the bytes of its room that the device leaves free while it runs `pieces`."""
        if self.footprint is None:
            return 0
        size, sums = sum(pieces), self.sums * (len(pieces) > 1)
        held = size * self.io_bytes if self.holds_io(size) else 0
        return max(0, self.room - sums - held - self.footprint.need(max(pieces, default=0)))

    def fetch_capacity(self, pieces: Sizes) -> float:
        """After a failure, the slack is not to be trusted."""
        slack = self.slack(pieces) if self.ceiling == UNLIMITED else 0
        return self.pool.window + self.pool.ahead + slack

    def headroom(self, pieces: Sizes) -> list[float]:
        """These are the bytes that a pass leaves free after each read of a fetched weight."""
        found = self.footprint.headroom(max(pieces)) if self.footprint else []
        return [room * _TRUSTED * (self.ceiling == UNLIMITED) for room in found]

    def _cap(self, most: int) -> int:
        return max(self.granularity.least, min(most, self.limit, self.ceiling))


def room_for_early_gradients(
    request: Request, plan: Plan, first: DeviceBudget, rate: LinkRate, saved: int
) -> float:
    """These are the bytes of each device's gradients that may wait on the first for the others.

    They count at their full width, although `saved` of them are not expected.
    """
    settings, params = request.settings, request.copied
    devices = [device for device, size in zip(settings.devices, plan.sizes, strict=True) if size]
    senders = sum(device != settings.first_device for device in devices)
    grads = params.part(params.trainable).nbytes
    if not senders or CPU in (settings.first_device, *devices) or not rate.worth_streams(grads):
        return 0
    # They arrive as the first device's activations go, so its peak should rise by little.
    need = first.footprint.need(max(plan.micro_batches[0], default=0)) if first.footprint else 0
    return min(first.slack(plan.micro_batches[0]), max(grads, need / 2) + saved * senders) / senders


def has_room_to_reduce(request: Request, first: DeviceBudget) -> bool:
    """A plain call's backward cannot be retried, and holds the first device's gradients twice."""
    if request.scale_loss is not None or not request.caller.grad:
        return True
    grads = request.copied.part(request.copied.trainable).nbytes
    staging = staging_bytes(grads, len(request.settings.devices))
    return 2 * grads + staging <= first.free - first.fixed


def fits_bare(request: Request, first: DeviceBudget) -> bool:
    """The bare module adds to the gradients that are there, so those need no room of their own."""
    if first.footprint is None or first.footprint.rough:
        return True
    held = bytes_of([p for p in request.snapshot.params if p.is_leaf and p.grad is not None])
    return first.footprint.need(request.batch.size) - held <= first.free


def nothing_fits(
    settings: Settings, budgets: list[DeviceBudget], why: str, sizes: Sizes | None = None
) -> Exception:
    """`sizes` are each device's samples, if they must run in one pass."""
    lines = [why]
    for k, (device, budget) in enumerate(zip(settings.devices, budgets, strict=True)):
        free, footprint = free_memory(device), budget.footprint
        samples = max(sizes[k] if sizes else 0, budget.granularity.least)
        need = budget.fixed + (footprint.need(samples) if footprint else 0)
        if footprint is not None and (need > free or samples <= budget.ceiling):
            amount = f"about {format_bytes(need)}"
        elif samples > budget.ceiling:  # it was tried, so the estimate is too low
            amount = f"more than {format_bytes(max(free, need))}"
        else:
            amount = "an unmeasured amount"
        lines.append(
            f"  {device}: needed {amount} for a piece of {samples}, and "
            f"{format_bytes(free)} is free"
        )
    lines.append(
        "Free some memory, lower reserve_memory or multiple_of, or make a sample cheaper with "
        "autocast, checkpointing or smaller inputs."
    )
    return torch.OutOfMemoryError("\n".join(lines))


def check_owners(settings: Settings, budgets: list[DeviceBudget]) -> None:
    """A device can be left out of the passes, but not out of holding its weights' gradients."""
    for device, budget in zip(settings.devices, budgets, strict=True):
        if budget.pool.as_owner > max(budget.free, 0) and device != CPU:
            needed = budget.pool.as_owner * settings.devices.count(device)
            raise torch.OutOfMemoryError(
                f"{device} needs {format_bytes(needed)} for the gradients and the copies of the "
                f"weights that it owns, and {format_bytes(free_memory(device))} is free. Free "
                "some of its memory, or wrap the module again and reload the optimizer's state."
            )


def pooling_advice(request: Request, free: float) -> str:
    """The advice is empty unless the module is large beside the first device's `free` bytes."""
    settings, params = request.settings, request.snapshot.params
    if settings.pool_memory or settings.first_device == CPU:
        return ""
    state = 3 * params.part(params.trainable).nbytes * request.caller.grad
    if 4 * (params.nbytes + state) < free:
        return ""
    what = "with their gradients and Adam's state " * bool(state)
    return (
        f" The weights {what}take {format_bytes(params.nbytes + state)} on "
        f"{settings.first_device}. pool_memory=True spreads that over the devices and the host."
    )


def nothing_fits_beside(request: Request, budgets: list[DeviceBudget]) -> Exception:
    """The failure came outside the passes, so it says nothing against their estimates."""
    charged = []
    for device, budget in zip(request.settings.devices, budgets, strict=True):
        gathers = budget.footprint if device == request.settings.output_device else None
        held = budget.sums + (2 * request.batch.size * gathers.result if gathers else 0)
        charged.append(replace(budget, fixed=budget.fixed + held, ceiling=UNLIMITED))
    why = (
        "The smallest pieces do not fit beside the inputs, the gradients and the gathered "
        "outputs. With loss_fn, outputs need not be gathered."
    )
    return nothing_fits(request.settings, charged, why)
