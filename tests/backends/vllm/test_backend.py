"""The vllm backend against a stand-in with a real model behind it."""

import re
from functools import partialmethod

import pytest
import torch

from rftkit import rft_handler
from rftkit.backends import BackendSettings, Checkpoints, LearnerSettings, create_backend, vllm
from rftkit.errors import UsageError
from rftkit.records import Member, SupervisedBatch
from rftkit.store import Store
from rftkit.training.run import run
from tests.backends.contract import (
    HELLO,
    RATE,
    Contract,
    a_batch,
    same_weights,
    started,
    weights_of,
)
from tests.support.backends import Served, plain_logprobs, plain_peft, served, supervised_turns
from tests.support.fake_lora_vllm import LoraVllm
from tests.support.fake_vllm import FakeVllm
from tests.support.training import client, config_for

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


@pytest.fixture
def service(llama, monkeypatch):
    # As the runtime does: vLLM gives neither unless asked.
    asking = partialmethod(Served.turn, logprobs=True, return_token_ids=True)
    monkeypatch.setattr(Served, "turn", asking)
    with LoraVllm(llama) as service:
        yield service


@pytest.fixture
def create(service, llama):
    def create(run_dir, learner=None, **settings):
        settings = {"kind": "vllm", "url": service.url, "device": "cpu", "threads": 1, **settings}
        return vllm.create(
            llama, BackendSettings(**settings), learner or LearnerSettings(), run_dir
        )

    return create


class TestVllm(Contract):
    kind = "vllm"


async def a_group(server, **fields):
    return [Member([await server.turn(HELLO, **fields)], reward) for reward in (0, 1, 3)]


@pytest.mark.parametrize("shape", [{"temperature": 0.6}, {"top_p": 0.7}])
async def test_raw_and_processed_logprobs_give_the_embedded_backends_update(
    service, create, llama, tmp_path, shape
):
    updates = {}
    for mode in ("processed_logprobs", "raw_logprobs"):
        service.mode = mode
        async with started(create(tmp_path / mode, LearnerSettings(loss="ppo"))) as server:
            torch.manual_seed(0)
            group = await a_group(server, **shape)
            updates[mode] = await server.train([group])
        if mode == "processed_logprobs":
            async with served(llama, tmp_path / "embedded", LearnerSettings(loss="ppo")) as server:
                await server.train([group])

    for mode, update in updates.items():
        assert update.metrics["logprob_gap_max"] < 1e-3
        assert same_weights(
            weights_of(tmp_path / mode, 1), weights_of(tmp_path / "embedded", 1), 1e-3
        )
    assert updates["processed_logprobs"].metrics["rescored_tokens"] == 0
    assert updates["raw_logprobs"].metrics["rescored_tokens"] == update.trained_tokens


@pytest.mark.parametrize(
    "demand",
    [{"tools": [ADD], "tool_choice": "required"}, {"response_format": {"type": "json_object"}}],
)
async def test_forced_tokens_get_no_gradient(service, create, llama, tmp_path, demand):
    async with started(create(tmp_path)) as server:
        service.spoken += ["{1}", "{2}", "{3}"]
        group = await a_group(server, **demand)
        update = await server.train([group])

    assert update.metrics["logprob_gap_max"] < 1e-3
    model = plain_peft(llama, Checkpoints(tmp_path).path(0))
    # Of each reply's four tokens, only the digit was the model's choice.
    digits = torch.stack([plain_logprobs(model, member.turns[0])[1] for member in group])
    advantages = torch.tensor([member.reward - 4 / 3 for member in group])
    (digits @ (advantages / advantages.abs().mean()) / 12).backward()
    norm = torch.nn.utils.get_total_norm([w.grad for w in model.parameters() if w.grad is not None])
    assert update.metrics["gradient_norm"] == pytest.approx(norm.item(), rel=1e-3)


async def test_stale_turns_that_need_rescoring_get_a_warning(create, tmp_path, caplog):
    async with started(create(tmp_path)) as server:
        stale = await a_group(server, temperature=0.5)
        await server.train([await a_group(server, temperature=0.5)])
        assert not caplog.records
        await server.train([stale])
    assert "--logprobs-mode processed_logprobs" in caplog.text


@rft_handler
async def adder(payload):
    reply = await client.chat.completions.create(model="m", messages=HELLO, tools=[ADD])
    return {"reward": float(bool(reply.choices[0].message.tool_calls))}


