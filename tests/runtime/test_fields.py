"""Every field that the installed clients can send is applied, refused by name, or harmless."""

import importlib
import re
import typing

import pytest
import typing_extensions

from rftkit.records import Cause
from rftkit.runtime.apis.known_fields import CHAT, MESSAGES, RESPONSES
from rftkit.runtime.options import RequestOptions
from tests.support.documents import ROOT
from tests.support.fake_vllm import Reply, call
from tests.support.runtime import ADD, HELLO, SCHEMA, running

REQUEST_TYPES = [
    ("openai.types.chat.completion_create_params", "CompletionCreateParamsStreaming", CHAT),
    ("openai.types.responses.response_create_params", "ResponseCreateParamsStreaming", RESPONSES),
    ("openai.types.beta.response_create_params", "ResponseCreateParamsStreaming", RESPONSES),
    ("anthropic.types.message_create_params", "MessageCreateParamsStreaming", MESSAGES),
    ("anthropic.types.beta.message_create_params", "MessageCreateParamsStreaming", MESSAGES),
]
SENT_AS_HEADERS = {"betas", "user_profile_id", "workspace_id"}


def typed_dicts(hint):
    if typing_extensions.is_typeddict(hint):
        return [hint]
    return [found for each in typing.get_args(hint) for found in typed_dicts(each)]


def unlisted(hint, fields, path=""):
    for kind in typed_dicts(hint):
        hints = typing_extensions.get_type_hints(kind)
        types = re.findall(
            r"'([^']+)'", "".join(re.findall(r"Literal\[.*?\]", str(hints.get("type"))))
        )
        if fields.types and types and not set(types) & set(fields.types):
            continue  # The whole object is refused for its type.
        for name, inner in hints.items():
            if name not in {*fields.accepted, *fields.refused}:
                yield path + name
            elif name in fields.nested:
                yield from unlisted(inner, fields.nested[name], f"{path}{name}.")


@pytest.mark.parametrize(
    ("module", "name", "fields"), REQUEST_TYPES, ids=lambda each: str(each)[:40]
)
def test_the_lists_cover_the_installed_clients(module, name, fields):
    request = getattr(importlib.import_module(module), name)
    assert typed_dicts(request) == [request]
    assert set(unlisted(request, fields)) <= SENT_AS_HEADERS


def test_a_new_field_would_be_noticed_at_any_depth():
    function = typing.TypedDict("Function", {"name": str, "cost": int})  # noqa: UP013
    tool = typing.TypedDict("Tool", {"type": typing.Literal["function"], "function": function})  # noqa: UP013
    request = typing.TypedDict("Request", {"tools": list[tool] | None, "mood": str})  # noqa: UP013
    assert list(unlisted(request, CHAT)) == ["tools.function.cost", "mood"]


def everywhere(fields):
    return [fields, *(inner for each in fields.nested.values() for inner in everywhere(each))]


@pytest.mark.parametrize("kind", ["harmless", "refused", "replaced"])
def test_the_docs_list_them(kind):
    page = (ROOT / "docs/runtime.md").read_text()
    section = page.partition(f"### {kind.title()}")[2].partition("\n#")[0]
    lists = (each for api in (CHAT, RESPONSES, MESSAGES) for each in everywhere(api))
    names = {name for each in lists for name in getattr(each, kind)}
    # Only as code, since `id`, `n` or `user` could be found in any text.
    assert names and names <= set(re.findall(r"`(\w+)`", section))


BODIES = {
    "chat/completions": {"messages": HELLO},
    "responses": {"input": "Hi"},
    "messages": {"messages": HELLO, "max_tokens": 500},
    "completions": {"prompt": "Hi"},
    "responses/compact": {"input": "Hi"},
}
FLAT = {"type": "function", **ADD["function"]}
CLAUDES = {"name": "add", "description": "Add.", "input_schema": SCHEMA}
SUB = {"type": "function", "function": {"name": "sub"}}
QUIET = {"chat_template_kwargs": {"enable_thinking": False}}
LOW = {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "low"}}
BETWEEN_TOOLS = {"thinking": {"type": "between_tools"}, "output_config": {"effort": "low"}}


async def send(h, route, live=None, **fields):
    live = live or await h.open()
    return await h.send(f"/rollout/{live.wire_id}/v1/{route}", BODIES[route] | fields)


