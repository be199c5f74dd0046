"""Which calls and replies are handed over, and how routing is switched on."""

import json
import logging
import socket
import threading

import openai
import pydantic
import pytest

from rftkit import rft_handler, untrained
from rftkit.errors import UsageError
from rftkit.runtime.apis import responses
from rftkit.sdk.routing import route, server
from rftkit_adapters.openai import wrap_client
from tests.adapters.callers import KEY, bedrock_client, user
from tests.support.capturing import recorded
from tests.support.fake_vllm import Error, Reply, call
from tests.support.routing import sure

pytestmark = pytest.mark.filterwarnings("ignore:.*(Pydantic|Accessing the .model_)")

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]}
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


class Team(pydantic.BaseModel):
    number: int


@pytest.fixture
def client(production, small):
    return wrap_client(openai.OpenAI(base_url=production.url, api_key=KEY))


@pytest.fixture
def ask(client):
    @rft_handler
    def ask(payload):
        request = {"model": "prod", "messages": user("Hi."), **payload}
        return client.chat.completions.create(**request).choices[0].message

    return ask


def reasons(folder):
    return [each["route"]["handed_over"] for each in recorded(folder)]


@pytest.mark.parametrize(
    ("fields", "reply", "reason"),
    [
        ({}, sure(0.9, "Cut", finish_reason="length"), "cut_off"),
        ({}, sure(0.9, " \n"), "malformed"),
        ({}, sure(0.9, "<think>Hm.</think>Yes."), "malformed"),
        ({}, sure(0.9, tool_calls=[call("add", a=1)]), "malformed"),
        (TOOLS, sure(0.9, tool_calls=[call("subtract", a=1)]), "malformed"),
        (TOOLS, sure(0.9, tool_calls=[call("add", '{"a": ')]), "malformed"),
        (TOOLS, sure(0.9, tool_calls=[call("add", b=1)]), "malformed"),
        (TOOLS, sure(0.9, '<tool_call>{"name": "add", "argu'), "malformed"),
        (TOOLS, sure(0.9, '<tool_call>{"name": "add", "arguments": {}}</tool_call>'), "malformed"),
        (TOOLS | {"tool_choice": "required"}, sure(0.9, "No."), "malformed"),
        ({"response_format": {"type": "json_object"}}, sure(0.9, "No."), "malformed"),
        ({}, Error(400, "Too long."), "refused"),
        ({}, Error(401, "Who?"), "error"),
        ({}, Reply("Yes.", edit=lambda body: body["choices"][0].pop("logprobs")), "no_logprobs"),
        ({"messages": user(IMAGE)}, None, "unsupported"),
        ({"n": 2}, None, "unsupported"),
        ({"logprobs": True}, None, "unsupported"),
        ({"web_search_options": {}}, None, "unsupported"),
        ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, None, "unsupported"),
    ],
)
def test_what_is_handed_over(ask, small, captured, fields, reply, reason):
    small.script(reply)
    assert ask(fields).content == "hello"
    assert (reasons(captured), len(small.requests)) == ([reason], int(reply is not None))


def test_a_kept_call_has_what_any_provider_takes_back(ask, small):
    small.script(sure(0.9, "\n", tool_calls=[call("add", a=1)], reasoning="Hm."))
    message = ask(TOOLS | {"extra_body": {"api_key": KEY}, "user": "someone"})
    assert (message.content, message.model_extra) == (None, {})
    assert message.tool_calls[0].id.isalnum() and len(message.tool_calls[0].id) == 9
    assert sorted(small.requests[0]) == ["logprobs", "messages", "model", "temperature", "tools"]


def test_with_no_threshold_only_failures_fall_back(ask, small, monkeypatch):
    monkeypatch.delenv(route.CONFIDENCE)
    small.script("Any reply.", Error(500))
    assert [ask({}).content for _ in range(2)] == ["Any reply.", "hello"]


def test_only_a_fault_keeps_the_rest_of_a_call_with_production(ask, small, captured):
    small.script(sure(0.1, "No."), sure(0.9, "Yes."), Error(500))
    rft_handler(lambda payload: [ask({}) for _ in range(4)])({})
    assert reasons(captured) == ["unsure", None, "error", "stayed"]


