"""Production calls become transcripts, through every real client and framework."""

import asyncio
import json
import time

import openai
import pytest

from rftkit import capture_id, rft_handler, untrained
from rftkit.sdk import endpoints
from rftkit.transcripts.rollouts import from_trajectory
from rftkit_adapters.openai import wrap_client
from tests.adapters.callers import BUILDERS, HEADERS, KEY, bedrock_client, user
from tests.adapters.rollouts import run
from tests.adapters.tool_loops import LOOPS, SCHEMA, SPECS, SYSTEM
from tests.support.capturing import captured, flush, recorded, saved
from tests.support.fake_job_runtime import in_turn, tool_call
from tests.support.fake_vllm import Reply, call
from tests.support.runtime import running

__all__ = ["captured"]

pytestmark = pytest.mark.filterwarnings("ignore:.*(Pydantic|Accessing the .model_)")

TOOLS = [{"type": "function", "function": {**each, "parameters": SCHEMA}} for each in SPECS]


def said(transcript):
    """Each message's role, text and calls, without the ids."""
    return [
        (
            message["role"],
            message["content"] or "",
            [
                (each["function"]["name"], json.loads(each["function"]["arguments"]))
                for each in message.get("tool_calls", ())
            ],
        )
        for message in transcript.messages
    ]


def adds_then_answers(sent):
    """Production's model."""
    if any(message["role"] == "assistant" for message in sent.body["messages"]):
        return {"content": "It is 2."}
    return {**tool_call("add", a=1, b="é"), "content": "Adding."}


@pytest.mark.parametrize("name", BUILDERS)
def test_each_call_is_one_transcript_with_no_secret(name, production, captured):
    production.answer = lambda _: {"content": "from production"}
    ask, ask_async = BUILDERS[name](production.url)

    @rft_handler
    def handler(payload):
        with untrained():
            ask("a judge")
        return ask("whole"), capture_id()

    @rft_handler
    async def async_handler(payload):
        return await ask_async("streamed"), capture_id()

    ask("outside any handler")
    results = {"whole": handler({}), "streamed": asyncio.run(async_handler({}))}

    assert {reply for reply, _ in results.values()} == {"from production"}
    transcripts = saved(captured)
    assert {each.id: said(each) for each in transcripts} == {
        id_: [("user", prompt, []), ("assistant", "from production", [])]
        for prompt, (_, id_) in results.items()
    }
    assert all(each.model.endswith("prod") for each in transcripts)
    files = "".join(path.read_text() for path in captured.rglob("*.json"))
    assert not any(secret in files for secret in (KEY, *HEADERS, *HEADERS.values(), "127.0.0.1"))


def strands_loop(url, stream):
    from strands import Agent, tool
    from strands.models import BedrockModel

    from rftkit_adapters.strands import wrap_model

    @tool
    def add(a: int, b: str) -> str:
        """Can add."""
        return json.dumps({"sum": a + 1})

    model = wrap_model(BedrockModel(model_id="prod", endpoint_url=url, streaming=stream))
    return lambda text: Agent(model, tools=[add], system_prompt=SYSTEM, callback_handler=None)(text)


def langchain_loop(url, stream):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from rftkit_adapters.langchain import wrap_model

    def add(a: int, b: str) -> str:
        """Can add."""
        return json.dumps({"sum": a + 1})

    model = wrap_model(ChatOpenAI(model="prod", base_url=url, api_key=KEY, streaming=stream))
    agent = create_agent(model, [add], system_prompt=SYSTEM)
    return lambda text: agent.invoke({"messages": text})


def litellm_loop(url, stream):
    import litellm

    from rftkit_adapters.litellm import wrap_completion

    settings = {"model": "openai/prod", "api_base": url, "api_key": KEY}
    router = litellm.Router([{"model_name": "prod", "litellm_params": settings}])
    completion = wrap_completion(router.completion)

    def go(text):
        messages = [{"role": "system", "content": SYSTEM}, *user(text)]
        for _ in range(2):
            reply = completion("prod", messages, tools=TOOLS, stream=stream)
            reply = litellm.stream_chunk_builder(list(reply)) if stream else reply
            messages.append(message := reply.choices[0].message)
            for each in message.tool_calls or ():
                messages.append({"role": "tool", "tool_call_id": each.id, "content": '{"sum": 2}'})

    return go


