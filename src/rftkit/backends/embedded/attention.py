"""Attention over a tree of tokens, so that a prefix shared by many sequences is computed once.

The model sees one flat row of new tokens. Each token's keys and values live in a numbered slot,
and a token attends to the slots on its path from the root.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from rftkit.backends.embedded.blocks import Branch
from rftkit.backends.embedded.native.attention import NativePlan
from rftkit.backends.embedded.padded import PaddedPlan

IMPLEMENTATION = "rftkit_tree"


class Memory(Protocol):
    """Where a pass leaves its keys and values and finds the earlier ones."""

    def extend(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        """Take `[token, head, size]` keys and values; return all of them, indexed by slot."""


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
        self._plans: dict[object, NativePlan | PaddedPlan] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """The next layer's attention. Every tensor is `[token, head, size]`."""
        layer, self._layer = self._layer, self._layer + 1
        key, value = self._memory.extend(layer, self.slots, key, value)
        window = self._window_of(layer)
        kind = window, query.shape, key.shape, value.shape
        if kind not in self._plans:
            layout = self._branches, window, query.shape[1] // key.shape[1]
            native = NativePlan.takes(query, key, value)
            self._plans[kind] = NativePlan(*layout) if native else PaddedPlan(*layout, query)
        return self._plans[kind].attend(query, key, value, scale)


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
