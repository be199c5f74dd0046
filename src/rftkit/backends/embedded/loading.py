"""Loads a model and finds out, by trying it, whether it can attend over a prefix tree."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from rftkit.backends.embedded.cpu.optimize import optimize_lora, optimized_tree
from rftkit.backends.embedded.model.architecture import auto_class
from rftkit.backends.embedded.model.blocks import Branch, ForwardBatch
from rftkit.backends.embedded.model.devices import (
    find_device,
    is_fault,
    is_out_of_memory,
    release_memory,
)
from rftkit.backends.embedded.model.lora import Lora
from rftkit.backends.embedded.model.memory_plan import MemoryPlan, Planner
from rftkit.backends.embedded.model.runner import LoadedModel, ModelRunner
from rftkit.backends.embedded.model.tree_model import KvCache, TreeModel
from rftkit.backends.embedded.runners import PlainRunner, TreeRunner
from rftkit.backends.pretrained import MODEL_ADVICE, loading
from rftkit.backends.serving.chat_model import load_end_tokens, load_template
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.chat.formats import AUTO
from rftkit.chat.templates import ChatTemplate

logger = logging.getLogger(__name__)

# Two sequences with a common prefix, longer than the window that the probe imposes.
_PROBE = ([1, 2, 3, 4, 5, 6, 7, 8], [1, 2, 3, 9, 8, 7, 6, 5])
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


def load_model(
    name: str,
    backend: BackendSettings,
    learner: LearnerSettings,
    plan: MemoryPlan | None = None,
    template: ChatTemplate | None = None,
) -> LoadedModel:
    """Load a model with a new adapter. Without a `plan`, it makes and logs one for the device."""
    template = template or load_template(name, AUTO)
    planner = None
    if plan is None:
        planner = Planner.of(name, find_device(backend), backend, learner.lora_rank)
        plan = planner.plan()
    model, lora = _load_weights(name, learner, plan)
    runner: ModelRunner
    if tree := _try_as_tree(name, model, lora):
        if planner and tree.activation_width:
            plan = planner.plan(caches_activations=True)
        runner = TreeRunner(tree, plan)
    else:
        del model, lora  # trying has changed them
        release_memory()
        model, lora = _load_weights(name, learner, plan)
        optimize_lora(lora)
        runner = PlainRunner(model, plan)
    if planner:
        logger.info("%s", plan)
    ends = load_end_tokens(name, template.tokenizer)
    text = model.config.get_text_config()
    return LoadedModel(runner, lora, template, ends, text.vocab_size, plan, text.hidden_size)


def _load_weights(name: str, learner: LearnerSettings, plan: MemoryPlan) -> tuple[Any, Lora]:
    with loading("the model", name, MODEL_ADVICE):
        loader = auto_class(AutoConfig.from_pretrained(name))
        model = loader.from_pretrained(name, dtype=plan.device.dtype)
    torch.manual_seed(learner.seed)
    model.to(plan.device.handle)
    # Dropout stays off in training too: the learner must score what the sampler drew.
    return model, Lora(model.eval(), learner.lora_rank, learner.lora_alpha)


def _try_as_tree(name: str, model: Any, lora: Lora) -> TreeModel | None:
    try:
        return as_tree(model, lora)
    except Exception as error:  # an architecture that does not fit can fail in any way at all
        if is_fault(error) or is_out_of_memory(error):
            raise
        # As text, since a log handler that kept the error would keep the weights.
        logger.warning("%s runs in plain batches, without prefix sharing: %s", name, str(error))
        return None


@torch.no_grad()
def as_tree(model: Any, lora: Lora, tolerance: float | None = None) -> TreeModel:
    """The model as a tree. It raises unless that gives the model's own logits on a small probe."""
    config = model.config.get_text_config()
    # The first ids are special tokens, and a run of those magnifies rounding errors.
    one, other = (np.array(_PROBE) + min(300, config.vocab_size // 2)).tolist()
    with _short_sliding_window(config):
        tokens = torch.tensor([one, other], device=model.device)
        logits = model(tokens, use_cache=False).logits.float()
        expected = torch.cat([logits[0], logits[1, 3:]])
        fits_cpu_kernels = (model.device.type, model.dtype) == ("cpu", torch.float32)
        tree = optimized_tree(model, lora) if fits_cpu_kernels else TreeModel(model)
        kv = KvCache(13)
        # Two passes, so that a layer with a state outside the cache is caught too.
        first, _ = tree.states(ForwardBatch.of([Branch(np.arange(2), one[:2])]), kv)
        fork = Branch(np.r_[0:3, 8:13], other[3:])
        second, _ = tree.states(ForwardBatch.of([Branch(np.arange(8), one[2:]), fork]), kv)
        found = tree.logits(torch.cat([first, second])).float()
    error = (found - expected).norm() / expected.norm()
    if not kv.layers or not error < (tolerance or _TOLERANCES[model.dtype]):
        raise NotImplementedError(f"a tree mask changes its output by {error.item():.2%}")
    return tree


@contextmanager
def _short_sliding_window(config: Any) -> Iterator[None]:
    """Shorten the model's sliding window, so that a short probe shows whether we apply it alike."""
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = 4
    try:
        yield
    finally:
        if window:
            config.sliding_window = window
