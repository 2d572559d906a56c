"""This module sees which entries of some dicts and lists have been replaced, by identity."""

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, takewhile
from typing import Any

from balancedp._torch_compat import dict_versions

CONTAINERS = frozenset({list, deque, set, dict, OrderedDict, defaultdict, Counter})
MOST_ENTRIES = 4096  # a larger container is data, which replicas share
MISSING: Any = object()
Edit = tuple[int, Any, Any, Any]  # the container's position, a key, the old and the new entry


class Imprint:
    """An imprint remembers what some containers hold. It runs no Python for unchanged ones."""

    def __init__(self, containers: Sequence[Any], dicts: int = 0) -> None:
        """The first `dicts` of them are known to be dicts."""
        self.containers, self._dicts = containers, dicts
        self._lengths = list(map(len, containers))
        self._keys, self._before = list(chain.from_iterable(containers)), list(self._entries())

    def _entries(self, skipped: int = 0) -> Iterator[Any]:
        known, others = self.containers[skipped : self._dicts], self.containers[self._dicts :]
        views = (each.values() if isinstance(each, dict) else each for each in others)
        return chain.from_iterable(chain(map(dict.values, known), views))

    def is_current(self) -> bool:
        """This is true if the containers have the very same keys and entries, in the same order."""
        return self._lengths == list(map(len, self.containers)) and self._has_same_entries()

    def _has_same_entries(self) -> bool:
        skipped = self._unchanged_dicts()
        start, keys = sum(self._lengths[:skipped]), chain.from_iterable(self.containers[skipped:])
        same_keys = map(operator.is_, keys, self._keys[start:])
        same_entries = map(operator.is_, self._entries(skipped), self._before[start:])
        return all(same_entries) and all(same_keys)

    def _unchanged_dicts(self) -> int:
        """So many of the first containers need not be read."""
        return 0

    def edits(self) -> Iterator[Edit]:
        """Where there are no keys, the key is a position and the entries are all from there on."""
        if self.is_current():
            return
        starts = list(accumulate(self._lengths, initial=0))
        for k, now in enumerate(self.containers):
            keys, values = (each[starts[k] : starts[k + 1]] for each in (self._keys, self._before))
            held = chain(now, values_of(now))
            if len(now) == len(values) and all(map(operator.is_, held, keys + values)):
                continue
            if not isinstance(now, dict):
                start = sum(takewhile(bool, map(operator.is_, now, values)))
                yield k, start, list(values[start:]), list(now)[start:]
                continue
            before = dict(zip(keys, values, strict=True))
            for key in before | now:
                if (old := before.get(key, MISSING)) is not (new := now.get(key, MISSING)):
                    yield k, key, old, new


class VersionedImprint(Imprint):
    """This imprint reads its dicts' entries again only if their versions have changed.

    It is for dicts of our own making, since an instance may store attributes past its dict.
    """

    def __init__(self, dicts: Sequence[dict[Any, Any]], others: Sequence[Any]) -> None:
        super().__init__([*dicts, *others], len(dicts))
        self._versions = dict_versions(dicts)

    def _unchanged_dicts(self) -> int:
        return self._dicts if self._versions == dict_versions(self.containers[: self._dicts]) else 0


def values_of(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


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
