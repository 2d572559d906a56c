"""How many samples each device can take in one pass."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch

from balancedp.engine.settings import Settings
from balancedp.engine.task import Task
from balancedp.hardware.memory import format_bytes, free_memory
from balancedp.planning.footprint import UNLIMITED, Footprint
from balancedp.planning.pieces import cut_shard
from balancedp.planning.plan import Grain, Sizes

_MARGIN = 0.12  # of the free memory, for workspaces and fragmentation
_REFRESH = 16  # calls between looks at the free memory
_CEILING_CALLS = 24  # how long a failure holds a device's pieces down
_OPTIMIZER_CALLS = 64  # by then its state exists, even if its steps cannot be seen


@dataclass(frozen=True)
class Allowance:
    """What one device can do in one call."""

    free: float
    fixed: float  # bytes for the weights and buffers, and those that the user reserved
    spare: float  # bytes that are left free if they can be
    sums: float  # bytes for the gradients of earlier pieces
    cargo: float  # bytes of one sample's inputs and results
    footprint: Footprint | None
    limit: int  # from max_micro_batch
    ceiling: int  # from a failure; 0 if not even the smallest piece fitted
    grain: Grain

    @property
    def room(self) -> float:
        return self.free - self.fixed - self.spare

    @property
    def least_need(self) -> float:
        return self.fixed + (self.footprint.need(self.grain.least) if self.footprint else 0)

    @property
    def serves(self) -> bool:
        rough = self.footprint is None or self.footprint.rough
        return self.ceiling > 0 and (self.fixed if rough else self.least_need) <= self.free

    @property
    def one_pass(self) -> int:
        """The largest shard that needs no micro-batches."""
        if self.footprint is None:
            return self._cap(UNLIMITED)
        laden = replace(self.footprint, per_sample=self.footprint.per_sample + self.cargo)
        return self._cap(laden.most(self.room))

    def holds_cargo(self, size: int) -> bool:
        """Whether a shard's inputs and results stay on the device while its pieces run."""
        return size <= self.one_pass or size * self.cargo <= self.room / 8

    def pieces(self, size: int) -> Sizes:
        if size <= self.one_pass:
            return (size,) if size else ()
        room = self.room - self.sums - (size * self.cargo if self.holds_cargo(size) else 0)
        most = self.footprint.most(room) if self.footprint else UNLIMITED
        return cut_shard(size, min(self.one_pass, self._cap(most)), self.grain)

    def _cap(self, most: int) -> int:
        return max(self.grain.least, min(most, self.limit, self.ceiling))


@dataclass(frozen=True)
class _Ceiling:
    work: float  # samples times their size, so that it follows the shape
    free: float
    until: int
    length: int
    out: bool


