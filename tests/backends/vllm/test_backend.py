"""The vllm backend against a stand-in with a real model behind it."""

import json
import re

import pytest
import torch

from rftkit import rft_handler
from rftkit.backends import BackendSettings, Checkpoints, LearnerSettings, vllm
from rftkit.chat.formats import FIRST_RELEASE, SECOND_RELEASE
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
from tests.backends.embedded.sampling.test_grammar import ANSWER, STRICT, TOOLS
from tests.chat.test_formats import OTHER_CONVENTION
from tests.runtime.test_model_server import wanting
from tests.support.backends import reply_of, served, supervised_turns
from tests.support.fake_lora_vllm import LoraVllm
from tests.support.fake_vllm import FakeVllm
from tests.support.real_templates import real_model
from tests.support.tiny_models import save_model
from tests.support.training import client, config_for

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


@pytest.fixture
def service(llama):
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

    @pytest.fixture
    def say(self, service):
        return service.script.append


def on(service, run_dir, learner=None):
    settings = BackendSettings(kind="vllm", url=service.url, device="cpu", threads=1)
    return vllm.create(service.base, settings, learner or LearnerSettings(), run_dir)


async def a_group(server, **fields):
    return [Member([await server.turn(HELLO, **fields)], reward) for reward in (0, 1, 3)]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.6},
        {"top_p": 0.7},
        {"tools": [ADD], "tool_choice": "required", "max_tokens": 50},
        {"response_format": {"type": "json_object"}},
    ],
)
async def test_it_makes_the_embedded_backends_update(create, llama, tmp_path, fields):
    learner = LearnerSettings(loss="ppo")
    async with started(create(tmp_path / "vllm", learner)) as server:
        torch.manual_seed(0)
        group = await a_group(server, **fields)
        update = await server.train([group])
    async with served(llama, tmp_path / "embedded", learner) as server:
        await server.train([group])

    assert update.metrics["logprob_gap_max"] < 1e-3
    assert same_weights(*(weights_of(tmp_path / run, 1) for run in ("vllm", "embedded")), 1e-3)


SHAPED = {"response_format": wanting(ANSWER)}
THOUGHT = "<think>\nHm.\n</think>\n\n"
NOTHING = '<tool_call>\n{"name": "plan_nothing", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "fields", "text", "rules"),
    [
        ("qwen3", SHAPED, f'{THOUGHT}{{"ok": true}}', "grammar unending grammar"),
        ("qwen3", {"tools": TOOLS, **SHAPED}, NOTHING, "grammar"),
        ("qwen3", {"tools": STRICT}, f"{THOUGHT}So: {NOTHING}!", "free free grammar free"),
        ("qwen3_5_think", SHAPED, 'Hm.</think>\n{"ok": true}', "unending grammar"),
        # Left to read the request, vLLM would hold both of these to a grammar of its own.
        ("qwen3", {"tools": TOOLS, "parallel_tool_calls": False}, f"So: {NOTHING}", "free"),
        ("glm4moe", {"tools": TOOLS}, "<tool_call>plan_nothing\n</tool_call>", "free"),
    ],
    ids=["thought and schema", "tools and schema", "strict", "begun thought", "one call", "GLM"],
)
async def test_the_learner_knows_the_mask_of_every_token(tmp_path, name, fields, text, rules):
    def rule_of(request):
        if "structured_outputs" in request:
            return "grammar"
        return "unending" if "logit_bias" in request else "free"

    with LoraVllm(real_model(name, tmp_path)) as service:
        async with started(on(service, tmp_path / "run")) as server:
            service.requests.clear()
            service.spoken.append(text)
            turn = await server.turn(HELLO, max_tokens=200, **fields)
            used = " ".join(map(rule_of, service.requests))
            other = await server.turn(HELLO, max_tokens=3, **fields)
            update = await server.train([[Member([turn], 1), Member([other], 0)]])

    assert service.words.decode(turn.token_ids[:-1]) == text
    assert used == rules
    assert update.metrics["logprob_gap_max"] < 1e-3


