"""Loads a model and finds out, by trying it, whether it can be computed as a tree."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rftkit.backends.embedded.blocks import Branch
from rftkit.backends.embedded.compiled_layer import compile_layers
from rftkit.backends.embedded.fused import fuse_layers
from rftkit.backends.embedded.kept_products import KeptProducts
from rftkit.backends.embedded.lora import Lora
from rftkit.backends.embedded.matmul import fastest_kernel
from rftkit.backends.embedded.network import Example, Network, Objective
from rftkit.backends.embedded.plain import PlainNetwork
from rftkit.backends.embedded.tree_backprop import backpropagate_tree
from rftkit.backends.embedded.tree_decoder import TreeDecoder
from rftkit.backends.embedded.tree_model import SlotMemory, TreeModel
from rftkit.backends.pretrained import loading
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.errors import UsageError

logger = logging.getLogger(__name__)

_ADVICE = "Set `model` to a causal chat model's folder or its name on Hugging Face."
_DEFAULT_CONTEXT = 32768
# A CPU gains nothing from longer passes, and its caches hold less of them.
_MAX_CHUNK_TOKENS = {"cpu": 240}
# Two sequences with a common prefix, longer than the window that the probe imposes.
_PROBE = ([1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 9, 8, 7, 6, 5])


class TreeNetwork:
    def __init__(self, model: TreeModel, decoder: TreeDecoder, chunk_tokens: int) -> None:
        self._model, self._decoder, self._chunk_tokens = model, decoder, chunk_tokens

    def decoder(self) -> TreeDecoder:
        return self._decoder

    def backpropagate(
        self, examples: Sequence[Example], objective: Objective, step: int | None = None
    ) -> None:
        recall = None if step is None else self._decoder.recall(step)
        backpropagate_tree(self._model, examples, objective, self._chunk_tokens, recall)


@dataclass(frozen=True)
class LoadedModel:
    network: Network
    lora: Lora
    tokenizer: Any
    end_tokens: frozenset[int]
    vocabulary: int
    window: int


def load_model(name: str, backend: BackendSettings, learner: LearnerSettings) -> LoadedModel:
    device = _device(backend.device)
    with loading("the model", name, _ADVICE):
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
    if not tokenizer.chat_template:
        raise UsageError(f"{name} has no chat template. Use an instruction-tuned model.")
    model, lora = _load_weights(name, backend, learner, device)
    config = model.config.get_text_config()
    window = _window(config, backend.max_context)
    budget = _memory_budget(backend.memory_gb, device)
    network: Network
    try:
        network = _tree_network(model, lora, window, budget)
    except Exception as error:  # a model that does not fit can fail in any way at all
        logger.warning("%s runs in plain batches, without prefix sharing: %s", name, error)
        del model, lora
        model, lora = _load_weights(name, backend, learner, device)
        slot_bytes = 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize
        network = PlainNetwork(model, budget // 2 // slot_bytes, _chunk_tokens(model, budget // 2))
    ends = model.generation_config.eos_token_id
    ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    return LoadedModel(network, lora, tokenizer, frozenset(ends), config.vocab_size, window)


def _load_weights(
    name: str, backend: BackendSettings, learner: LearnerSettings, device: torch.device
) -> tuple[Any, Lora]:
    half = device.type == "cuda" and torch.cuda.is_bf16_supported()
    dtype = getattr(torch, backend.dtype or ("bfloat16" if half else "float32"))
    with loading("the model", name, _ADVICE):
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    torch.manual_seed(learner.seed)
    try:
        model.to(device)
    except torch.OutOfMemoryError:
        raise UsageError(
            f"{name} does not fit in the free memory of {device}, in {dtype}. "
            "Use a smaller model, or another backend.device."
        ) from None
    # Dropout stays off in training too: the learner must score what the sampler drew.
    return model, Lora(model.eval(), learner.lora_rank, learner.lora_alpha)


def _tree_network(model: Any, lora: Lora, window: int, budget: int) -> TreeNetwork:
    """Kept products get a quarter of the budget, and the cache and the learner halve the rest."""
    tree, slot_bytes, width = _as_tree(model, lora)
    kept_bytes = 4 * width
    kept_tokens = budget // 4 // kept_bytes if width else 0
    half = (budget - kept_tokens * kept_bytes) // 2
    slots, chunk_tokens = max(window, half // slot_bytes), _chunk_tokens(model, half)
    kept = KeptProducts(slots, kept_tokens, width) if kept_tokens else None
    return TreeNetwork(tree, TreeDecoder(tree, slots, chunk_tokens, kept), chunk_tokens)


@torch.no_grad()
def _as_tree(model: Any, lora: Lora) -> tuple[TreeModel, int, int]:
    """The model as a tree, if that gives the model's own logits.

    With it come a token's bytes in the cache, and its floats in a table of kept products.
    """
    config = model.config.get_text_config()
    # The first ids are special tokens, and a run of those magnifies rounding errors.
    one, other = (np.array(_PROBE) + min(300, config.vocab_size // 2)).tolist()
    with _short_sliding_window(config):
        tokens = torch.tensor([one, other], device=model.device)
        logits = model(tokens, use_cache=False).logits.float()
        expected = torch.cat([logits[0], logits[1, 3:]])
        fused = fuse_layers(model, lora)
        kernel = fastest_kernel(model.device, model.dtype, fused)
        tree, memory = TreeModel(model, kernel), SlotMemory(13)
        for layer in lora.layers:
            layer.use_kernel(kernel)
        width = compile_layers(model, lora.rank)
        # Two passes, so that a layer with a state outside the cache is caught too.
        first, _ = tree.states([Branch(np.arange(2), one[:2])], memory)
        fork = Branch(np.r_[0:3, 8:13], other[3:])
        second, _ = tree.states([Branch(np.arange(8), one[2:]), fork], memory)
        found = tree.logits(torch.cat([first, second])).float()
    error = (found - expected).norm() / expected.norm()
    if not memory.layers or not error < (1e-4 if model.dtype == torch.float32 else 5e-2):
        raise NotImplementedError("a tree mask changes its output")
    return tree, memory.bytes_per_slot + first[0].nbytes, width


@contextmanager
def _short_sliding_window(config: Any) -> Iterator[None]:
    """A real window is too long for a short probe to show whether we apply it as the model does."""
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = 4
    try:
        yield
    finally:
        if window:
            config.sliding_window = window


def _device(name: str | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    device = torch.device(name or next(kind for kind, present in available.items() if present))
    if not available[device.type] or (device.index or 0) >= max(1, torch.cuda.device_count()):
        raise UsageError(f'This machine has no {name} device. Remove backend.device or use "cpu".')
    return device


def _window(config: Any, limit: int | None) -> int:
    window = getattr(config, "max_position_embeddings", None) or limit or _DEFAULT_CONTEXT
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length, a token's logits depend on the longest sequence in its batch.
        window = rope.get("original_max_position_embeddings", window)
    if limit and limit > window:
        raise UsageError(f"backend.max_context is {limit}, but the model takes {window} at most.")
    return limit or min(window, _DEFAULT_CONTEXT)


def _memory_budget(gigabytes: float | None, device: torch.device) -> int:
    if gigabytes:
        return int(gigabytes * 2**30)
    return torch.cuda.mem_get_info(device)[0] * 2 // 3 if device.type == "cuda" else 2 * 2**30


def _chunk_tokens(model: Any, budget: int) -> int:
    config = model.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    # Roughly what the backward pass keeps for one token.
    values = int(config.num_hidden_layers * (12 * config.hidden_size + 4 * inner))
    fitting: int = budget // (values * model.dtype.itemsize)
    return min(max(16, fitting), _MAX_CHUNK_TOKENS.get(model.device.type, 8192))
