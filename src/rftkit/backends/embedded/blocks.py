"""Branches of a tree of tokens, gathered into small blocks for attention.

One mask over the whole tree would cost the square of the batch. A block is some neighbouring
queries and the list of every key that any of them sees.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]


class Branch(NamedTuple):
    """The slots from a root down to a tip. The last `len(tokens)` of them are to be computed."""

    path: Slots
    tokens: Sequence[int]


@dataclass
class Block:
    first_query: int
    queries: int = 0
    keys: int = 0
    _slots: list[Slots] = field(default_factory=list)
    # For each branch: where its path stands among the block's keys, and its number of queries.
    _branches: list[tuple[Slots, int]] = field(default_factory=list)

    def add(self, path: Slots, queries: int, shared: int) -> None:
        columns = np.arange(self.keys - shared, self.keys - shared + len(path))
        if shared:
            columns[:shared] = self._branches[-1][0][:shared]
        self._branches.append((columns, queries))
        self._slots.append(path[shared:])
        self.queries += queries
        self.keys += len(path) - shared

    def slots(self) -> Slots:
        return np.concatenate(self._slots)

    def visible(self, window: int | None) -> NDArray[np.bool_]:
        """Whether each query attends to each key."""
        visible = np.zeros((self.queries, self.keys), bool)
        row = 0
        for columns, queries in self._branches:
            for end in range(len(columns) - queries + 1, len(columns) + 1):
                visible[row, columns[max(0, end - (window or end)) : end]] = True
                row += 1
        return visible


def new_slots(branches: Sequence[Branch]) -> Slots:
    return np.concatenate([path[-len(new) :] for path, new in branches])


def shared_length(first: Slots, second: Slots) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def blocks_of(branches: Sequence[Branch], most_queries: int, fetch_cost: int) -> list[Block]:
    """Fetching a key is taken to cost as much as `fetch_cost` queries using it."""
    blocks = [Block(first_query=0)]
    previous = branches[0].path[:0]
    for whole, tokens in branches:
        for start in range(len(whole) - len(tokens), len(whole), most_queries):
            path = whole[: start + most_queries]
            queries, shared, block = len(path) - start, shared_length(previous, path), blocks[-1]
            joined = (block.queries + queries + fetch_cost) * (block.keys + len(path) - shared)
            apart = (block.queries + fetch_cost) * block.keys + (queries + fetch_cost) * len(path)
            if joined > apart or block.queries + queries > most_queries:
                blocks.append(Block(first_query=block.first_query + block.queries))
                shared = 0
            blocks[-1].add(path, queries, shared)
            previous = path
    return blocks
