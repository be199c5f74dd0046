"""Estimates of the bytes that a model takes to sample and to train, from its config alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rftkit.backends.embedded.model.architecture import target_modules, without_weights
from rftkit.backends.embedded.model.limits import MAX_NUM_SEQS, logit_rows
from rftkit.backends.embedded.model.padded_attention import GPU

# In float32: the weight, its gradient, Adam's two moments, and the sum over chunks and its copy.
_ADAPTER_BYTES = 6 * 4
# In the model's dtype: the one being trained and two policy steps that are being served.
_ADAPTER_COPIES = 3
# In float32: the logits, scaled, their softmax and a product of the two. Sorting for top-p takes
# about as much again, but only while the learner's share of the memory is idle.
_LOGIT_BYTES = 4 * 4
# Padding to rounded shapes, and the keys of a block's other branches.
_MASK_WASTE = 1.5


@dataclass(frozen=True)
class Footprint:
    """A model's sizes in bytes, from which a memory plan is made."""

    weights: int
    adapter: int
    """With its gradient, the optimiser's state and the copies that are served."""

    layers: int
    keys: int
    """One token's keys and values in all layers."""

    slot: int
    """One token in the prefix cache."""

    activations: int
    """What the backward pass keeps of one token."""

    mask: float
    """For each pair of a query and a key."""

    logits: int
    """For each row."""

    itemsize: int

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype, rank: int) -> "Footprint":
        model = without_weights(config, dtype)
        text, size = config.get_text_config(), dtype.itemsize

        def given(name: str, otherwise: int) -> int:
            """The largest, where it varies by layer."""
            by_layer = name in (getattr(text, "per_layer_attributes", None) or ())
            tables = text.per_layer_config if by_layer else [text]
            return int(max(np.max(getattr(each, name, None) or otherwise) for each in tables))

        hidden, layers = given("hidden_size", 1), given("num_hidden_layers", 1)
        heads = given("num_attention_heads", 1)
        key_heads, head = given("num_key_value_heads", heads), given("head_dim", hidden // heads)
        inner = given("intermediate_size", 4 * hidden)
        inner = max(inner, given("moe_intermediate_size", inner) * given("num_experts_per_tok", 1))
        norms = sum(
            weight.numel() * ((heads + key_heads) / 2 if weight.numel() == head else 1)
            for name, weight in model.named_parameters()
            if "norm" in name or "ln_" in name
        )
        # Each norm keeps its input in float32. Attention keeps its queries, each projection its
        # input and an adapter's low-rank product, and the gate three more of the inner width.
        saved = 2 * hidden + 2 * heads * head + 4 * inner + 7 * rank
        adapter = rank * sum(sum(layer.weight.shape) for layer in target_modules(model).values())
        keys = 2 * layers * key_heads * head * size
        kinds = len(set(getattr(text, "layer_types", None) or [None]))
        return cls(
            weights=size * sum(weight.numel() for weight in model.parameters()),
            adapter=adapter * (_ADAPTER_BYTES + _ADAPTER_COPIES * size),
            layers=layers,
            keys=keys,
            slot=keys + hidden * size,
            activations=int(4 * norms + layers * saved * size),
            mask=_MASK_WASTE * kinds * heads / key_heads * size,
            logits=given("vocab_size", 0) * _LOGIT_BYTES,
            itemsize=size,
        )

    def learning(self, context: int, chunk: int) -> int:
        """The most that an update holds, on sequences of `context` tokens, `chunk` at a time."""
        # The path's keys and values, and the gradient of both in float32.
        path = self.keys * (context + chunk + context * 4 // self.itemsize)
        saved = chunk * (self.activations + self.mask * context)
        # One layer's gathered keys and values, their gradients, and float32 sums of those.
        gathered = 3 * max(context, min(GPU.max_keys, chunk * context // 64)) + 3 * context
        passing = max(logit_rows(chunk) * self.logits, gathered * self.keys // self.layers)
        return int(path + saved + passing)

    def sampling(self, context: int, tokens: int) -> int:
        """The most that a pass over so many `tokens` holds, beside the cache."""
        layer = tokens * (self.activations // self.layers + self.mask * context)
        gathered = 2 * max(context, GPU.max_keys) * self.keys // self.layers
        return int(max(layer + gathered, MAX_NUM_SEQS * self.logits))
