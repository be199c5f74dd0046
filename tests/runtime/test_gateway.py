"""What is asked of the model server, and what is recorded of its reply."""

import json

import pytest

from rftkit.chat.formats import has_malformed_call
from rftkit.records import Cause, Status
from tests.support.fake_vllm import Error, FakeVllm, Reply, call, decode
from tests.support.runtime import ADD, HELLO, running

TOOL_TEXT = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


async def test_the_runs_sampling_and_model_win_and_are_recorded(h):
    live = await h.open(temperature=0.9, max_tokens=64)
    own = {"temperature": 0.6, "top_p": 0.8, "seed": 1, "top_k": 5, "presence_penalty": 1}
    await h.chat(live, max_tokens=9999, stop=["END"], user="someone", **own)
    [turn], [sent], [reply] = h.turns(live), h.vllm.requests, h.vllm.replies
    assert turn.request == {
        "model": "policy@3",
        "messages": HELLO,
        "stop": ["END"],
        "temperature": 0.9,
        "top_p": 1.0,
        "max_tokens": 64,
        "top_k": -1,
        "min_p": 0.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "repetition_penalty": 1.0,
    }
    assert sent == {**turn.request, "logprobs": True, "return_token_ids": True}
    [choice] = reply["choices"]
    assert turn.prompt_token_ids == reply["prompt_token_ids"]
    assert turn.token_ids == choice["token_ids"]
    assert turn.logprobs == [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert turn.policy_step == 3
    assert h.vllm.headers[0]["Authorization"] == "Bearer upstream-key"


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
async def test_a_smaller_budget_is_kept(h, field):
    live = await h.open()
    answer = await h.chat(live, **{field: 3})
    assert (answer.message["content"], live.last_call_failure.cause) == ("Hel", Cause.OUT_OF_TOKENS)


async def test_what_clients_send_is_made_fit_for_vllm(h):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    made = call("add", "")
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "tool_calls": [made], "reasoning_content": "Hm", "refusal": None},
        {"role": "tool", "tool_call_id": made["id"], "content": None},
    ]
    answer = await h.chat(await h.open(), messages, tools=[], tool_choice="auto", n=1)
    assert answer.status == 200
    system, assistant, result = h.vllm.requests[0]["messages"]
    assert system == {"role": "system", "content": "a\nb"}
    assert (assistant["content"], assistant["reasoning"], result["content"]) == ("", "Hm", "")
    assert assistant["tool_calls"][0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "n"),
        ({"logit_bias": {"5": 100}}, "logit_bias"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tools": [{"type": "custom"}]}, "tools[0]"),
        ({"tools": [ADD], "tool_choice": call("other")}, "tool_choice"),
        ({"messages": []}, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
        ),
    ],
)
async def test_what_cannot_be_recorded_exactly_is_refused_by_name(h, fields, named):
    answer = await h.chat(await h.open(), **fields)
    assert (answer.status, answer.json["error"]["param"]) == (400, named)
    assert f"`{named}`" in answer.json["Message"]
    assert h.vllm.requests == []


