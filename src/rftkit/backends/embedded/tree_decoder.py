"""Sampling over a prefix cache that lasts across turns and rollouts."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from rftkit.backends.embedded.blocks import Branch, Slots, new_slots, shared_length
from rftkit.backends.embedded.kept_products import KeptProducts
from rftkit.backends.embedded.network import Context
from rftkit.backends.embedded.prefix_cache import PrefixCache
from rftkit.backends.embedded.recall import Recall
from rftkit.backends.embedded.tree_model import SlotMemory, TreeModel, reserved

_NO_SLOTS: Slots = np.empty(0, np.int64)
# Room for each running generation to grow before a newcomer is let in. Without it, a full cache
# would admit a generation, compute its prompt and push it out again on every token.
_HEADROOM = 32


class TreeDecoder:
    def __init__(
        self, model: TreeModel, capacity: int, pass_tokens: int, kept: KeptProducts | None
    ) -> None:
        self._model, self._capacity, self._pass_tokens = model, capacity, pass_tokens
        self._paths: dict[Context, Slots] = {}
        self._cache = PrefixCache(capacity)
        self._memory, self._kept = SlotMemory(capacity), kept
        # A context that is cached to its very end still needs logits.
        self._states: Tensor | None = None

    def forget(self) -> None:
        self._cache = PrefixCache(self._capacity)
        self._paths.clear()
        if self._kept:
            self._kept.clear()

    def release(self, context: Context) -> None:
        self._cache.touch(self._paths.pop(context, _NO_SLOTS))

    def admit(self, contexts: Sequence[Context]) -> int:
        running = [context for context in contexts if context in self._paths]
        while not self._make_room(needed := sum(map(self._missing, running))):
            self.release(running.pop())
        admitted, previous = len(running), _NO_SLOTS
        for context in contexts[admitted:]:
            self._paths[context] = self._cache.follow(context.step, _NO_SLOTS, context.tokens)
            # The rollouts of a group arrive together, and their prompt needs room only once.
            tokens = np.array([context.step, *context.tokens])
            extra = min(self._missing(context), len(tokens) - shared_length(previous, tokens))
            if not self._make_room(needed + extra + _HEADROOM * admitted):
                self.release(context)
                break
            admitted, needed, previous = admitted + 1, needed + extra, tokens
        return admitted

    def next_logits(self, contexts: Sequence[Context]) -> tuple[Tensor, list[int]]:
        branches: list[Branch] = []
        room = self._pass_tokens
        for context in contexts:
            path = self._cache.follow(context.step, self._paths[context], context.tokens)
            while tokens := context.tokens[len(path) : len(path) + room]:
                path = self._cache.grow(context.step, path, tokens)
                branches.append(Branch(path, tokens))
                room -= len(tokens)
                if not room:
                    self._compute(branches)
                    branches, room = [], self._pass_tokens
            self._paths[context] = path
        if branches:
            self._compute(branches)
        rows: dict[int, int] = {}
        row_of = [rows.setdefault(int(self._paths[c][-1]), len(rows)) for c in contexts]
        assert self._states is not None
        return self._model.logits(self._states[list(rows)]), row_of

    def recall(self, step: int) -> Recall:
        """Valid until this decoder is used again."""
        return Recall(partial(self._cache.follow, step, _NO_SLOTS), self._memory, self._kept)

    def _compute(self, branches: list[Branch]) -> None:
        branches.sort(key=lambda branch: branch.path.tobytes())
        places = self._kept.to_write(new_slots(branches)) if self._kept else None
        states, slots = self._model.states(branches, self._memory, places)
        if self._states is None:
            self._states = reserved(self._capacity, states)
        self._states.index_copy_(0, slots, states)

    def _missing(self, context: Context) -> int:
        return len(context.tokens) - len(self._paths[context])

    def _make_room(self, slots: int) -> bool:
        self._cache.evict(slots, keep=self._paths.values())
        return self._cache.free >= slots
