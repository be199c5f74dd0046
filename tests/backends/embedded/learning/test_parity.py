"""The sampler and the learner agree with each other, and with plain PEFT one sequence at a time."""

import asyncio
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM

from rftkit.backends import BackendSettings, LearnerSettings
from rftkit.backends.embedded import loading
from rftkit.backends.embedded.cpu import library
from rftkit.backends.embedded.learning import learner
from rftkit.backends.embedded.learning.batch import TokenBatch
from rftkit.backends.embedded.runners import TreeRunner
from rftkit.backends.embedded.sampling.sampler_cache import SamplerCache
from rftkit.backends.serving.grammar import Grammars
from rftkit.backends.trajectories import to_art
from tests.support.backends import plain_logprobs, plain_peft, served
from tests.support.parity import assert_same_gradients, collect, gradients, reference_loss
from tests.support.tiny_models import ARCHITECTURES, save_model

PLAIN = {"bloom", "gemma2", "lfm2"}
CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CASES = [
    *((architecture, "cpu") for architecture in ARCHITECTURES),
    *(
        pytest.param(name, "cuda", marks=[CUDA, pytest.mark.gpu])
        for name in ("llama", "qwen3", "mistral")
    ),
]


@pytest.mark.parametrize(("architecture", "device"), CASES)
async def test_logprobs_loss_and_gradients_equal_plain_passes(
    tmp_path, monkeypatch, architecture, device
):
    model = save_model(tmp_path / "model", architecture)
    async with served(model, tmp_path, device=device, dtype="float32") as server:
        # A new adapter is zero and would hide any mistake in applying it.
        await server.train(await collect(server))
        groups = await collect(server)
        assert (await server.train(groups)).metrics["logprob_gap_max"] < 1e-3

    adapter = tmp_path / "checkpoints/0001"
    reference = plain_peft(model, adapter)
    for turn in (turn for group in groups for member in group for turn in member.turns):
        assert turn.logprobs == pytest.approx(plain_logprobs(reference, turn).tolist(), abs=1e-3)

    art_groups = [to_art(group) for group in groups]
    expected_loss = None
    # The whole tree at once, and cut so finely that every prompt spans several chunks. Then as on
    # a machine without a C compiler.
    for compiled, memory_gb in product((library.compiled, lambda: None), (1.0, 1e-6)):
        monkeypatch.setattr(library, "compiled", compiled)
        settings = BackendSettings(device=device, dtype="float32", memory_gb=memory_gb)
        ours = loading.load_model(model, settings, LearnerSettings())
        assert isinstance(ours.runner, TreeRunner) == (architecture not in PLAIN)
        if expected_loss is None:
            expected_loss = reference_loss(reference, art_groups, ours.tokenizer)
            expected_loss.backward()
        ours.lora.restore(ours.lora.read(adapter))
        grammars = Grammars(ours.template, ours.vocabulary, ours.end_tokens)
        batch = TokenBatch(art_groups, ours.tokenizer, grammars)
        with ours.lora.learning():
            ours.runner.backpropagate(batch.examples, batch.loss)

        assert batch.first_metrics()["loss"] == pytest.approx(expected_loss.item(), abs=1e-4)
        assert_same_gradients(gradients(ours.lora), reference)


@pytest.mark.parametrize(
    ("architecture", "settings", "options"),
    [
        ("llama", {"loss": "ppo"}, {"ppo": True}),
        ("llama", {"clip_low": 0.1, "clip_high": 0.05}, {"epsilon": 0.1, "epsilon_high": 0.05}),
        ("llama", {"ratio": "sequence"}, {"importance_sampling_level": "sequence"}),
        ("bloom", {"kl_penalty": 0.5}, {"kl_penalty_coef": 0.5}),
        (
            "llama",
            {"loss": "ppo", "ratio": "sequence", "kl_penalty": 0.5},
            {"ppo": True, "importance_sampling_level": "sequence", "kl_penalty_coef": 0.5},
        ),
    ],
)
async def test_each_loss_has_arts_gradient_on_a_stale_batch(
    tmp_path, monkeypatch, architecture, settings, options
):
    model = save_model(tmp_path / "model", architecture)
    # Weights published in 16 bits, as most are, and many small chunks.
    AutoModelForCausalLM.from_pretrained(model).bfloat16().save_pretrained(model)
    if "ppo" in options:  # as on a machine without a C compiler
        monkeypatch.setattr(library, "compiled", lambda: None)
    monkeypatch.setattr(learner, "_MAX_GRADIENT_NORM", 1e9)
    settings = LearnerSettings(**settings)
    async with served(model, tmp_path, settings, memory_gb=1e-6) as server:
        groups = await collect(server)
        await server.train(groups)
        metrics = (await server.train(groups)).metrics
        ours = server.backend._model

    reference = plain_peft(model, tmp_path / "checkpoints/0001").float()
    art_groups = [to_art(group) for group in groups]
    expected = reference_loss(reference, art_groups, ours.tokenizer, options)
    expected.backward()
    assert metrics["logprob_gap_max"] > 0.5, "or nothing would be clipped"
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert ("kl" in metrics) == ("kl_penalty_coef" in options)
    assert_same_gradients(gradients(ours.lora), reference)


