"""Real models at real context lengths fit their cards, by the bytes of every tensor that lives."""

from contextlib import suppress
from itertools import count

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rftkit.backends.embedded.model import padded_attention
from rftkit.backends.embedded.model.lora import Lora
from rftkit.backends.embedded.model.memory_plan import GIB, MemoryPlan
from rftkit.backends.embedded.model.runner import Context, Example
from rftkit.backends.embedded.model.tree_model import TreeModel
from rftkit.backends.embedded.runners import TreeRunner
from rftkit.backends.embedded.sampling.distribution import Distribution, LogProbs
from rftkit.backends.embedded.sampling.sampler_cache import SamplerCache
from tests.support.meta_device import LiveBytes, efficient_attention, planner_for


class Enough(Exception):
    pass


@pytest.fixture(autouse=True)
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(padded_attention, "scaled_dot_product_attention", efficient_attention)


def peak_bytes(config, plan, monkeypatch, chunks=3):
    """Through a pass of the sampler and the deepest chunks of an update, which hold the most."""

    def objective(logits, predicts):
        tokens = torch.zeros(len(logits), dtype=torch.long, device="meta")
        pairs = [(row, Distribution(0.7)) for row in range(len(logits))]
        logprobs = LogProbs(logits, pairs, tokens)
        logprobs.entropy()
        return logprobs.of(tokens).sum()

    def from_the_cache(cache, tokens, start, target):
        """As if the sampler had been through them, which here would only take time."""
        if next(moves) == chunks:
            raise Enough
        for layer, (keys, values) in enumerate(cache.kv.layers):
            slots = torch.arange(len(tokens) - start, device="meta")
            target.extend(layer, slots, keys[slots], values[slots])
        return len(tokens)

    moves = count()
    monkeypatch.setattr(SamplerCache, "copy_kv", from_the_cache)
    with LiveBytes() as live:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        lora = Lora(model, 8, 16)
        runner = TreeRunner(TreeModel(model), plan)
        for weight in lora.weights.values():
            weight.grad = torch.zeros_like(weight)
        moments = [torch.zeros_like(w) for w in lora.weights.values() for _ in range(2)]
        served = [lora.prepared(lora.weights) for _ in range(2)]
        live.peak = live.now
        with torch.no_grad():
            lora.use(served[0])
            contexts = [Context([1, 2, n], 0) for n in range(256)]
            runner.decoder.admit(contexts)
            logits, rows = runner.decoder.next_logits(contexts)
            LogProbs(logits, [(row, Distribution()) for row in rows]).draw([0.5] * 256)
            del logits
        every_token = {position: position for position in range(1, plan.window)}
        with suppress(Enough), lora.learning():
            runner.backpropagate([Example([5] * plan.window, every_token)], objective, 0)
        del moments
    return live.peak


@pytest.mark.parametrize(
    ("size", "context", "gigabytes"),
    [
        pytest.param("8B", 32768, 80, marks=pytest.mark.full),
        pytest.param("4B", 16384, 24, marks=pytest.mark.full),
        ("8B", 4096, 24),
    ],
)
def test_it_fits_the_card_and_the_estimate(monkeypatch, size, context, gigabytes):
    planning = planner_for(size, gigabytes, max_context=context)
    plan = planning.plan()
    peak = peak_bytes(planning.config, plan, monkeypatch)
    print(plan, f"Peak: {peak / GIB:.1f} GiB", sep="\n")
    assert plan.cache_tokens >= plan.window == context
    assert 0.9 * plan.total < peak <= plan.total <= planning.room < gigabytes * 10**9


@pytest.mark.full
def test_the_learners_memory_grows_by_a_few_copies_of_each_tokens_keys(monkeypatch):
    planning, contexts = planner_for("8B", 80, layers=12), (8192, 16384, 32768)
    plans = (
        MemoryPlan(planning.device, planning.footprint, context, 32768, 80 * GIB, 1024)
        for context in contexts
    )
    peaks = [peak_bytes(planning.config, plan, monkeypatch) for plan in plans]
    early, late = np.diff(peaks) / np.diff(contexts) / planning.footprint.keys
    print(f"{early:.2f} and {late:.2f} copies")
    assert 2 < early < 4.5
    assert 2 < late < 4.5
