"""These records hold what a race found, as it is written to JSON."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

ALONE, STOCK, DDP = "best device alone", "nn.DataParallel", "DDP"
FIXED, SWAP, FUSED = "best fixed split", "one-line swap", "forward_backward"
POOLED, TRIMMED = "with pool_memory", "with trim_padding"
CONTENDERS = ALONE, STOCK, DDP, FIXED, SWAP, FUSED, POOLED, TRIMMED
OK, OUT_OF_MEMORY, NOT_RUN = "ok", "out of memory", "not run"


@dataclass(frozen=True)
class Turn:
    """A turn is a few steps in a row. Its times are their means, with any dilation taken out."""

    seconds: float
    sizes: list[int]
    peak_bytes: list[int]  # for each pool of memory
    busy_seconds: list[float] | None = None


@dataclass
class Score:
    """A score is one contender's figures, or the reason that it has none."""

    status: str = OK
    reason: str | None = None
    samples_per_second: float | None = None
    over_stock: float | None = None
    share_of_ideal: float | None = None
    spread: float | None = None  # the range of the rounds over their median, if batches are alike
    sizes: list[int] | None = None
    idle: list[float] | None = None
    peak_bytes: list[int] | None = None  # None on the CPU
    seconds: list[float] = field(default_factory=list)  # a step's, in each round


@dataclass
class Result:
    """A result is one workload on one rig."""

    rig: str
    evidence: str
    devices: list[str]
    workload: str
    batch: int  # samples, over all devices
    sequence_length: int | None
    padded: bool  # lengths vary up to that limit, and each round has a batch of its own
    precision: str
    dilation: float
    warm_up: int  # the wrapper's untimed steps
    rounds: int
    stock: str  # the contender that over_stock compares with
    idle_is: str  # "measured", or "estimated" from each device's samples and its speed alone
    device_speeds: list[float] = field(default_factory=list)  # samples/s alone; 0 if nothing fits
    sweep: list[tuple[list[int], float]] = field(default_factory=list)  # sizes, a step's seconds
    took_turns: list[list[str]] = field(default_factory=list)  # groups that were timed together
    contenders: dict[str, Score] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.evidence}: {' + '.join(self.devices)}"

    @property
    def batch_label(self) -> str:
        if self.sequence_length is None:
            return str(self.batch)
        return f"{self.batch} x {'up to ' * self.padded}{self.sequence_length} tokens"

    def step_seconds(self, turns: Sequence[Turn]) -> float:
        """The median; or the mean, where some batches are longer than others."""
        return (statistics.mean if self.padded else statistics.median)(t.seconds for t in turns)

    def add(self, turns: Mapping[str, Sequence[Turn]]) -> None:
        """Scores the contenders that finished."""
        for name, own in turns.items():
            self.contenders[name] = self._score(own, turns.get(self.stock))
        self.contenders = {name: self.contenders[name] for name in CONTENDERS}

    def _score(self, turns: Sequence[Turn], stock: Sequence[Turn] | None) -> Score:
        seconds = [turn.seconds for turn in turns]
        step, ideal = self.step_seconds(turns), sum(self.device_speeds)
        repeated = len(turns) > 1 and not self.padded
        peaks = zip(*(turn.peak_bytes for turn in turns), strict=True)
        return Score(
            samples_per_second=self.batch / step,
            over_stock=self.step_seconds(stock) / step if stock else None,
            share_of_ideal=self.batch / step / ideal if ideal else None,
            spread=(max(seconds) - min(seconds)) / step if repeated else None,
            sizes=turns[-1].sizes,
            idle=[statistics.median(own) for own in zip(*map(self._idle, turns), strict=True)],
            peak_bytes=[max(own) for own in peaks] or None,
            seconds=seconds,
        )

    def _idle(self, turn: Turn) -> list[float]:
        pairs = zip(turn.sizes, self.device_speeds, strict=True)
        busy = turn.busy_seconds or [size / speed if speed else 0.0 for size, speed in pairs]
        return [max(0.0, 1 - own / turn.seconds) for own in busy]


def write_json(
    results: Sequence[Result], failures: Mapping[str, str], quick: bool, path: Path
) -> None:
    document = {
        "torch": torch.__version__,
        "quick": quick,
        "failures": failures,
        "results": [asdict(result) for result in results],
    }
    path.write_text(json.dumps(document, indent=1) + "\n")