async def test_logprobs_reach_only_an_agent_that_asks(h):
    live = await h.open()
    plain, asking = await h.chat(live), await h.chat(live, logprobs=True)
    assert plain.json == h.turns(live)[0].response
    assert "token_ids" not in plain.text and "logprob" not in plain.text
    assert asking.json["choices"][0]["logprobs"] == h.vllm.replies[1]["choices"][0]["logprobs"]


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda reply: reply.pop("prompt_token_ids"), "no `prompt_token_ids`"),
        (lambda reply: reply.update(prompt_token_ids=[]), "no `prompt_token_ids`"),
        (lambda reply: reply.update(prompt_token_ids=["1"]), "no `prompt_token_ids`"),
        (lambda reply: reply.update(prompt_token_ids=[1.5]), "no `prompt_token_ids`"),
        (lambda reply: reply.update(prompt_token_ids=7), "no `prompt_token_ids`"),
        (lambda reply: reply["choices"][0].update(token_ids=None), "no `token_ids`"),
        (lambda reply: reply["choices"][0].update(logprobs=None), "no `logprobs`"),
        (lambda reply: reply["choices"][0]["token_ids"].pop(), "6 `token_ids`, but `logprobs`"),
        (lambda reply: reply["usage"].update(completion_tokens=9), "completion_tokens` counts 9"),
        (lambda reply: reply["prompt_token_ids"].pop(), "`usage.prompt_tokens` counts"),
        (
            lambda reply: reply["choices"][0]["logprobs"]["content"][0].update(logprob=None),
            "got `null` - at `$.choices[0].logprobs.content[0].logprob`",
        ),
        (lambda reply: reply["choices"].clear(), "not one chat completion"),
    ],
)
async def test_a_reply_with_missing_token_data_fails_the_first_call(h, damage, complaint):
    live = await h.open()
    for stream in (False, True):
        h.vllm.script(Reply("Hello.", edit=damage))
        answer = await h.chat(live, stream=stream)
        assert complaint in answer.text
    assert complaint in live.last_call_failure.error
    assert (live.last_call_failure.cause, h.turns(live)) == (Cause.UPSTREAM_ERROR, [])


async def test_prompt_ids_may_sit_on_the_choice(h):
    def move(reply):
        reply["choices"][0]["prompt_token_ids"] = reply.pop("prompt_token_ids")

    live = await h.open()
    h.vllm.script(Reply("Hello.", edit=move))
    await h.chat(live)
    assert decode(h.turns(live)[0].prompt_token_ids) == "<user>Hi<assistant>"


@pytest.mark.parametrize(
    ("answer", "status", "retry"),
    [
        (Error(500), 502, "true"),
        (Error(429), 429, "true"),
        (Error(401, "Bad key upstream-key"), 502, "false"),
        (Error(400), 400, "false"),
        (Reply("Hel", finish_reason="abort"), 502, "true"),
        (Reply("Hello.", edit=lambda reply: reply.pop("prompt_token_ids")), 502, "false"),
    ],
)
async def test_clients_are_told_whether_to_retry(h, answer, status, retry):
    h.vllm.script(answer)
    got = await h.chat(await h.open())
    assert (got.status, got.headers["x-should-retry"]) == (status, retry)
    assert "upstream-key" not in got.text


async def test_a_dead_model_server_fails_the_call(h):
    live = await h.open()
    await h.chat(live)
    h.vllm.__exit__()
    assert (await h.chat(live)).status == 502
    assert "did not answer" in live.last_call_failure.error


@pytest.mark.parametrize(
    "reply",
    [
        Reply(tool_calls=[call("add", '{"a": "cut')]),
        Reply(tool_calls=[call(None, a=1)]),
        Reply(tool_calls=[call("add", "[1, 2]")]),
        Reply(TOOL_TEXT[:-20]),
    ],
)
async def test_a_malformed_call_is_a_normal_turn_and_may_be_resent(h, reply):
    live = await h.open()
    h.vllm.script(reply)
    message = (await h.chat(live, tools=[ADD])).message
    assert "tool_calls" not in message and has_malformed_call(message)
    as_called = {"role": "assistant", "content": reply.content, "tool_calls": reply.tool_calls}
    result = {"role": "tool", "tool_call_id": "c", "content": "Bad call"}
    for resent in (message, as_called):
        assert (await h.chat(live, [*HELLO, resent, result], tools=[ADD])).status == 200
        assert message["content"] in decode(h.turns(live)[-1].prompt_token_ids)
    assert h.turns(live)[0].token_ids == h.vllm.replies[0]["choices"][0]["token_ids"]


