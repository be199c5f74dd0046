"""Runs under openai 2 and 3, so it imports no other framework."""

import asyncio
import gc
import warnings

import openai
import pytest
from pydantic import BaseModel

from rftkit import emit_reward, rft_handler
from rftkit.errors import UsageError
from rftkit_adapters import _clients
from rftkit_adapters.openai import wrap_client
from tests.adapters.callers import KEY, user
from tests.support.fake_job_runtime import in_turn


class Team(BaseModel):
    name: str


@pytest.fixture
def client(production):
    return wrap_client(openai.OpenAI(base_url=production.url, api_key=KEY))


@pytest.fixture
def async_client(production):
    return wrap_client(openai.AsyncOpenAI(base_url=production.url, api_key=KEY))


def chat(client, **more):
    return client.chat.completions.create(model="prod", messages=user("hi"), **more)


def during_rollout(service, work, **payload):
    return rft_handler(lambda _: [work()])(service.payload(**payload))[0]


def test_the_original_client_is_left_alone(service, production):
    original = openai.OpenAI(base_url=production.url, api_key=KEY)
    chat(original)
    wrapped = wrap_client(original)

    during_rollout(service, lambda: (chat(original), chat(wrapped)))

    assert (len(production.calls), len(service.model_calls)) == (2, 1)
    assert isinstance(wrapped, openai.OpenAI)
    assert wrap_client(wrapped) is wrapped


def test_production_requests_are_identical(production):
    original = openai.OpenAI(base_url=production.url, api_key=KEY, organization="org")

    for each in (original, wrap_client(original)):
        chat(each, seed=1, extra_headers={"X-Mine": "1"})

    plain, wrapped = production.calls
    assert (plain.path, plain.headers, plain.body) == (wrapped.path, wrapped.headers, wrapped.body)


def with_raw_response(client):
    return chat_options(client.chat.completions.with_raw_response.create).parse()


def with_streaming_response(client):
    with chat_options(client.chat.completions.with_streaming_response.create) as response:
        return response.parse()


def stream_helper(client):
    with chat_options(client.chat.completions.stream) as stream:
        return stream.get_final_completion()


def chat_options(method, **more):
    return method(model="prod", messages=user("hi"), **more)


@pytest.mark.parametrize(
    "call",
    [
        with_raw_response,
        with_streaming_response,
        stream_helper,
        lambda client: chat(client.with_options(timeout=30)),
        lambda client: chat_options(client.chat.completions.parse, response_format=Team),
    ],
)
def test_every_way_of_calling_is_a_turn(call, client, service, production):
    service.answer = lambda _: {"content": '{"name": "cards"}'}

    reply, _ = during_rollout(service, lambda: (call(client), emit_reward(1)))

    assert reply.choices[0].message.content == '{"name": "cards"}'
    assert service.reports()[-1]["TurnRewards"] == {reply.id: 1}
    assert production.calls == []


def test_the_responses_api_is_redirected(client, service):
    # The service's own reply is built by the trainer's code, and this also runs with the SDK alone.
    part = {"type": "output_text", "text": "hello", "annotations": []}
    service.raw_reply = {"output": [{"type": "message", "role": "assistant", "content": [part]}]}

    reply = during_rollout(
        service,
        lambda: client.responses.create(model="prod", input="hi"),
        inferenceParams={"maxTokens": 7},
    )

    assert reply.output_text == "hello"
    (call,) = service.model_calls
    assert (call.path, call.body["max_output_tokens"]) == ("/v1/responses", 7)


def test_embeddings_stay_with_the_provider(client, service, production):
    during_rollout(service, lambda: client.embeddings.create(model="e", input="hi"))

    assert service.model_calls == []
    assert production.calls[0].headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("own", "limit"),
    [({}, 64), ({"max_tokens": 8}, 8), ({"max_completion_tokens": 8}, 8), ({"max_tokens": 99}, 64)],
)
def test_the_run_sets_sampling(own, limit, client, service):
    hard_coded = {"temperature": 0.6, "seed": 1, "stop": ["."], "extra_body": {"top_p": 0.8}}

    during_rollout(
        service,
        lambda: chat(client, **hard_coded, **own),
        inferenceParams={"temperature": 0, "topP": 1, "maxTokens": 64},
        model_name="policy",
    )

    expected = {"temperature": 0, "top_p": 1, "max_tokens": limit, "stop": ["."]}
    assert service.model_calls[0].body == {"model": "policy", "messages": user("hi"), **expected}


def test_secrets_in_hooks_queries_and_bodies_stay_home(service, production):
    def sign(request):
        request.headers["X-Signature"] = "production-signature"

    http = openai.DefaultHttpxClient(event_hooks={"request": [sign]}, cookies={"c": "production"})
    client = wrap_client(openai.OpenAI(base_url=production.url, api_key=KEY, http_client=http))
    extras = {
        "extra_headers": {"Authorization": "Bearer production"},
        "extra_query": {"key": "production"},
        "extra_body": {"api_key": "production"},
    }

    during_rollout(service, lambda: chat(client, **extras))

    assert "production" not in repr(service.model_calls)


def test_the_clients_retries_apply(client, service):
    service.fault = in_turn((500, "busy"))

    with pytest.raises(openai.InternalServerError):
        during_rollout(service, lambda: chat(client.with_options(max_retries=0)))

    assert len(service.model_calls) == 1


async def test_parallel_branches_reward_their_own_turns(async_client, service):
    both_answered = asyncio.Semaphore(0)
    expected = {}

    async def branch(value):
        expected[(await chat(async_client)).id] = value
        if len(expected) == 3:
            both_answered.release()
        async with both_answered:
            emit_reward(value)

    @rft_handler
    async def handler(payload):
        expected[(await chat(async_client)).id] = 5
        emit_reward(5)
        await asyncio.gather(branch(1), branch(2))

    await handler(service.payload())

    assert service.reports()[-1] == {"Rewards": [0.0], "TurnRewards": expected}


def test_short_lived_event_loops_leave_nothing_open(async_client, service):
    @rft_handler
    async def handler(payload):
        await chat(async_client)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        before = set(_clients._by_loop)
        for number in range(5):
            asyncio.run(handler(service.payload(f"r{number}")))
        gc.collect()

    assert len(service.model_calls) == 5
    assert set(_clients._by_loop) <= before
    assert not [warning for warning in caught if str(service.server_port) in str(warning.message)]


def test_another_kind_of_client_is_refused():
    with pytest.raises(UsageError, match="OpenAI or AsyncOpenAI client, not str"):
        wrap_client("gpt")