def test_a_server_that_is_down_is_skipped_and_then_tried_again(ask, small, captured, caplog):
    small.script(*[Error(503)] * server.FAILURES_IN_A_ROW)
    assert {ask({}).content for _ in range(6)} == {"hello"}
    assert reasons(captured) == ["error"] * 3 + ["skipped"] * 3
    assert caplog.text.count("is failing: it answered 503") == 1
    server.shared_server(route.route_in_environment())._skipped_until = 0
    assert [ask({}).content for _ in range(2)] == ["from small"] * 2


def test_a_reply_that_trickles_in_meets_the_deadline(ask, captured, monkeypatch):
    done = threading.Event()

    def trickle(listener):
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n")
            while not done.wait(0.01):
                connection.sendall(b" ")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, args=(listener,), daemon=True).start()
        monkeypatch.setenv(route.URL, f"http://127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv(route.TIMEOUT, "0.1")
        assert ask({}).content == "hello"
        done.set()
    assert reasons(captured) == ["slow"]


def test_the_share_is_drawn_for_each_call_of_the_handler(ask, monkeypatch):
    monkeypatch.setenv(route.SHARE, "0.5")
    twice = rft_handler(lambda payload: (ask({}).content, ask({}).content))
    assert {twice({}) for _ in range(40)} == {("from small",) * 2, ("hello",) * 2}
    monkeypatch.setenv(route.SHARE, "0")
    assert ask({}).content == "hello"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (route.CONFIDENCE, "90"),
        (route.CONFIDENCE, "nan"),
        (route.SHARE, "10%"),
        (route.TIMEOUT, "0"),
        (route.URL, "127.0.0.1:8000"),
        (route.URL, "http://user:hunter2@127.0.0.1/v1"),
        (route.KEY, "two\nlines"),
    ],
)
def test_a_bad_setting_is_named_once_and_routes_nothing(ask, name, value, monkeypatch, caplog):
    monkeypatch.setenv(name, value)
    assert [ask({}).content for _ in range(2)] == ["hello"] * 2
    (error,) = [each.getMessage() for each in caplog.records if each.levelno == logging.ERROR]
    assert error.startswith(name) and "hunter2" not in error


def test_only_a_handlers_own_production_calls_are_routed(client, ask, small, service):
    def untrained_call(payload):
        with untrained():
            return ask({}).content

    outside = client.chat.completions.create(model="prod", messages=user("Hi."))
    assert outside.choices[0].message.content == rft_handler(untrained_call)({}) == "hello"
    for answered_by in ("policy", "production"):
        payload = service.payload(answered_by)
        payload["metadata"]["answered_by"] = answered_by
        rft_handler(lambda payload: {"text": ask({}).content})(payload)
    assert small.requests == []


def test_a_payload_cannot_name_the_small_models_server(ask, small, production):
    metadata = {"rolloutId": "r.s", "answered_by": "cascade", "endpoint": production.url}
    with pytest.raises(UsageError, match="does not trust"):
        ask({"metadata": metadata})
    assert production.calls == small.requests == []


def test_a_reply_that_the_agents_class_refuses_is_handed_over(client, small, production, captured):
    @rft_handler
    def parse(payload):
        request = {"model": "prod", "messages": user("Hi."), "response_format": Team}
        return client.chat.completions.parse(**request).choices[0].message.parsed.number

    production.answer = lambda call: {"content": '{"number": 2}'}
    small.script(sure(0.9, '{"number": 1}'), sure(0.9, '{"number": "one"}'))
    assert [parse({}), parse({})] == [1, 2]
    assert reasons(captured) == [None, "malformed"]


@pytest.mark.parametrize("stream", [False, True])
def test_responses_that_are_not_stored_get_the_prompt_of_training(client, small, stream):
    request = {
        "model": "prod",
        "instructions": "Add.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "1"}]},
            {"role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a": 1}'},
            {"type": "function_call_output", "call_id": "c", "output": "2"},
        ],
        "tools": [
            {"type": "function", "name": "add", "parameters": SCHEMA, "output_schema": SCHEMA},
            {"type": "function", "name": "wait", "strict": False},
        ],
        "tool_choice": {"type": "function", "name": "add"},
        "store": False,
    }

    @rft_handler
    def respond(payload):
        if not stream:
            return client.responses.create(**request)
        with client.responses.stream(**request) as events:
            return events.get_final_response()

    small.script(sure(0.9, tool_calls=[call("add", a=2)]))
    assert json.loads(respond({}).output[0].arguments) == {"a": 2}
    trained = responses.parse(request)
    assert small.requests[0]["messages"] == trained.messages
    assert small.requests[0] | trained.options == small.requests[0]


