"""This module sees which entries of some dicts and lists have been replaced, by identity."""

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import compress, count, repeat, takewhile
from typing import Any

CONTAINERS = frozenset({list, deque, set, dict, OrderedDict, defaultdict, Counter})
MISSING: Any = object()
Edit = tuple[int, Any, Any, Any]  # the container's position, a key, the old and the new entry


class Imprint:
    """An imprint remembers what some containers hold. It runs no Python for unchanged ones."""

    def __init__(self, containers: Sequence[Any]) -> None:
        self.containers = containers
        self._views = [each.values() if isinstance(each, dict) else each for each in containers]
        self._keys, self._before = list(map(tuple, containers)), list(map(tuple, self._views))

    def edits(self) -> Iterator[Edit]:
        """Where there are no keys, the key is a position and the entries are all from there on."""
        resized = map(operator.ne, map(len, self._views), map(len, self._before))
        replaced = map(any, map(map, repeat(operator.is_not), self._views, self._before))
        for k in list(compress(count(), map(operator.or_, resized, replaced))):
            now, values = self.containers[k], self._before[k]
            if not isinstance(now, dict):
                start = sum(takewhile(bool, map(operator.is_, now, values)))
                yield k, start, list(values[start:]), list(now)[start:]
                continue
            before = dict(zip(self._keys[k], values, strict=True))
            for key in before | now:
                if (old := before.get(key, MISSING)) is not (new := now.get(key, MISSING)):
                    yield k, key, old, new


def put(container: Any, key: Any, value: Any) -> Any:
    """This makes an edit, and returns the value that undoes it."""
    if not isinstance(container, dict):
        items = list(container)
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items[:key] + value)
        return items[key:]
    old = container.get(key, MISSING)
    if value is MISSING:
        container.pop(key, None)
    else:
        container[key] = value
    return old