class Budget:
    """Remembers the free memory and the failures, from call to call."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._free: dict[torch.device, float] = {}
        self._ceilings: dict[tuple[Hashable, int], _Ceiling] = {}
        self._calls = 0
        self._first_version: int | None = None

    def begin_call(self) -> None:
        self._calls += 1
        if self._calls <= 3 or self._calls % _REFRESH == 0:  # gradients and optimizer come early
            self.refresh()

    def refresh(self) -> None:
        self._free.clear()

    def forget_failures(self) -> None:
        self._ceilings.clear()
        self.refresh()

    def allowances(
        self, task: Task, footprint: Footprint | None, grain: Grain, *, measured: bool = True
    ) -> list[Allowance]:
        settings, blueprint = self._settings, task.blueprint
        weights = sum(w.numel() * w.itemsize for w in blueprint.weights)
        trainable = sum(w.numel() * w.itemsize for w in blueprint.weights if w.requires_grad)
        state = sum(tensor.numel() * tensor.itemsize for tensor in blueprint.state)
        grads = trainable if task.caller.grad else 0
        result = footprint.result if footprint else 0.0
        # The gathered outputs, their parts, their gradient and the loss's work on them.
        gathered = task.batch.size * result * (4 if task.caller.grad else 2)
        optimizer = 2 * trainable if self._optimizer_is_to_come(task) else 0
        cargo = task.batch.sample_bytes() + result
        found = []
        for place, device in enumerate(settings.devices):
            sharers = settings.devices.count(device)
            free = self._free_on(device) / sharers if measured else math.inf
            fixed = 2 * state + (0 if device == settings.home else weights)
            spare = gathered if device == settings.output_device else 0.0
            spare += grads if device == settings.home else 0
            reserve = settings.reserve_memory[place]
            if reserve is None:
                spare += optimizer if device == settings.home else 0
                spare += _MARGIN * free * sharers if math.isfinite(free) else 0
            found.append(
                Allowance(
                    free=free,
                    fixed=fixed + (reserve or 0) / sharers,
                    spare=spare / sharers,
                    sums=grads,
                    cargo=cargo,
                    footprint=footprint,
                    limit=settings.max_micro_batch[place] or UNLIMITED,
                    ceiling=self._ceiling(task, place, grain),
                    grain=grain,
                )
            )
        return found

    def failed(self, task: Task, place: int, size: int, allowance: Allowance) -> Allowance:
        """Notes that `size` samples ran out of memory. A worker may call it for its device."""
        device, grain = self._settings.devices[place], allowance.grain
        free = self._free[device] = free_memory(device)
        out = size < 2 * grain.least and len(cut_shard(size, grain.least, grain)) == 1
        cap = 0 if out else max(grain.least, -(-size // 2) // grain.step * grain.step)
        key, length = (task.caller.grad, place), _CEILING_CALLS
        old, footprint = self._ceilings.get(key), allowance.footprint
        # An estimate that keeps proving too low is tested ever more rarely.
        if old and old.until <= self._calls and footprint and footprint.need(size) > free / 4:
            length = 2 * old.length
        work = (size if out else cap) * task.sample_size
        self._ceilings[key] = _Ceiling(work, free, self._calls + length, length, out)
        return replace(allowance, free=free / self._settings.devices.count(device), ceiling=cap)

    def _ceiling(self, task: Task, place: int, grain: Grain) -> int:
        found = self._ceilings.get((task.caller.grad, place))
        if found is None or found.until <= self._calls:
            return UNLIMITED
        if self._free_on(self._settings.devices[place]) > 1.5 * found.free + (1 << 20):
            return UNLIMITED  # whoever took the memory has given it back
        samples = int(found.work / task.sample_size + 1e-6)
        if found.out:
            return 0 if samples < 2 * grain.least else grain.least
        return max(samples, grain.least)

    def _free_on(self, device: torch.device) -> float:
        if device not in self._free:
            self._free[device] = free_memory(device)
        return self._free[device]

    def _optimizer_is_to_come(self, task: Task) -> bool:
        weight = next((w for w in task.blueprint.weights if w.requires_grad), None)
        if weight is None or not task.caller.grad or self._calls > _OPTIMIZER_CALLS:
            return False
        if self._first_version is None:
            self._first_version = weight._version
        if weight._version != self._first_version:
            if self._first_version >= 0:  # its state has just taken the room that was kept
                self.refresh()
            self._first_version = -1
        return self._first_version >= 0


def nothing_fits(settings: Settings, allowances: list[Allowance], why: str) -> Exception:
    lines = [why]
    for device, allowance in zip(settings.devices, allowances, strict=True):
        free = free_memory(device)
        known = allowance.footprint is not None and allowance.least_need > free
        need = format_bytes(allowance.least_need if known else max(free, allowance.least_need))
        lines.append(
            f"  {device}: needed {'about' if known else 'more than'} {need} for a piece of "
            f"{allowance.grain.least}, and {format_bytes(free)} is free"
        )
    lines.append(
        "Free some memory, lower reserve_memory or multiple_of, or make a sample cheaper with "
        "autocast, checkpointing or smaller inputs."
    )
    return torch.OutOfMemoryError("\n".join(lines))
