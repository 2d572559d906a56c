"""This module describes how a step is to run, and chooses its strategy."""

import enum
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from balancedp.planning.deal import Deal
from balancedp.planning.plan import Plan, Sizes
from balancedp.probe.padding import TrimRules
from balancedp.probe.side_effects import SideEffects
from balancedp.request.request import Goal, OutputSpec, Request
from balancedp.scheduler.budget import DeviceBudget

_MASKS_RACE = (
    "Checkpoints on several devices set the CPU's generator at once, so backward may get other "
    'random masks than forward. Take "cpu" out of device_ids and draw on the input\'s device, or '
    "switch checkpointing off."
)


class Strategy(enum.Enum):
    """A strategy is one way to run a step. Each has an executor."""

    # The module itself takes the whole batch, on the calling thread.
    DIRECT = enum.auto()
    # So it does where the first device has no room for more, with backward if that is asked for.
    ALONE = enum.auto()
    # Replicas run forward, and their joined result is part of an ordinary autograd graph.
    GRAPH = enum.auto()
    # forward_backward runs GRAPH, and then one backward pass over all devices.
    GRAPH_THEN_BACKWARD = enum.auto()
    # Each worker goes from each forward pass straight into its backward pass.
    FUSED = enum.auto()
    # A rank runs FUSED, and leaves the last backward pass for DDP to overlap its all-reduce with.
    FUSED_BUT_LAST = enum.auto()
    # A rank runs DIRECT with no probe, and reads from that one pass what its results are.
    UNPROBED = enum.auto()


@dataclass(frozen=True)
class Schedule:
    """A schedule is all that is decided before a step runs. It holds no tensors."""

    plan: Plan
    spec: OutputSpec
    budgets: list[DeviceBudget]
    reason: str  # for the report
    as_stock: bool = False  # no probe vouches for it, so results are joined as stock joins them
    # None lets a worker cut its shard more finely. A text says why it can never be cut, and ""
    # means that it can, but only under a new schedule.
    whole_shards: str | None = None
    balanced: tuple[Hashable, Sizes] | None = None  # the key of the balancer that chose it
    warnings: tuple[tuple[Hashable, str], ...] = ()  # each with a key: it is given once
    strategy: Strategy = Strategy.GRAPH
    recomputed: tuple[int, ...] = ()  # the devices whose micro-batches run again in backward
    deal: Deal | None = None  # the pieces, if they were dealt by cost
    dealt_as: Hashable = None  # the kind of step whose costs those were
    trims: Mapping[int, TrimRules] = field(default_factory=dict)  # for the batches that are trimmed
    holds_graphs: tuple[int, ...] = ()  # the devices with room for all of their pieces' graphs

    @property
    def device_indices(self) -> list[int]:
        """These are the positions in the device list of the devices that get samples."""
        return [k for k, pieces in enumerate(self.plan.micro_batches) if pieces]


def gathers_loss(request: Request, schedule: Schedule) -> bool:
    """This is true where loss_fn runs once, on the joined outputs."""
    return request.goal is Goal.LOSS and not schedule.spec.loss_inside


def can_fuse(request: Request, schedule: Schedule, effects: SideEffects) -> bool:
    """This is true where each piece's backward pass needs no other piece, and can be retried."""
    coupled = request.synchronised and len(schedule.device_indices) > 1
    # No worker can guess the ratio of two denominators, as it can guess one.
    coupled |= any(rule.apart for rule in schedule.spec.rules.values())
    shared = coupled or gathers_loss(request, schedule) or effects.external
    return request.scale_loss is not None and not shared


def with_strategy(request: Request, schedule: Schedule, effects: SideEffects) -> Schedule:
    """This chooses the strategy for one process."""
    if schedule.strategy is Strategy.ALONE or request.window:
        return schedule
    if request.scale_loss is None:
        # A loss module on another device needs a replica.
        placed = request.settings.in_place or _is_on_first_device(request)
        if placed and not schedule.deal and schedule.plan.micro_batches == ((request.batch.size,),):
            # The module runs as it would without the wrapper, so there is nothing to warn of.
            kept = tuple(each for each in schedule.warnings if each[0] == "trim_padding")
            return replace(schedule, strategy=Strategy.DIRECT, warnings=kept)
        return _as_graph(request, schedule, effects, Strategy.GRAPH)
    if can_fuse(request, schedule, effects):
        return replace(schedule, strategy=Strategy.FUSED)
    return _as_graph(request, schedule, effects, Strategy.GRAPH_THEN_BACKWARD)


def with_rank_strategy(
    request: Request, schedule: Schedule, effects: SideEffects, *, overlap: bool
) -> Schedule:
    """This chooses the strategy for a rank, whose result always has a graph for DDP to follow.

    With `overlap`, the all-reduce may overlap the last micro-batch's backward pass.
    """
    if schedule.as_stock:  # the ranks warn of that together
        return replace(schedule, strategy=Strategy.UNPROBED, warnings=())
    rules = {path: replace(rule, partial=True) for path, rule in schedule.spec.rules.items()}
    schedule = replace(schedule, spec=replace(schedule.spec, rules=rules))
    placed, fusable = _is_on_first_device(request), can_fuse(request, schedule, effects)
    if fusable and not overlap:
        return replace(schedule, strategy=Strategy.FUSED)
    if placed and not schedule.deal and len(schedule.plan.micro_batches[0]) == 1:
        return replace(schedule, strategy=Strategy.DIRECT)
    if not fusable:
        return _as_graph(request, schedule, effects, Strategy.GRAPH)
    overlaps = placed and not effects.reentrant
    return replace(schedule, strategy=Strategy.FUSED_BUT_LAST if overlaps else Strategy.FUSED)


def _as_graph(
    request: Request, schedule: Schedule, effects: SideEffects, strategy: Strategy
) -> Schedule:
    """A device has no room for several micro-batches' graphs, so it recomputes them."""
    cut = [k for k, pieces in enumerate(schedule.plan.micro_batches) if len(pieces) > 1]
    cut = [k for k in cut if k not in schedule.holds_graphs]
    devices = [request.settings.devices[k] for k in schedule.device_indices]
    if request.caller.grad and effects.race_in_backward(devices):
        if request.synchronised or effects.written:
            schedule = replace(schedule, warnings=(*schedule.warnings, ("masks", _MASKS_RACE)))
        else:
            cut = schedule.device_indices  # replays can take turns, which autograd's threads cannot
    return replace(
        schedule, strategy=strategy, recomputed=tuple(cut if request.caller.grad else ())
    )


def _is_on_first_device(request: Request) -> bool:
    return request.snapshot.devices <= {request.settings.first_device}
