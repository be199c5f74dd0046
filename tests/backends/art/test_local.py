"""`art-local` through ART's real `LocalBackend`, with CPU stand-ins for Unsloth and vLLM."""

import asyncio
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from types import MappingProxyType

import pytest
import torch
from art.preprocessing.pack import packed_tensors_from_dir
from transformers import AutoTokenizer

from rftkit.backends import BackendSettings, Checkpoints, LearnerSettings
from rftkit.backends.art import local, patching
from rftkit.backends.embedded.learning.batch import TokenBatch
from rftkit.backends.trajectories import to_art
from rftkit.chat.formats import SECOND_RELEASE
from rftkit.errors import UsageError
from rftkit.evaluation.comparison import evaluate
from rftkit.records import Member, SupervisedBatch, SupervisedTurn
from rftkit.training.diagnostics.preflight import check
from rftkit.training.run import run
from tests.backends.contract import HELLO, RATE, Contract, a_batch, noisy, started, weights_of
from tests.support import unsloth_on_cpu
from tests.support.backends import reply_of, served, supervised_turns
from tests.support.real_templates import real_model
from tests.support.training import config_for

DEDICATED = {"trainer_gpus": [0], "inference_gpus": [1]}
THOUGHT = {"reasoning": "Hm."}

# ART asks for CUDA's autocast, which torch then leaves off.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(CUDA|cuda).*not available", "ignore:__array_wrap__:DeprecationWarning"
)


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    return unsloth_on_cpu.install(monkeypatch)


@pytest.fixture
def backend(llama):
    def backend(run_dir, learner=None, **settings):
        settings = BackendSettings(kind="art-local", **settings)
        return local.create(llama, settings, learner or LearnerSettings(), run_dir)

    return backend


class TestDedicatedGpus(Contract):
    kind = "art-local"
    lacks = MappingProxyType({"trains_supervised": False})

    @pytest.fixture
    def create(self, backend, monkeypatch):
        def create(run_dir, learner):
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # as in a new process
            return backend(run_dir, learner, **DEDICATED)

        return create

    @pytest.fixture
    def say(self, launched):
        return lambda tokens: launched[-1].script.append(tokens)

    async def test_rollouts_are_answered_while_the_gradient_is_taken(self, start, monkeypatch):
        from rftkit.backends.art import grad_accumulation

        accumulate, loop, answered = grad_accumulation._accumulate, asyncio.get_running_loop(), []

        def slow(*arguments):
            answered.append(asyncio.run_coroutine_threadsafe(server.turn(HELLO), loop).result(20))
            return accumulate(*arguments)

        monkeypatch.setattr(grad_accumulation, "_accumulate", slow)
        async with start() as server:
            await server.train(await a_batch(server), RATE)
        assert answered[0].token_ids


@pytest.mark.parametrize(
    "loss", [{}, {"loss": "ppo", "ratio": "sequence", "clip_low": 0.02, "clip_high": 0.03}]
)
async def test_it_gets_the_tokens_masks_and_advantages_of_the_embedded_backend(
    backend, llama, tmp_path, monkeypatch, loss
):
    async with served(llama, tmp_path / "embedded", LearnerSettings(**loss)) as server:
        groups = await a_batch(server)
        first = await server.turn(HELLO)
        second = await server.turn([*HELLO, reply_of(first), {"role": "user", "content": "More"}])
        # Its logprobs are off, as a stale turn's are, so that ratios and clipping matter.
        second = replace(
            second, logprobs=[p - 0.1 * (n % 3) for n, p in enumerate(second.logprobs)]
        )
        groups[0].append(Member([first, second], 7))
        model = server.backend._model.tokenizer, server.backend.grammars
        expected = TokenBatch([to_art(group) for group in groups], *model)
        ours = await server.train(groups, RATE)

    from rftkit.backends.art import grad_accumulation

    received = []

    def spy(**disk):
        packed = packed_tensors_from_dir(**disk)
        received.append({k: v.clone() for k, v in packed.items() if isinstance(v, torch.Tensor)})
        return packed

    monkeypatch.setattr(grad_accumulation, "packed_tensors_from_dir", spy)
    same_start = str(Checkpoints(tmp_path / "embedded").path(0))
    learner = LearnerSettings(init_adapter=same_start, **loss)
    async with started(backend(tmp_path / "art", learner)) as server:
        theirs = await server.train(groups, RATE)

    [packed] = received
    rows = {}
    for n, (real, mask) in enumerate(
        zip(packed["group_ids"] != -1, packed["assistant_mask"], strict=True)
    ):
        key = tuple(packed["tokens"][n][real].tolist()), tuple(mask.nonzero()[:, 0].tolist())
        rows[key] = packed["advantages"][n][mask], packed["weights"][n][mask]
    assert len(rows) == len(expected.examples) >= 7
    for example in expected.examples:
        advantages, weights = rows[tuple(example.tokens), tuple(example.targets)]
        targets = list(example.targets.values())
        torch.testing.assert_close(advantages, expected.advantages[targets])
        torch.testing.assert_close(weights, expected.weights[targets])

    assert theirs.trained_tokens == ours.trained_tokens
    for name in ("loss", "gradient_norm"):
        assert theirs.metrics[name] == pytest.approx(ours.metrics[name], rel=1e-3, abs=1e-5)
    mine, arts = (weights_of(tmp_path / run, 1) for run in ("embedded", "art"))
    gaps = torch.cat([(mine[name] - arts[name]).flatten().abs() for name in mine])
    assert gaps.mean() < RATE / 1000


