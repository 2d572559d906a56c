"""This module defines an epoch's global batches, which depend on no rank and no split."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from balancedp.request.settings import integer

_VERSION = 1  # of the stored state


@dataclass(frozen=True)
class EpochOrder:
    """An order says which samples each epoch has, and in what sequence. All ranks have the same."""

    dataset_length: int
    global_batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool

    @classmethod
    def check(cls, dataset: Any, size: Any, shuffle: Any, seed: Any, drop_last: Any) -> Self:
        if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"dataset must have a length and be indexable, got a {type(dataset).__name__}. "
                "Shard a stream yourself: the wrapper weighs whatever each rank receives."
            )
        for name, flag in (("shuffle", shuffle), ("drop_last", drop_last)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, got {flag!r}.")
        size = integer("global_batch_size", size, least=1)
        seed = integer("seed", seed, least=-(2**62))
        return cls(len(dataset), size, shuffle, seed, drop_last)

    @property
    def end(self) -> int:
        """The end is the number of samples in an epoch."""
        rest = self.dataset_length % self.global_batch_size
        return self.dataset_length - rest * self.drop_last

    def indices(self, epoch: int) -> Tensor | range:
        """The order is the same as DistributedSampler's."""
        if not self.shuffle:
            return range(self.dataset_length)
        generator = torch.Generator().manual_seed((self.seed + epoch) % 2**64)
        dtype = torch.int32 if self.dataset_length < 2**31 else torch.int64
        return torch.randperm(self.dataset_length, generator=generator, dtype=dtype, device="cpu")

    def state(self, epoch: int, position: int) -> dict[str, Any]:
        return {"version": _VERSION, "epoch": epoch, "position": position, **asdict(self)}

    def read(self, state: Any) -> tuple[int, int]:
        """This returns the epoch and the position in a stored state."""
        keys = self.state(0, 0).keys()
        if isinstance(state, Mapping) and state.get("version", _VERSION) != _VERSION:
            raise ValueError(
                f"the sampler's state has version {state['version']!r}, and this release reads "
                f"version {_VERSION}. Upgrade balancedp."
            )
        if not isinstance(state, Mapping) or not keys <= state.keys():
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(
                f"state must have the keys {list(keys)}, got {found}. Pass what the sampler's "
                "state_dict() returned."
            )
        for name, own in asdict(self).items():
            if state[name] != own:
                raise ValueError(
                    f"the state was saved with {name}={state[name]!r}, but this sampler has "
                    f"{name}={own!r}, so its batches would differ. Make the sampler as it was "
                    "made then, or start a new epoch with set_epoch."
                )
        position = integer("the state's position", state["position"], least=0)
        if position > self.end or (position % self.global_batch_size and position != self.end):
            raise ValueError(
                f"the state's position is {position}, where no batch of {self.global_batch_size} "
                f"among {self.end} samples ends. Pass the state as state_dict() returned it."
            )
        return integer("the state's epoch", state["epoch"], least=0), position