async def test_a_stop_text_ends_a_reply_however_many_there_are(service, create, tmp_path):
    async with started(create(tmp_path)) as server:
        service.spoken.append("one, two; three")
        turn = await server.turn(HELLO, max_tokens=99, stop=[*"1234", "o;"], top_logprobs=2)
    [choice] = turn.response["choices"]
    assert (reply_of(turn)["content"], choice["stop_reason"]) == ("one, tw", "o;")
    assert service.words.decode(turn.token_ids) == "one, two;"
    assert {len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]} == {2}


async def test_a_server_that_ignores_part_of_an_adapter_is_refused_with_its_layers(tmp_path):
    model = save_model(tmp_path / "model", "phi3")
    with LoraVllm(model) as service:
        async with started(on(service, tmp_path / "whole")):
            pass
        service.ignored = "qkv_proj"
        with pytest.raises(UsageError, match=r"as the learner does: self_attn\.qkv_proj\. "):
            async with started(on(service, tmp_path / "part")):
                pass
    assert service.models == [model]


async def test_a_server_with_other_weights_of_the_same_name_is_refused(create, llama, tmp_path):
    other = save_model(tmp_path / "elsewhere" / llama.rpartition("/")[2], hidden_size=64)
    with LoraVllm(other) as service, pytest.raises(UsageError, match="it has other weights"):
        service.add_adapter = lambda name, folder: service._networks.update(
            {name: service._networks[other]}
        )
        async with started(create(tmp_path, url=service.url)):
            pass


async def test_a_run_of_the_first_release_still_gives_its_tools_to_the_template(tmp_path):
    with LoraVllm(real_model("llama3_1", tmp_path)) as service:
        async with started(on(service, tmp_path / "run"), FIRST_RELEASE) as server:
            service.spoken.append(json.dumps({"name": "add", "parameters": {}}))
            turn = await server.turn(HELLO, tools=[ADD], max_tokens=99)
    as_vllm_did = service.words.apply_chat_template(HELLO, tools=[ADD], add_generation_prompt=True)
    assert turn.prompt_token_ids == as_vllm_did["input_ids"]
    assert reply_of(turn)["tool_calls"][0]["function"]["name"] == "add"


async def test_a_run_whose_calls_only_the_users_parser_could_read_is_refused(tmp_path):
    model = save_model(tmp_path / "model", template=OTHER_CONVENTION)
    with LoraVllm(model) as service, pytest.raises(UsageError, match="Your own vLLM parser"):
        async with started(on(service, tmp_path / "run"), SECOND_RELEASE):
            pass


async def test_a_template_that_drops_tools_gets_them_in_the_prompt(
    service, create, llama, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_API_KEY", key := "dummy-secret")
    service.key = key
    texts = ['<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>', "No."]
    config = config_for(tmp_path, "a", model=llama, train={"group_size": 2})
    folder = tmp_path / "run"

    @rft_handler
    async def adder(payload):
        service.spoken.append(texts.pop())
        reply = await client.chat.completions.create(model="m", messages=HELLO, tools=[ADD])
        return {"reward": float(bool(reply.choices[0].message.tool_calls))}

    [step] = (await run(config, folder, create(folder), adder)).steps

    assert (step.policy_step, step.reward_mean) == (1, 0.5)
    assert step.metrics["importance_ratio"] == pytest.approx(1, abs=1e-3)
    with Store.read(folder) as store:
        [turn] = store.trajectory(next(iter(store.rollouts())).id).turns
    assert '"name": "add"' in service.words.decode(turn.prompt_token_ids)
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files and not any(key.encode() in path.read_bytes() for path in files)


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
        ({"mode": "raw_logprobs"}, {}, "--logprobs-mode processed_logprobs"),
        ({"mode": "processed_logits"}, {}, "--logprobs-mode processed_logprobs"),
        ({"applies_grammars": False}, {}, "does not apply rftkit's grammars.*--reasoning-parser"),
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
