"""Draws a seeded sample from a source that is read once and is too large to hold."""

import heapq
import pickle
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import IO, Generic, TypeVar

from rftkit.errors import RunError

Item = TypeVar("Item")


class Draw(Generic[Item]):
    """Holds a sample of each kind of item, since only the whole source shows which kinds are good.

    Each item gets a random rank. The lowest ranks of any set of kinds are a fair sample of that
    set, so only those of each kind are kept, in the temporary file `scratch`.
    """

    def __init__(self, size: int, seed: int, scratch: IO[bytes]) -> None:
        self._size = size
        self._dice = random.Random(f"{seed}/transcripts")
        self._scratch = scratch
        # Heaps of (-rank, where the item is in the file), so the highest rank is the first to go.
        self._kept: dict[Hashable, list[tuple[float, int]]] = defaultdict(list)

    def add(self, item: Item, kinds: Iterable[Hashable]) -> None:
        entry = -self._dice.random(), self._scratch.tell()
        is_kept = False
        for kind in kinds:
            heap = self._kept[kind]
            heapq.heappush(heap, entry)
            if len(heap) <= self._size or heapq.heappop(heap) is not entry:
                is_kept = True
        if not is_kept:
            return
        try:
            pickle.dump(item, self._scratch)
        except OSError as error:
            raise RunError(
                f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder that has "
                "room for a sample of the transcripts."
            ) from None

    def sample(self, kinds: Iterable[Hashable]) -> Iterator[Item]:
        """At most `size` items of these kinds, in the order in which they were added."""
        entries = {entry for kind in kinds for entry in self._kept[kind]}
        for place in sorted(place for _, place in heapq.nlargest(self._size, entries)):
            self._scratch.seek(place)
            yield pickle.load(self._scratch)