@pytest.mark.parametrize(("max_context", "all_cached"), [(2048, True), (100, False)])
async def test_the_learner_takes_earlier_keys_from_the_samplers_cache(
    llama, tmp_path, monkeypatch, max_context, all_cached
):
    monkeypatch.setattr(learner, "_MAX_GRADIENT_NORM", 1e9)
    missing, copy_kv = [], SamplerCache.copy_kv

    def noted(source, tokens, *rest):
        missing.append(len(tokens) - (known := copy_kv(source, tokens, *rest)))
        return known

    monkeypatch.setattr(SamplerCache, "copy_kv", noted)
    async with served(llama, tmp_path, memory_gb=1e-6, max_context=max_context) as server:
        await server.train(await collect(server))
        groups = await collect(server)
        await server.train(groups)
        ours = server.backend._model

    assert missing
    assert any(missing) != all_cached
    reference = plain_peft(llama, tmp_path / "checkpoints/0001")
    reference_loss(reference, [to_art(group) for group in groups], ours.tokenizer).backward()
    assert_same_gradients(gradients(ours.lora), reference)


@pytest.fixture
def compiled_llama(tmp_path):
    if not library.compiled():
        pytest.skip("needs the C kernels")
    model = save_model(tmp_path / "model")
    AutoModelForCausalLM.from_pretrained(model).bfloat16().save_pretrained(model)
    return model


@pytest.mark.parametrize(
    ("settings", "learning", "least", "most"),
    [
        ({}, {}, 0.9, 1),
        # The reference's pass is under other weights, and must not be given these activations.
        ({}, {"kl_penalty": 0.5}, 0.9, 1),
        ({"memory_gb": 2e-3}, {}, 0.1, 0.6),
        # Room for fewer tokens than one pass computes.
        ({"memory_gb": 1e-4}, {}, 0.001, 0.1),
        # The cache evicts, so a slot's activations may be those of its previous token.
        ({"memory_gb": 2e-4, "max_context": 100}, {}, 0.001, 0.1),
    ],
)
async def test_the_learner_takes_activations_from_the_sampler(
    compiled_llama, tmp_path, monkeypatch, settings, learning, least, most
):
    monkeypatch.setattr(learner, "_MAX_GRADIENT_NORM", 1e9)
    found, activation_rows = [], SamplerCache.activation_rows

    def noted(source, sequences):
        activations = activation_rows(source, sequences := list(sequences))
        found.extend(
            (activations.rows >= 0).tolist() if activations else [0] * sum(n for _, n in sequences)
        )
        return activations

    monkeypatch.setattr(SamplerCache, "activation_rows", noted)
    async with served(compiled_llama, tmp_path, LearnerSettings(**learning), **settings) as server:
        await server.train(await collect(server))
        groups = await collect(server)
        assert (await server.train(groups)).metrics["logprob_gap_max"] < 1e-3
        ours = server.backend._model

    assert least < sum(found) / len(found) < most
    reference = plain_peft(compiled_llama, tmp_path / "checkpoints/0001").float()
    options = {"kl_penalty_coef": learning.get("kl_penalty", 0)}
    art_groups = [to_art(group) for group in groups]
    reference_loss(reference, art_groups, ours.tokenizer, options).backward()
    assert_same_gradients(gradients(ours.lora), reference)


async def test_sampling_under_the_wrong_weights_shows_although_activations_are_cached(
    compiled_llama, tmp_path, monkeypatch
):
    select = learner.Learner.select
    monkeypatch.setattr(learner.Learner, "select", lambda self, step: select(self, 0))
    async with served(compiled_llama, tmp_path) as server:
        right, wrong = [await server.train(await collect(server), 0.05) for _ in range(2)]
    assert right.metrics["logprob_gap_max"] < 1e-3
    assert wrong.metrics["logprob_gap_max"] > 0.1


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.6},
        {"temperature": 1.3, "top_p": 0.8},
        {"response_format": {"type": "json_object"}},
    ],
)
async def test_the_learner_scores_under_the_distribution_that_was_sampled(
    llama, tmp_path, sampling
):
    async with served(llama, tmp_path) as server:
        metrics = (await server.train(await collect(server, **sampling))).metrics
    assert metrics["logprob_gap_max"] < 1e-3
    assert metrics["importance_ratio"] == pytest.approx(1, abs=1e-4)


async def test_many_tasks_after_one_long_preamble(llama, tmp_path):
    preamble = "A long instruction. " * 15
    async with served(llama, tmp_path) as server:
        calls = (server.turn(f"{preamble}Task {n}", max_tokens=20) for n in range(48))
        turns = await asyncio.gather(*calls)
    reference = plain_peft(llama, tmp_path / "checkpoints/0000")
    for turn in turns:
        assert turn.logprobs == pytest.approx(plain_logprobs(reference, turn).tolist(), abs=1e-3)


async def test_a_full_cache_changes_no_reply(llama, tmp_path):
    async def replies(server):
        prompts = [f"{n % 5} is the number to think about" for n in range(40)]
        calls = (server.turn(p, key=str(n), max_tokens=60) for n, p in enumerate(prompts))
        return await asyncio.gather(*calls)

    async with served(llama, tmp_path) as server:
        roomy = await replies(server)
    async with served(llama, tmp_path, memory_gb=1e-6, max_context=200) as server:
        cramped = await replies(server)

    for one, other in zip(roomy, cramped, strict=True):
        assert one.token_ids == other.token_ids
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-3)