EVERY_LOOP = LOOPS | {each.__name__: each for each in (strands_loop, langchain_loop, litellm_loop)}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", EVERY_LOOP)
async def test_a_tool_loop_is_saved_as_a_rollout_would_be(
    name, stream, production, captured, tmp_path
):
    def policy(request):
        answers = any(message["role"] == "assistant" for message in request["messages"])
        return "It is 2." if answers else Reply("Adding.", [call("add", a=1, b="é")])

    production.answer = adds_then_answers
    agent = EVERY_LOOP[name](production.url, stream)
    await asyncio.to_thread(rft_handler(lambda payload: agent("Sum it.")), {})
    async with running(tmp_path / "run") as harness:
        harness.vllm.respond = policy
        with endpoints.managed_by(harness.runtime.url):
            _, trajectory = await run(harness, lambda _: agent("Sum it.") and None)

    (ours,), (trained,) = saved(captured), from_trajectory(trajectory, None)
    assert said(ours) == said(trained)
    assert said(ours)[2] == ("assistant", "Adding.", [("add", {"a": 1, "b": "é"})])
    assert (ours.tools, ours.replies) == (trained.tools, [2, 4])
    (file,) = captured.rglob("*.json")
    assert file.read_text().count(SYSTEM) == 1


@pytest.fixture
async def provider(tmp_path):
    """The real runtime, playing a provider that has the Responses API."""
    async with running(tmp_path / "run") as harness:
        yield harness


@pytest.mark.parametrize("stream", [False, True])
async def test_responses_that_go_on_by_id_are_one_transcript(stream, captured, provider):
    url = provider.base_url(await provider.open())
    client = wrap_client(openai.AsyncOpenAI(base_url=url, api_key=KEY))
    replies = iter([Reply(None, [call("add", a=1)]), "It is 2."])
    provider.vllm.respond = lambda _: next(replies)
    same = {"model": "prod", "instructions": SYSTEM, "stream": stream}
    same["tools"] = [{"type": "function", **SPECS[0], "parameters": SCHEMA}]

    async def ask(**request):
        reply = await client.responses.create(**same, **request)
        return [event async for event in reply][-1].response if stream else reply

    @rft_handler
    async def handler(payload):
        first = await ask(input="Sum it.")
        result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "2"}
        await ask(input=[result], previous_response_id=first.id)

    await handler({})
    (transcript,) = saved(captured)
    assert said(transcript) == [
        ("system", SYSTEM, []),
        ("user", "Sum it.", []),
        ("assistant", "", [("add", {"a": 1})]),
        ("tool", "2", []),
        ("assistant", "It is 2.", []),
    ]
    assert transcript.replies == [2, 4]


@pytest.fixture
def client(production):
    return wrap_client(openai.OpenAI(base_url=production.url, api_key=KEY))


def test_a_hosted_tools_credentials_are_not_saved(client, captured):
    tool = {"type": "mcp", "server_url": "https://k3y@x", "headers": {"X": "k3y"}}
    request = {"input": "Hi", "tools": [{**tool, "authorization": "k3y"}]}
    rft_handler(lambda _: client.responses.create(**request, extra_body={"api_key": "k3y"}))({})
    flush()
    (file,) = captured.rglob("*.json")
    assert "k3y" not in file.read_text() and "hello" in file.read_text()


def test_a_stream_that_the_handler_returns_is_saved_once_it_is_read(client, captured):
    @rft_handler
    def handler(payload):
        return client.chat.completions.create(model="prod", messages=user("Hi"), stream=True)

    stream = handler({})
    time.sleep(0.1)
    assert isinstance(stream, openai.Stream) and not captured.exists()
    list(stream)
    assert said(*saved(captured))[-1] == ("assistant", "hello", [])


def test_a_retry_and_an_abandoned_stream_leave_no_trace(client, production, captured):
    production.fault = in_turn((500, "Lost", {"retry-after-ms": "1"}))

    @rft_handler
    def handler(payload):
        messages = user("Hi")
        client.chat.completions.create(model="prod", messages=messages)
        messages[0]["content"] = "changed afterwards"
        client.chat.completions.create(model="prod", messages=messages, stream=True).close()

    handler({})
    assert said(*saved(captured)) == [("user", "Hi", []), ("assistant", "hello", [])]


