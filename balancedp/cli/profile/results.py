"""This module defines what a profile holds. Times are in seconds, and sizes of memory in bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from balancedp.planning.plan import Granularity, Plan

_CLEAR_LOSS = 0.97  # a smaller loss may be noise


@dataclass(frozen=True)
class TimedStep:
    """A timed step is one training step with its times. Tuples have an entry for each device."""

    plan: Plan
    seconds: float  # on the wall clock, until every device has finished
    whole: float  # on the first device's clock, from the first copy to the end of the reduction
    link: tuple[float, ...]  # waiting for the parameters
    busy: tuple[float, ...]  # computing
    staggered: bool = False  # each device began after its own `link`
    tail: tuple[float, ...] = ()  # sending the last gradients or, on the first device, summing
    launch: float = 0.0  # the host's time for a forward pass of the other devices


@dataclass(frozen=True)
class Point:
    """A point on a curve is a step in which one device had all the samples."""

    samples: int
    passes: int
    seconds: float  # its own work: uploading the samples, forward and backward
    before: float  # waiting for the parameters
    after: float  # returning the loss and the gradients
    host: float  # the rest of the step
    staggered: bool = False  # the first device need not wait for that copy

    @property
    def speed(self) -> float:
        return self.samples / self.seconds


@dataclass(frozen=True)
class FirstDeviceCosts:
    """These costs are the first device's work for the others, and the host's for all.

    No step of one device shows them on its own.
    """

    packing: float  # the parameters, before it can begin
    term: float  # adding one more device's gradients
    launch: float = 0.0  # the host's time for each device's forward pass, when all run at once


@dataclass(frozen=True)
class DeviceProfile:
    """A device's profile has its memory, its links and its curve of throughput."""

    id: str  # as torch spells it
    name: str  # with its model
    free_memory: float
    upload_speed: float | None  # bytes a second, from the host
    peer_speed: float | None = None  # and from the first device
    curve: tuple[Point, ...] = ()  # by size; empty if it has no room for one piece
    sample_memory: float | None = None
    largest_batch: int | None = 0  # in one pass; None where the free memory is unknown
    granularity: Granularity = field(default_factory=Granularity)  # the sizes the model can take


@dataclass(frozen=True)
class Contender:
    """A contender is one way to run the batch, with its predicted time and a measured step."""

    name: str
    predicted: float | None  # the step model knows nothing of fetched weights
    step: TimedStep
    only: int | None = None  # the position of a device that works alone and holds the module


@dataclass(frozen=True)
class Holder:
    """A holder is a device or the host, with its part of the module."""

    id: str
    free_bytes: float  # without the module
    weight_bytes: int
    needed_bytes: int  # for those weights, their gradients and Adam's state
    fits_alone: bool  # the whole module would fit on it


@dataclass(frozen=True)
class Shortfall:
    """A shortfall says where pooling fails, and for what."""

    id: str
    what: str
    needed_bytes: float
    free_bytes: float


@dataclass(frozen=True)
class Fit:
    """A fit says whether the weights, their gradients and Adam's state have room, and where."""

    verdict: str  # "first_device", "pooled" or "none"
    weight_bytes: int
    gradient_bytes: int
    needed_bytes: int
    holders: tuple[Holder, ...]  # from the first device on
    owners: tuple[str, ...]  # one for each parameter; empty if it does not fit
    shortfall: Shortfall | None

    def allows(self, *, pool_memory: bool) -> bool:
        return self.verdict == "first_device" or (self.verdict == "pooled" and pool_memory)


@dataclass(frozen=True)
class Summary:
    """A summary is what the command knows of a model before it measures anything."""

    model: str
    details: str | None  # of a Hugging Face model
    parameters: int
    amp: str | None
    pool_memory: bool
    fit: Fit


@dataclass(frozen=True)
class Profile(Summary):
    """A profile is everything that the command measured and predicted."""

    batch_size: int
    sample_bytes: float
    loss: str
    devices: tuple[DeviceProfile, ...]
    best: Contender
    equal: Contender | None  # these two are None if there is only one device
    alone: Contender | None  # and this one if the module fits only when pooled
    notes: tuple[str, ...]
    owned: Mapping[str, int] | None = None  # bytes of parameters by device, in a pooled run

    @property
    def measured_on(self) -> str:
        return ", ".join(device.name for device in self.devices)

    @property
    def labels(self) -> list[str]:
        return labels_of([device.id for device in self.devices])

    @property
    def rivals(self) -> list[Contender]:
        return [rival for rival in (self.equal, self.alone) if rival is not None]

    @property
    def advised(self) -> Contender:
        """The advice is the predicted best, unless the measurement is clearly against it."""
        quickest = min([self.best, *self.rivals], key=lambda each: each.step.seconds)
        return quickest if self.measured_gain(quickest) < _CLEAR_LOSS else self.best

    def predicted_gain(self, rival: Contender) -> float | None:
        if rival.predicted is None or self.best.predicted is None:
            return None
        return rival.predicted / self.best.predicted

    def measured_gain(self, rival: Contender) -> float:
        return rival.step.seconds / self.best.step.seconds


def labels_of(devices: Sequence[object]) -> list[str]:
    """Labels are short names; those that repeat get their positions."""
    ids = list(map(str, devices))
    return [f"{name} #{k}" if ids.count(name) > 1 else name for k, name in enumerate(ids)]