async def test_a_template_that_drops_tools_gets_them_in_the_prompt(
    service, create, llama, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_API_KEY", key := "dummy-secret")
    service.key = key
    service.spoken += ['<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>', "No."]
    config = config_for(tmp_path, "a", model=llama, train={"group_size": 2})
    folder = tmp_path / "run"

    [step] = (await run(config, folder, create(folder), adder)).steps

    assert (step.policy_step, step.reward_mean) == (1, 0.5)
    assert step.metrics["importance_ratio"] == pytest.approx(1, abs=1e-3)
    with Store.read(folder) as store:
        [turn] = store.trajectory(next(iter(store.rollouts())).id).turns
    assert '"name": "add"' in service.words.decode(turn.prompt_token_ids)
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files and not any(key.encode() in path.read_bytes() for path in files)


def test_the_runtime_is_told_that_the_server_may_drop_tools(tmp_path):
    settings = BackendSettings(kind="vllm")
    backend = create_backend("model", settings, LearnerSettings(), tmp_path)
    assert backend.capabilities.shows_tools is False


async def test_runs_share_a_server_and_leave_no_adapter_on_it(service, create, tmp_path):
    folder = tmp_path / "run"
    async with started(create(tmp_path / "other")) as other, started(create(folder)) as killed:
        lost = (await killed.train(await a_batch(killed), RATE)).policy.model
        Checkpoints(folder).keep_only({0})
        async with started(create(folder)) as server:
            assert lost not in service.models
            again = (await server.train(await a_batch(server), RATE / 2)).policy.model
            assert again != lost  # or vLLM's prefix cache would answer for the lost weights
            await server.driver.prune({1})
            assert service.models[1:] == [other.policy.model, again]
    assert service.models[1:] == []


async def test_a_server_that_sees_the_run_elsewhere(service, create, tmp_path):
    service.mounts = {"/mnt/run": str(tmp_path / "run")}
    async with started(create(tmp_path / "run", server_run_dir="/mnt/run")) as server:
        assert (await server.train(await a_batch(server))).policy.step == 1
        # Neither the path as we see it, nor another run's checkpoint of the same number, will do.
        for settings in ({}, {"server_run_dir": "/mnt/run"}):
            with pytest.raises(UsageError, match=r"set backend\.server_run_dir"):
                async with started(create(tmp_path / "second", **settings)):
                    pass


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ({"lora_routes": False}, {}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"max_rank": 1}, {}, "greater than max_lora_rank.*--max-lora-rank"),
        ({"mode": "raw_logits"}, {}, "logits in place of logprobs"),
        ({"key": "other"}, {}, "Set VLLM_API_KEY"),
        ({}, {"max_context": 100}, "--max-model-len 100"),
    ],
)
async def test_a_server_that_will_not_do_is_refused_at_the_start(
    create, llama, tmp_path, server, settings, message
):
    with LoraVllm(llama, **server) as service, pytest.raises(UsageError, match=message):
        async with started(create(tmp_path, url=service.url, **settings)):
            pass


async def test_the_wrong_server_is_refused_before_the_model_is_loaded(create, tmp_path):
    async def refused(url, message):
        with pytest.raises(UsageError, match=re.escape(message)):
            async with started(create(tmp_path, url=url)):
                pass

    with FakeVllm(models=["Other/Model"]) as other:
        await refused(other.origin, "serves Other/Model, but")
        await refused(f"{other.origin}/v2", "without a list of models")
    await refused(other.url, "did not answer")
    assert Checkpoints(tmp_path).steps() == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"command": ["vllm"]}, "Remove one of them"),
        ({"server_run_dir": "relative"}, "absolute path"),
        ({"url": None, "server_run_dir": "/mnt"}, "Give both"),
        ({"url": None, "command": ["no-such-vllm"]}, "Cannot find the program"),
        ({"url": None, "command": ["vllm", "--api_key=x", "--port", "1"]}, "--api-key, --port"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(create, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        create(tmp_path, **settings)


async def test_a_warm_start_is_served_as_the_next_step(create, tmp_path):
    batch = SupervisedBatch(supervised_turns("a", "b"), RATE)
    async with started(create(tmp_path)) as server:
        before = await server.turn(HELLO, temperature=0)
        assert await server.driver.turn_problems(batch.turns) == [None] * 4
        server.policy = (await server.driver.train_supervised([batch] * 2)).policy
        after = await server.turn(HELLO, temperature=0)
    assert server.policy.step == 1
    assert after.logprobs != before.logprobs
