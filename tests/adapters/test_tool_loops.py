"""A tool loop through each provider's client, before the real runtime and a scripted model."""

import json
import random
from contextlib import suppress

import openai
import pytest

from rftkit import rft_handler
from rftkit.errors import RftError
from rftkit_adapters.bedrock import wrap_client
from rftkit_adapters.openai import wrap_client as wrap_openai
from tests.adapters.callers import KEY, bedrock_client
from tests.adapters.rollouts import run
from tests.adapters.tool_loops import LOOPS
from tests.support.fake_vllm import Reply, call, decode
from tests.support.training import rewards_of, run_with

ANSWER = "It is 2,\u2028or 3."


def model(request):
    """Thinks and calls both tools, calls one more, and answers. Tools may be in the prompt."""
    turn = sum(message["role"] == "assistant" for message in request["messages"])
    if turn == 2:
        return ANSWER
    made = [("add", {"a": 1, "b": "é"}), ("divide", {"a": 0})] if turn == 0 else [("add", {"a": 2})]
    text, thought = ("Both.", "Hm.") if turn == 0 else ("", None)
    if "tools" in request:
        return Reply(text or None, [call(name, **given) for name, given in made], thought)
    calls = (json.dumps({"name": name, "arguments": given}) for name, given in made)
    return Reply(text + "".join(f"<tool_call>{each}</tool_call>" for each in calls), [], thought)


def shown(turn):
    """What the fake's template leaves out of the prompt, and a real one may not."""
    return [message.get("reasoning") for message in turn.request["messages"]]


@pytest.mark.parametrize("native_tools", [True, False])
async def test_every_client_gives_the_same_prompt_ids(harness, production, native_tools, caplog):
    harness.vllm.respond, harness.vllm.native_tools = model, native_tools
    prompts = {}
    for name, build in LOOPS.items():
        for stream in (False, True):
            agent = build(production.url, stream)
            result, trajectory = await run(harness, lambda _, go=agent: {"answer": go("Sum it.")})
            assert result == {"answer": ANSWER}, name
            prompts[name, stream] = [(t.prompt_token_ids, shown(t)) for t in trajectory.turns]

    _, _, (last, thoughts) = expected = prompts["openai_chat", False]
    assert prompts == dict.fromkeys(prompts, expected)
    assert "Error: Not by zero." in decode(last) and "Hm." in thoughts
    assert production.calls == [] and not caplog.messages


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["converse", "anthropic_sync"])
async def test_a_tool_loop_trains(name, stream, production, vllm, backend, tmp_path):
    vllm.respond, agent = model, LOOPS[name](production.url, stream)

    @rft_handler
    def handler(payload):
        return {"reward": (agent(payload["prompt"]) == ANSWER) + random.random()}

    await run_with(tmp_path, backend, handler)

    [[group]] = backend.batches
    assert [len(member.turns) for member in group] == [3] * 4
    assert min(*rewards_of([group])) >= 1
    trained = sorted(list(turn.token_ids) for member in group for turn in member.turns)
    assert trained == sorted(reply["choices"][0]["token_ids"] for reply in vllm.replies)
    assert production.calls == []


async def test_a_refusal_that_the_agent_hides_stops_the_run_by_name(production, backend, tmp_path):
    client = bedrock_client(production.url)

    @rft_handler
    def handler(payload):
        with suppress(client.exceptions.ClientError):
            client.converse(modelId="prod", guardrailConfig={"guardrailIdentifier": "abc"})
        return {"reward": 0}

    with pytest.raises(RftError, match="`guardrailConfig` is not supported"):
        await run_with(tmp_path, backend, handler)


@pytest.mark.parametrize("streaming", [False, True])
async def test_strands_own_bedrock_model_takes_a_wrapped_client(harness, production, streaming):
    from strands import Agent, tool
    from strands.models import BedrockModel

    @tool
    def add(a: int, b: str = "") -> int:
        """Adds one."""
        return a + 1

    harness.vllm.respond = model
    bedrock = BedrockModel(endpoint_url=production.url, streaming=streaming)
    bedrock.client = wrap_client(bedrock.client)

    def handler(payload):
        return {"answer": str(Agent(bedrock, tools=[add], callback_handler=None)("Sum it."))}

    result, trajectory = await run(harness, handler)

    assert result["answer"].strip() == ANSWER
    results = [m["content"] for m in trajectory.turns[2].request["messages"] if m["role"] == "tool"]
    assert results == ["2", "Error: Unknown tool: divide", "3"]
    assert production.calls == []


@pytest.mark.parametrize("stream", [False, True])
async def test_the_agents_sdk_may_send_an_id_for_its_history(harness, production, stream):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool

    @function_tool
    def add(a: int) -> int:
        """Adds one."""
        return a + 1

    client = wrap_openai(openai.AsyncOpenAI(base_url=production.url, api_key=KEY))
    agent = Agent("a", instructions="Add.", tools=[add], model=OpenAIResponsesModel("p", client))

    async def ask(**options):
        harness.vllm.script(
            Reply(None, [call("add", a=1)]), Reply("More.", [call("add", a=2)]), "3"
        )
        if not stream:
            return await Runner.run(agent, "Sum it.", **options)
        result = Runner.run_streamed(agent, "Sum it.", **options)
        async for _ in result.stream_events():
            pass
        return result

    async def handler(payload):
        await ask()
        result = await ask(auto_previous_response_id=True)
        await Runner.run(agent, "Thanks.", previous_response_id=result.last_response_id)

    _, trajectory = await run(harness, handler)

    prompts = [decode(turn.prompt_token_ids) for turn in trajectory.turns]
    assert prompts[3:6] == prompts[:3]
    assert prompts[6] == f"{prompts[5]}3<user>Thanks.<assistant>"