def test_a_wrapped_client_in_a_wrapped_model_is_saved_once(production, captured):
    from strands import Agent
    from strands.models.openai import OpenAIModel

    from rftkit_adapters.strands import wrap_model

    inner = wrap_client(openai.AsyncOpenAI(base_url=production.url, api_key=KEY))
    model = wrap_model(OpenAIModel(client=inner, model_id="prod"))
    rft_handler(lambda _: Agent(model, callback_handler=None)("Hi"))({})
    assert len(saved(captured)) == 1
    assert len(recorded(captured)) == 1


def test_a_deliberate_repeat_is_saved_twice(client, captured):
    def ask():
        client.chat.completions.create(model="prod", messages=user("Hi"))

    rft_handler(lambda _: [ask(), ask()])({})
    assert len(saved(captured)) == len(recorded(captured)) == 2


def test_a_call_that_a_callback_makes_hides_no_other(client, production, captured):
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_openai import ChatOpenAI

    from rftkit_adapters.langchain import wrap_model

    class Guard(BaseCallbackHandler):
        def on_llm_end(self, *args, **kwargs):
            client.chat.completions.create(model="guard", messages=user("Is it safe?"))

    model = wrap_model(ChatOpenAI(model="prod", base_url=production.url, api_key=KEY))
    rft_handler(lambda _: model.invoke("Hi", {"callbacks": [Guard()]}))({})
    assert [each["model"] for each in recorded(captured)] == ["prod", "guard"]


@pytest.mark.parametrize("framework", ["strands", "langchain"])
def test_a_tool_result_that_is_only_flagged_as_failed_is_known_to_be(
    framework, production, captured
):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    from rftkit_adapters import langchain, strands

    @tool
    def add(a: int, b: str) -> dict:
        """Can add."""
        return {"status": "error", "content": [{"text": "Too large."}]}

    @rft_handler
    def handler(options):
        if framework == "strands":
            model = strands.wrap_model(OpenAIModel(client_args=options, model_id="prod"))
            return Agent(model, tools=[add], callback_handler=None)("Sum it.")
        model = langchain.wrap_model(ChatOpenAI(model="prod", **options)).bind_tools(TOOLS)
        result = ToolMessage("Too large.", tool_call_id="call_1", status="error")
        return model.invoke(["Sum it.", model.invoke("Sum it."), result])

    production.answer = adds_then_answers
    handler({"base_url": production.url, "api_key": KEY})

    (transcript,) = saved(captured, lambda _: None)
    assert (len(transcript.messages), transcript.replies) == (4, [3])


def test_a_call_of_a_tool_that_was_not_offered_is_not_learned(client, production, captured):
    def ask(payload):
        client.chat.completions.create(model="prod", messages=user(payload), tools=TOOLS)

    for name in ("add", "subtract"):
        production.answer = lambda _, name=name: tool_call(name, a=1)
        rft_handler(ask)(name)

    assert [said(each)[0][1] for each in saved(captured, lambda _: None)] == ["add"]


@pytest.mark.parametrize(
    ("given", "sent"),
    [("any", "required"), ("add", {"type": "function", "function": {"name": "add"}})],
)
def test_another_langchain_models_tool_choice_is_kept_in_chats_words(given, sent, captured):
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage

    from rftkit_adapters.langchain import wrap_model

    calls = [{"id": "c", "name": "add", "args": {"a": 1}}]
    reply = AIMessage("", tool_calls=calls, response_metadata={"finish_reason": "STOP"})
    model = wrap_model(GenericFakeChatModel(messages=iter([reply])))

    rft_handler(lambda _: model.invoke("Hi", tools=TOOLS, tool_choice=given))({})

    assert [each.options for each in saved(captured)] == [{"tool_choice": sent}]


@pytest.mark.parametrize("name", ["converse_stream", "invoke_model_with_response_stream"])
def test_a_stream_that_is_left_at_its_start_costs_no_other_reply(name, production, captured):
    client = bedrock_client(production.url)
    body = json.dumps({"anthropic_version": "1", "messages": user("Ho")})
    request = {"body": body} if "invoke" in name else {"messages": user([{"text": "Ho"}])}

    @rft_handler
    def handler(payload):
        client.converse(modelId="prod", messages=user([{"text": "Hi"}]))
        reply = getattr(client, name)(modelId="prod", **request)
        next(iter(reply.get("stream") or reply["body"]))

    handler({})
    assert said(*saved(captured, lambda _: None)) == [
        ("user", "Hi", []),
        ("assistant", "hello", []),
    ]
