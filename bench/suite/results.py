"""What a race found, as it is written to JSON."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

ALONE, STOCK, DDP = "best device alone", "nn.DataParallel", "DDP"
FIXED, SWAP, FUSED = "best fixed split", "one-line swap", "forward_backward"
CONTENDERS = ALONE, STOCK, DDP, FIXED, SWAP, FUSED
OK, OUT_OF_MEMORY, NOT_RUN = "ok", "out of memory", "not run"


@dataclass(frozen=True)
class Turn:
    """The means of a few steps in a row."""

    seconds: float
    sizes: list[int]
    peak_bytes: list[int]  # for each pool of memory
    busy_seconds: list[float] | None = None


@dataclass
class Score:
    status: str = OK
    reason: str | None = None
    samples_per_second: float | None = None
    over_stock: float | None = None
    share_of_ideal: float | None = None
    spread: float | None = None  # the range of the rounds, over their median
    sizes: list[int] | None = None
    idle: list[float] | None = None
    peak_bytes: list[int] | None = None  # None on the CPU; green contexts share one figure
    seconds: list[float] = field(default_factory=list)  # a step's, in each round


@dataclass
class Result:
    rig: str
    evidence: str
    devices: list[str]
    workload: str
    batch: int
    device_speeds: list[float]  # samples a second, each alone; 0 if nothing fits
    stock: str  # the contender that over_stock compares with
    idle_is: str  # "measured", or "estimated" from each device's samples and its speed alone
    sweep: list[tuple[list[int], float]]  # sizes, and a step's seconds
    scaling: dict[str, float]
    contenders: dict[str, Score]

    @property
    def label(self) -> str:
        return f"{self.evidence}: {' + '.join(self.devices)}"

    def add(self, turns: Mapping[str, Sequence[Turn]]) -> None:
        """Scores the contenders that finished."""
        for name, own in turns.items():
            self.contenders[name] = self._score(own, turns.get(self.stock))
        self.contenders = {name: self.contenders[name] for name in CONTENDERS}

    def _score(self, turns: Sequence[Turn], stock: Sequence[Turn] | None) -> Score:
        seconds = [turn.seconds for turn in turns]
        median, ideal = statistics.median(seconds), sum(self.device_speeds)
        peaks = zip(*(turn.peak_bytes for turn in turns), strict=True)
        return Score(
            samples_per_second=self.batch / median,
            over_stock=statistics.median(t.seconds for t in stock) / median if stock else None,
            share_of_ideal=self.batch / median / ideal if ideal else None,
            spread=(max(seconds) - min(seconds)) / median if len(turns) > 1 else None,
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
        "precision": "float32",
        "quick": quick,
        "failures": failures,
        "results": [asdict(result) for result in results],
    }
    path.write_text(json.dumps(document, indent=1) + "\n")