def add_with(**changes):
    return {"tools": [{**ADD, "function": ADD["function"] | changes}]}


def failed_tool(**flag):
    use = {"type": "tool_use", "id": "1", "name": "add", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No such order.", **flag}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    return [*HELLO, *turns]


@pytest.mark.parametrize(
    ("route", "fields", "sent"),
    [
        *((route, QUIET, QUIET) for route in ("chat/completions", "responses", "messages")),
        ("chat/completions", {"reasoning_effort": "none"}, QUIET),
        ("chat/completions", {"reasoning_effort": "low"}, LOW),
        ("chat/completions", {"reasoning_effort": {"effort": "low"}}, LOW),
        ("chat/completions", {"reasoning_effort": "disable"}, QUIET),
        ("chat/completions", {"thinking": False}, QUIET),
        ("chat/completions", BETWEEN_TOOLS, QUIET),
        ("messages", BETWEEN_TOOLS, QUIET),
        (
            "messages",
            {"output_config": {"effort": "low"}},
            {"chat_template_kwargs": {"reasoning_effort": "low"}},
        ),
        ("chat/completions", {"thinking": {"type": "disabled"}}, QUIET),
        ("responses", {"reasoning": {"effort": "low", "summary": "auto"}}, LOW),
        ("messages", {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, QUIET),
        ("messages", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, LOW),
        ("responses", {"tools": [FLAT | {"strict": True}]}, add_with(strict=True)),
        ("messages", {"tools": [CLAUDES | {"strict": True}]}, add_with(strict=True)),
        (
            "responses",
            {"tools": [FLAT | {"output_schema": {"type": "integer"}}]},
            add_with(description='Add.\nReturns: {"type": "integer"}'),
        ),
        (
            "messages",
            {"tools": [CLAUDES | {"input_examples": [{"a": 1}]}]},
            add_with(description='Add.\nExamples: [{"a": 1}]'),
        ),
        (
            "chat/completions",
            {
                "tools": [SUB, ADD],
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [ADD]},
                },
            },
            {"tools": [ADD], "tool_choice": "required"},
        ),
        (
            "responses",
            {
                "tools": [FLAT, {"type": "function", "name": "sub"}],
                "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FLAT]},
            },
            {"tools": [ADD], "tool_choice": "auto"},
        ),
        (
            "chat/completions",
            {"messages": [*HELLO, {"role": "assistant", "refusal": "No."}, *HELLO]},
            {"messages": [*HELLO, {"role": "assistant", "content": "No."}, *HELLO]},
        ),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": "Cut \ud83d, whole \U0001f600"}]},
            {"messages": [{"role": "user", "content": "Cut ?, whole \U0001f600"}]},
        ),
    ],
)
async def test_applied(h, route, fields, sent, caplog):
    assert (await send(h, route, **fields)).status == 200
    assert {name: h.vllm.requests[0].get(name) for name in sent} == sent
    assert not caplog.messages


@pytest.mark.parametrize("flag", [{"is_error": True}, {"status": "failed"}, {"is_error": False}])
async def test_a_tools_error_shows(h, flag):
    await send(h, "messages", messages=failed_tool(**flag))
    shown = h.vllm.requests[0]["messages"][-1]["content"]
    assert shown == "Error: " * any(flag.values()) + "No such order."


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(("parallel", "calls"), [(False, 1), (True, 2)])
async def test_parallel_calls_can_be_switched_off(h, native, parallel, calls):
    text = '<tool_call>{"name": "add", "arguments": {}}</tool_call>' * 2
    h.vllm.native_tools = native
    h.vllm.script(Reply(tool_calls=[call("add"), call("add")]) if native else text)
    answer = await send(h, "chat/completions", tools=[ADD], parallel_tool_calls=parallel)
    assert len(answer.message["tool_calls"]) == calls


async def test_responses_gives_logprobs_to_an_agent_that_asks(h):
    answer = await send(h, "responses", include=["message.output_text.logprobs"], top_logprobs=2)
    assert h.vllm.requests[0]["top_logprobs"] == 2
    expected = h.vllm.replies[0]["choices"][0]["logprobs"]["content"]
    assert answer.json["output"][0]["content"][0]["logprobs"] == expected


