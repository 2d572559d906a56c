"""This module notices writes to the state that replicas reach without having a copy of it."""

from torch import Tensor

from balancedp.replica.imprint import Imprint
from balancedp.replica.snapshot import ModuleSnapshot
from balancedp.replica.writes import versions


class SharedState:
    """Shared state is the original module, other objects' fields, and arrays that stay put."""

    def __init__(self, snapshot: ModuleSnapshot) -> None:
        self._snapshot, containers = snapshot, snapshot.containers()
        self._names = [*snapshot.shared_objects, *(name for name, _, _ in containers)]
        fields = map(vars, snapshot.shared_objects.values())
        self._imprint = Imprint([*fields, *(each for _, each, _ in containers)])
        self._versions = self._now()

    def written(self) -> list[str]:
        """The result names what has been written. Flags and names, being set once, do not count."""
        snapshot = self._snapshot
        shared = *snapshot.shared_tensors, *snapshot.shared_arrays
        rows = zip(shared, self._now(), self._versions, strict=True)
        names = [name for (name, _), version, before in rows if version != before]
        names += [name for name, old, new in snapshot.assigned() if _matters(old, new)]
        for k, key, old, new in self._imprint.edits():
            if k >= len(snapshot.shared_objects):
                names.append(self._names[k])
            elif _matters(old, new):
                names.append(f"{self._names[k]}.{key}")
        return names

    def _now(self) -> list[int | bytes]:
        contents = [array.tobytes() for _, array in self._snapshot.shared_arrays]
        return [*versions([tensor for _, tensor in self._snapshot.shared_tensors]), *contents]


def _matters(old: object, new: object) -> bool:
    if type(new) in (int, float):
        return type(old) is not type(new) or old != new
    return isinstance(new, Tensor)
