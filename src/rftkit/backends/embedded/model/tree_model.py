"""A transformers model run over a tree of tokens."""

import mmap
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rftkit.backends.embedded.model.activation_cache import ActivationRows
from rftkit.backends.embedded.model.architecture import text_body
from rftkit.backends.embedded.model.attention import IMPLEMENTATION, KvStore, TreePass
from rftkit.backends.embedded.model.blocks import ForwardBatch
from rftkit.backends.embedded.model.matmul import Matmul, MatmulFactory


def lazy_empty(count: int, like: Tensor) -> Tensor:
    """Room for `count` rows like these. On a CPU, it takes memory only as far as it is written."""
    if not like.is_cpu:
        return like.new_empty(count, *like.shape[1:])
    # From the heap it would get huge pages, of which each layer would fill only a part.
    pages = mmap.mmap(-1, count * like[0].nbytes, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(count, *like.shape[1:])


class KvCache:
    """Keys and values for `capacity` slots, allocated as each layer first appears."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.layers: list[list[Tensor]] = []

    def extend(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        if layer == len(self.layers):
            self.layers.append([lazy_empty(self._capacity, like) for like in (key, value)])
        keys, values = self.layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)


class _Head(torch.autograd.Function):
    """The output head with its backward pass, since autograd cannot see through a packed weight."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, head: Matmul) -> Tensor:
        ctx.head = head
        return head.forward(states)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.head.backward(gradients[0].contiguous()), None


class TreeModel:
    """Splits a model into body and head, so that logits are computed only where they are used."""

    activation_width = 0
    """The floats that a token takes in the activation cache, if the layers use one."""

    def __init__(
        self, model: Any, matmul: MatmulFactory = Matmul, pass_type: type[TreePass] = TreePass
    ) -> None:
        self._config = model.config.get_text_config()
        self._kinds: list[str] = getattr(self._config, "layer_types", None) or []
        if others := set(self._kinds) - {"full_attention", "sliding_attention"}:
            raise NotImplementedError(f"it has {', '.join(sorted(others))} layers")
        model.set_attn_implementation(IMPLEMENTATION)
        self._body, self._pass_type = text_body(model), pass_type
        head = model.get_output_embeddings()
        self._head = matmul(head.weight.data, None if head.bias is None else head.bias.data)
        self.device: torch.device = model.device

    def states(
        self, batch: ForwardBatch, kv: KvStore, activations: ActivationRows | None = None
    ) -> tuple[Tensor, Tensor]:
        """The last hidden state and the slot of each new token."""
        window_of = partial(self._window_of, getattr(self._config, "sliding_window", None))
        tree_pass = self._pass_type(batch, kv, window_of, self.device, activations)
        output = self._body(
            input_ids=tree_pass.tokens[None],
            position_ids=tree_pass.positions[None],
            use_cache=False,
            tree_pass=tree_pass,
        )
        return output.last_hidden_state.flatten(0, -2), tree_pass.slots

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = _Head.apply(states, self._head)
        if scale := getattr(self._config, "logit_scale", None):
            logits = logits * scale
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    def _window_of(self, window: int | None, layer: int) -> int | None:
        return None if self._kinds and self._kinds[layer] == "full_attention" else window
