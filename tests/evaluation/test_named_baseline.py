"""A model with no token ids, measured through real LiteLLM and the same agent."""

import pytest

from rftkit import rft_handler
from rftkit.errors import RunError, UsageError
from rftkit.evaluation.comparison import evaluate
from rftkit.rollouts.outside import outside_model
from tests.support.agents import TOOLS, graded
from tests.support.fake_llm import COMPLETION_TOKENS, Error, FakeLLM
from tests.support.fake_vllm import FakeVllm, Reply, call
from tests.support.training import ask, client, config_for


async def against(folder, backend, handler, url, key=None):
    config = config_for(folder, validation="xyz", agent={"retries": 0})
    baseline = outside_model("openai/big", url, key)
    return await evaluate(
        config, None, outside=baseline, agent=handler, backends=lambda *_: backend
    )


async def test_a_named_model_is_measured_beside_the_base(tmp_path, backend, vllm, monkeypatch):
    @rft_handler
    async def agent(payload):
        messages = [{"role": "user", "content": payload["prompt"]}]
        reply = await client.chat.completions.create(model="prod", messages=messages)
        return {"reward": reply.usage.completion_tokens}

    monkeypatch.setenv("BIG_KEY", "secret")
    with FakeLLM() as llm:
        llm.always = "Hi."
        card = await against(tmp_path, backend, agent, llm.url, "BIG_KEY")
    assert [(score.name, score.reward.mean) for score in card.models] == [
        ("base", len("Hello.") + 1),
        ("production", COMPLETION_TOKENS),
    ]
    assert "openai/big is better than the base model" in str(card)
    assert "at temperature 0, or for production at the agent's own." in str(card)
    assert (len(vllm.requests), llm.keys, backend.batches) == (3, ["secret"] * 3, [])
    assert set(llm.requests[0]) == {"model", "messages"}


async def test_its_tool_calls_reach_the_agent(tmp_path, backend):
    @rft_handler
    async def agent(payload):
        calls = (await ask(payload["prompt"], tools=TOOLS)).message.tool_calls
        return {"reward": float(bool(calls) and calls[0].function.arguments == '{"a": 1}')}

    with FakeVllm(lambda request: Reply(tool_calls=[call("add", a=1)])) as server:
        card = await against(tmp_path, backend, agent, server.url)
    assert card.models[1].difference.mean == 1


async def test_a_refused_key_is_an_error_and_not_a_score(tmp_path, backend):
    with FakeLLM() as llm:
        llm.always = Error(401, "bad key")
        with pytest.raises(RunError, match=r"(?s)No rollout of openai/big finished.*bad key"):
            await against(tmp_path, backend, graded(len), llm.url)


def test_a_name_without_a_provider_is_explained():
    with pytest.raises(UsageError, match="--model openai/mine"):
        outside_model("mine", None, None)
