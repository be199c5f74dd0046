"""Attention over a tree of tokens, so that a prefix shared by many sequences is computed once.

The model sees one flat row of new tokens. Each token's keys and values live in a numbered slot,
and a token attends to the slots on its path from the root. One mask over the whole tree would cost
the square of the batch, so neighbouring branches are gathered into small blocks instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "rftkit_tree"

Slots = NDArray[np.int64]
_Kernel = Callable[..., Tensor]

# Costs are counted in query-key pairs. Fetching a key costs about as much as this many queries
# using it, and one more call into torch about as much as this many pairs.
_FETCH_COST = 8
_CALL_COST = 4000
_MAX_BLOCK_QUERIES = 128
# Bounds the gathered copy of keys and values that one attention call holds.
_MAX_BUNDLE_KEYS = 8192


class Branch(NamedTuple):
    """The slots from a root down to a tip. The last `len(tokens)` of them are to be computed."""

    path: Slots
    tokens: Sequence[int]


class Memory(Protocol):
    """Where a pass leaves its keys and values and finds the earlier ones."""

    def extend(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """Take `[token, head, size]` keys and values; return all of them, indexed by slot."""


@dataclass
class _Block:
    """Neighbouring branches that attend over one list of keys."""

    first_query: int
    queries: int = 0
    keys: int = 0
    key_slots: list[Slots] = field(default_factory=list)
    # For each branch: where its path stands among the block's keys, and its number of queries.
    branches: list[tuple[Slots, int]] = field(default_factory=list)

    def add(self, path: Slots, queries: int, shared: int) -> None:
        columns = np.arange(self.keys - shared, self.keys - shared + len(path))
        if shared:
            columns[:shared] = self.branches[-1][0][:shared]
        self.branches.append((columns, queries))
        self.key_slots.append(path[shared:])
        self.queries += queries
        self.keys += len(path) - shared


class _Bundle:
    """Blocks of similar size, padded to one shape and computed in one call."""

    def __init__(self, blocks: list[_Block], device: torch.device) -> None:
        self.shape = len(blocks), max(b.queries for b in blocks), max(b.keys for b in blocks)
        count, queries, keys = self.shape
        query_rows = np.zeros((count, queries), np.int64)
        key_slots = np.empty((count, keys), np.int64)
        # How far each key lies behind each query; negative where it is not an ancestor.
        distance = np.full(self.shape, -1, np.int32)
        for index, block in enumerate(blocks):
            query_rows[index, : block.queries] = block.first_query + np.arange(block.queries)
            # Padding must name a written slot: masking does not neutralise a stray NaN.
            key_slots[index] = block.key_slots[0][0]
            key_slots[index, : block.keys] = np.concatenate(block.key_slots)
            distance[index, block.queries :, 0] = 0
            row = 0
            for columns, new in block.branches:
                depths = np.arange(len(columns), dtype=np.int32)
                distance[index][row : row + new, columns] = depths[-new:, None] - depths
                row += new
        self._query_rows = torch.from_numpy(query_rows.ravel()).to(device)
        self._key_slots = torch.from_numpy(key_slots.ravel()).to(device)
        self._distance = torch.from_numpy(distance).to(device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, kernel: _Kernel, window: int | None
    ) -> Tensor:
        count, queries, keys = self.shape
        heads, key_heads = query.shape[1], key.shape[1]
        repeats = heads // key_heads
        # Query heads that share a key head become extra rows, so the keys are read only once.
        query = query.index_select(0, self._query_rows).view(count, queries, key_heads, repeats, -1)
        output = kernel(
            query.transpose(1, 2).flatten(2, 3),
            key.index_select(0, self._key_slots).view(count, keys, key_heads, -1).transpose(1, 2),
            value.index_select(0, self._key_slots).view(count, keys, key_heads, -1).transpose(1, 2),
            attn_mask=self._mask(window, repeats, query.dtype),
        )
        output = output.view(count, key_heads, queries, repeats, -1).transpose(1, 2)
        return output.reshape(count * queries, heads, -1)

    def _mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        if (window, repeats) not in self._masks:
            hidden = self._distance < 0
            if window:
                hidden |= self._distance >= window
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, repeats] = mask.repeat_interleave(repeats, 1).unsqueeze(1)
        return self._masks[window, repeats]


class _Plan:
    """Attention of the branches' new tokens over their paths."""

    def __init__(self, blocks: list[_Block], device: torch.device) -> None:
        self._bundles: list[_Bundle] = []
        output_rows = np.empty(sum(block.queries for block in blocks), np.int64)
        row = 0
        for similar in _bundled(blocks):
            self._bundles.append(_Bundle(similar, device))
            for block in similar:
                span = np.arange(block.queries)
                output_rows[block.first_query + span] = row + span
                row += self._bundles[-1].shape[1]
        self._output_rows = torch.from_numpy(output_rows).to(device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, kernel: _Kernel, window: int | None
    ) -> Tensor:
        outputs = [bundle.attend(query, key, value, kernel, window) for bundle in self._bundles]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output.index_select(0, self._output_rows)


