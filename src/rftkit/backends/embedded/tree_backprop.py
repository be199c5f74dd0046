"""The exact gradient of a batch, computing each distinct prefix once, in bounded memory.

The batch's prefix tree is laid out depth first and cut into chunks. Everything that a chunk attends
to outside itself then lies on one path, its trunk. Chunks run last to first. Each reads its trunk's
keys and values as constants and adds up their gradients, which are handed on when the chunk that
owns those tokens runs. So only one chunk's activations exist at a time, however long the context.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rftkit.backends.embedded.blocks import Branch, Slots, shared_length
from rftkit.backends.embedded.network import Example, Objective
from rftkit.backends.embedded.recall import Recall
from rftkit.backends.embedded.tree_model import SlotMemory, TreeModel

# Logits are as wide as the vocabulary, so only this many rows of them exist at once.
_LOGIT_ROWS = 128


@dataclass
class _Tree:
    """Nodes are numbered depth first. A branch's path lists node numbers."""

    tokens: list[int]
    branches: list[Branch]
    predicts: dict[int, list[int]]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "_Tree":
        tree = cls([], [], defaultdict(list))
        previous = path = np.empty(0, np.int64)
        # The last trained token is only predicted, and nothing after it matters.
        inputs = [(e.tokens[: max(e.targets)], e.targets) for e in examples if e.targets]
        for tokens, targets in sorted(inputs, key=lambda pair: pair[0]):
            shared = shared_length(previous, previous := np.array(tokens))
            path = np.append(path[:shared], len(tree.tokens) + np.arange(len(tokens) - shared))
            if new := tokens[shared:]:
                tree.tokens += new
                tree.branches.append(Branch(path, new))
            for position, target in targets.items():
                tree.predicts[int(path[position - 1])].append(target)
        return tree

    def tokens_of(self, nodes: Slots) -> list[int]:
        return [self.tokens[node] for node in nodes.tolist()]

    def chunks(self, limit: int) -> Iterator[list[Branch]]:
        """Runs of at most `limit` nodes, cut where the next trunk is short."""
        depths = np.concatenate([np.arange(len(p) - len(new), len(p)) for p, new in self.branches])
        start, branch = 0, 0
        while start < len(depths):
            end = min(start + limit, len(depths))
            if end < len(depths):
                end -= int(depths[end : start + limit // 2 : -1].argmin())
            chunk = []
            while start < end:
                path = self.branches[branch].path
                stop = min(end, int(path[-1]) + 1)
                chunk.append(Branch(path[: depths[stop - 1] + 1], self.tokens[start:stop]))
                branch, start = branch + (stop > path[-1]), stop
            yield chunk


class _Trunk:
    """Keys and values of one path from the root, by depth, and the gradients owed to them."""

    def __init__(self, model: TreeModel, tree: _Tree, limit: int, recall: Recall | None) -> None:
        self._model, self._tree, self._limit, self._recall = model, tree, limit, recall
        self.memory = SlotMemory(max(len(path) for path, _ in tree.branches))
        self.nodes: Slots = np.empty(0, np.int64)
        self.owed: dict[tuple[int, int], Tensor] = {}

    @torch.no_grad()
    def move_to(self, nodes: Slots) -> None:
        tokens = self._tree.tokens_of(nodes)
        known = shared_length(self.nodes, nodes)
        if self._recall:
            known = self._recall.keys(tokens, known, self.memory)
        for start in range(known, len(nodes), self._limit):
            some = tokens[start : start + self._limit]
            self._model.states([Branch(np.arange(start + len(some)), some)], self.memory)
        self.nodes = nodes


class _Join(torch.autograd.Function):
    """Appends a chunk's keys or values to its trunk's, and settles the gradients owed."""

    @staticmethod
    def forward(ctx, own, trunk, owed, part, owed_slots):  # type: ignore[no-untyped-def]
        ctx.saved = len(trunk), owed, part, owed_slots
        return torch.cat([trunk, own])

    @staticmethod
    def backward(ctx, gradient):  # type: ignore[no-untyped-def]
        length, owed, part, owed_slots = ctx.saved
        if part in owed:
            gradient = gradient.index_add(0, owed_slots, owed[part])
        owed[part] = gradient[:length].clone()
        return gradient[length:], None, None, None, None


class _ChunkMemory:
    """Slots are the trunk's depths followed by the chunk's own nodes."""

    def __init__(self, trunk: _Trunk, owed_slots: Tensor) -> None:
        self._trunk, self._owed_slots = trunk, owed_slots

    def extend(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        trunk, length = self._trunk, len(self._trunk.nodes)
        earlier = trunk.memory.layers[layer] if length else (key.detach(), value.detach())
        return [
            _Join.apply(own, earlier[part][:length], trunk.owed, (layer, part), self._owed_slots)
            for part, own in enumerate((key, value))
        ]

    def cached(self, layer: int) -> Sequence[Tensor]:
        return ()


def backpropagate_tree(
    model: TreeModel,
    examples: Sequence[Example],
    objective: Objective,
    chunk_tokens: int,
    recall: Recall | None,
) -> None:
    tree = _Tree.of(examples)
    trunk = _Trunk(model, tree, chunk_tokens, recall)
    for chunk in reversed(list(tree.chunks(chunk_tokens))):
        path, tokens = chunk[0]
        length, owed_nodes = len(path) - len(tokens), trunk.nodes
        first = int(path[length])
        trunk.move_to(path[:length])
        owed_slots = torch.from_numpy(_slots(owed_nodes, first, length)).to(model.device)
        sequences = ((tree.tokens_of(path), len(new)) for path, new in chunk)
        states, _ = model.states(
            [Branch(_slots(path, first, length), tokens) for path, tokens in chunk],
            _ChunkMemory(trunk, owed_slots),
            recall.products(sequences) if recall else None,
        )
        predicts = [tree.predicts.get(first + row, []) for row in range(len(states))]
        gradient = _gradient_of(states.detach(), predicts, model, objective)
        if states.requires_grad:
            states.backward(gradient)


def _slots(path: Slots, first: int, trunk_length: int) -> Slots:
    return np.where(path < first, np.arange(len(path)), path - first + trunk_length)


def _gradient_of(
    states: Tensor, predicts: list[list[int]], model: TreeModel, objective: Objective
) -> Tensor:
    gradient = torch.zeros_like(states)
    used = [row for row, targets in enumerate(predicts) if targets]
    for start in range(0, len(used), _LOGIT_ROWS):
        rows = used[start : start + _LOGIT_ROWS]
        some = states[rows].requires_grad_()
        loss = objective(model.logits(some), [predicts[row] for row in rows])
        if loss.requires_grad:
            (gradient[rows],) = torch.autograd.grad(loss, some)
    return gradient
