"""Output schemas and other settings that shape a reply are captured, and replay sends them."""

import asyncio
import json

import openai
import pytest
from pydantic import BaseModel

from rftkit import rft_handler
from rftkit.config.loading import load_config
from rftkit.training.run import run as run_training
from rftkit_adapters.openai import wrap_client
from tests.adapters.callers import KEY, bedrock_client, user
from tests.adapters.test_capture import said
from tests.adapters.tool_loops import SCHEMA, SPECS
from tests.support.capturing import captured, flush, recorded, saved
from tests.support.fake_job_runtime import tool_call
from tests.support.fake_vllm import FakeVllm
from tests.support.training import ScriptedBackend

__all__ = ["captured"]

pytestmark = pytest.mark.filterwarnings("ignore:.*(Pydantic|Accessing the .model_)")


class Team(BaseModel):
    name: str


def test_langchains_other_entries_keep_their_own_callbacks(production, captured):
    from langchain_core.callbacks import UsageMetadataCallbackHandler
    from langchain_core.messages import HumanMessage
    from langchain_openai import ChatOpenAI

    from rftkit_adapters.langchain import wrap_model

    production.answer = lambda _: {"content": '{"name":"a"}'}
    model = wrap_model(ChatOpenAI(model="prod", base_url=production.url, api_key=KEY))
    usage = UsageMetadataCallbackHandler()

    @rft_handler
    def handler(payload):
        model.generate([[HumanMessage("generated")]], callbacks=[usage])
        model.batch(["batched"], {"callbacks": [usage]})
        return model.with_structured_output(Team).invoke("parsed", {"callbacks": [usage]})

    assert handler({}) == Team(name="a")
    assert usage.usage_metadata["prod"]["output_tokens"] == 3
    assert [said(each)[0][1] for each in saved(captured)] == ["generated", "batched", "parsed"]


async def test_strands_structured_output(production, captured):
    from strands.models.openai import OpenAIModel

    from rftkit_adapters.strands import wrap_model

    production.answer = lambda _: {"content": '{"name":"a"}'}
    options = {"base_url": production.url, "api_key": KEY}
    model = wrap_model(OpenAIModel(client_args=options, model_id="prod"))

    @rft_handler
    async def handler(payload):
        return [each async for each in model.structured_output(Team, user([{"text": "Hi"}]))]

    assert (await handler({}))[-1]["output"] == Team(name="a")
    assert said(*saved(captured)) == [("user", "Hi", []), ("assistant", '{"name":"a"}', [])]


def asks_for_a_team(name, url):
    """A function that asks for a `Team`, through one client's own way of doing that."""
    import anthropic
    import litellm
    from langchain_openai import ChatOpenAI
    from strands.models.openai import OpenAIModel

    from rftkit_adapters import anthropic as for_anthropic
    from rftkit_adapters import langchain, strands
    from rftkit_adapters.litellm import wrap_completion

    options = {"base_url": url, "api_key": KEY}
    asked = {"model": "prod", "messages": user("Hi")}
    client = wrap_client(openai.OpenAI(**options))

    async def through_strands():
        model = strands.wrap_model(OpenAIModel(client_args=options, model_id="prod"))
        return [each async for each in model.structured_output(Team, user([{"text": "Hi"}]))]

    schema = {"jsonSchema": {"schema": json.dumps(Team.model_json_schema())}}
    return {
        "chat": lambda: client.chat.completions.parse(**asked, response_format=Team),
        "responses": lambda: client.responses.parse(model="prod", input="Hi", text_format=Team),
        "messages": lambda: for_anthropic.wrap_client(
            anthropic.Anthropic(**options)
        ).messages.parse(**asked, max_tokens=9, output_format=Team),
        "converse": lambda: bedrock_client(url).converse(
            modelId="prod",
            messages=user([{"text": "Hi"}]),
            outputConfig={"textFormat": {"type": "json_schema", "structure": schema}},
        ),
        "litellm": lambda: wrap_completion(litellm.completion)(
            "openai/prod", user("Hi"), response_format=Team, **options
        ),
        "langchain": lambda: (
            langchain.wrap_model(ChatOpenAI(model="prod", **options))
            .with_structured_output(Team)
            .invoke("Hi")
        ),
        "strands": lambda: asyncio.run(through_strands()),
    }[name]


async def replayed(captured):
    """What the policy's server is sent when the one captured call is replayed."""
    flush()
    tasks = {"transcripts": str(captured), "validation_fraction": 0}
    train = {"steps": 1, "groups_per_step": 1, "group_size": 2}
    config = load_config({"model": "scripted", "tasks": tasks, "train": train})
    with FakeVllm() as vllm:
        await run_training(config, captured.parent / "run", ScriptedBackend(vllm), None)
    return vllm.requests[-1]


@pytest.mark.parametrize(
    "name", ["chat", "responses", "messages", "converse", "litellm", "langchain", "strands"]
)
async def test_an_output_schema_is_kept_and_replay_sends_it(name, production, captured):
    production.answer = lambda _: {"content": '{"name":"a"}'}
    ask = asks_for_a_team(name, production.url)
    await asyncio.to_thread(rft_handler(lambda _: ask()), {})

    sent = await replayed(captured)

    assert sent["response_format"]["json_schema"]["schema"]["required"] == ["name"]


async def test_converses_switches_are_kept_and_replay_sends_them(production, captured):
    production.answer = lambda _: tool_call("add", a=1)
    tools = [{"toolSpec": {**each, "inputSchema": {"json": SCHEMA}}} for each in SPECS]
    request = {
        "modelId": "prod",
        "messages": user([{"text": "Hi"}]),
        "toolConfig": {"tools": tools, "toolChoice": {"any": {}}},
        "inferenceConfig": {"stopSequences": ["END"]},
        "additionalModelRequestFields": {
            "thinking": {"type": "disabled"},
            "mcp_servers": [{"authorization_token": "k3y"}],
        },
    }
    rft_handler(lambda _: bedrock_client(production.url).converse(**request))({})

    sent = await replayed(captured)

    assert (sent["tool_choice"], sent["stop"]) == ("required", ["END"])
    assert sent["chat_template_kwargs"] == {"enable_thinking": False}
    assert "k3y" not in json.dumps(recorded(captured))