@pytest.mark.parametrize(("last", "status"), [("now", 200), ("x" * 200, 400)])
async def test_automatic_truncation_drops_the_oldest_messages(h, last, status):
    h.vllm.window = 100
    made = {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "x" * 200}
    items = [*HELLO, made, result, {"role": "user", "content": last}]
    answer = await send(h, "responses", input=items, instructions="Sum.", truncation="auto")
    assert answer.status == status
    assert [each["content"] for each in h.vllm.requests[-1]["messages"]] == ["Sum.", last]


NAMESPACE = {"type": "namespace", "name": "crm", "description": "CRM.", "tools": [FLAT]}
EDITS = {"edits": [{"type": "clear_tool_uses_20250919"}]}


@pytest.mark.parametrize(
    ("route", "fields", "named", "why"),
    [
        ("messages", {"thread": {"type": "continue"}}, "thread", "whole history"),
        ("messages", {"compaction": {"type": "summarize"}}, "compaction", "never edited"),
        ("messages", {"context_management": EDITS}, "context_management.edits[0]", "never edited"),
        ("messages", {"resumption": {"token": "t"}}, "resumption.token", "whole history"),
        (
            "messages",
            {"messages": failed_tool(status="running")},
            "messages[2].content[0].status",
            "finished",
        ),
        (
            "responses",
            {"context_management": [{"type": "compaction"}]},
            "context_management",
            "Trim",
        ),
        ("responses", {"tools": [{"type": "custom", "name": "sql"}]}, "tools[0]", "`custom`"),
        ("responses", {"tools": [FLAT, NAMESPACE]}, "tools[1]", "`namespace`"),
        ("responses", {"guided_choice": ["a"]}, "guided_choice", "JSON schema"),
        ("chat/completions", {"tools": [{"type": "custom", "custom": {}}]}, "tools[0]", "`custom`"),
        ("chat/completions", {"modalities": ["text", "audio"]}, "modalities", "only writes text"),
        (
            "chat/completions",
            {"chat_template_kwargs": {"tools": []}},
            "chat_template_kwargs",
            "`tools`",
        ),
        ("chat/completions", {"web_search_options": {}}, "web_search_options", "only writes text"),
        ("completions", {}, "/completions", "/chat/completions"),
        ("responses/compact", {}, "/responses/compact", "Trim"),
    ],
)
async def test_refused_by_name_and_not_held_against_the_model(h, route, fields, named, why):
    live = await h.open()
    await h.chat(live)
    answer = await send(h, route, live, **fields)
    assert (answer.status, answer.json["error"]["param"]) == (400, named)
    assert why in answer.json["Message"] and len(h.vllm.requests) == 1
    await h.complete(live, Status="failed")
    assert h.store.rollout(live.id).failure.cause is Cause.BAD_REQUEST


async def test_an_unknown_field_gets_one_warning_and_a_harmless_one_none(h, caplog):
    fields = {"mood": "calm", "unset": None, "user": "u", "n": 1, "modalities": ["text"]}
    for _ in range(3):
        messages = [{**HELLO[0], "colour": "red"}] * 2
        assert (await send(h, "chat/completions", messages=messages, **fields)).status == 200
    assert [re.search(r"`(.*?)`", text)[1] for text in caplog.messages] == [
        "mood",
        "messages.colour",
    ]


async def test_the_runs_variables_yield_to_a_requests_own_but_not_to_its_effort(tmp_path):
    options = RequestOptions({"enable_thinking": False, "tone": "dry"})
    async with running(tmp_path / "run", requests=options) as h:
        await send(h, "chat/completions", reasoning_effort="low")
        await send(h, "chat/completions", chat_template_kwargs={"enable_thinking": True})
    assert [request["chat_template_kwargs"] for request in h.vllm.requests] == [
        {"enable_thinking": False, "tone": "dry", "reasoning_effort": "low"},
        {"enable_thinking": True, "tone": "dry"},
    ]


async def test_a_run_of_the_second_release_still_thinks_under_between_tools(tmp_path):
    async with running(tmp_path / "run", requests=RequestOptions(prompt_format=2)) as h:
        await send(h, "messages", **BETWEEN_TOOLS)
    assert h.vllm.requests[0].items() >= LOW.items()
