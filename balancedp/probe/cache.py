"""This module keeps what the probes have learnt, for each kind of call."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from balancedp.batch.traits import StringFilter
from balancedp.comm.param_uses import ParamUses
from balancedp.planning.footprint import Footprint
from balancedp.planning.length_fit import LengthFootprint
from balancedp.planning.memory_fit import MemoryFit
from balancedp.probe.padding import TrimRules
from balancedp.probe.result import ProbeResult
from balancedp.probe.side_effects import SideEffects
from balancedp.replica.compiling import CompiledShapes
from balancedp.request.request import Request

_MOST_SIGNATURES = 64
_FootprintKey = tuple[bool, tuple[float, ...]]  # whether the loss is inside, and a sample's shape


@dataclass
class ProbeCacheEntry:
    """An entry holds what is known of the calls that share one signature."""

    result: ProbeResult
    effects: SideEffects = field(default_factory=SideEffects)
    uses: ParamUses = field(default_factory=ParamUses)
    shapes: CompiledShapes = field(default_factory=CompiledShapes)
    # Each comes with the units (of `multiple_of` samples) at hand when it was measured.
    footprints: dict[_FootprintKey, tuple[Footprint | None, int]] = field(default_factory=dict)
    # The rest are by whether the loss is inside.
    trims: dict[bool, TrimRules] = field(default_factory=dict)
    by_length: dict[bool, LengthFootprint] = field(default_factory=dict)
    memory_fits: dict[tuple[bool, int], MemoryFit] = field(default_factory=dict)  # and by device
    by_tokens: tuple[Footprint, float] | None = None  # of a window, with the most that were tried
    batches: dict[Hashable, "ProbeCacheEntry"] = field(default_factory=dict)  # a window's kinds

    @classmethod
    def start(cls, request: Request) -> "ProbeCacheEntry":
        reduction = request.settings.reduction
        stated = "gather" in (reduction.values() if isinstance(reduction, Mapping) else [reduction])
        return cls(ProbeResult(gather='reduction="gather" says so' if stated else None))


class ProbeCache:
    """The cache has an entry for each of the signatures that were used last."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, ProbeCacheEntry] = {}
        self._strings = StringFilter()

    def entry(self, request: Request) -> ProbeCacheEntry:
        key = self._key(request)
        entry = self._entries.pop(key, None) or ProbeCacheEntry.start(request)
        self._entries[key] = entry  # the most recent is last
        if len(self._entries) > _MOST_SIGNATURES:
            del self._entries[next(iter(self._entries))]
        return entry

    def peek(self, request: Request) -> ProbeCacheEntry:
        """Unlike `entry`, this adds nothing to the cache."""
        return self._entries.get(self._key(request)) or ProbeCacheEntry.start(request)

    def _key(self, request: Request) -> Hashable:
        key = None if request.snapshot.lazy else request.signature()
        return key if key in self._entries else self._strings.apply(key)
