"""The plain endpoint, with real clients and a scripted model."""

import threading

import aiohttp
import anthropic
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from rftkit.records import Sampling
from rftkit.runtime.http import delivery, listening
from rftkit.runtime.model.upstream import Upstream
from rftkit.runtime.rollouts import conversations
from rftkit.runtime.serve.endpoint import Endpoint
from tests.support.fake_vllm import FakeVllm, Reply, call
from tests.support.runtime import ADD, HELLO

KEY = "the-key"


@pytest.fixture
def vllm():
    with FakeVllm(models=["policy@0"], window=2000) as server:
        yield server


@pytest.fixture
async def url(vllm):
    endpoint = Endpoint("tuned", "policy@0", Upstream(vllm.url, None), KEY, Sampling(0.7, 0.9, 99))
    with listening.bind("127.0.0.1", 0) as bound:
        address = listening.url_of(bound, "127.0.0.1", tls=False)
        async with endpoint.serving(listening.Listener(bound, None)):
            yield address


@pytest.fixture
async def client(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


async def test_the_callers_sampling_values_win(client, vllm):
    own = {"temperature": 0, "top_p": 0.5, "max_tokens": 500, "seed": 7, "stop": ["x"]}
    for values in (own, {}, {}):
        reply = await client.chat.completions.create(model="gpt-4o", messages=HELLO, **values)
    assert (reply.model, reply.choices[0].message.content) == ("tuned", "Hello.")
    chosen, plain, again = vllm.requests
    assert {name: chosen[name] for name in own} == own
    assert (plain["temperature"], plain["top_p"], plain["max_tokens"]) == (0.7, 0.9, 99)
    assert plain["seed"] != again["seed"]


async def test_tool_calls_arrive_streamed_and_not(client, vllm):
    vllm.script(*[Reply(tool_calls=[call("add", a=1)])] * 2)
    asked = {"model": "any", "messages": HELLO, "tools": [ADD]}
    whole = await client.chat.completions.create(**asked)
    state = ChatCompletionStreamState()
    async for chunk in await client.chat.completions.create(**asked, stream=True):
        state.handle_chunk(chunk)
    streamed = state.get_final_completion()
    for [choice] in (whole.choices, streamed.choices):
        assert choice.finish_reason == "tool_calls"
        assert choice.message.tool_calls[0].function.arguments == '{"a": 1}'


async def test_the_other_apis_and_routes(client, url):
    assert (await client.responses.create(model="any", input="Hi")).output_text == "Hello."
    assert [model.id async for model in client.models.list()] == ["tuned"]
    assert (await client.models.retrieve("gpt-4o")).id == "tuned"
    async with anthropic.AsyncAnthropic(base_url=url, api_key=KEY) as claude:
        reply = await claude.messages.create(model="any", messages=HELLO, max_tokens=50)
        counted = await claude.messages.count_tokens(model="any", messages=HELLO)
    assert (reply.content[0].text, counted.input_tokens) == ("Hello.", reply.usage.input_tokens)


async def test_recent_replies_can_be_continued(client, vllm, monkeypatch):
    monkeypatch.setattr(conversations, "KEPT_BYTES", 200)
    first = await client.responses.create(model="any", input="Hi", instructions="Be brief.")
    second = await client.responses.create(model="any", input="Go", previous_response_id=first.id)
    assert [message["content"] for message in vllm.requests[1]["messages"]] == [
        "Hi",
        "Hello.",
        "Go",
    ]

    with pytest.raises(openai.BadRequestError, match="previous_response_not_found"):
        await client.responses.create(model="any", input="Go", previous_response_id=first.id)
    await client.responses.create(model="any", input="Go", previous_response_id=second.id)
    assert len(vllm.requests[2]["messages"]) == 5


async def test_only_health_is_open_without_the_key(client, url, vllm):
    with pytest.raises(openai.AuthenticationError, match="RFT_SERVE_API_KEY"):
        await client.with_options(api_key="other").chat.completions.create(model="", messages=HELLO)
    async with aiohttp.ClientSession(url) as session:
        statuses = [(await session.get(path)).status for path in ("/health", "/v1/models", "/x")]
    assert (statuses, vllm.requests) == ([200, 401, 401], [])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"temperature": 3}, "`temperature` is not valid"),
        ({"top_p": 0}, "`top_p` is not valid"),
        ({"n": 2}, "`n` is not supported"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "context_length_exceeded"),
    ],
)
async def test_a_bad_call_gets_400(client, values, message):
    with pytest.raises(openai.BadRequestError, match=message):
        await client.chat.completions.create(**{"model": "any", "messages": HELLO, **values})


async def test_a_stream_that_has_begun_ends_with_the_error(client, vllm, monkeypatch):
    monkeypatch.setattr(delivery, "HEARTBEAT_SECONDS", 0.01)
    gate = threading.Event()
    vllm.script(Reply("late", gate=gate, finish_reason="abort"))
    stream = await client.chat.completions.create(model="any", messages=HELLO, stream=True)
    gate.set()
    with pytest.raises(openai.APIError, match="broke off"):
        [chunk async for chunk in stream]
