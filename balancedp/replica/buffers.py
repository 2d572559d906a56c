"""This module gives passes their buffers, and keeps or undoes their writes to them.

Each pass gets its own copy of the small buffers, and of any that a pass has been seen to write. The
others are *constant*, and all passes on a device share them.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from balancedp._torch_compat import has_storage, version_of
from balancedp.comm.buckets import copy_exactly
from balancedp.comm.copies import send
from balancedp.comm.flat_buffers import FlatBuffers, send_all
from balancedp.comm.tensor_list import TensorList
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import ModuleSnapshot

_LEAST_BYTES = 32 << 10  # of a constant; watching a smaller one costs more than its copy
_written = weakref.WeakSet[torch.UntypedStorage]()  # by memory, which outlives any snapshot


def constant_positions(snapshot: ModuleSnapshot) -> tuple[int, ...]:
    buffers, watched = snapshot.buffers, snapshot.watched_buffers
    large = buffers.kept("large", lambda: [k for k in watched if _is_large(buffers[k])])
    return tuple(k for k in large if buffers[k].untyped_storage() not in _written)


def other_positions(buffers: TensorList, constant: tuple[int, ...]) -> tuple[int, ...]:
    return buffers.kept(
        ("all but", constant), lambda: tuple(sorted(set(range(len(buffers))) - set(constant)))
    )


def mark_written(buffer: Tensor) -> None:
    """From now on the buffer is not constant."""
    if has_storage(buffer):
        _written.add(buffer.untyped_storage())


def _is_large(tensor: Tensor) -> bool:
    ordinary = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return ordinary and tensor.nbytes >= _LEAST_BYTES


@dataclass(frozen=True)
class DeviceBuffers:
    """These are a snapshot's buffers on one device, as the call found them."""

    constants: dict[int, Tensor]  # by position, in order
    others: FlatBuffers

    @classmethod
    def of(cls, snapshot: ModuleSnapshot) -> "DeviceBuffers":
        buffers, constant = snapshot.buffers, constant_positions(snapshot)
        others = buffers.part(other_positions(buffers, constant)) if constant else buffers
        return cls({k: buffers[k] for k in constant}, FlatBuffers.pack(others))

    def to(self, device: torch.device, *, copy: bool = False) -> "DeviceBuffers":
        """With `copy`, later calls' writes do not reach the result."""
        constants = {k: send(tensor, device) for k, tensor in self.constants.items()}
        return replace(self, constants=constants, others=self.others.to(device, copy=copy))

    def for_one_pass(self, device: torch.device) -> list[Tensor]:
        if torch.is_inference_mode_enabled():  # its tensors have no versions to show writes
            with torch.inference_mode(False):
                return self.for_one_pass(device)
        buffers = self.others.to(device, copy=True).unpack()
        for position, tensor in self.constants.items():
            buffers.insert(position, tensor.detach())
        return buffers


class BufferUpdates:
    """The updates are the values of one pass's own tensors, held until the call succeeds."""

    def __init__(
        self,
        snapshot: ModuleSnapshot,
        replica: Replica,
        skip: Collection[int],
        written: Collection[int] = (),
    ) -> None:
        """`skip` are positions among the buffers, and `written` among the parameters."""
        pairs = enumerate(zip(snapshot.buffers, replica.buffers, strict=True))
        changed = [
            (old, new)
            for k, (old, new) in pairs
            # Left unchanged, a view's copy would undo an update of the tensor that it shows.
            if k not in skip and (id(old) not in snapshot.views or version_of(new))
        ]
        changed += [(snapshot.params[k], replica.params[k]) for k in written]
        self._copies = [(old, new.detach()) for old, new in changed if is_writable(old)]

    def prepare(self) -> Callable[[], None]:
        """This brings the new values over, and returns what writes them without allocating."""
        groups: dict[torch.device, tuple[list[Tensor], list[Tensor]]] = {}
        resized = []
        for old, new in self._copies:
            if old.shape != new.shape:
                resized.append((old, send(new, old.device).clone()))
                continue
            olds, news = groups.setdefault(old.device, ([], []))
            olds.append(old)
            news.append(new)
        with torch.no_grad():
            copies = [(olds, send_all(news, device)) for device, (olds, news) in groups.items()]

        def write() -> None:
            for olds, news in copies:
                overwrite(olds, news)
            for old, new in resized:
                old.data = new

        return write


def overwrite(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """This writes through `.data`: most are unchanged, and a live graph may have saved them."""
    targets = [tensor.data for tensor in tensors]  # torchao's refuse that in inference mode
    with torch.inference_mode():  # it may write any tensor
        copy_exactly(targets, values)


def is_writable(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_meta or nn.parameter.is_lazy(tensor):
        return False
    return tensor.is_contiguous() or 0 not in tensor.stride()  # an expanded tensor is not
