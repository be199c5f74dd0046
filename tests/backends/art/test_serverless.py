"""`art-serverless` through ART's real client, against a service on loopback."""

import asyncio
from statistics import fmean

import art
import boto3
import moto
import pytest

from rftkit import rft_handler
from rftkit.backends import BackendSettings, LearnerSettings
from rftkit.backends.art import serverless
from rftkit.backends.remote import RemoteJob, RemoteRecord
from rftkit.config.schema import RunSettings
from rftkit.errors import RunError, UsageError
from rftkit.evaluation.comparison import evaluate
from rftkit.records import SupervisedBatch, SupervisedTurn
from rftkit.training import train
from rftkit.training.diagnostics.preflight import check
from rftkit.training.run import run
from tests.backends.contract import HELLO, RATE, Contract, a_batch, noisy, started
from tests.support.backends import scripted_engine, supervised_turns
from tests.support.fake_llm import FakeLLM
from tests.support.fake_serverless import KEY, hosted_service
from tests.support.real_templates import real_model
from tests.support.training import ask, config_for
from tests.support.unsloth_on_cpu import without_certificates, without_sleep


@pytest.fixture
async def service(tmp_path, monkeypatch):
    monkeypatch.setattr(art.serverless.backend, "asyncio", without_sleep())
    monkeypatch.setattr(serverless, "_POLL_SECONDS", 0.01)
    without_certificates(monkeypatch)
    async with hosted_service(tmp_path / "service") as service:
        yield service


@pytest.fixture
def create(service, llama, monkeypatch):
    def create(run_dir, learner=None, key=KEY, model=llama):
        monkeypatch.setenv("WANDB_API_KEY", key)
        settings = BackendSettings(kind="art-serverless", url=service.url)
        return serverless.create(model, settings, learner or LearnerSettings(), run_dir)

    return create


@pytest.fixture
def configure(service, llama, tmp_path):
    def configure(max_tokens=4, **train):
        return config_for(
            tmp_path,
            "a",
            "v",
            model=llama,
            train={"group_size": 2, "learning_rate": RATE, **train},
            sampling={"max_tokens": max_tokens},
            backend={"kind": "art-serverless", "url": service.url},
        )

    return configure


@rft_handler
async def likes_letters(payload):
    text = (await ask(payload["prompt"])).message.content or ""
    return {"reward": sum(each.isascii() and each.isalpha() for each in text) / 2}


class TestServerless(Contract):
    kind = "art-serverless"

    @pytest.fixture
    def say(self, monkeypatch):
        return scripted_engine(monkeypatch)


async def test_reward_rises_and_the_key_is_neither_stored_nor_printed(
    create, configure, tmp_path, capfd
):
    config, folder = configure(2, steps=10, group_size=16, learning_rate=0.02), tmp_path / "run"
    summary = await run(config, folder, create(folder), likes_letters)
    rewards = [step.reward_mean for step in summary.steps]
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.3, rewards

    assert KEY not in "".join(capfd.readouterr())
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files and not any(KEY.encode() in path.read_bytes() for path in files)
    with pytest.raises(UsageError, match=r"keeps the weights at its service.*rftkit show"):
        await evaluate(config, folder, agent=noisy)


