"""Which token's keys and values are in which slot: a tree with a root for each policy step."""

from collections.abc import Iterable, Sequence

import numpy as np

from rftkit.backends.embedded.blocks import Slots


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._children: dict[tuple[int, int], int] = {}
        self._edges: dict[int, tuple[int, int]] = {}
        # Low slots go out first, so that a cache which stays small touches little memory.
        self._free = list(range(capacity - 1, -1, -1))
        self._last_used = np.zeros(capacity, np.int64)
        self._clock = 0

    @property
    def free(self) -> int:
        return len(self._free)

    def follow(self, step: int, path: Slots, tokens: Sequence[int]) -> Slots:
        """Lengthen `path`, the slots of a prefix of `tokens`, as far as the cache reaches."""
        parent, found = _tip(step, path), []
        for position in range(len(path), len(tokens)):
            slot = self._children.get((parent, tokens[position]))
            if slot is None:
                break
            found.append(parent := slot)
        return np.append(path, found) if found else path

    def grow(self, step: int, path: Slots, tokens: Sequence[int]) -> Slots:
        """Give slots to `tokens`, which come after `path`. The caller must compute them."""
        parent, added = _tip(step, path), []
        for token in tokens:
            slot = self._free.pop()
            self._children[parent, token], self._edges[slot] = slot, (parent, token)
            added.append(parent := slot)
        self._last_used[added] = 0
        return np.append(path, added)

    def touch(self, path: Slots) -> None:
        self._clock += 1
        self._last_used[path] = self._clock

    def evict(self, wanted: int, keep: Iterable[Slots]) -> None:
        """Free the least recently used slots outside `keep`, until `wanted` are free if it can."""
        if self.free >= wanted:
            return
        spare = np.zeros(self._capacity, bool)
        spare[list(self._edges)] = True
        for path in keep:
            spare[path] = False
        ages = np.sort(self._last_used[spare])
        if not len(ages):
            return
        # Taking a large bite makes this scan rare. Whole paths are touched at once, so a parent is
        # never older than its child and a cut by age leaves no orphan.
        bite = min(max(wanted - self.free, self._capacity // 8), len(ages))
        for slot in np.flatnonzero(spare & (self._last_used <= ages[bite - 1])).tolist():
            del self._children[self._edges.pop(slot)]
            self._free.append(slot)


def _tip(step: int, path: Slots) -> int:
    return int(path[-1]) if len(path) else -1 - step
