"""The SDK and the adapters against the real runtime, before a scripted model."""

import asyncio
import math

import openai
import pytest

from rftkit import emit_reward
from rftkit.records import Cause, Status
from rftkit.runtime.options import RequestOptions
from rftkit_adapters.openai import wrap_client
from tests.adapters.callers import BUILDERS, KEY, user
from tests.adapters.rollouts import run

pytestmark = pytest.mark.filterwarnings("ignore:.*(Pydantic|Accessing the .model_)")


@pytest.mark.parametrize("name", BUILDERS)
async def test_turns_and_their_rewards_are_recorded(name, harness, production):
    ask, ask_async = BUILDERS[name](production.url)

    def handler(payload):
        assert ask("first") == "Hello."
        emit_reward(0.25)
        assert asyncio.run(ask_async("second")) == "Hello."
        emit_reward(0.5)
        ask("third")
        return 1

    _, trajectory = await run(harness, handler)

    assert (len(trajectory.turns), trajectory.rollout.rewards) == (3, [0.25, 0.5, 1])
    assert production.calls == []


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_agents_sdk_on_its_default_api(streamed, harness, production):
    from agents import Agent, OpenAIResponsesModel, Runner

    client = wrap_client(openai.AsyncOpenAI(base_url=production.url, api_key=KEY))
    agent = Agent("agent", model=OpenAIResponsesModel("prod", client))

    async def ask():
        if not streamed:
            return (await Runner.run(agent, "hi")).final_output
        result = Runner.run_streamed(agent, "hi")
        async for _ in result.stream_events():
            pass
        return result.final_output

    def handler(payload):
        assert asyncio.run(ask()) == "Hello."
        emit_reward(0.25)
        asyncio.run(ask())

    _, trajectory = await run(harness, handler)

    assert trajectory.rollout.rewards == [0.25, 0]


@pytest.mark.parametrize(
    ("result", "cause"),
    [(math.nan, Cause.INVALID_REWARD), ({"status": "error"}, Cause.AGENT_ERROR)],
)
async def test_a_failure_keeps_its_cause(result, cause, harness):
    _, trajectory = await run(harness, lambda payload: result)

    rollout = trajectory.rollout
    assert (rollout.status, rollout.failure.cause, rollout.rewards) == (Status.FAILED, cause, None)


async def test_the_runtime_is_told_which_model_the_agent_asked_for(harness, monkeypatch):
    parse, read = RequestOptions.parse, []
    monkeypatch.setattr(
        RequestOptions, "parse", lambda *args: read.append(parse(*args)) or read[-1]
    )
    client = wrap_client(openai.OpenAI(base_url=harness.vllm.url, api_key=KEY))

    await run(harness, lambda _: client.chat.completions.create(model="é:1", messages=user("Hi")))

    assert (read[0].model, harness.vllm.requests[0]["model"]) == ("é:1", "policy@3")


async def test_a_closed_rollout_is_skipped(harness, production):
    ask, _ = BUILDERS["strands_openai"](production.url)
    live = await harness.open()
    await harness.complete(live, Status="failed")

    result, _ = await run(harness, lambda payload: ask("late"), live)

    assert result["status"] == "skipped"