@pytest.mark.full
async def test_the_kind_runs_in_a_process_of_its_own(configure, service, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    summary = await train(configure(steps=2), agent=noisy, run_dir=tmp_path / "run")
    assert [step.policy_step for step in summary.steps] == [1, 2]
    await check(configure(), 1, agent=noisy)
    assert len(service.models) == 1


async def test_the_loss_settings_reach_the_service(create, service, tmp_path):
    learner = LearnerSettings(
        loss="ppo", ratio="sequence", clip_low=0.1, clip_high=0.3, kl_penalty=2
    )
    async with started(create(tmp_path, learner)) as server:
        await server.train(await a_batch(server), 0.003)
    assert (
        service.requests[0]["experimental_config"].items()
        >= {
            "learning_rate": 0.003,
            "loss_fn": "ppo",
            "importance_sampling_level": "sequence",
            "epsilon": 0.1,
            "epsilon_high": 0.3,
            "kl_penalty_coef": 2,
            "kl_penalty_reference_step": 0,
            "kl_penalty_source": "current_learner",
        }.items()
    )


async def test_a_batch_is_trained_once_whatever_happens_to_the_reply(create, service, tmp_path):
    async with started(create(tmp_path)) as server:
        for step, service.fault in enumerate(("reply lost", "bad gateway"), 1):
            update = await server.train(await a_batch(server), RATE)
            assert update.policy.step == len(service.requests) == step


@pytest.mark.parametrize(("fault", "said"), [("refused", "Over quota"), ("failed", "fell over")])
async def test_a_job_known_to_have_failed_may_be_sent_again(create, service, tmp_path, fault, said):
    service.fault = fault
    async with started(create(tmp_path)) as server:
        with pytest.raises(RunError, match=f"{said}.*same command"):
            await server.train(await a_batch(server), RATE)
    async with started(create(tmp_path)) as server:
        assert (await server.train(await a_batch(server), RATE)).policy.step == 1


@pytest.mark.parametrize(("fault", "said"), [(None, "Job job-1"), ("request lost", "was lost")])
async def test_a_job_that_never_ends_meets_the_deadline(create, service, tmp_path, fault, said):
    service.fault = fault
    service.unblocked.clear()
    async with started(create(tmp_path)) as server:
        batch, server.driver._timeout = await a_batch(server), 0.5
        with pytest.raises(RunError, match=rf"backend\.timeout.*{said}.*not sent again"):
            await server.train(batch, RATE)
    assert RemoteRecord(tmp_path).state.job == RemoteJob(
        after_step=0, id=None if fault else "job-1"
    )


@pytest.mark.parametrize("fault", [None, "reply lost"])
async def test_a_run_stopped_during_a_job_waits_for_that_job(
    create, configure, service, tmp_path, monkeypatch, fault
):
    config, folder = configure(steps=2), tmp_path / "run"
    service.fault = fault
    service.unblocked.clear()
    first = asyncio.create_task(run(config, folder, create(folder), noisy))
    while not (service.requests or first.done()):
        await asyncio.sleep(0.01)
    first.cancel()
    await asyncio.gather(first, return_exceptions=True)

    backend = create(folder)
    event = backend._final_event
    monkeypatch.setattr(backend, "_final_event", lambda job: service.unblocked.set() or event(job))
    summary = await run(config, folder, backend, noisy)
    assert [step.policy_step for step in summary.steps] == [1, 2]
    assert len(service.requests) == 2


async def test_it_refuses_before_any_rollout(create, service, tmp_path):
    with pytest.raises(UsageError, match=r"train\.lora_rank.*service chooses"):
        create(tmp_path, LearnerSettings(lora_rank=16))
    with pytest.raises(UsageError, match=r"refused the key.*\[hidden\].*WANDB_API_KEY") as refusal:
        async with started(create(tmp_path, key="dummy-wrong")):
            pass
    assert "dummy-wrong" not in str(refusal.value)
    service.dropped_fields = ("token_ids", "prompt_token_ids")
    with pytest.raises(UsageError, match="no `prompt_token_ids` and no `token_ids`"):
        async with started(create(tmp_path)):
            pass


@pytest.mark.full
async def test_runs_of_the_same_name_get_models_of_their_own_and_check_leaves_none(
    create, configure, service, tmp_path
):
    for project in ("one", "two", "one"):
        async with started(create(tmp_path / project / "default")):
            pass
    preflight = await check(configure(), 1, agent=noisy, backends=lambda _, folder: create(folder))
    assert not preflight.problems
    assert len(service.models) == 2


@pytest.mark.full
async def test_another_machine_finds_the_runs_model_through_the_mirror(
    create, configure, service, tmp_path
):
    mirror = {"run": RunSettings(mirror="s3://runs/one")}
    with moto.mock_aws():
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="runs")
        for steps, folder in enumerate((tmp_path / "first", tmp_path / "second"), 1):
            config = configure(steps=steps).model_copy(update=mirror)
            summary = await run(config, folder, create(folder), noisy)
    assert [step.policy_step for step in summary.steps] == [1, 2]
    assert len(service.models) == 1


