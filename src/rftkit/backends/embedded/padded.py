"""Tree attention by torch's own kernel, on any device: blocks are padded into a few batches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rftkit.backends.embedded.blocks import Block, Branch, blocks_of

# Costs are counted in query-key pairs. Fetching a key costs about as much as this many queries
# using it, and one more call into torch about as much as this many pairs.
_FETCH_COST = 8
_CALL_COST = 4000
_MAX_BLOCK_QUERIES = 128
# Bounds the gathered copy of keys and values that one attention call holds.
_MAX_BUNDLE_KEYS = 8192


class PaddedPlan:
    """Attention of the branches' new tokens over their paths. `like` is one layer's queries."""

    def __init__(
        self, branches: Sequence[Branch], window: int | None, repeats: int, like: Tensor
    ) -> None:
        self._bundles: list[_Bundle] = []
        output_rows = np.empty(len(like), np.int64)
        row = 0
        for similar in _bundled(blocks_of(branches, _MAX_BLOCK_QUERIES, _FETCH_COST)):
            self._bundles.append(_Bundle(similar, window, repeats, like))
            for block in similar:
                span = np.arange(block.queries)
                output_rows[block.first_query + span] = row + span
                row += self._bundles[-1].shape[1]
        self._output_rows = torch.from_numpy(output_rows).to(like.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        outputs = [bundle.attend(query, key, value, scale) for bundle in self._bundles]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output.index_select(0, self._output_rows)


class _Bundle:
    """Blocks of similar size, padded to one shape and computed in one call."""

    def __init__(self, blocks: list[Block], window: int | None, repeats: int, like: Tensor) -> None:
        self.shape = len(blocks), max(b.queries for b in blocks), max(b.keys for b in blocks)
        count, queries, keys = self.shape
        query_rows = np.zeros((count, queries), np.int64)
        key_slots = np.empty((count, keys), np.int64)
        visible = np.zeros(self.shape, bool)
        for index, block in enumerate(blocks):
            query_rows[index, : block.queries] = block.first_query + np.arange(block.queries)
            key_slots[index, : block.keys] = block.slots()
            # Padding must name a written slot: masking does not neutralise a stray NaN.
            key_slots[index, block.keys :] = key_slots[index, 0]
            visible[index, : block.queries, : block.keys] = block.visible(window)
            visible[index, block.queries :, 0] = True
        self._query_rows = torch.from_numpy(query_rows.ravel()).to(like.device)
        self._key_slots = torch.from_numpy(key_slots.ravel()).to(like.device)
        hidden = torch.from_numpy(~visible).to(like.device)
        mask = like.new_zeros(self.shape).masked_fill_(hidden, -torch.inf)
        self._mask = mask.repeat_interleave(repeats, 1).unsqueeze(1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        count, queries, keys = self.shape
        heads, key_heads = query.shape[1], key.shape[1]
        repeats = heads // key_heads
        # Query heads that share a key head become extra rows, so the keys are read only once.
        query = query.index_select(0, self._query_rows).view(count, queries, key_heads, repeats, -1)
        output = scaled_dot_product_attention(
            query.transpose(1, 2).flatten(2, 3),
            key.index_select(0, self._key_slots).view(count, keys, key_heads, -1).transpose(1, 2),
            value.index_select(0, self._key_slots).view(count, keys, key_heads, -1).transpose(1, 2),
            attn_mask=self._mask,
            scale=scale,
        )
        output = output.view(count, key_heads, queries, repeats, -1).transpose(1, 2)
        return output.reshape(count * queries, heads, -1)


def _cost(queries: int, keys: int) -> int:
    return (queries + _FETCH_COST) * keys


def _bundled(blocks: list[Block]) -> list[list[Block]]:
    bundles: list[list[Block]] = []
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