async def test_on_a_shared_gpu_the_sampler_sleeps_and_overlap_is_refused(
    backend, launched, tmp_path
):
    async with started(backend(tmp_path / "run")) as server:
        await server.train(await a_batch(server), RATE)
    assert launched[0].calls == ["sleep", "wake_up", "load_lora_adapter"]

    table = {"kind": "art-local"}
    config = config_for(tmp_path, train={"max_staleness": 1}, backend=table)
    with pytest.raises(UsageError, match=r"max_staleness.*backend\.inference_gpus"):
        await run(config, tmp_path / "other", backend(tmp_path / "other"), noisy)


async def test_the_settings_reach_vllm(backend, launched, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setenv("WANDB_API_KEY", "unasked")
    settings = {"max_context": 1500, "engine_args": {"gpu_memory_utilization": 0.5}, **DEDICATED}
    async with started(backend(tmp_path, LearnerSettings(lora_rank=20), **settings)):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "4"
        assert "WANDB_API_KEY" not in os.environ
    launch = launched[0].launch
    assert launch.cuda_visible_devices == "6"
    wanted = {"max_lora_rank": 32, "max_model_len": 1500, "gpu_memory_utilization": 0.5}
    assert wanted.items() <= launch.engine_args.items()
    assert {min(weight.shape) for weight in weights_of(tmp_path, 0).values()} == {16, 20}


def test_what_it_cannot_honour_is_refused(backend, tmp_path):
    with pytest.raises(UsageError, match="GPU 2, but torch sees 2"):
        backend(tmp_path, trainer_gpus=[0], inference_gpus=[2])
    with pytest.raises(UsageError, match=r"max_model_len follows from backend\.max_context"):
        backend(tmp_path, engine_args={"max_model_len": 99})


def test_unsloth_is_imported_first_and_sees_only_the_trainers_gpu(tmp_path):
    (tmp_path / "unsloth.py").write_text(
        "import os, sys\n"
        "early = {'art', 'transformers', 'trl', 'peft'} & set(sys.modules)\n"
        "sys.exit(f\"{early or 'first'} on {os.environ['CUDA_VISIBLE_DEVICES']}\")"
    )
    program = (
        "import torch; torch.cuda.device_count = lambda: 2\n"
        "from rftkit.backends import BackendSettings, LearnerSettings\n"
        "from rftkit.backends.art.local import create\n"
        "table = BackendSettings(kind='art-local', trainer_gpus=[1], inference_gpus=[0])\n"
        "create('model', table, LearnerSettings(), None)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stderr.strip() == "first on 1"


@pytest.mark.parametrize("target", ["service.run_unsloth_rl_training", "train._calculate_logprobs"])
async def test_a_patch_whose_target_is_gone_stops_the_start(backend, tmp_path, monkeypatch, target):
    monkeypatch.delattr(f"art.unsloth.{target}")
    with pytest.raises(UsageError, match=rf"replaces art\.unsloth\.{target}, which openpipe-art"):
        async with started(backend(tmp_path)):
            pass


def test_an_override_of_nothing_is_refused():
    class Base:
        def kept(self): ...

    patching.overrides("kept")(type("Ours", (Base,), {}))
    with pytest.raises(UsageError, match=r"replaces Base\.renamed"):
        patching.overrides("kept", "renamed")(type("Ours", (Base,), {"renamed": print}))


def test_the_backward_pass_keeps_no_distribution():
    from rftkit.backends.art.grad_accumulation import logprobs_recomputed

    head, states = torch.randn(8, 1000), torch.randn(1, 64, 8, requires_grad=True)
    tokens, kept = torch.randint(1000, (1, 64)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        logprobs, entropies = logprobs_recomputed(head, states, tokens, 16)
    assert sum(each.numel() for each in kept) <= states.numel() + tokens.numel()

    expected = torch.distributions.Categorical(logits=states @ head)
    torch.testing.assert_close(entropies, expected.entropy().detach())
    ours, theirs = (
        (each, *torch.autograd.grad(each.sum(), states))
        for each in (logprobs, expected.log_prob(tokens))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.full
async def test_check_train_and_eval_work_and_checkpoints_alone_carry_a_run(
    backend, llama, tmp_path
):
    def backends(config, folder):
        return backend(folder, config.train)

    def configured(steps):
        return config_for(
            tmp_path,
            "a",
            "v",
            model=llama,
            train={"steps": steps, "group_size": 2, "learning_rate": RATE},
            sampling={"max_tokens": 4, "temperature": 0.7},
            backend={"kind": "art-local"},
        )

    config, folder = configured(1), tmp_path / "run"
    preflight = await check(config, 1, agent=noisy, backends=backends)
    assert not preflight.problems
    assert any("sampling.temperature is 0.7" in warning for warning in preflight.warnings)

    await run(config, folder, backends(config, folder), noisy)
    shutil.rmtree(folder / "art")  # which the mirror does not hold
    summary = await run(configured(2), folder, backends(config, folder), noisy)
    assert [step.policy_step for step in summary.steps] == [1, 2]
    state = torch.load(folder / "latest" / "optimizer.pt")["state"]
    assert {each["step"].item() for each in state.values()} == {2}

    card = await evaluate(config, folder, "latest", agent=noisy, backends=backends)
    assert [score.name for score in card.models] == ["base", "tuned"]


async def test_a_warm_start_goes_through_arts_own_supervised_training(backend, tmp_path):
    batch = SupervisedBatch(supervised_turns("a", "b"), RATE)
    async with started(backend(tmp_path, max_context=1024)) as server:
        problems = await server.driver.turn_problems(supervised_turns("a", "b" * 2000))
        first = await server.driver.train_supervised([batch] * 3)
        second = await server.driver.train_supervised([batch])
        server.policy = second.policy
        assert (await server.train(await a_batch(server))).policy.step == 3
    assert problems[:2] == [None] * 2 and all("the window is 1,024" in p for p in problems[2:])
    assert (first.policy.step, first.metrics["optimizer_steps"]) == (1, 3)
    assert first.trained_tokens == 3 * 2 * len("Four.$Yes.$")
    assert second.metrics["loss"] < first.metrics["loss"]
    assert Checkpoints(tmp_path).steps() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "phi3_5"])
async def test_a_warm_start_trains_under_the_prompt_that_is_served(name, tmp_path, monkeypatch):
    from art.unsloth import service

    model, trained = real_model(name, tmp_path), []
    training = service.run_unsloth_sft_training

    def noted(context, batches, **options):
        trained.extend(each for batch in batches for each in batch.trajectory_tensors)
        return training(context, batches, **options)

    monkeypatch.setattr(service, "run_unsloth_sft_training", noted)
    turn = SupervisedTurn(HELLO, None, {}, {"role": "assistant", "content": "Yes.", **THOUGHT})
    settings = BackendSettings(kind="art-local", max_context=1024)
    async with started(
        local.create(model, settings, LearnerSettings(), tmp_path / "run")
    ) as server:
        assert await server.driver.turn_problems([turn]) == [None]
        prompt = (await server.turn(HELLO)).prompt_token_ids
        await server.driver.train_supervised([SupervisedBatch([turn], RATE)])

    [(tokens, labels)] = [(e["input_ids"][0].tolist(), e["labels"][0].tolist()) for e in trained]
    assert tokens[: len(prompt)] == prompt
    assert labels == [-100] * len(prompt) + tokens[len(prompt) :]
    reply = AutoTokenizer.from_pretrained(model).decode(tokens[len(prompt) :])
    assert "Yes." in reply and ("Hm." in reply) == (name != "phi3_5")


async def test_a_run_of_the_second_release_still_gets_arts_own_chat_route(
    backend, launched, tmp_path
):
    async with started(backend(tmp_path), SECOND_RELEASE) as server:
        assert server.serving.base_url.endswith(f":{launched[0].port}/v1")
        assert not (server.serving.is_ours or server.serving.chat_format)


def test_separate_gpus_make_no_warm_start():
    assert not BackendSettings(kind="art-local", **DEDICATED).capabilities.trains_supervised
