"""A Messages request is read alike, whether an adapter or the runtime checks its fields."""

import anthropic
import msgspec
import pytest

from rftkit.runtime.apis import chat, messages
from rftkit.runtime.apis.known_fields import MESSAGES
from rftkit.runtime.errors import ApiError
from rftkit.runtime.options import RequestOptions
from rftkit_adapters import _fields
from rftkit_adapters._messages_request import to_chat
from rftkit_adapters._request_reader import Refusal
from rftkit_adapters.anthropic import wrap_client
from tests.adapters.callers import KEY, user
from tests.adapters.rollouts import run
from tests.support.fake_vllm import Reply, call

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOL = {"name": "add", "description": "Add.", "input_schema": SCHEMA}
TEXT = {"type": "text", "text": "Hi"}
USE = {"type": "tool_use", "id": "1", "name": "add", "input": {"a": "é"}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [TEXT, TEXT]}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
BILLING = {"type": "text", "text": "x-anthropic-billing-header: cch=1;"}


def history(*last):
    return [*user("Hi"), {"role": "assistant", "content": [THOUGHT, TEXT, USE]}, *user([*last])]


def read(api, body, warnings):
    return RequestOptions().parse(api, body, warnings.append)


def outcomes(fields, caplog):
    """Of the runtime, then of the adapter: the request or the refused field, and if it warned."""
    found = []
    for adapted in (False, True):
        body = msgspec.to_builtins({"max_tokens": 9, "messages": user("Hi"), **fields})
        warnings = []
        _fields._warned.clear()
        caplog.clear()
        try:
            request = (
                read(chat, to_chat(body), warnings) if adapted else read(messages, body, warnings)
            )
            found.append((request, bool(warnings or caplog.messages)))
        except ApiError as error:
            found.append(error.param)
        except Refusal as refusal:
            found.append(refusal.field)
    return found


@pytest.mark.parametrize(
    "fields",
    [
        {"system": [BILLING, TEXT, TEXT], "stop_sequences": ["END"]},
        {"messages": history(RESULT | {"is_error": True}, RESULT | {"status": "failed"}, TEXT)},
        {"messages": [*user("Hi"), {"role": "assistant", "content": "{"}]},
        {"messages": [*user("Hi"), {"role": "assistant", "content": []}]},
        {"messages": [{"role": "system", "content": "Hi", "clear_at": "never"}]},
        {"tools": [TOOL | {"input_examples": [{"a": 1}], "strict": True}, {"name": "bare"}]},
        {"tools": [TOOL | {"type": "custom", "allowed_callers": ["direct"]}]},
        {"tools": [TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "add"}},
        {"tools": [TOOL], "tool_choice": {"type": "none"}},
        {"tools": [], "tool_choice": {"type": "auto"}},
        {"output_config": {"effort": "low", "format": FORMAT}},
        {"output_format": FORMAT, "chat_template_kwargs": {"tone": "dry"}},
        {"output_config": {"effort": "low"}, "thinking": {"type": "enabled", "budget_tokens": 5}},
        {"thread": {"type": "create"}},
        {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}},
        {"mood": "calm"},
        {"messages": user([TEXT | {"colour": "red"}])},
    ],
)
def test_both_make_the_same_request(fields, caplog):
    direct, adapted = outcomes(fields, caplog)

    assert isinstance(direct, tuple) and adapted == direct


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": user([TEXT, {"type": "image", "source": {}}])},
        {"messages": history(RESULT | {"content": [{"type": "document"}]})},
        {"messages": history(RESULT | {"status": "running"})},
        {"messages": user([USE])},
        {"messages": user([{"type": "text", "text": 1}])},
        {"messages": []},
        {"messages": [{"role": "tool", "content": "Hi"}]},
        {"output_format": {"schema": SCHEMA}},
        {"tools": [TOOL], "tool_choice": {"type": ["any"]}},
        {"messages": "Hi"},
        {"tools": [{"type": "bash_20250124", "name": "bash"}]},
        {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "sub"}},
        {"tool_choice": {"type": "any"}},
        {"thread": {"type": "continue"}},
        {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
    ],
)
def test_both_refuse_the_same_field(fields, caplog):
    direct, adapted = outcomes(fields, caplog)

    assert isinstance(direct, str) and adapted == direct


# Where each of the runtime's lists applies: the list, and a request with fields added there.
PLACES = {
    "request": (MESSAGES, lambda more: more),
    "system": (MESSAGES.nested["system"], lambda more: {"system": [TEXT | more]}),
    "message": (MESSAGES.nested["messages"], lambda more: {"messages": [user("Hi")[0] | more]}),
    "block": (
        MESSAGES.nested["messages"].nested["content"],
        lambda more: {"messages": history(RESULT | more)},
    ),
    "tool": (MESSAGES.nested["tools"], lambda more: {"tools": [TOOL | more]}),
    "output": (MESSAGES.nested["output_config"], lambda more: {"output_config": more}),
    "resumption": (MESSAGES.nested["resumption"], lambda more: {"resumption": more}),
}


@pytest.mark.parametrize("place", PLACES)
def test_both_treat_the_listed_fields_alike(place, caplog):
    fields, request_with = PLACES[place]
    for name in (*fields.harmless, *fields.refused):
        direct, adapted = outcomes(request_with({name: "x"}), caplog)
        assert adapted == direct, name


async def test_both_give_the_same_reply_and_count(harness, production):
    harness.vllm.script(*[Reply("Adding.", [call("add", a=1)], "Hm.")] * 2)
    live, request = await harness.open(), {"model": "m", "messages": user("Hi"), "tools": [TOOL]}
    body = request | {"max_tokens": 99}
    direct = (await harness.send(f"/rollout/{live.wire_id}/v1/messages", body)).json
    client = wrap_client(anthropic.Anthropic(base_url=production.url, api_key=KEY))

    def handler(payload):
        reply = client.messages.create(**body).to_dict()
        return {"reply": reply, "count": client.messages.count_tokens(**request).input_tokens}

    result, _ = await run(harness, handler, live)

    assert result["reply"] == direct | {"id": live.response_id(2)}
    assert result["count"] == direct["usage"]["input_tokens"]
    assert production.calls == []
