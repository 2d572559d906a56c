"""This module keeps a call's changes to buffers if it succeeds, and undoes them if it fails."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from balancedp._torch_compat import buffers_of, foreach_copy_, version_of
from balancedp.comm.copies import send
from balancedp.comm.flat_buffers import FlatBuffers, send_all
from balancedp.comm.tensor_list import TensorList
from balancedp.replica.builder import ModuleContents
from balancedp.replica.rebind import PLAIN
from balancedp.replica.replica import Replica
from balancedp.replica.snapshot import ModuleSnapshot


class BufferUpdates:
    """The updates are a pass's writes to its replica's buffers, held until the call succeeds."""

    def __init__(
        self,
        snapshot: ModuleSnapshot,
        replica: Replica,
        written: Collection[int],
        skip: Collection[int],
        *,
        with_loss: bool = True,
    ) -> None:
        """`written` are positions among the parameters, and `skip` among the modules."""
        replacements = dict(zip(map(id, snapshot.buffers), replica.buffers, strict=True))
        self._assigned: list[tuple[dict[str, Any], str, Any]] = []
        pairs = zip(snapshot.modules, replica.modules, snapshot.records, strict=True)
        copies = dict(replacements)
        for key in snapshot.views & copies.keys():
            # Left unchanged, its copy would undo an update of the tensor that it shows.
            if copies[key].is_inference() or not version_of(copies[key]):
                del copies[key]
        for position, (original, module, record) in enumerate(pairs):
            if not with_loss and position >= snapshot.own_modules:
                break
            if position in skip:
                for buffer in record.buffers.values():
                    copies.pop(id(buffer), None)
            elif buffers_of(module) and not isinstance(module, torch.jit.ScriptModule):
                self._find_assignments(original, module, record, replacements)
        buffers = snapshot.buffers if with_loss else snapshot.buffers[: snapshot.own_buffers]
        changed = [(old, copies[id(old)]) for old in buffers if id(old) in copies]
        changed += [(snapshot.params[k], replica.params[k]) for k in written]
        self._copies = [(old, new.detach()) for old, new in changed if _can_hold(old, new)]

    def _find_assignments(
        self,
        original: nn.Module,
        module: nn.Module,
        record: ModuleContents,
        replacements: dict[int, Tensor],
    ) -> None:
        before = len(self._assigned)
        for name, old in record.buffers.items():
            new = buffers_of(module).get(name)
            if old is not None and old.requires_grad:
                continue
            if new is not replacements.get(id(old)) or (new is not None and new.shape != old.shape):
                self._assigned.append((buffers_of(original), name, new))
        if len(self._assigned) > before:
            # A replaced cache usually comes with a number that describes it.
            for name, value in vars(module).items():
                if type(value) in PLAIN and record.attributes.get(name, value) is not value:
                    self._assigned.append((vars(original), name, value))

    def prepare(self, first_device: torch.device) -> Callable[[], None]:
        """This brings the new values over, and returns what writes them without allocating."""
        assigned = [
            (table, name, send(new.detach(), first_device) if isinstance(new, Tensor) else new)
            for table, name, new in self._assigned
        ]
        groups: dict[torch.device, tuple[list[Tensor], list[Tensor]]] = {}
        for old, new in self._copies:
            olds, news = groups.setdefault(old.device, ([], []))
            olds.append(old)
            news.append(new)
        with torch.inference_mode():
            copies = [(olds, send_all(news, device)) for device, (olds, news) in groups.items()]

        def write() -> None:
            with torch.inference_mode():  # it may write any tensor
                for olds, news in copies:
                    # Through `.data`: most are unchanged, and a live graph may have saved them.
                    foreach_copy_([old.data for old in olds], news)
            for table, name, value in assigned:
                table[name] = value

        return write


def _can_hold(old: Tensor, new: Tensor) -> bool:
    if old.layout != torch.strided or old.shape != new.shape:
        return False
    return old.is_contiguous() or 0 not in old.stride()  # an expanded tensor cannot be written


def _can_save(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and _can_hold(tensor, tensor)


def save_buffers(snapshot: ModuleSnapshot) -> Callable[[], None]:
    """The result puts the buffers back, after a pass of the original module itself."""
    buffers = snapshot.buffers.kept(
        "restorable", lambda: TensorList(filter(_can_save, snapshot.buffers))
    )
    saved = FlatBuffers.pack(buffers).apart()

    def restore() -> None:
        for module, record in zip(snapshot.modules, snapshot.records, strict=True):
            if not isinstance(module, torch.jit.ScriptModule):
                buffers_of(module).update(record.buffers)
        with torch.inference_mode():
            for tensor, old in zip(buffers, saved.unpack(), strict=True):
                if tensor.shape == old.shape:
                    tensor.data.copy_(old)

    return restore