class TreePass:
    """One forward pass over the new tokens of some branches, in the order given.

    Any order is correct; it is cheapest when branches with a common prefix stand together.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        memory: Memory,
        window_of: Callable[[int], int | None],
        device: torch.device,
    ) -> None:
        self._branches, self._memory, self._window_of = branches, memory, window_of
        self._layer = 0
        self.tokens = torch.tensor([t for b in branches for t in b.tokens], device=device)
        self.positions = torch.tensor(
            [p for path, new in branches for p in range(len(path) - len(new), len(path))],
            device=device,
        )
        slots = np.concatenate([path[-len(new) :] for path, new in branches])
        self.slots = torch.from_numpy(slots).to(device)
        # Splitting off the stem needs a kernel that exists for the CPU, and has no gradient.
        splits = device.type == "cpu" and not torch.is_grad_enabled()
        self._stem = torch.from_numpy(_stem(branches)) if splits else self.slots[:0]
        self._plans: dict[int, _Plan] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """The next layer's attention. Every tensor is `[token, head, size]`."""
        layer, self._layer = self._layer, self._layer + 1
        key, value = self._memory.extend(layer, self.slots, key, value)
        window = self._window_of(layer)
        if window or not len(self._stem) or value.shape != key.shape:
            kernel = partial(scaled_dot_product_attention, scale=scale)
            return self._plan(0).attend(query, key, value, kernel, window)
        kernel = partial(_attention_with_mass, scale=scale)
        own = self._plan(len(self._stem)).attend(query, key, value, kernel, None)
        common = kernel(
            query.transpose(0, 1)[None],
            *(states.index_select(0, self._stem).transpose(0, 1)[None] for states in (key, value)),
        )[0].transpose(0, 1)
        share = (own[..., -1:] - common[..., -1:]).sigmoid_()
        return common[..., :-1].lerp(own[..., :-1], share).to(query.dtype)

    def _plan(self, skipped: int) -> _Plan:
        if skipped not in self._plans:
            branches = [Branch(path[skipped:], new) for path, new in self._branches]
            self._plans[skipped] = _Plan(_blocks(branches), self.slots.device)
        return self._plans[skipped]


def _stem(branches: Sequence[Branch]) -> Slots:
    """The slots that every branch begins with, if it pays to attend to them in one go."""
    stem = branches[0].path
    for path, new in branches:
        stem = stem[: shared_length(stem, path[: -len(new)])]
    return stem if len(stem) * (len(branches) - 1) > _CALL_COST else stem[:0]


def _attention_with_mass(*tensors: Tensor, **options: Any) -> Tensor:
    """Appends the log of each softmax's denominator, by which two parts can be weighed."""
    output, mass = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*tensors, **options)
    return torch.cat([output, mass[..., None]], -1)


def shared_length(first: Slots, second: Slots) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _cost(queries: int, keys: int) -> int:
    return (queries + _FETCH_COST) * keys


def _blocks(branches: Sequence[Branch]) -> list[_Block]:
    blocks = [_Block(first_query=0)]
    previous = branches[0].path[:0]
    for whole, tokens in branches:
        for start in range(len(whole) - len(tokens), len(whole), _MAX_BLOCK_QUERIES):
            path = whole[: start + _MAX_BLOCK_QUERIES]
            queries, shared, block = len(path) - start, shared_length(previous, path), blocks[-1]
            joined = _cost(block.queries + queries, block.keys + len(path) - shared)
            apart = _cost(block.queries, block.keys) + _cost(queries, len(path))
            if joined > apart or block.queries + queries > _MAX_BLOCK_QUERIES:
                blocks.append(_Block(first_query=block.first_query + block.queries))
                shared = 0
            blocks[-1].add(path, queries, shared)
            previous = path
    return blocks


def _bundled(blocks: list[_Block]) -> list[list[_Block]]:
    bundles: list[list[_Block]] = []
    queries = keys = 0
    for block in sorted(blocks, key=lambda b: (b.queries, b.keys), reverse=True):
        count, widest = len(bundles[-1]) if bundles else 0, max(keys, block.keys)
        joined = (count + 1) * _cost(queries, widest)
        apart = count * _cost(queries, keys) + _cost(block.queries, block.keys) + _CALL_COST
        if count and joined <= apart and (count + 1) * widest <= _MAX_BUNDLE_KEYS:
            bundles[-1].append(block)
            keys = widest
        else:
            bundles.append([block])
            queries, keys = block.queries, block.keys
    return bundles


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_pass: TreePass,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention uses {name}")
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return tree_pass.attend(query, key, value, scaling).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _tree_attention)