async def test_a_tool_result_that_overflows_gets_the_standard_error(h):
    h.vllm.window = 100
    live = await h.open()
    await h.chat(live)
    answer = await h.chat(live, [*HELLO, {"role": "tool", "content": "x" * 200}])
    assert (answer.status, answer.headers["x-should-retry"]) == (400, "false")
    assert answer.json["error"]["code"] == "context_length_exceeded"
    assert (len(h.vllm.requests), live.last_call_failure.cause) == (2, Cause.CONTEXT_OVERFLOW)
    await h.reward(live, [0.5])
    rollout = await h.runtime.settle(live)
    assert (rollout.status, rollout.rewards) == (Status.REWARD_RECEIVED, [0.5])


async def test_a_first_prompt_that_overflows_is_not_the_models_fault(h):
    h.vllm.window = 5
    live = await h.open()
    await h.chat(live)
    assert (await h.runtime.settle(live, [0.0])).failure.cause is Cause.PROMPT_TOO_LONG


async def test_a_budget_past_the_window_is_shortened(h):
    h.vllm.window, h.vllm.strict_budget = 100, True
    live = await h.open()
    assert (await h.chat(live)).status == 200
    [turn] = h.turns(live)
    assert turn.request["max_tokens"] == 100 - len(turn.prompt_token_ids)


async def test_the_room_is_found_when_the_server_does_not_count_the_prompt(h):
    def respond(request):
        budget = request["max_tokens"]
        message = (
            f"This model's maximum context length is 600 tokens. However, you requested {budget} "
            f"output tokens and your prompt contains at least {601 - budget} input tokens"
        )
        return Error(400, message) if budget > 200 else "Hello."

    h.vllm.respond = respond
    assert (await h.chat(await h.open())).status == 200
    assert [request["max_tokens"] for request in h.vllm.requests] == [512, 256, 128]


async def test_a_budget_that_is_larger_than_the_whole_window_is_shortened(h):
    refusal = Error(400, "max_tokens=512 cannot be greater than max_model_len=300. Please request")
    h.vllm.respond = lambda request: refusal if request["max_tokens"] > 300 else "Hello."
    assert (await h.chat(await h.open())).status == 200
    assert [request["max_tokens"] for request in h.vllm.requests] == [512, 150]


@pytest.mark.parametrize("has_tokenize", [True, False])
@pytest.mark.parametrize("native", [True, False])
async def test_tools_go_in_the_prompt_when_the_template_drops_them(tmp_path, native, has_tokenize):
    reply = Reply(tool_calls=[call("add", a=1)]) if native else TOOL_TEXT
    vllm = FakeVllm(lambda request: reply, native_tools=native, has_tokenize=has_tokenize)
    async with running(tmp_path, vllm) as h:
        live = await h.open()
        answer = await h.chat(live, tools=[ADD])
        [made] = answer.message["tool_calls"]
        assert json.loads(made["function"]["arguments"]) == {"a": 1}
        assert answer.json["choices"][0]["finish_reason"] == "tool_calls"
        result = {"role": "tool", "tool_call_id": made["id"], "content": "42"}
        await h.chat(live, [*HELLO, answer.message, result], tools=[ADD])
        _, second = h.turns(live)
    prompt = decode(second.prompt_token_ids)
    assert all(text in prompt for text in ("Add.", '{"a": 1}', "42"))
    assert ("tools" in second.request, "<tool_response>" not in prompt) == (native, native)
    # Two probes for the tools, and three for the system message that then holds them.
    assert len(vllm.requests) == 2 + (0 if has_tokenize else 2 if native else 5)


async def test_in_the_prompt_a_forced_call_keeps_its_schema_and_none_means_none(tmp_path):
    vllm = FakeVllm(lambda request: TOOL_TEXT)
    async with running(tmp_path, vllm, tools="prompt") as h:
        live = await h.open()
        assert "tool_calls" in (await h.chat(live, tools=[ADD], tool_choice="required")).message
        assert "tool_calls" not in (await h.chat(live, tools=[ADD], tool_choice="none")).message
    forced, barred = vllm.requests
    assert (forced["tools"], forced["tool_choice"]) == ([ADD], "required")
    assert barred["messages"] == HELLO and "tools" not in barred