def test_a_response_that_the_agent_could_go_on_from_is_productions(client, small, captured):
    reply = rft_handler(lambda payload: client.responses.create(model="prod", input="Hi."))({})
    assert (reply.output_text, reasons(captured), small.requests) == ("hello", ["unsupported"], [])


def test_anthropics_client_keeps_an_iterator_for_production(small, production):
    import anthropic

    from rftkit_adapters.anthropic import wrap_client

    client = wrap_client(anthropic.Anthropic(base_url=production.url, api_key=KEY))
    request = {"model": "prod", "max_tokens": 9, "messages": iter(user("Hi."))}
    small.respond = lambda request: sure(0.1, "No.")
    rft_handler(lambda payload: client.messages.create(**request))({})
    assert production.calls[0].body["messages"] == user("Hi.")


def test_a_wrapped_client_inside_a_wrapped_model_offers_a_call_once(small, production, captured):
    from strands.models.openai import OpenAIModel

    from tests.adapters.callers import strands_callers

    inner = wrap_client(openai.AsyncOpenAI(base_url=production.url, api_key=KEY))
    ask, _ = strands_callers(OpenAIModel(client=inner, model_id="prod"))
    small.respond = lambda request: sure(0.1, "No.")
    assert rft_handler(ask)("Hi.") == "hello"
    assert (len(small.requests), reasons(captured)) == (1, ["unsure"])


def test_a_guardrail_is_never_bypassed(small, production):
    from strands.models import BedrockModel

    from tests.adapters.callers import strands_callers

    guardrail = {"guardrailIdentifier": "g", "guardrailVersion": "1"}
    messages = [{"role": "user", "content": [{"text": "Hi."}]}]
    request = {"modelId": "prod", "messages": messages, "guardrailConfig": guardrail}
    rft_handler(lambda payload: bedrock_client(production.url).converse(**request))({})
    model = BedrockModel(
        model_id="prod", endpoint_url=production.url, guardrail_id="g", guardrail_version="1"
    )
    assert rft_handler(strands_callers(model)[0])("Hi.") == "hello"
    assert (len(production.calls), small.requests) == (2, [])


def test_frameworks_structured_output(small, production):
    import asyncio

    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_openai import ChatOpenAI
    from strands.models.openai import OpenAIModel

    from rftkit_adapters import langchain, strands

    class Counter(BaseCallbackHandler):
        starts = 0

        def on_chat_model_start(self, *args, **kwargs):
            self.starts += 1

    options = {"base_url": production.url, "api_key": KEY}
    counter = Counter()
    chat = langchain.wrap_model(ChatOpenAI(model="prod", callbacks=[counter], **options))
    model = strands.wrap_model(OpenAIModel(client_args=options, model_id="prod"))

    async def from_strands():
        prompt = [{"role": "user", "content": [{"text": "Hi."}]}]
        return [event async for event in model.structured_output(Team, prompt)][-1]["output"]

    ways = (
        lambda: chat.with_structured_output(Team).invoke("Hi."),
        lambda: chat.with_structured_output(Team, include_raw=True).invoke("Hi.")["parsed"],
        lambda: Team.model_validate_json(chat.generate_prompt([prompt]).generations[0][0].text),
        lambda: asyncio.run(from_strands()),
    )
    prompt = chat.production._convert_input("Hi.")
    production.answer = lambda call: {"content": '{"number": 2}'}
    for way in ways:
        small.script(sure(0.9, '{"number": 1}'), sure(0.1, '{"number": 1}'))
        handler = rft_handler(lambda payload, way=way: way().number)
        assert [handler({}), handler({})] == [1, 2]
    assert counter.starts == 6  # A reply that was dropped is never seen.
