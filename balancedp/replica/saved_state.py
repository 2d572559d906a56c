"""This module undoes what a pass of the original module itself has done to it."""

from collections.abc import Callable, Collection, Hashable

from torch import Tensor

from balancedp._torch_compat import buffers_of
from balancedp.comm.flat_buffers import FlatBuffers
from balancedp.comm.tensor_list import TensorList
from balancedp.replica.buffers import (
    constant_positions,
    is_writable,
    mark_written,
    other_positions,
    overwrite,
)
from balancedp.replica.imprint import Imprint, put
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.replica.writes import WriteWatch, versions


class SavedState:
    """A saved state has a module's buffers, counters and containers from before a pass.

    A constant buffer is copied only if the pass, inside `watch`, is about to write it.
    """

    def __init__(self, snapshot: ModuleSnapshot, warn: Callable[[Hashable, str], None]) -> None:
        buffers, constant = snapshot.buffers, constant_positions(snapshot)
        others = map(buffers.__getitem__, other_positions(buffers, constant))
        self._snapshot, self._constants = snapshot, ConstantVersions(snapshot, warn)
        self._copied = buffers.kept(
            ("restorable", constant), lambda: TensorList(filter(is_writable, others))
        )
        self._before = FlatBuffers.pack(self._copied).apart()
        self._containers = Imprint([each for _, each, _ in snapshot.containers()])
        self._late: list[tuple[Tensor, Tensor]] = []
        shared = [buffers[k] for k in constant]
        self.watch = WriteWatch((), shared, self._save, compiled=bool(snapshot.compiled))

    def restore(self) -> None:
        snapshot = self._snapshot
        for module, record in zip(snapshot.modules, snapshot.records, strict=True):
            if record.scripted:
                continue
            buffers_of(module).update(record.buffers)
            attributes = vars(module)
            # A flag may stand for hooks or layers that the pass has added, and those stay.
            for name, old in record.attributes.items():
                new = attributes.get(name)
                numbers = {type(old), type(new)} <= {int, float}
                if numbers or (isinstance(old, Tensor) and isinstance(new, Tensor)):
                    attributes[name] = old
        for k, key, old, _ in self._containers.edits():
            put(self._containers.containers[k], key, old)
        for tensor, old in [*zip(self._copied, self._before.unpack(), strict=True), *self._late]:
            if tensor.shape == old.shape and is_writable(tensor):
                overwrite([tensor], [old])
        self._constants.check([id(tensor) for tensor, _ in self._late])

    def _save(self, constant: Tensor) -> None:
        self._late.append((constant, constant.clone()))
        mark_written(constant)


class ConstantVersions:
    """These versions show a write to a constant buffer that nothing announced."""

    def __init__(self, snapshot: ModuleSnapshot, warn: Callable[[Hashable, str], None]) -> None:
        self._snapshot, self._warn = snapshot, warn
        self._positions = constant_positions(snapshot)
        self._versions = self._now()

    def check(self, announced: Collection[int] = ()) -> None:
        """`announced` has the ids of the buffers that were saved in time."""
        snapshot = self._snapshot
        for k, now, before in zip(self._positions, self._now(), self._versions, strict=True):
            if now == before or id(snapshot.buffers[k]) in announced:
                continue
            mark_written(snapshot.buffers[k])
            self._warn(
                ("constant", snapshot.buffer_names[k]),
                f"Buffer {snapshot.buffer_names[k]!r} seemed constant, so it had no copy when "
                "compiled code or a backward pass wrote it. This call may have written it once "
                "for each piece, and a failure has not undone that. Later calls copy it; to have "
                "that from the start, write it in the first call too.",
            )

    def _now(self) -> list[int]:
        return versions([self._snapshot.buffers[k] for k in self._positions])
