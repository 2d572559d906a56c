"""This module keeps copies of frozen parameters on their devices until the originals change.

A tensor's version misses edits through `.data`, so the originals' contents are checked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from balancedp._torch_compat import version_of
from balancedp.comm.buckets import Bucket, in_memory_order
from balancedp.comm.flat_buffers import FlatBuffers
from balancedp.hardware.devices import CPU

_WIDTHS = (1, 61, 251, 1021, 4093, 16381)  # primes, so that rows do not line up with a tensor's
_REST = 32  # calls without a check, for parameters that change all the time


@dataclass(frozen=True)
class _Copy:
    """A copy is one bucket on one device, with the versions that show whether it was written."""

    views: list[Tensor]
    versions: int
    size: int

    @property
    def intact(self) -> bool:
        return sum(version_of(view) for view in self.views) == self.versions


class FrozenParamCache:
    """This cache holds each device's copies of the frozen parameters from step to step."""

    def __init__(self) -> None:
        self._buckets: Sequence[Bucket] = ()
        self._digests: list[Tensor] = []
        self._copies: dict[tuple[torch.device, int], _Copy] = {}  # by the bucket's position
        self._misses = self._resting = 0
        self.stocked: set[torch.device] = set()  # those that have ever kept a copy

    def bytes_on(self, device: torch.device) -> int:
        return sum(copy.size for (where, _), copy in self._copies.items() if where == device)

    def clear(self) -> None:
        self._buckets, self._digests, self._copies = (), [], {}

    def are_resting(self) -> bool:
        """The caller must ask once for each call, since asking counts the rest down."""
        self._resting = max(0, self._resting - 1)
        return self._resting > 0

    def renew(
        self,
        frozen: Sequence[Tensor],
        devices: Sequence[torch.device],
        copy: Callable[[list[Tensor], Sequence[torch.device]], list[list[Tensor]]],
    ) -> None:
        """`copy` brings to the devices what they lack, or what has changed."""
        with torch.inference_mode(False), torch.no_grad():  # a later call may train with them
            packed = FlatBuffers.pack(frozen)
            self._check(packed)
            wanted: dict[tuple[torch.device, ...], list[int]] = {}
            for position in range(len(packed.flats)):
                if lacking := tuple(d for d in devices if (d, position) not in self._copies):
                    wanted.setdefault(lacking, []).append(position)
            for targets, positions in wanted.items():
                copies = copy([packed.flats[k] for k in positions], targets)
                for target, flats in zip(targets, copies, strict=True):
                    for position, flat in zip(positions, flats, strict=True):
                        self._keep(target, position, flat)

    def _check(self, packed: FlatBuffers) -> None:
        """This forgets each copy that differs from `packed`."""
        digests = list(map(digest, packed.flats))
        if packed.buckets != self._buckets:
            self.clear()
        changed = _changed(self._digests, digests) if self._digests else set()
        self._buckets, self._digests = packed.buckets, digests
        for key, copy in list(self._copies.items()):
            if key[1] in changed or not copy.intact:
                del self._copies[key]
        sizes = [flat.nbytes for flat in packed.flats]
        self._misses = self._misses + 1 if 2 * sum(sizes[k] for k in changed) > sum(sizes) else 0
        self._resting = _REST if self._misses > 1 else 0

    def _keep(self, device: torch.device, position: int, flat: Tensor) -> None:
        self.stocked.add(device)
        views = self._buckets[position].views(flat)
        self._copies[device, position] = _Copy(
            views, sum(version_of(v) for v in views), flat.nbytes
        )

    def tensors_on(self, device: torch.device) -> list[Tensor]:
        found: dict[int, Tensor] = {}
        for position, bucket in enumerate(self._buckets):
            found.update(zip(bucket.members, self._copies[device, position].views, strict=True))
        return [found[index].detach() for index in range(len(found))]


def digest(tensor: Tensor) -> Tensor:
    """A digest has the sums of each row and each column of a dense tensor's 64-bit words.

    The remaining bytes follow as they are.

    An edit goes unseen only if it cancels in every row and every column, which takes at least four
    words. It reads the tensor twice and needs no room of that size.
    """
    raw = in_memory_order(tensor.resolve_conj().resolve_neg()).view(torch.uint8)
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    count = len(raw) // 8
    width = max(each for each in _WIDTHS if each**2 <= max(1, 4 * count))
    end = count // width * width * 8
    words = raw[:end].view(torch.int64).view(-1, width)
    return torch.cat([words.sum(0), words.sum(1), raw[end:].long()])


def _changed(old: Sequence[Tensor], new: Sequence[Tensor]) -> set[int]:
    differs = torch.cat(list(old)) != torch.cat(list(new))
    if not differs.any():
        return set()
    parts = differs.to(CPU).split([len(each) for each in new])
    return {position for position, part in enumerate(parts) if part.any()}