async def test_an_object_of_the_users_gets_the_same_care(service, llama, tmp_path, capsys):
    service.fault, service.gradient_steps = "reply lost", 4
    config = config_for(
        tmp_path, model=llama, train={"steps": 3}, sampling={"max_tokens": 4, "top_p": 0.9}
    )
    own = art.ServerlessBackend(api_key=KEY, base_url=service.url)
    await train(config, agent=noisy, backend=own, run_dir=tmp_path / "run")
    assert len(service.requests) == 3
    said = " ".join(capsys.readouterr().err.split())
    assert said.count("4 optimiser steps") == said.count("sampling.top_p is 0.9") == 1


async def test_a_warm_start_is_one_job_even_if_its_reply_is_lost(
    create, service, tmp_path, monkeypatch
):
    batch = SupervisedBatch(supervised_turns("a", "b"), RATE)
    async with started(create(tmp_path)) as server:
        monkeypatch.setattr(serverless, "find_spec", lambda name: None)
        with pytest.raises(UsageError, match="pip install wandb"):
            await server.driver.turn_problems([])
        monkeypatch.setattr(art.serverless.backend, "wandb_sdk", service.artifacts())
        first = await server.driver.train_supervised([batch] * 2)
        service.fault = "reply lost"
        second = await server.driver.train_supervised([batch])
    assert (first.policy.step, second.policy.step, len(service.requests)) == (1, 2, 2)
    config = {"batch_size": 4, "learning_rate": [RATE] * 2, "assistant_turns": "last"}
    assert service.requests[0]["config"] == config
    assert service.uploaded[0]["messages"] == [*batch.turns[0].messages, batch.turns[0].reply]


async def test_a_server_that_writes_other_prompts_is_refused(create, service, tmp_path):
    service.variables = {"enable_thinking": False}
    with pytest.raises(UsageError, match=r'server writes "<think>.*where the chat template'):
        async with started(create(tmp_path / "run", model=real_model("qwen3", tmp_path))):
            pass


@pytest.fixture
def imitating(create, service, tmp_path, monkeypatch):
    monkeypatch.setattr(serverless, "find_spec", lambda name: True)
    monkeypatch.setattr(art.serverless.backend, "wandb_sdk", service.artifacts())
    return lambda name: create(tmp_path / "run", model=real_model(name, tmp_path))


async def test_a_warm_start_takes_only_turns_that_art_tokenises_as_they_are_served(imitating):
    from art.preprocessing.tokenize import tokenize_sft_batch

    reply = {"role": "assistant", "content": "Yes."}
    quiet = SupervisedTurn(HELLO, None, {"enable_thinking": False}, reply)
    thinking = SupervisedTurn(HELLO, None, {}, reply | {"reasoning": "Hm."})
    async with started(imitating("qwen3")) as server:
        problems = await server.driver.turn_problems([quiet, thinking])
        served = await server.turn(HELLO, chat_template_kwargs=quiet.variables)
        imitation = server.driver._imitation()
    assert problems == [None, "ART would train it on other tokens than the model is served"]

    words = imitation._arts_tokenizer
    batch = tokenize_sft_batch(
        [imitation._trajectory(quiet)], RATE, words, "u", "a", assistant_turns="last"
    )
    tokens, labels = (batch.trajectory_tensors[0][k][0].tolist() for k in ("input_ids", "labels"))
    prompt = [token for token, label in zip(tokens, labels, strict=True) if label == -100]
    assert prompt[: len(served.prompt_token_ids)] == served.prompt_token_ids
    assert words.decode([label for label in labels if label != -100]).startswith("Yes.")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("qwen3", "other prompts or replies.*enable_thinking = false"),
        *((name, "does not know the chat template") for name in ("gptoss", "glm4moe", "phi3_5")),
    ],
)
async def test_a_warm_start_under_other_prompts_is_refused_before_the_teacher_is_paid(
    imitating, service, tmp_path, name, said
):
    with FakeLLM() as teacher, pytest.raises(UsageError, match=said):
        warm_start = {"model": teacher.model, "api_base": teacher.url}
        backend = {"kind": "art-serverless", "url": service.url}
        config = config_for(tmp_path, warm_start=warm_start, backend=backend)
        await run(config, tmp_path / "run", imitating(name), noisy)
    assert not teacher.requests and not service.requests
