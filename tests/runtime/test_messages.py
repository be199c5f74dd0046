"""Prefill, token counts and the billing header, as Anthropic's client sends them."""

import anthropic
import pytest

from rftkit.records import Cause
from rftkit.rollouts.outside import outside_model
from tests.support.fake_vllm import Error, decode
from tests.support.runtime import HELLO, SCHEMA

TOOLS = [{"name": "add", "input_schema": SCHEMA}]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def prefilled(content):
    return [*HELLO, {"role": "assistant", "content": content}]


async def ask(claude, messages=HELLO, **fields):
    return await claude.messages.create(model="m", max_tokens=99, messages=messages, **fields)


async def test_a_prefill_is_in_the_prompt_and_only_the_rest_is_sampled(h, live, claude):
    h.vllm.respond = lambda request: ' "b"}'

    reply = await ask(claude, prefilled('{"a":'))
    chat = await h.chat(live, prefilled('{"a":'), **CONTINUE)

    assert reply.content[0].text == chat.message["content"] == ' "b"}'
    assert len(h.turns(live)) == 2
    for turn in h.turns(live):
        assert turn.request.items() >= CONTINUE.items()
        assert decode(turn.prompt_token_ids) == '<user>Hi<assistant>{"a":'
        assert decode(turn.token_ids) == ' "b"}'


@pytest.mark.parametrize("empty", ["", []])
async def test_an_empty_prefill_is_none(h, claude, empty):
    await ask(claude, prefilled(empty))

    [request] = h.vllm.requests
    assert request["messages"] == HELLO and not CONTINUE.keys() & request.keys()


@pytest.mark.parametrize(
    ("content", "fields", "why"),
    [
        ([{"type": "tool_use", "id": "1", "name": "add", "input": {}}], {}, "no tool call"),
        ("{", {"tools": TOOLS, "tool_choice": {"type": "any"}}, "forced tool"),
        ("{", {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}, "schema"),
    ],
)
async def test_a_prefill_that_cannot_be_continued_is_refused(claude, content, fields, why):
    with pytest.raises(anthropic.BadRequestError, match=rf"`messages\[1\]`.*{why}"):
        await ask(claude, prefilled(content), **fields)


@pytest.mark.parametrize(
    ("messages", "fields", "named"),
    [
        (HELLO, CONTINUE, "continue_final_message"),
        (HELLO, {"add_generation_prompt": False}, "add_generation_prompt"),
        (prefilled("{"), CONTINUE | {"add_generation_prompt": True}, "add_generation_prompt"),
    ],
)
async def test_chats_prefill_fields_must_agree(h, live, messages, fields, named):
    answer = await h.chat(live, messages, **fields)

    assert (answer.status, answer.json["error"]["param"]) == (400, named)


async def test_the_billing_header_never_reaches_the_prompt(h, claude):
    header = "x-anthropic-billing-header: cc_version=2.1; cch={};".format
    blocks = [{"type": "text", "text": text} for text in (header("a1"), "Be brief.")]
    for system in ("Be brief.", blocks, blocks[::-1], f"{header('b2')}\n\nBe brief."):
        await ask(claude, system=system)
    await ask(claude, system=blocks[:1])

    *prompts, bare = (decode(reply["prompt_token_ids"]) for reply in h.vllm.replies)
    assert prompts == ["<system>Be brief.<user>Hi<assistant>"] * 4
    assert bare == "<user>Hi<assistant>"


@pytest.mark.parametrize("native_tools", [True, False])
async def test_a_count_is_that_of_the_real_prompt_and_is_no_turn(h, live, claude, native_tools):
    h.vllm.native_tools = native_tools
    request = {"model": "m", "messages": HELLO, "system": "Be brief.", "tools": TOOLS}

    counted = await claude.messages.count_tokens(**request)
    assert h.turns(live) == []
    await claude.messages.create(max_tokens=99, **request)

    assert counted.input_tokens == len(h.turns(live)[0].prompt_token_ids)


@pytest.mark.parametrize(("has_tokenize", "count"), [(True, 517), (False, 101)])
async def test_a_prompt_past_the_window_is_counted(h, live, claude, has_tokenize, count):
    h.vllm.window, h.vllm.has_tokenize = 100, has_tokenize
    client = claude.with_options(base_url=h.base_url(live))

    long = [{"role": "user", "content": "x" * 500}]
    assert (await client.beta.messages.count_tokens(model="m", messages=long)).input_tokens == count
    assert (await h.runtime.settle(live, [1])).failure is None


async def test_a_baseline_counts_for_itself(h, live, claude):
    live.outside = outside_model("openai/prod", h.vllm.url)

    counted = await claude.messages.count_tokens(model="m", messages=HELLO)

    assert counted.input_tokens == len("<user>Hi<assistant>")
    assert h.vllm.requests[0]["model"] == "prod" and h.turns(live) == []


async def test_a_count_that_the_server_fails_is_not_held_against_the_model(h, live, claude):
    h.vllm.script(Error(500))

    with pytest.raises(anthropic.InternalServerError):
        await claude.messages.count_tokens(model="m", messages=HELLO)

    assert (await h.runtime.settle(live, [0])).failure.cause is Cause.UPSTREAM_ERROR
