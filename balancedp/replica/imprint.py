"""This module sees which entries of some dicts and lists have been replaced, by identity."""

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, takewhile
from typing import Any

from balancedp._torch_compat import dict_versions

CONTAINERS = frozenset({list, deque, set, dict, OrderedDict, defaultdict, Counter})
MISSING: Any = object()
Edit = tuple[int, Any, Any, Any]  # the container's position, a key, the old and the new entry


class Imprint:
    """An imprint remembers what some containers hold. It runs no Python for unchanged ones."""

    def __init__(self, containers: Sequence[Any], dicts: int = 0) -> None:
        """The first `dicts` of them are known to be dicts."""
        self.containers, self._dicts = containers, dicts
        self._lengths = list(map(len, containers))
        self._keys, self._before = list(chain.from_iterable(containers)), list(self._entries())

    def _entries(self) -> Iterator[Any]:
        known, others = self.containers[: self._dicts], self.containers[self._dicts :]
        views = (each.values() if isinstance(each, dict) else each for each in others)
        return chain.from_iterable(chain(map(dict.values, known), views))

    def is_current(self) -> bool:
        """This is true if the containers have the very same keys and entries, in the same order."""
        return self._lengths == list(map(len, self.containers)) and self._has_same_entries()

    def _has_same_entries(self) -> bool:
        same_keys = map(operator.is_, chain.from_iterable(self.containers), self._keys)
        return all(map(operator.is_, self._entries(), self._before)) and all(same_keys)

    def edits(self) -> Iterator[Edit]:
        """Where there are no keys, the key is a position and the entries are all from there on."""
        if self.is_current():
            return
        starts = list(accumulate(self._lengths, initial=0))
        for k, now in enumerate(self.containers):
            keys, values = (each[starts[k] : starts[k + 1]] for each in (self._keys, self._before))
            held = chain(now, now.values() if isinstance(now, dict) else now)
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
        self._versions, self._others = dict_versions(dicts), Imprint(others)

    def _has_same_entries(self) -> bool:
        if self._versions == dict_versions(self.containers[: self._dicts]):
            return self._others._has_same_entries()
        return super()._has_same_entries()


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
